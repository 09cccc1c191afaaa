"""A thought has its family's markers, and what is meant for the answer leaves it alone."""

import pytest

from tests.helpers.answers import text_of
from tests.helpers.scripted import THOUGHTS, TURNS, script, spelled, text_model
from tests.helpers.vocabularies import CHATML, added, byte_level, user

pytest.importorskip("llguidance")

MARKERS = [
    ("<think>", "</think>", THOUGHTS),
    ("[THINK]", "[/THINK]", (added("[THINK]"), added("[/THINK]"))),
    ("<seed:think>", "</seed:think>", (added("<seed:think>", special=False),)),
    ("<|channel>thought", "<channel|>", (added("<|channel>"), added("<channel|>"))),
]


def thinker(folder, start, end, tokens, text):
    """Its template opens a thought if `opens` is set, and otherwise leaves that to the model."""
    template = CHATML + f"{{% if opens %}}{start}\n{{% endif %}}{{# {end} #}}"
    return script(text_model(folder, byte_level(*TURNS, *tokens), template), lambda _: text)


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize(("start", "end", "tokens"), MARKERS)
def test_a_schema_and_stop_strings_apply_after_each_familys_thought(start, end, tokens, opens, tmp_path):
    thought = f"{'' if opens else start}\nNo, 1.\n{end}\n\n"
    model, options = thinker(tmp_path, start, end, tokens, thought + "[2, 1]\n!"), {"opens": opens}

    def written(**more):
        return spelled(model, [each.id for each in model.generate([user("Hi")], template_options=options, **more)])

    assert model.thought_markers == (start, end)
    assert model.is_thinking(model.encode([user("Hi")], template_options=options)) == opens
    assert written(json_schema={"type": "array"}) == thought + "[2, 1]"
    assert written(stop=[",", "\n"]) == thought + "[2"


def test_a_stop_string_acts_on_a_thought_if_it_ends_one_or_the_prompt_is_no_chat(tmp_path):
    model = thinker(tmp_path, *MARKERS[0], "<think>a, b</think>c")
    assert text_of(model.generate([user("Hi")], stop="</think>")) == "<think>a, b"
    assert text_of(model.generate("Hi", stop=",")) == "<think>a"


@pytest.mark.parametrize(
    ("text", "reason"), [("So: go(1)", "stop"), ("go(go(1)", "stop"), ("go(1) or not", "length"), ("go(x)", "length")]
)
def test_an_open_thought_may_end_only_on_its_own_grammar(text, reason, tmp_path):
    model, grammar = thinker(tmp_path, *MARKERS[0], text), 'start: "go(" /[0-9]/ ")"'
    options = {"grammar": grammar, "thought_grammar": grammar, "template_options": {"opens": True}, "max_tokens": 20}
    answer = model.generate([user("Hi")], **options)
    assert (text_of(answer)[: len(text)], answer.finish_reason) == (text, reason)
