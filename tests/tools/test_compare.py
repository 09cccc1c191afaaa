"""`nvfp4 compare`, against the same figures from transformers' logits."""

import json
import re

import numpy as np
import pytest

from nvfp4._tools.cli import main
from nvfp4.llm import Model

from tests.helpers.models import Toy
from tests.helpers.vocabularies import byte_tokenizer

SIZES = {"vocab_size": 258, "max_position_embeddings": 100}
TEXT = "Ünïcode, and a second line:\n" + "the quick brown fox jumps over the lazy dog. " * 5


@pytest.fixture
def pair(tmp_path):
    """A 16-bit model and its quantised twin, by their folders."""
    toys = {str(tmp_path / "a"): Toy("nothing", **SIZES), str(tmp_path / "b"): Toy(**SIZES)}
    for name, toy in zip("ab", toys.values(), strict=True):
        byte_tokenizer(toy.save(tmp_path / name))
    return toys


def compare(capsys, *arguments):
    """The number of predictions, both perplexities, the divergence and the percentage of agreement."""
    assert main(["compare", *map(str, arguments)]) == 0
    out = capsys.readouterr().out
    return [float(each.replace(",", "")) for each in re.findall(r"(?:^|: )([\d,.]+)", out)]


def expected(toys, windows):
    a, b = (np.concatenate([toy.logits(each)[:-1] for each in windows]).astype(np.float64) for toy in toys)
    p, q = (np.exp(each) / np.exp(each).sum(axis=1, keepdims=True) for each in (a, b))
    actual = range(len(p)), np.concatenate([each[1:] for each in windows])
    perplexities = [np.exp(-np.log(each[actual]).mean()) for each in (p, q)]
    return [len(p), *perplexities, (p * np.log(p / q)).sum(axis=1).mean(), 100 * np.mean(p.argmax(1) == q.argmax(1))]


def test_all_of_a_text_is_predicted_in_windows_that_start_with_the_bos(pair, device, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    bos, *ids = Model(tmp_path / "a", device="cpu", context=999).encode(TEXT)
    wanted = expected(pair.values(), [[bos, *ids[at : at + 99]] for at in (0, 99, 198)])
    assert wanted[0] == len(TEXT.encode())
    assert wanted[3] > 0.02, "the models must differ"
    got = compare(capsys, *pair, "--text", tmp_path / "text", "--device", device)
    assert got == pytest.approx(wanted, rel=2e-3 if device == "cpu" else 0.05)


def test_sampled_text_is_the_first_models_own_whatever_its_defaults(pair, tmp_path, capsys, monkeypatch):
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0, "eos_token_id": list(range(9))}
    (tmp_path / "a/generation_config.json").write_text(json.dumps(defaults))
    seen, logits = [], Model.logits
    monkeypatch.setattr(Model, "logits", lambda model, ids: seen.append(ids) or logits(model, ids))
    got, windows = compare(capsys, *pair, "--device", "cpu"), seen[::2]
    assert {(each[0], len(each)) for each in windows} == {(256, 100)}
    assert len(set(map(tuple, windows))) == 16
    assert got == pytest.approx(expected(pair.values(), windows), rel=2e-3)

    # Only a model's own samples surprise it as much as its entropy.
    rows = np.exp(np.concatenate([pair[str(tmp_path / "a")].logits(each)[:-1] for each in windows]))
    rows /= rows.sum(axis=1, keepdims=True)
    assert np.log(got[1]) == pytest.approx(-(rows * np.log(rows)).sum(axis=1).mean(), abs=0.1)


def test_a_model_with_no_tokenizer_agrees_with_itself(tmp_path, capsys):
    folder = Toy(max_position_embeddings=20).save(tmp_path)
    count, a, b, divergence, agreement = compare(capsys, folder, folder, "--device", "cpu")
    assert (count, b, divergence, agreement) == (16 * 19, a, 0, 100)


def test_a_model_differs_a_little_from_itself_with_an_8_bit_cache(pair, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    _, a, b, divergence, _ = compare(capsys, *[tmp_path / "a"] * 2, "--text", tmp_path / "text", "--kv-bits", "8")
    assert (a != b, divergence < 0.001) == (True, True)


def test_a_file_from_windows_gives_the_same_figures(pair, tmp_path, capsys):
    (tmp_path / "plain").write_text(TEXT, "utf-8")
    (tmp_path / "windows").write_text(f"{TEXT}\n", "utf-8-sig", newline="\r\n")
    plain, windows = (compare(capsys, *pair, "--text", tmp_path / name) for name in ("plain", "windows"))
    assert plain == windows


def refusal(capsys, *arguments):
    assert main(["compare", *map(str, arguments), "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    assert not out
    return err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"a" * 63, "is too short: it has 63 tokens, and needs 64"),
        (TEXT.encode("utf-16"), "is not UTF-8 text"),
        (b"a" * (Model.max_prompt_characters + 1), "is longer than the limit"),
    ],
    ids=["empty", "blank", "short", "UTF-16", "long"],
)
def test_a_text_that_is_refused(data, message, pair, tmp_path, capsys):
    (tmp_path / "text").write_bytes(data)
    assert f"{tmp_path / 'text'} {message}" in refusal(capsys, *pair, "--text", tmp_path / "text")


def test_a_text_needs_a_tokenizer(tmp_path, capsys):
    folder = Toy().save(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT, "utf-8")
    assert f"needs a tokenizer, and {folder} has none" in refusal(capsys, folder, folder, "--text", tmp_path / "text")


def test_different_vocabularies_are_refused(pair, tmp_path, capsys):
    larger = Toy(**SIZES | {"vocab_size": 300}).save(tmp_path / "larger")
    assert "different vocabularies: 258 and 300 tokens" in refusal(capsys, tmp_path / "a", larger)
    spec = json.loads((tmp_path / "b/tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"A": 33, "B": 32}
    (tmp_path / "b/tokenizer.json").write_text(json.dumps(spec))
    assert "different vocabularies: id 32 is 'A' and 'B'" in refusal(capsys, *pair)
