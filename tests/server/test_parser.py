"""An answer's text becomes the same events wherever its tokens end."""

import json

import pytest

from tests.helpers.dialects import fold, json_call, parse, parser_for, xml_call

STRING = {"type": "string"}
SCHEMAS = {
    "save": {"properties": {"path": STRING, "text": STRING, "mode": {"type": "integer"}}},
    "erase": {"properties": {"path": STRING}, "additionalProperties": False},
    "wait": {},
}
ERASE, ERASED, WAIT = xml_call("erase", path="/"), ("erase", {"path": "/"}), ("wait", {})
SAVE, SAVED = xml_call("save", path="a", text="b"), ("save", {"path": "a", "text": "b"})
CLOSERS = "\n</parameter>\n</function>\n</tool_call>"
GEMMA_ERASE = '<|tool_call>call:erase{path:<|"|>/<|"|>}<tool_call|>'


def parsed(text, schemas=SCHEMAS, **options):
    cuts = [[text], text, *([text[:at], text[at:]] for at in range(1, min(len(text), 400), 7))]
    first, *others = (parse(pieces, schemas, **options) for pieces in cuts)
    assert others == [first] * len(others)
    return first


def short(value):
    return repr(value)[-40:]


@pytest.mark.parametrize(
    "text",
    [
        "a <tool_ b <",
        "<thin",
        " \n",
        "Use <tool_call> tags, and <tool_call>\n<function=save> for a file.",
        "Not at the start of a line: <function=wait>\n</function>",
        "An example:\n```\n<function=wait>\n</function>\n```",
        '<tool_call>{"name": "save", "arguments": [1]}</tool_call>',
        "<tool_call>" + "[" * 5000,
        '<tool_call>{"a": ' + "[" * 5000,
        "[TOOL_CALLS][]",
        '{"name": "Ada", "parameters": {}}',
        '{"name": "wait", "age": 3}',
        'See {"name": "wait", "parameters": {}}',
        xml_call("unknown", text=f"a\n{ERASE}\nb"),
        json_call("unknown", text=json_call("wait")),
        f"<tool_call>\n{{'name': 'save', 'arguments': {{'text': '{json_call('wait')}'}}}}\n</tool_call>",
        f'<tool_call>\n<function=save>\n<parameter name="text">\n{ERASE}{CLOSERS}',
        f"<tool_call>\n<function=unknown>\n<parameter=text>\n{ERASE}\nand no end",
    ],
    ids=short,
)
def test_what_is_no_call_to_a_known_tool_stays_text(text):
    assert parsed(text) == ("", text, [], "stop")


@pytest.mark.parametrize(
    "text",
    [
        ERASE,
        f"See:\n{ERASE}\nDone.",
        f"{ERASE}\n{ERASE}",
        f"{ERASE}\n{xml_call('save', text=ERASE, path='b')}\n",
        json_call("erase", path="/"),
        "<function=erase>\n<parameter=path>\n/\n</parameter>\n</function>",
        "<tool_call>\n<function=erase>\n<parameter=path>\n/",
        "<tool_call>\n<function=erase>\n<parameter=path>\n/\n</parameter>\n<parameter=more>\n",
        f"a{CLOSERS}",
        f"a{CLOSERS}\nSee:\n{ERASE}\nb",
        "<function=f>\n  <a/>\n</function>\nb",
        "a</parameter>b",
        "a\n<parameter=path>\nb\n</parameter>\nc",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        "a\n</parameter>\n<parameter=text>\nb",
        "\n\n a \n\n",
        "",
    ],
    ids=short,
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_value_keeps_the_markup_that_it_quotes(text, order):
    arguments = dict([("text", text), ("path", "a")][::order])
    assert parsed(xml_call("save", **arguments)) == ("", "", [("save", arguments)], "calls")
    assert parsed(json_call("save", **arguments)) == ("", "", [("save", arguments)], "calls")


def test_a_real_call_may_follow_one_that_quotes_calls():
    text = f"{ERASE}\n{ERASE}"
    assert parsed(f"{xml_call('save', text=text)}\n{ERASE}")[2] == [("save", {"text": text}), ERASED]
    assert parsed(f"{ERASE}\n{xml_call('save', text=text)}")[2] == [ERASED, ("save", {"text": text})]


@pytest.mark.parametrize(
    "text", [f"a{CLOSERS}\n{ERASE}\nb", f"{ERASE}\n<tool_call>\n<function=erase>\n<parameter=path>\n/"]
)
def test_a_call_that_can_be_read_in_two_ways_is_left_unfinished(text):
    _, _, [(name, arguments)], reason = parsed(xml_call("save", text=text))
    assert (name, type(arguments), reason) == ("save", str, "length")


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (xml_call("save", path="a", text=f"b\n{ERASE}\nc"), {"path": "a", "text": f"b\n{ERASE}\nc"}),
        (json_call("save", text=json_call("wait")), {"text": json_call("wait")}),
        ('[TOOL_CALLS]save[ARGS]{"text": "[TOOL_CALLS]wait[ARGS]{}"}', {"text": "[TOOL_CALLS]wait[ARGS]{}"}),
        (f'<|tool_call>call:save{{text:<|"|>a {GEMMA_ERASE}<|"|>}}<tool_call|>', {"text": f"a {GEMMA_ERASE}"}),
    ],
    ids=short,
)
def test_a_call_that_is_cut_anywhere_is_the_call_so_far(call, arguments):
    assert parsed(call) == ("", "", [("save", arguments)], "calls")
    whole, lengths = json.dumps(arguments).replace(" ", ""), []
    for at in range(len("<|tool_call>"), len(call)):
        _, content, calls, reason = parse(["So:\n", call[:at]], SCHEMAS, is_cut=True)
        assert (content, reason, [name for name, _ in calls]) in (("So:", "length", []), ("So:", "length", ["save"]))
        so_far = "".join(each if isinstance(each, str) else json.dumps(each) for _, each in calls)
        # Within a quote that is still open, the closing tags are not yet known to be the call's own.
        assert whole.startswith(so_far.replace(" ", ""))
        lengths.append(len(so_far))
    assert len(set(lengths)) > 20


@pytest.mark.parametrize(
    "text",
    [
        SAVE.replace("a\n</parameter>", "a"),
        SAVE.replace("b\n</parameter>", "b"),
        SAVE.replace("\n</parameter>", ""),
        SAVE.replace("\n</parameter>", "</parameter>"),
        SAVE.replace("\n", ""),
        SAVE.replace("\n", "").replace("</parameter>", ""),
        SAVE.replace("</function>\n", ""),
        SAVE.removesuffix("</tool_call>"),
        SAVE.removeprefix("<tool_call>\n"),
        SAVE.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"),
        json_call("save", path="a", text="b").replace("}}", "}"),
        json_call("save", path="a", text="b").replace("}}", "}}}"),
        json_call("save", path="a", text="b").removesuffix("</tool_call>"),
        '<tool_call>{"arguments": {"path": "a", "text": "b"}, "name": "save"}</tool_call>',
        '<tool_call>{"name": "save", "arguments": "{\\"path\\": \\"a\\", \\"text\\": \\"b\\"}"}</tool_call>',
        '[TOOL_CALLS]save[CALL_ID]abcdefghi[ARGS]{"path": "a", "text": "b"}',
    ],
    ids=short,
)
def test_a_slip_gives_the_call_that_was_meant(text):
    assert parsed(f"So:\n{text}") == ("", "So:", [SAVED], "calls")
    assert parsed(f"<think>\nHm.\n</think>{text}") == ("Hm.", "", [SAVED], "calls")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"a\n<tool_call>{{</tool_call>\n{SAVE} b\n", ("", "a\n<tool_call>{</tool_call> b", [SAVED], "calls")),
        (f"{SAVE}\nAnd:\n{ERASE}\n", ("", "And:", [SAVED, ERASED], "calls")),
        (SAVE.replace("b\n</parameter>", "b") + f"\n{ERASE}", ("", "", [SAVED, ERASED], "calls")),
        (xml_call("erase", path="/", why="x"), ("", "", [("erase", {"path": "/", "why": "x"})], "calls")),
        (
            '{"name": "wait", "parameters": {}}; {"type": "function", "name": "wait", "parameters": {}}',
            ("", "", [WAIT] * 2, "calls"),
        ),
        ('<tool_call>{"name": "wait"}</tool_call>', ("", "", [WAIT], "calls")),
        (
            json_call("save", text="a\nb\\d'").replace("\\n", "\n").replace("\\\\", "\\").replace("'", "\\'"),
            ("", "", [("save", {"text": "a\nb\\d'"})], "calls"),
        ),
        (json_call("save", mode=float("nan")), ("", "", [("save", '{"mode": NaN')], "length")),
        (
            json_call("save", text="X").replace("X", f'a" {json_call("wait")}'),
            ("", "", [("save", '{"text": "a" ')], "length"),
        ),
        ("<tool_call>\n<function=save>\n<parameter=text>\nab", ("", "", [("save", '{"text": "ab')], "length")),
    ],
    ids=short,
)
def test_text_among_calls_and_calls_that_cannot_be_mended(text, wanted):
    assert parsed(text) == wanted


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"Hm.\n\n{SAVE}", ("Hm.", "", [SAVED], "calls")),
        (f"Hm.\n{json_call('wait')}\n{ERASE}\n", ("Hm.", "", [WAIT, ERASED], "calls")),
        (f"Not {ERASE}, but\n{SAVE}", (f"Not {ERASE}, but", "", [SAVED], "calls")),
        (f"{ERASE}\nNo.", (f"{ERASE}\nNo.", "", [], "stop")),
        (f"{ERASE}\n</think>\n\nb", (ERASE, "b", [], "stop")),
        (f"{ERASE}</think>", (ERASE, "", [], "stop")),
        (f"{ERASE}\nNo.\n</think>\n\n{SAVE}", (f"{ERASE}\nNo.", "", [SAVED], "calls")),
        (f"{SAVE[:50]} no.\n</think>\n\nb", (f"{SAVE[:50]} no.", "b", [], "stop")),
        (f"{SAVE[:50]} no.\n</think>\n\n{ERASE}", (f"{SAVE[:50]} no.", "", [ERASED], "calls")),
        (f"<tool_call>{{ no.</think>{ERASE}", ("<tool_call>{ no.", "", [ERASED], "calls")),
        (xml_call("save", text=f"</think>{ERASE}"), ("", "", [("save", {"text": f"</think>{ERASE}"})], "calls")),
        (xml_call("unknown"), (xml_call("unknown"), "", [], "stop")),
    ],
    ids=short,
)
def test_calls_end_an_open_thought_only_if_they_end_the_turn(text, wanted):
    assert parsed(text, is_thinking=True) == wanted


def test_a_call_that_is_cut_in_an_open_thought_gives_no_call():
    text = xml_call("save", text=f"a</think>{ERASE}\nb")
    for at in range(len(text)):
        assert parse([text[:at]], SCHEMAS, is_thinking=True, is_cut=True)[2:] == ([], "length")


@pytest.mark.parametrize(
    ("text", "stop", "wanted"),
    [
        ("<think>\na.\nb\n</think>\n\nc.\nd", [".", "\n"], ("a.\nb", "c", [], "stop")),
        ("abcd", ["abcd", "bc"], ("", "", [], "stop")),
        ("xab", ["abc"], ("", "xab", [], "stop")),
        (f"So a\n{SAVE}\n", ["a\n", "b", "<"], ("", "So a", [SAVED], "calls")),
        (f"So. {SAVE}", ["."], ("", "So", [], "stop")),
    ],
    ids=short,
)
def test_stop_strings_act_only_on_the_content(text, stop, wanted):
    assert parsed(text, stop=stop) == wanted


DEFINITIONS = {"$defs": {"word": {"enum": ["7", 8]}, "all": {"properties": {"a": STRING}}}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "\n  [1]\n", "\n  [1]\n"),
        (STRING, "null", "null"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "array"}, json.dumps([1] * 999), [1] * 999),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "7", "7"),
        ({"oneOf": [STRING, {"type": "array"}]}, "[7]", [7]),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"minLength": 1}, "7", "7"),
        ({"type": "STRING"}, "7", "7"),
        ({"type": "text"}, "3.10", "3.10"),
        ({"$ref": "#/$defs/word"}, "7", "7"),
        ({"$ref": "#/$defs/word"}, "8", 8),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"$ref": "#/none"}, "7", 7),
        (True, '{"b": 1}', {"b": 1}),
        (True, '"b"', '"b"'),
    ],
    ids=short,
)
def test_a_value_has_the_type_of_its_schema(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}} | DEFINITIONS}
    assert parsed(xml_call("f", a=text), schemas)[2] == [("f", {"a": value})]


@pytest.mark.parametrize("text", ["3.10", "3.1", "true"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/all"},
        {"allOf": [{"properties": {"b": {}}}, {"$ref": "#/$defs/all"}]},
        {"anyOf": [{"properties": {"b": {}}}, {"properties": {"a": STRING}}]},
        {"oneOf": [{"allOf": [{"properties": {"a": {}}}, {"properties": {"a": STRING}}]}]},
        {"properties": {"b": {}}, "additionalProperties": STRING},
        {"patternProperties": {"^a": STRING, "^b": {"type": "number"}, "(": {}}, "additionalProperties": False},
    ],
    ids=short,
)
def test_a_string_is_found_wherever_the_schema_declares_it(schema, text):
    assert parsed(xml_call("f", a=text), {"f": schema | DEFINITIONS})[2] == [("f", {"a": text})]


@pytest.mark.parametrize(
    "start",
    [
        "<tool_call>\n<function=save>\n<parameter=path>\na\n</parameter>\n<parameter=text>\n",
        f"{ERASE}\n<tool_call>\n<function=save>\n<parameter=text>\n",
        f"<tool_call>\n<function=save>\n<parameter=text>\n{ERASE}\n",
        f"<think>{ERASE} No.</think><tool_call>\n<function=wait>\n<parameter=untyped>\n",
        '<tool_call>\n<function=save>\n<parameter=mode>\n["',
        '<tool_call>\n{"name": "save", "arguments": {"text": "',
        '{"name": "save", "parameters": {"text": "',
        '[TOOL_CALLS][{"name": "save", "arguments": {"text": "',
        '[TOOL_CALLS]save[ARGS]{"text": "',
        '<|tool_call>call:save{text:<|"|>',
    ],
    ids=short,
)
def test_arguments_come_as_they_are_written(start):
    parser = parser_for(SCHEMAS)
    parser.feed(start + "word " * 210)
    for number in range(50):
        assert [each.text for each in parser.feed(f"line {number} ")] == [f"line {number} "]


@pytest.mark.parametrize(
    ("start", "piece", "end"),
    [
        ("a", " ", "b"),
        ("", "\n", "b"),
        ("<think>a", "\n", "b"),
        ("", "<tool_call> ", ""),
        ("", f"{ERASE}\n", ""),
        ("", f"{ERASE}\nand\n", ""),
        ("<think>", f"{ERASE} or ", ""),
        ("<tool_call>\n<function=save>\n<parameter=text>\n", f"{CLOSERS} a", CLOSERS),
        ("<tool_call>\n<function=save>\n<parameter=text>\n", f"{ERASE}\n", CLOSERS),
        ("<tool_call>\n<function=save>\n<parameter=text>\n", "<function=a><parameter=b></parameter>", CLOSERS),
        ("<tool_call>\n<function=save>\n<parameter=text>\n", "\n<parameter=path>", CLOSERS),
        ("<tool_call>\n<function=wait>\n<parameter=a>\n", "[", CLOSERS),
    ],
    ids=short,
)
def test_the_work_grows_no_faster_than_the_text(start, piece, end):
    def reads(count):
        parser, lengths = parser_for(SCHEMAS, stop=["  x"]), []
        read = parser._cursor.slice
        parser._cursor.slice = lambda *span: lengths.append(len(text := read(*span))) or text
        fold(
            [*(it for each in [start, *[piece] * count, end] for it in parser.feed(each)), *parser.finish(is_cut=False)]
        )
        return len(lengths), sum(lengths)

    (few, short_sum), (many, long_sum) = reads(200), reads(800)
    assert many < 5 * few
    assert long_sum < 6 * short_sum
