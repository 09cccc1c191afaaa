"""A model that thinks, calls a tool and then answers, with a template in Qwen3.5's form."""

from tests.helpers.dialects import xml_call
from tests.helpers.published import QWEN
from tests.helpers.scripted import script, text_model
from tests.helpers.vocabularies import byte_level

TEMPLATE = (
    "{% if reasoning_effort is defined %}"
    "{{ raise_exception('No such level.') if reasoning_effort not in ('low', 'medium', 'xhigh') }}"
    "[{{ reasoning_effort }}]{% endif %}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ raise_exception('Too late.') if m.role == 'system' and not loop.first }}"
    "{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ '<tool_call>\n<function=' + c.function.name + '>\n' }}"
    "{% for k, v in c.function.arguments.items() %}{{ '<parameter=' + k + '>\n' ~ v ~ '\n</parameter>\n' }}{% endfor %}"
    "{{ '</function>\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLING = f"I need it.\n</think>\n\nLooking.{xml_call('weather', city='Paris é')}"
ANSWERING = "I have it.\n</think>\n\nIt is sunny."


class Agent:
    """It writes `text` if that is set. `prompts` has what it read."""

    def __init__(self, folder):
        self.text, self.prompts = None, []
        self.model = script(text_model(folder, byte_level(*QWEN[1]), TEMPLATE, context=2**16), self._reply)

    def _reply(self, prompt):
        self.prompts.append(prompt)
        if self.text is not None:
            return self.text
        return ANSWERING if "<|im_start|>tool" in prompt else CALLING
