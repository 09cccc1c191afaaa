"""An answer follows its JSON schema or grammar, after any thinking."""

import json
import re

import pytest

from nvfp4._tools.cli import main
from nvfp4.llm import Model
from nvfp4.llm._drafts.lookup import MatchFinder
from nvfp4.llm._text import grammar as _grammar

from tests.helpers.answers import text_of
from tests.helpers.scripted import THOUGHTS, TURNS, script, text_model
from tests.helpers.vocabularies import CHATML, byte_level, sentencepiece, user

pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {"sky": {"enum": ["blue", "é🙂", "</s>"]}, "count": {"type": "integer", "minimum": 3, "maximum": 12}},
    "required": ["sky", "count"],
    "additionalProperties": False,
}
GOOD = '{"sky": "blue", "count": 12}'
# It opens a thought, closes an empty one, or leaves that to the model.
THINKING = CHATML + "{% if think %}<think>\n{% elif think is false %}<think>\n\n</think>\n\n{% endif %}"


def assert_follows(text):
    value = json.loads(text)
    assert list(value) == ["sky", "count"]
    assert value["sky"] in SCHEMA["properties"]["sky"]["enum"]
    assert value["count"] in range(3, 13)


# The model has more ids than its tokenizer. With 384, the mask has no spare bit.
@pytest.mark.parametrize(("spec", "vocabulary"), [(byte_level, 384), (byte_level, 1001), (sentencepiece, 400)])
def test_random_weights_write_what_the_schema_allows(spec, vocabulary, device, tmp_path):
    model = text_model(tmp_path, spec(), vocabulary=vocabulary, device=device, eos="</s>")
    free = model.generate("the sky", max_tokens=9, stop_ids=())
    answers = [model.generate("the sky", json_schema=SCHEMA, temperature=1, seed=seed) for seed in range(12)]
    texts = list(map(text_of, answers))
    for text in texts:
        assert_follows(text)
    assert len(set(texts)) > 6
    assert {answer.finish_reason for answer in answers} == {"stop"}
    assert len(list(free)) == 9


def test_a_special_token_is_no_part_of_a_value(tmp_path):
    model = text_model(tmp_path)
    answer = model.generate("Hi", json_schema={"const": "</s>"}, logit_bias=dict.fromkeys(model.encode("</s>"), 100))
    assert json.loads(text_of(answer)) == "</s>"


def test_the_model_may_have_fewer_ids_than_its_tokenizer(tmp_path):
    model = text_model(tmp_path, vocabulary=260)
    assert_follows(text_of(model.generate([5], json_schema=SCHEMA, temperature=1, seed=0)))


def test_a_stop_id_comes_only_where_the_value_is_whole(tmp_path):
    model = text_model(tmp_path)
    eager = dict.fromkeys(model.stop_ids, 100)
    assert int(text_of(model.generate("Hi", json_schema={"type": "integer", "minimum": 100}, logit_bias=eager))) >= 100
    assert re.fullmatch(r"\s*ab{3}", text_of(model.generate("Hi", grammar="start: /ab{3,}/", logit_bias=eager)))


@pytest.mark.parametrize("letter", ['"', "s", ":"])
def test_an_ordinary_token_among_the_stop_ids_does_not_cut_the_value(letter, device, tmp_path):
    model = text_model(tmp_path, device=device)
    answer = model.generate("Hi", json_schema=SCHEMA, stop_ids=model.encode(letter), max_tokens=500)
    assert_follows(text_of(answer))
    assert answer.finish_reason == "stop"


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"properties": {f"p{at}": {"type": "integer"} for at in range(510)}}, '{"p1": 1, "p509": 2}'),
        ({"items": {"anyOf": [{"properties": {"k": {"const": at}}} for at in range(2048)]}}, '[{"k": 2047}]'),
        ({"items": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}, "[-1000000000000000000]"),
        ({"items": {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}}, "[1.5]"),
        ({"type": "string", "maxLength": 2**63 - 1}, '"a"'),
        ({"const": {"maxItems": 2**40}}, '{"maxItems": 1099511627776}'),
    ],
    ids=["properties", "alternatives", "int64", "float64", "length", "data"],
)
def test_a_wide_schema_is_followed_to_its_end(schema, text, tmp_path):
    model = script(text_model(tmp_path), lambda _: text)
    assert json.loads(text_of(model.generate("Hi", json_schema=schema))) == json.loads(text)


def test_a_long_string_of_bounded_length_outlasts_the_lexers_limit(tmp_path, monkeypatch):
    monkeypatch.setitem(_grammar._PARSER_LIMITS, "max_lexer_states", 2000)
    text = json.dumps("q" * 600)
    model = script(text_model(tmp_path), lambda _: text)
    answers = [model.generate("Hi", json_schema={"type": "string", "maxLength": 10_000}) for _ in range(2)]
    assert list(map(text_of, answers)) == [text] * 2


@pytest.mark.parametrize("drafts", [1, 4])
def test_drafts_change_nothing_under_a_schema(drafts, device, tmp_path):
    """The model has one layer and random weights, but lookup guesses what the schema forces it to repeat."""
    schema = {"type": "array", "items": SCHEMA, "minItems": 5, "maxItems": 5}
    text_model(tmp_path)
    model, plain = (Model(tmp_path, device=device, drafts=count) for count in (drafts, 0))
    options = {"temperature": 30, "json_schema": schema}
    answers, others = ([each.generate("Hi", seed=seed, **options) for seed in range(3)] for each in (model, plain))
    for answer, other in zip(answers, others, strict=True):
        text = text_of(answer)
        assert (text, len(json.loads(text)), answer.finish_reason) == (text_of(other), 5, "stop")
        assert answer.steps < 0.9 * other.steps


def test_an_answer_has_no_drafts_if_its_grammar_cannot_take_tokens_back(tmp_path):
    text_model(tmp_path)
    model, start = Model(tmp_path, drafts=3), 'start: "xyxyxyxyxyxyxyxy" end\nend'
    for attribute, has_drafts in ("", True), ("[max_tokens=1]", False):
        answer = model.generate("Hi", grammar=f"{start}{attribute}: /z/")
        tokens = list(answer)
        assert (text_of(tokens).strip(), answer.steps < len(tokens)) == ("xy" * 8 + "z", has_drafts)


def test_a_draft_after_which_no_mask_can_be_made_fails_only_an_answer_that_takes_it(tmp_path, monkeypatch):
    model = text_model(tmp_path)
    [a], [b], fill = model.encode("a"), model.encode("b"), _grammar.Constraint._fill

    def fail_after_b(self):
        return 1 / 0 if b in self._consumed else fill(self)

    monkeypatch.setattr(_grammar.Constraint, "_fill", fail_after_b)
    monkeypatch.setattr(MatchFinder, "drafts", lambda *_: [b, b])
    model = Model(tmp_path, drafts=2)
    assert text_of(model.generate("Hi", grammar="start: /a[ab]{5}/", logit_bias={a: 100})) == "aaaaaa"
    with pytest.raises(ZeroDivisionError):
        list(model.generate("Hi", grammar="start: /a[ab]{5}/", logit_bias={a: 50, b: 100}))


def test_whitespace_cannot_go_on_for_ever(tmp_path):
    model = text_model(tmp_path)
    answer = model.generate("Hi", json_schema=SCHEMA, logit_bias={model.encode(" ")[0]: 100}, max_tokens=500)
    assert_follows(text_of(answer))
    assert answer.finish_reason == "stop"


@pytest.mark.parametrize(
    ("tokens", "think", "thought"),
    [
        (THOUGHTS, True, "Not JSON.\n</think>\n\n"),
        ((), True, "A marker of several tokens.\n</think>\n\n"),
        (THOUGHTS, None, "<think>\nIts own idea.\n</think>\n\n"),
        (THOUGHTS, None, ""),
    ],
)
def test_the_schema_applies_after_the_thought(tokens, think, thought, tmp_path):
    model, replies = text_model(tmp_path, byte_level(*TURNS, *tokens), THINKING), [GOOD, GOOD.replace("12", "1x")]
    script(model, lambda _: thought + replies.pop(0))
    options = {"json_schema": SCHEMA, "template_options": {"think": think}}
    assert model.is_thinking(model.encode([user("Hi")], template_options={"think": think})) == bool(think)
    assert text_of(model.generate([user("Hi")], **options)) == thought + GOOD
    assert text_of(model.generate([user("Hi")], **options)) == thought + GOOD.replace("12", "10")


@pytest.mark.parametrize(("template", "options"), [(THINKING, {"think": False}), (CHATML, None)])
def test_no_thought_starts_where_the_template_has_none(template, options, tmp_path):
    model = text_model(tmp_path, byte_level(*TURNS, *THOUGHTS), template)
    eager = dict.fromkeys(model.encode("<think>"), 100)
    assert_follows(
        text_of(model.generate([user("Hi")], json_schema=SCHEMA, template_options=options, logit_bias=eager))
    )


def test_a_thought_does_not_end_the_answer(tmp_path):
    model = script(text_model(tmp_path, byte_level(*TURNS, *THOUGHTS), THINKING), lambda _: "So")
    answer = model.generate([user("Hi")], json_schema=SCHEMA, template_options={"think": True}, max_tokens=5)
    assert (len(list(answer)), answer.finish_reason) == (5, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"json_schema": {"const": {1}}}, "may hold only"),
        ({"json_schema": {"type": "strin"}}, "Invalid type: strin"),
        ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"const": "a" * 2**18}}, "the limit is 262,144"),
        ({"json_schema": {"items": {"properties": dict.fromkeys(map(str, range(2049)), True)}}}, "limit is 2,048"),
        ({"grammar": 'start: "a"', "thought_grammar": "start: missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 5}, "grammar must be a string"),
        ({"grammar": 'start: "a"', "json_schema": {}}, "not both"),
    ],
)
def test_a_bad_schema_is_refused_at_the_call(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        text_model(tmp_path).generate("Hi", **options)


def test_references_as_deep_as_the_limit_allows_do_not_overflow_the_stack(tmp_path):
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(7000)} | {"7000": {"const": 7}}
    answer = text_model(tmp_path).generate("Hi", json_schema={"$defs": chain, "$ref": "#/$defs/0"})
    assert json.loads(text_of(answer)) == 7


def test_a_schema_that_is_too_complex_to_follow_fails_alone(tmp_path):
    model = text_model(tmp_path)
    other = model.generate("Hi", json_schema=SCHEMA)
    with pytest.raises(ValueError, match="the JSON schema or grammar"):
        list(model.generate("Hi", json_schema={"type": "string", "pattern": "^" + "a?" * 5000}))
    assert_follows(text_of(other))


def test_a_trained_model_thinks_and_then_follows_the_schema(fixtures, device):
    answer = Model(fixtures / "models" / "qwen3.5", device=device).generate(
        [user("Write close.")], json_schema=SCHEMA, temperature=0, max_tokens=400
    )
    thought, text = text_of(answer).split("</think>")
    assert "close" in thought
    assert_follows(text)


def test_the_command_takes_a_schema(tmp_path, capsys):
    text_model(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    assert main(["generate", str(tmp_path), "Hi", "--device=cpu", f"--json-schema={tmp_path}/schema.json"]) == 0
    assert_follows(capsys.readouterr().out)


@pytest.mark.parametrize("spec", [byte_level, sentencepiece])
def test_the_bytes_of_tokens_spell_the_text(spec, tmp_path):
    model = text_model(tmp_path, spec(), eos="</s>")
    spelled = b"".join(map(model.token_bytes, model.encode("the sky é🙂</s>")))
    assert spelled.decode() == "<s> " * (spec is sentencepiece) + "the sky é🙂</s>"
    assert model.token_bytes(399) == b""
    with pytest.raises(ValueError, match="vocabulary of 400"):
        model.token_bytes(400)
