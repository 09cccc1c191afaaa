"""Small models with the families' published chat templates, and the special tokens that go with each."""

import os

from tests.helpers.scripted import THOUGHTS, TURNS, script, text_model
from tests.helpers.vocabularies import added, byte_level, user

QWEN = "<|im_end|>", [*TURNS, *THOUGHTS, added("<tool_call>", special=False), added("</tool_call>", special=False)]
MISTRAL_TOKENS = "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]"
MISTRAL = "</s>", list(map(added, MISTRAL_TOKENS.split()))
GEMMA_TOKENS = '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <tool_response|>'
# By the name of the template's file: the token that ends a turn, and the tokenizer's added tokens.
FAMILIES = {
    "qwen3": QWEN,
    "qwen3_coder": QWEN,
    "qwen3_5_think": QWEN,
    "qwen3_6": QWEN,
    "qwen3_8": QWEN,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": QWEN,
    "llama3_1": ("<|eot_id|>", list(map(added, ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]))),
    "mistral_nemo": MISTRAL,
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRAL,
    "mistralai-Ministral-3-14B-Reasoning-2512": MISTRAL,
    "google-gemma-4-31B-it": ("<turn|>", list(map(added, GEMMA_TOKENS.split()))),
}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **fields}}


class Published:
    """Its model writes `text`, and `prompts` has what it read."""

    def __init__(self, name, fixtures, folder):
        self.name, (self.eos, tokens) = name, FAMILIES[name]
        self.template = (fixtures / "templates" / f"{name}.jinja").read_text()
        self.text, self.prompts = "", []
        model = text_model(folder, byte_level(*tokens), self.template, eos=self.eos, context=2**16)
        self.model = script(model, lambda prompt: self.prompts.append(prompt) or self.text)

    def written(self, calls, tools):
        """The answer that has these calls, as the template writes it, and whether it starts within a thought."""

        def text(messages, **options):
            ids = self.model.encode(messages, tools=tools, template_options={"enable_thinking": True, **options})
            return b"".join(map(self.model.token_bytes, ids)).decode()

        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        calls = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
        prompt = text([user("Hi")])
        whole = text(
            [user("Hi"), {"role": "assistant", "content": "", "tool_calls": calls}], add_generation_prompt=False
        )
        answer = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
        answer = answer.removesuffix("<|tool_response>").removesuffix("\n").removesuffix(self.eos)
        return answer, prompt.endswith("<think>\n")
