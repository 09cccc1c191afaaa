"""Text through a model: what it reads, where it stops, and how its answer streams."""

import itertools
import json
import sys

import numpy as np
import pytest

from nvfp4.llm import Model
from nvfp4.llm._sampling import Choice
from nvfp4.llm._text.tokenizer import Tokenizer

from tests.helpers.answers import ids_of, text_of
from tests.helpers.models import Toy, with_logits
from tests.helpers.vocabularies import byte_level, byte_tokenizer, sentencepiece, tokens_of, user, write

CHAT = [user("é<")]
SPECS = {"byte-level": byte_level(), "SentencePiece": sentencepiece()}


def texts(text, ids, prompt=()):
    tokens = list(tokens_of(text, prompt, (Choice(each, -1.0) for each in ids)))
    assert ids_of(tokens) == list(ids)
    return [token.text for token in tokens]


def byte_ids(style, data):
    vocabulary = SPECS[style]["model"]["vocab"]
    if style == "SentencePiece":
        return [vocabulary[f"<0x{byte:02X}>"] for byte in data]
    return [vocabulary[chr(byte + 162 if 127 <= byte <= 160 else byte)] for byte in data]


@pytest.mark.parametrize("style", SPECS)
def test_a_character_comes_with_its_last_byte(style, tmp_path):
    text, ids = write(tmp_path, SPECS[style]), byte_ids(style, "aé🙂\ufffdb".encode())
    assert texts(text, ids) == ["a", "", "é", "", "", "", "🙂", "", "", "\ufffd", "b"]
    assert texts(text, ids[:5]) == ["a", "", "é", "", "\ufffd"]
    assert texts(text, ids[5:7], prompt=ids[:5]) == ["", "🙂"]
    assert texts(text, byte_ids(style, b"\xc3\xa9\xff\xc3a")) == ["", "é", "\ufffd", "", "\ufffda"]


@pytest.mark.parametrize("style", SPECS)
def test_a_long_run_of_bytes_streams_with_the_same_work_for_each(style, tmp_path, monkeypatch):
    text, decode, decoded = write(tmp_path, SPECS[style]), Tokenizer.decode, []
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: decoded.extend(ids) or decode(self, ids))
    ids = byte_ids(style, "🙂".encode() * 2000)
    choices = iter([Choice(each, 0) for each in ids])
    tokens = tokens_of(text, ids, choices)
    assert [token.text for token in itertools.islice(tokens, 4)] == ["", "", "", "🙂"]
    assert choices.__length_hint__() == len(ids) - 4
    assert [token.text for token in tokens] == ["", "", "", "🙂"] * 1999
    assert len(decoded) <= 3 * len(ids)


@pytest.mark.parametrize("style", SPECS)
def test_the_texts_of_any_ids_continue_the_text_of_the_prompt(style, tmp_path, rng):
    text = write(tmp_path, SPECS[style])
    runs = [text.encode(each, 99) for each in ("the", " sky", "  ", "\n", "é🙂", "</s>", "€")]
    runs += [[each] for each in range(260, 400)]  # of which the last are beyond the tokenizer's, as a model's may be
    for _ in range(300):
        prompt, ids = (
            [it for at in rng.integers(pool, size=rng.integers(6)) for it in runs[at]] for pool in (7, len(runs))
        )
        assert text.tokenizer.decode(prompt) + "".join(texts(text, ids, prompt)) == text.tokenizer.decode(prompt + ids)


@pytest.mark.parametrize("style", SPECS)
def test_decode_gives_the_text_of_an_answer_or_of_a_prompt(style, tmp_path):
    with_logits(np.repeat(np.float32([0, 2]), [260, 140]), tmp_path, "cpu")  # words as well as bytes
    write(tmp_path, SPECS[style])
    model, starts = Model(tmp_path, device="cpu"), set()
    for seed in range(60):
        tokens = list(model.generate("Hi", max_tokens=6, temperature=1, seed=seed, stop_ids=()))
        text = text_of(tokens)
        assert model.decode(token.id for token in tokens) == text
        starts.add(text[:1])
    assert starts >= {" ", "\ufffd"}
    for prompt in "the sky", " is é🙂\n":
        assert model.decode(model.encode(f"{prompt}</s>")) == prompt
    assert model.decode([]) == ""
    with pytest.raises(ValueError, match="vocabulary of 400, got 400"):
        model.decode([1, 400])


def always(token_id, folder, **generation):
    """Writes a model that gives one token for ever."""
    with_logits(np.eye(400, dtype=np.float32)[token_id], folder, "cpu", **generation)


def test_an_answer_keeps_its_first_space(tmp_path):
    always(sentencepiece()["model"]["vocab"]["▁is"], tmp_path)
    write(tmp_path, sentencepiece())
    model = Model(tmp_path, device="cpu")
    for prompt, wanted in ("the sky", " is is"), ("the sky</s>", " is is"), ("<s>", "is is"):
        assert text_of(model.generate(prompt, max_tokens=2)) == wanted


@pytest.mark.parametrize(
    ("chosen", "after_text", "after_ids"),
    [(257, 0, 3), (256, 0, 3), (5, 3, 3), (6, 0, 0)],
    ids=["the tokenizer's", "the config's", "a letter of the config's", "the generation config's"],
)
def test_text_stops_at_the_eos_of_the_tokenizer_and_of_both_configs(chosen, after_text, after_ids, tmp_path):
    always(chosen, tmp_path, eos_token_id=6, max_new_tokens=3)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": [5, 256]}))
    byte_tokenizer(tmp_path, chat_template="Hi")
    model = Model(tmp_path, device="cpu")
    answers = model.generate(CHAT), model.generate("Hi"), model.generate([1]), model.generate(CHAT, stop_ids=())
    assert [len(list(each)) for each in answers] == [after_text, after_text, after_ids, 3]


def test_a_string_and_a_chat_are_the_same_as_their_ids(device, tmp_path):
    folder = Toy(vocab_size=260).save(tmp_path)
    tokenizer = byte_tokenizer(folder, chat_template="{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    model = Model(folder, device=device)
    for prompt, text in ("é<", "é<"), (CHAT, "é<</s>"):
        answer = list(model.generate(prompt, max_tokens=30, stop_ids=()))
        assert answer == list(model.generate(tokenizer.encode(text).ids, max_tokens=30))
        assert text_of(answer) == tokenizer.decode(ids_of(answer)) != ""


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        ("package", "pip install tokenizers jinja2 huggingface-hub"),
        ("tokenizer.model", "only as tokenizer.model"),
        ("tokenizer.bin", "only as tokenizer.bin"),
        ("lost", "has no tokenizer.json"),
    ],
)
def test_ids_need_no_tokenizer_that_can_be_read_but_text_does(obstacle, message, tmp_path, monkeypatch):
    byte_tokenizer(Toy(vocab_size=260).save(tmp_path))
    wanted = ids_of(Model(tmp_path, device="cpu").generate([1], max_tokens=2))
    if obstacle == "package":
        monkeypatch.setitem(sys.modules, "tokenizers", None)
    else:
        (tmp_path / "tokenizer.json").rename(tmp_path / obstacle)
    model = Model(tmp_path, device="cpu")
    tokens = list(model.generate([1], max_tokens=2))
    assert ids_of(tokens) == wanted
    for use in lambda: tokens[0].text, lambda: model.generate("text"):
        with pytest.raises(ValueError, match=message):
            use()


def test_a_huge_prompt_is_refused_before_it_is_all_encoded(tmp_path, monkeypatch):
    byte_tokenizer(Toy(vocab_size=260).save(tmp_path), chat_template="{{ messages[0].content }}")
    model, ids, lengths = Model(tmp_path, device="cpu", context=8192), Tokenizer._ids, []
    monkeypatch.setattr(Tokenizer, "_ids", lambda *given, **more: lengths.append(len(given[2])) or ids(*given, **more))
    for size, message in (10**6, "more than 8192 tokens"), (10**7, "limit of 8,388,608 characters"):
        for prompt in "a" * size, [user("a" * size)]:
            with pytest.raises(ValueError, match=f"{message}, and the context holds 8192"):
                model.generate(prompt)
    assert 0 < sum(lengths) < 10**6 / 4
    for prompt, count in (itertools.repeat(1), "more than 8192"), (np.broadcast_to(1, 10**12), 10**12):
        with pytest.raises(ValueError, match=f"has {count} tokens, and the context holds 8192"):
            model.generate(prompt)


def test_a_long_prompt_that_just_fits_is_not_refused(tmp_path):
    assert len(write(tmp_path, byte_level()).encode(" assistant" * 30_000, 30_000)) == 30_000
