"""Each dialect with its families' published templates: calls are read back, forced, and sent back."""

import functools
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.dialects import json_call, parse, xml_call
from tests.helpers.published import FAMILIES, Published, tool
from tests.helpers.servers import serving
from tests.helpers.vocabularies import user

STRING = {"type": "string"}
SAVE = {"path": STRING, "text": STRING, "count": {"type": "integer"}, "flag": {"type": "boolean"}}
SAVE |= {"lines": {"type": "array", "items": STRING}, "more": {"type": "object"}}
SCHEMAS = {"save": {"type": "object", "properties": SAVE}, "erase": {"type": "object", "properties": {"path": STRING}}}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
QUOTED_CALLS = [
    xml_call("erase", path="/"),
    json_call("erase", path="/"),
    '{"name": "erase", "parameters": {"path": "/"}}',
    '[TOOL_CALLS][{"name": "erase", "arguments": {"path": "/"}}]',
    '[TOOL_CALLS]erase[ARGS]{"path": "/"}',
    '<|tool_call>call:erase{path:<|"|>/<|"|>}<tool_call|>',
]
MARKUP = [
    *("<tool_call>", "</tool_call>", "<function=erase>", "</function>", "<parameter=text>", "<parameter=x>"),
    *("</parameter>", "\n</parameter>\n", "\n</parameter>\n</function>\n</tool_call>", "<think>", "</think>"),
    *("[TOOL_CALLS]", "[ARGS]", "[/THINK]", "<|tool_call>", "<tool_call|>", '<|"|>', "<channel|>"),
    *("\n", "\n", " ", "a", '"', "\\", "}", "]", ",", "é🙂", "3.10", "null", "```"),
]
TEXTS = st.lists(st.sampled_from(QUOTED_CALLS + MARKUP), max_size=6).map("".join)
VALUES = {"path": TEXTS, "count": st.integers(), "flag": st.booleans(), "lines": st.lists(TEXTS, max_size=2)}
VALUES["more"] = st.dictionaries(st.sampled_from(["a", "b c"]), st.one_of(TEXTS, st.none(), st.just(0.5)))
ARGUMENTS = st.fixed_dictionaries({"text": TEXTS}, optional=VALUES).flatmap(
    lambda it: st.permutations(list(it.items()))
)
CALLS = st.lists(ARGUMENTS.map(lambda items: ("save", dict(items))), min_size=1, max_size=2)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, fixtures, tmp_path_factory):
    published = Published(request.param, fixtures, tmp_path_factory.mktemp("family"))
    with serving(published.model) as published.server:
        yield published


def says(family, text, tools=TOOLS, **options):
    family.text, options["extra_body"] = text, {"chat_template_kwargs": {"enable_thinking": True}}
    return family.server.both_ways("Hi", tools=tools, **{"max_tokens": 900, **options})


@settings(max_examples=60)
@given(calls=CALLS, cuts=st.lists(st.integers(0, 600), max_size=30), limit=st.integers(0, 600))
def test_any_arguments_come_back_as_they_were_or_as_no_call(family, calls, cuts, limit):
    calls = calls[:1] if "llama" in family.name else calls
    text, is_thinking = family.written(calls, TOOLS)
    shown = family.server.server.app._served.dialects[0].shown
    options = {"shown": shown, "markers": family.model.thought_markers, "is_thinking": is_thinking}
    pieces = [text[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), None])]
    thought, content, got, reason = parse(pieces, SCHEMAS, **options)
    assert parse([text], SCHEMAS, **options) == (thought, content, got, reason)
    # In a form with no escapes, a value that closes itself and opens another is written just as two would be.
    loose = loose_markup(calls)
    is_xml, is_gemma = "<function=" in shown, "<|tool_call>" in shown
    if (is_xml and re.search("</function>.*<function=", loose)) or (is_gemma and re.search(r'<\|"\|>[],}]', loose)):
        return
    assert {name for name, _ in got} == {"save"}
    if not (is_xml and "</function>" in loose):
        assert {name for name, _ in parse([text[:limit]], SCHEMAS, is_cut=True, **options)[2]} <= {"save"}
    if is_xml and "<parameter=" in loose and "</parameter>" in loose:
        return
    assert (thought, content) == ("", "")
    if reason == "calls":
        assert got == calls
    else:
        assert (got[:-1], type(got[-1][1]), reason) == (calls[: len(got) - 1], str, "length")
        assert (is_xml and "function" in loose) or (is_gemma and '<|"|>' in loose)


def loose_markup(calls):
    """Their text without the whole calls that it quotes."""
    return functools.reduce(lambda text, call: text.replace(repr(call)[1:-1], ""), QUOTED_CALLS, repr(calls))


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}], ids=["free", "forced"])
def test_a_quoted_call_is_part_of_the_file_that_is_written(family, options):
    quoted, _ = family.written([("erase", {"path": "/"})], TOOLS)
    arguments = {"text": f"See:\n{quoted.rpartition('</think>')[2].strip()}\nand so on", "path": "a"}
    text, _ = family.written([("save", arguments)], TOOLS)
    if options and ("[TOOL_CALLS]" in text or "gemma" in family.name):
        pytest.skip("a grammar's text cannot hold special tokens, and this script cannot spell them")
    assert says(family, text, **options) == ("", "", [("save", arguments)], "tool_calls")
    cut = len(family.model.encode(text.partition("so on")[0]))
    _, content, [(name, so_far)], reason = says(family, text, max_tokens=cut, **options)
    assert (content, name, "See:" in so_far, "and" in so_far, reason) == ("", "save", True, True, "length")


PYDANTIC = {
    "$ref": "#/$defs/all",
    "$defs": {
        "unit": {"enum": ["c", 7]},
        "all": {
            "type": "object",
            "properties": {
                "note": {"anyOf": [STRING, {"type": "null"}]},
                "none": {"type": ["string", "null"], "minLength": 5},
                "unit": {"$ref": "#/$defs/unit"},
                "version": {"type": "string", "minLength": 1, "maxLength": 9, "pattern": r"^\d+\.\d+$"},
                "day": {"type": "string", "format": "date"},
                "flag": {"type": "boolean"},
                "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            },
            "required": ["note", "unit", "version"],
            "additionalProperties": False,
        },
    },
}
BACKWARDS = {"count": -4, "flag": True, "day": "2026-02-28", "version": "3.10", "unit": "c", "none": None, "note": "7"}


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}], ids=["strict", "required"])
def test_a_forced_call_may_be_written_as_the_template_writes_it(family, options):
    tools = [tool("look", PYDANTIC, strict=True), TOOLS[1]]
    calls = [("look", BACKWARDS), ("erase", {"path": "a"})][: 1 if "llama" in family.name else 2]
    text, _ = family.written(calls, tools)
    assert says(family, text, tools, **options) == ("", "", calls, "tool_calls")
    for name, wrong in ("version", "3.x"), ("unit", "f"), ("day", "2026-02-30"):
        text, _ = family.written([("look", BACKWARDS | {name: wrong})], tools)
        _, _, got, _ = says(family, text, tools, max_tokens=250, **options)
        assert json.dumps(wrong) not in json.dumps(got)


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "format": "path"},
        {"type": "string", "pattern": "^(?!b)"},
        {"$ref": "other.json"},
    ],
    ids=str,
)
def test_a_tool_that_is_not_strict_runs_though_its_schema_cannot_be_enforced(family, odd):
    loose = tool("save", {"type": "object", "properties": {"path": STRING, "odd": odd}})
    text, _ = family.written([("save", {"path": "a"})], TOOLS)
    wanted = "", "", [("save", {"path": "a"})], "tool_calls"
    assert says(family, text, [loose], tool_choice="required") == wanted
    assert says(family, text, [loose, tool("erase", SCHEMAS["erase"], strict=True)]) == wanted


def test_a_thought_has_its_familys_markers_and_a_stop_string_spares_it(family):
    start, end = next(
        (each for each in [("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")] if each[1] in family.template),
        ("<think>", "</think>"),
    )
    is_open = family.written([("erase", {})], TOOLS)[1]
    assert says(family, f"{'' if is_open else start}\nA. B.\n{end}Yes. No.", stop=".") == ("A. B.", "Yes", [], "stop")


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}], ids=["free", "forced"])
def test_a_call_ends_an_open_thought(family, options):
    text, is_open = family.written([("erase", {"path": "a"})], TOOLS)
    if not is_open:
        pytest.skip("this template opens no thought")
    call = text.rpartition("</think>")[2].lstrip()
    thought = f"Not {call.strip()} yet."
    assert says(family, f"{thought}\n{call}", **options) == (thought, "", [("erase", {"path": "a"})], "tool_calls")


def test_another_servers_chat_goes_through_the_template(family):
    calls = [
        {"id": f"call_{each}", "function": {"name": "erase", "arguments": f'{{"path": "P{each}"}}'}} for each in "12"
    ]
    chat = [
        {"role": "system", "content": "S1"},
        {"role": "developer", "content": "S2"},
        user("U1"),
        user("U2"),
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "R1"},
        {"role": "tool", "tool_call_id": "call_2", "content": None},
    ]
    later = [{"role": "developer", "content": "S3"}, user("U3"), {"role": "assistant", "content": "A1"}]
    later += [{"role": "system", "content": "S4"}, user("U4")]
    family.text = "Hi"
    for count, words in (0, "S1 S2 U1 U2 P1 P2 R1"), (1, "S3"), (5, "S1 S2 U1 U2 R1 S3 U3 A1 S4 U4"):
        family.server.chat(chat + later[:count], tools=TOOLS)
        assert [each for each in words.split() if family.prompts[-1].count(each) != 1] == []
    without, with_late = family.prompts[-3:-1]
    assert with_late.startswith(without[: without.index("R1") + 2])
    assert ("Hm" in without) == any(each in family.template for each in ("reasoning_content", "[THINK]"))


def test_a_last_message_from_the_assistant_is_continued(family):
    family.text = " blue"
    assert family.server.both_ways([user("Hi"), {"role": "assistant", "content": "It is"}]) == ("", " blue", [], "stop")
    assert family.prompts[-1].endswith("It is")
