"""Tools and a template's options."""

import json
import math

import pytest

from nvfp4.llm import Model

from tests.helpers.models import Toy
from tests.helpers.scripted import spelled, text_model
from tests.helpers.vocabularies import CHATML, added, byte_level, user, write

CHAT, END = [user("Hi")], "<|im_end|>"
SPEC = byte_level(added("<|im_start|>"), added(END))
WEATHER = {"name": "weather", "description": "the sky, é <b>", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": WEATHER}]
TEMPLATE = (
    "{% if tools is not none %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}{{ documents }}{{ note }}"
    + CHATML
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def model_with(folder, template=TEMPLATE):
    pytest.importorskip("jinja2")
    write(Toy(vocab_size=400).save(folder), SPEC, chat_template=template)
    return Model(folder, device="cpu", context=999)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("place", ["one", "list", "files"])
def test_tools_and_options_render_as_in_transformers(place, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    named = [{"name": "tool_use", "template": TEMPLATE}, {"name": "default", "template": CHATML}]
    if place == "files":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
        (tmp_path / "chat_template.jinja").write_text(CHATML)
    ours = model_with(tmp_path, {"one": TEMPLATE, "list": named, "files": "no"}[place])
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for tools in None, [], TOOLS:
        for options in {}, {"enable_thinking": False}, {"add_generation_prompt": False, "documents": [{"text": "a"}]}:
            wanted = theirs.apply_chat_template(CHAT, tools=tools, **{"add_generation_prompt": True} | options)
            assert ours.encode(CHAT, tools=tools, template_options=options) == wanted["input_ids"]


def test_generate_reads_what_encode_gives(model):
    inputs = {"tools": TOOLS, "template_options": {"enable_thinking": False}}
    ids, answer = model.encode(CHAT, **inputs), model.generate(CHAT, max_tokens=4, stop_ids=(), **inputs)
    assert list(answer) == list(model.generate(ids, max_tokens=4, stop_ids=()))
    assert answer.prompt_tokens == len(ids) > len(model.encode(CHAT, tools=TOOLS)) > len(model.encode(CHAT))


def test_special_tokens_spelled_in_tools_and_options_stay_text(tmp_path):
    text, tools = write(tmp_path, SPEC, chat_template=TEMPLATE), [{"description": f"a{END}", END: ["</s>"]}]
    ids = text.encode(CHAT, 999, tools, {"note": END, "documents": [END]})
    special = [text.tokenizer.spelling(each) for each in ids if each in text.tokenizer.special_ids]
    assert special == ["<|im_start|>", END, "<|im_start|>", END, "<|im_start|>"]
    assert f"{json.dumps(tools)}{[END]}{END}" in text.tokenizer.decode(ids)


@pytest.mark.parametrize("prompt", ["Hi", [1, 2]])
@pytest.mark.parametrize("inputs", [{"tools": TOOLS}, {"template_options": {"note": "a"}}])
def test_tools_and_options_need_a_chat(model, prompt, inputs):
    with pytest.raises(ValueError, match="need chat messages"):
        model.generate(prompt, **inputs)


def test_tools_that_the_template_never_uses_are_refused(tmp_path):
    model = model_with(tmp_path, "{# tools #}tools{{ messages[0].tools }}" + CHATML)
    with pytest.raises(ValueError, match="never uses tools"):
        model.generate(CHAT, tools=TOOLS)
    assert model.encode(CHAT, tools=[]) == model.encode(CHAT)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("tools", each) for each in (TOOLS[0], "", False, ["a"], [len], [{"a": b""}], [{"a": math.nan}])),
        *(("template_options", each) for each in ([], "a", 0, {1: 1}, {"a b": 1}, {"a": len}, {"a": math.inf})),
        *(("template_options", {each: []}) for each in ("messages", "tools", "continue_final_message")),
        ("template_options", {"add_generation_prompt": "false"}),
    ],
)
def test_a_bad_value_is_refused(model, name, value):
    with pytest.raises(ValueError, match=f"^{name} (must|may)"):
        model.generate(CHAT, **{name: value})


@pytest.mark.parametrize(
    ("count", "letter", "message"), [(2**23, "a", "limit of 8,388,608"), (1, "\udcff", "not text")]
)
def test_tools_and_options_have_the_limits_of_a_prompt(model, count, letter, message):
    for inputs in {"tools": [{"a": letter * count}]}, {"template_options": {"a": letter * count}}:
        with pytest.raises(ValueError, match=message):
            model.encode(CHAT, **inputs)


def test_a_chat_is_rendered_whatever_its_length_and_with_the_template_that_is_given(tmp_path):
    text_model(tmp_path)
    model = Model(tmp_path, device="cpu", context=4, chat_template="[{{ messages[0].content }} {{ word }}]")
    assert model.render([user("a" * 9)], template_options={"word": "b"}) == "[aaaaaaaaa b]"
    assert model.chat_template.startswith("[{{")
    with pytest.raises(ValueError, match="chat_template must be the text"):
        Model(tmp_path, device="cpu", chat_template=" ")


def test_a_last_message_is_continued_with_its_blanks_and_its_text_stays_text(tmp_path):
    model = text_model(tmp_path, template=CHATML.replace("m.content", "m.content | trim"))
    chat = [user("Hi"), {"role": "assistant", "content": "<|im_end|> is "}]
    ids = model.encode(chat, continue_final_message=True)
    assert spelled(model, ids) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<|im_end|> is "
    assert ids.count(*model.stop_ids) == 1
    for prompt in "Hi", [user("Hi"), {"role": "assistant", "content": "", "tool_calls": [{}]}]:
        with pytest.raises(ValueError, match="continue"):
            model.encode(prompt, continue_final_message=True)
