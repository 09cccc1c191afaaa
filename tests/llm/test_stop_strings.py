"""An answer's text ends before the first stop string, however its tokens fall."""

import itertools
import sys

import numpy as np
import pytest

from nvfp4.llm import Model
from nvfp4.llm._sampling import Choice
from nvfp4.llm._text import writer as _writer

from tests.helpers.answers import text_of
from tests.helpers.models import Toy, with_logits
from tests.helpers.vocabularies import byte_level, sentencepiece, tokens_of, write

PARTS = "a", "a", "b", " ", " the", " sky", "é", "è", "🙂", "🙃", "</s>"


def choices(ids):
    return (Choice(each, -1.0) for each in ids)


@pytest.mark.parametrize("spec", [byte_level, sentencepiece])
def test_any_answer_ends_before_its_first_match(spec, tmp_path, rng):
    text, seen = write(tmp_path, spec()), set()
    prompt = text.encode("Hi", 99)
    for _ in range(1500):
        ids = text.encode("".join(rng.choice(PARTS, 10)), 99)
        ids = ids[: rng.integers(1, len(ids) + 1)]  # which may be within a character
        plain = list(tokens_of(text, prompt, choices(ids)))
        whole = text_of(plain)
        spans = ((rng.integers(len(whole) + 1), rng.integers(1, 6)) for _ in range(rng.integers(1, 4)))
        stop = [whole[at : at + count] + rng.choice(["", "", "a", "🙃"]) or "b" for at, count in spans]

        texts = list(itertools.accumulate(token.text for token in plain))
        matched = next((each for each in texts if any(it in each for it in stop)), None)
        wanted = whole if matched is None else whole[: min(matched.find(it) for it in stop if it in matched)]
        writer, tokens, taken = text.writer(prompt, stop), [], 0
        while taken < len(ids) and not writer.has_stopped:
            writer.write(Choice(ids[taken], -1.0), tokens.append)
            taken += 1
            # It holds no more than the start of a stop string, and the token in which that starts.
            assert len(texts[taken - 1]) - len(text_of(tokens)) <= max(map(len, stop)) + 2 * len(" the")
        given_early = len(tokens)
        writer.finish(tokens.append)

        assert (text_of(tokens), writer.has_stopped) == (wanted, matched is not None), (whole, stop)
        assert taken == (len(ids) if matched is None else texts.index(matched) + 1)
        assert tokens == plain if matched is None else tokens[:-1] == plain[: len(tokens)][:-1]
        seen.add((writer.has_stopped, taken == len(ids), given_early < len(tokens)))
    assert seen >= {(True, False, False), (True, True, False), (False, True, True), (False, True, False)}


@pytest.mark.parametrize(
    ("answer", "stop", "wanted"),
    [
        ("a🙂b", ["🙂"], ["a"]),
        ("a🙃b", ["🙂"], ["a", "", "", "", "🙃", "b"]),
        ("aaab", ["aab"], ["a"]),
        ("abcd", ["abcd", "bc"], ["a"]),
        ("a sky", ["y", "sky"], ["a", " "]),
        ("a sky", ["k"], ["a", " s"]),
        ("xa</s>b", ["ab"], ["x"]),
        ("xab", ["abc"], ["x", "a", "b"]),
    ],
)
def test_no_token_of_a_match_is_given(answer, stop, wanted, tmp_path):
    text = write(tmp_path, byte_level())
    assert [token.text for token in tokens_of(text, [], choices(text.encode(answer, 99)), stop)] == wanted


@pytest.mark.parametrize("answer", ["a" * 5000, "a" + "</s>" * 5000], ids=["near misses", "no text"])
def test_the_work_for_a_token_is_bounded(answer, tmp_path):
    text, lines = write(tmp_path, byte_level()), []
    writer, ids = text.writer([], ["a" * 1000 + str(at) for at in range(8)]), text.encode(answer, 9999)

    def count(frame, event, _):
        lines[-1] += event == "line"
        return count if frame.f_code.co_filename == _writer.__file__ else None

    tokens, before = [], sys.gettrace()
    for choice in choices(ids):
        lines.append(0)
        sys.settrace(count)
        writer.write(choice, tokens.append)
        sys.settrace(before)
    writer.finish(tokens.append)
    assert len(tokens) == len(ids)
    assert 0 < max(lines) < 100


def test_the_finish_reason_says_whether_one_matched(device, tmp_path):
    spec = byte_level()
    with_logits(np.eye(400, dtype=np.float32)[spec["model"]["vocab"]["Ġis"]], tmp_path, "cpu", stop_strings=["s i"])
    write(tmp_path, spec)
    model = Model(tmp_path, device=device)
    for stop, wanted in (
        (None, (" i", "stop")),
        (" ", ("", "stop")),
        ("s is is", (" i", "stop")),
        ([" is is is is"], (" is is is", "length")),
        ((), (" is is is", "length")),
    ):
        answer = model.generate("Hi", max_tokens=3, stop=stop)
        assert (text_of(answer), answer.finish_reason) == wanted


def test_stop_strings_need_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="stop strings need a tokenizer"):
        Model(Toy().save(tmp_path), device="cpu").generate([1], stop="a")
