"""Each family's form of tool call: read, forced, and sent back."""

import json
import re
from typing import NamedTuple

import pytest

from tests.helpers.scripted import TURNS, script, spelled, text_model
from tests.helpers.servers import TEMPLATE, serving
from tests.helpers.vocabularies import added, byte_level, user

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Any text."},
        "unit": {"type": "string", "enum": ["c", "f"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    },
    "required": ["code", "unit"],
    "additionalProperties": False,
    "$defs": {"day": {"enum": [1, 2]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": PARAMETERS}},
    {"function": {"name": "wait"}, "type": "function"},
]
ARGUMENTS = {"code": "12", "unit": "c", "days": [1, 2]}
JSON = json.dumps(ARGUMENTS)
XML = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in ARGUMENTS.items())


class Form(NamedTuple):
    tokens: tuple
    calls: str  # the part of its template that writes m.tool_calls
    one: str
    two: str | None


def tagged(tokens, calls, one, other):
    each = "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}{{ '<tool_call>\n' }}CALL{{ '\n</tool_call>' }}"
    one, other = (f"<tool_call>\n{it}\n</tool_call>" for it in (one, other))
    return Form(tokens, each.replace("CALL", calls) + "{% endfor %}", one, f"{one}\n{other}")


TAGS = added("<tool_call>", special=False), added("</tool_call>", special=False)
IN_JSON = "{{ c.function | tojson }}", f'{{"name": "look", "arguments": {JSON}}}', '{"name": "wait", "arguments": {}}'
FORMS = {
    "qwen3": tagged(TAGS, *IN_JSON),
    "tags of many tokens": tagged((), *IN_JSON),
    "qwen3.5": tagged(
        TAGS,
        "{{ '<function=' + c.function.name + '>\n' }}{% for k, v in c.function.arguments.items() %}"
        "{{ '<parameter=' + k + '>\n' ~ v ~ '\n</parameter>\n' }}{% endfor %}</function>",
        f"<function=look>\n{XML}</function>",
        "<function=wait>\n</function>",
    ),
    "llama3": Form(
        (),
        "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        f'{{"name": "look", "parameters": {JSON}}}',
        None,
    ),
    "mistral": Form(
        (added("[TOOL_CALLS]"),),
        "{{ raise_exception('id') if m.tool_calls[0].id | length != 9 }}"
        "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
        f"[TOOL_CALLS][{IN_JSON[1]}]",
        f"[TOOL_CALLS][{IN_JSON[1]}, {IN_JSON[2]}]",
    ),
    "later mistral": Form(
        (added("[TOOL_CALLS]"), added("[ARGS]")),
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
        "{% endfor %}",
        f"[TOOL_CALLS]look[ARGS]{JSON}",
        f"[TOOL_CALLS]look[ARGS]{JSON}[TOOL_CALLS]wait[ARGS]{{}}",
    ),
}
LOOK, WAIT = ("look", ARGUMENTS), ("wait", {})


def model_of(form, folder):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
        "{% if 'tool_calls' in m %}CALLS{% endif %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' }}"
    ).replace("CALLS", form.calls)
    return text_model(folder, byte_level(*TURNS, *form.tokens), template)


class Scripted:
    """Its model writes `text`, and `prompts` has what it read."""

    def __init__(self, form, folder):
        self.form, self.text, self.prompts = form, "", []
        self.model = script(model_of(form, folder), lambda prompt: self.prompts.append(prompt) or self.text)

    def says(self, text, tools=TOOLS, **options):
        self.text = text
        return self.server.both_ways("Hi", tools=tools, max_tokens=300, **options)[1:]


@pytest.fixture(scope="module", params=FORMS)
def family(request, tmp_path_factory):
    scripted = Scripted(FORMS[request.param], tmp_path_factory.mktemp("family"))
    with serving(scripted.model) as scripted.server:
        yield scripted


def test_calls_are_read(family):
    assert family.says(family.form.one) == ("", [LOOK], "tool_calls")
    assert family.says("No call.\n") == ("No call.\n", [], "stop")
    content, [(name, arguments)], reason = family.says(
        family.form.one[:-45] if "<" in family.form.one else family.form.one[:-20]
    )
    assert (content, name, JSON.startswith(arguments), reason) == ("", "look", True, "length")
    if family.form.two:
        assert family.says(f"First:\n\n{family.form.two}") == ("First:", [LOOK, WAIT], "tool_calls")
        assert family.says(family.form.two, parallel_tool_calls=False) == ("", [LOOK], "tool_calls")


def test_a_call_that_is_sent_back_renders_as_it_was_written(family):
    family.text = family.form.two or family.form.one
    message = family.server.chat("Hi", tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": "<|im_end|>"} for each in message.tool_calls]
    usage = family.server.chat([user("Hi"), message.model_dump(), *results], tools=TOOLS).usage
    assert family.prompts[-2] == spelled(family.model, family.model.encode([user("Hi")], tools=TOOLS))
    assert family.prompts[-1].startswith(f"{family.prompts[-2]}{family.text}<|im_end|>")
    assert usage.prompt_tokens_details.cached_tokens >= 256
    assert len({each.id for each in message.tool_calls}) == len(results)


def test_a_forced_call_may_be_just_what_the_model_would_write(family):
    named = {"type": "function", "function": {"name": "look"}}
    assert family.says(family.form.two or family.form.one, tool_choice=named) == ("", [LOOK], "tool_calls")
    if family.form.two:
        assert family.says(family.form.two, tool_choice="required") == ("", [LOOK, WAIT], "tool_calls")


def test_with_no_choice_the_model_sees_no_tools(family):
    assert family.says(family.form.one, tool_choice="none")[1:] == ([], "stop")
    assert "look" not in family.prompts[-1]


def test_a_strict_tool_leaves_text_free_and_keeps_calls_to_its_schema(family):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    wrong = re.sub(r"\bc\b", "k", family.form.one)
    assert family.says("No call.", tools) == ("No call.", [], "stop")
    assert family.says(wrong)[1] == [("look", ARGUMENTS | {"unit": "k"})]
    assert family.says(wrong, tools) == ("", [LOOK], "tool_calls")


def test_a_forced_call_keeps_a_name_and_a_value_that_look_like_the_grammars_own_syntax(family):
    parameters = {"type": "object", "properties": {"%self": {"enum": ["%self"]}}, "required": ["%self"]}
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters, "strict": True}}]
    calls = family.says(family.form.one, tools, tool_choice="required", parallel_tool_calls=False)[1]
    assert calls == [("look", {"%self": "%self"})]


def test_with_a_response_format_the_model_may_still_call(family):
    options = {"response_format": {"type": "json_object"}}
    assert family.says(family.form.one, **options) == ("", [LOOK], "tool_calls")
    assert family.says('{"name": "Ada"} is it', **options) == ('{"name": "Ada"}', [], "stop")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("code", [{"type": "string", "enum": ["12", "true"]}, {"type": "string", "pattern": "^[12]$"}])
def test_random_weights_are_forced_into_a_valid_call(form, code, tmp_path):
    parameters = PARAMETERS | {"properties": PARAMETERS["properties"] | {"code": code}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1, "seed": 0, "n": 3}
    with serving(model_of(FORMS[form], tmp_path)) as server:
        choices = server.chat("Hi", tools=tools, **options).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        arguments = json.loads(call.function.arguments)
        assert (call.function.name, choice.message.content, choice.finish_reason) == ("look", None, "tool_calls")
        assert arguments["code"] in code.get("enum", ["1", "2"])
        assert arguments["unit"] in ("c", "f")
        assert set(arguments.get("days", [])) <= {1, 2}


def test_calls_are_written_into_the_content_if_the_template_leaves_them_out(tmp_path):
    """As SmolLM3's does, which only asks for calls in its system prompt."""
    prompts, form = [], tagged((), "", f'{{"name": "look", "arguments": {JSON}}}', '{"name": "wait", "arguments": {}}')
    model = text_model(tmp_path, byte_level(*TURNS), "Write calls in <tool_call>." + TEMPLATE)
    with serving(script(model, lambda prompt: prompts.append(prompt) or f"Looking.\n{form.two}")) as server:
        message = server.chat("Hi", tools=TOOLS).choices[0].message
        results = [{"role": "tool", "tool_call_id": each.id, "content": "1"} for each in message.tool_calls]
        server.chat([user("Hi"), message.model_dump(), *results], tools=TOOLS)
    assert len(results) == 2
    assert prompts[1].startswith(f"{prompts[0]}Looking.\n{form.two}<|im_end|>")
