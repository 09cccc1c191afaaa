"""Which tokens are chosen, and how often."""

import json
import math
import warnings

import numpy as np
import pytest

from nvfp4.llm import Model

from tests.helpers.answers import ids_of
from tests.helpers.models import Toy, random_ids, with_logits


def distribution(logits, temperature, top_k=None, top_p=1, min_p=0):
    """Written as the options are defined, a token at a time."""
    best = sorted(range(len(logits)), key=lambda token: -logits[token])[:top_k]
    weights = [math.exp((logits[token] - logits[best[0]]) / temperature) for token in best]
    kept, total, wanted = np.zeros(len(logits)), 0, top_p * sum(weights)
    for token, each in zip(best, weights, strict=True):
        kept[token], total = each, total + each
        if total >= wanted:
            break
    kept[kept < min_p] = 0
    return kept / kept.sum()


@pytest.mark.parametrize("vocabulary", [23, 151_936])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 2.5, "top_k": 7},
        {"temperature": 0.8, "top_p": 0.7},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8},
        {"temperature": 1.3, "top_p": 0.95, "min_p": 0.2},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution(options, vocabulary, device, tmp_path, rng):
    if device == "cpu" and vocabulary > 23:
        pytest.skip("only a GPU's way depends on the size")
    logits = rng.normal(0, 1.5 if vocabulary == 23 else 3, vocabulary).astype(np.float32)
    model, runs = with_logits(logits, tmp_path, device), 4 if device == "cpu" else 40
    tokens = [token for seed in range(runs) for token in model.generate([0], max_tokens=500, seed=seed, **options)]
    ids, wanted = ids_of(tokens), distribution(logits.tolist(), **options)
    np.testing.assert_allclose(
        [token.logprob for token in tokens], (logits - np.logaddexp.reduce(logits, dtype=float))[ids], atol=2e-3
    )
    assert wanted[ids].min() > 0

    # Tokens in order of probability, pooled into bins that each expect at least a fortieth of the draws.
    order = np.argsort(wanted)
    bins = np.unique((np.cumsum(wanted[order]) * 40 - 1e-6).astype(int).clip(1), return_inverse=True)[1]
    expected = np.bincount(bins, wanted[order]) * len(ids)
    seen = np.bincount(bins, np.bincount(ids, minlength=vocabulary)[order])
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected) + 1).all(), (seen, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5},
        {"temperature": 0},
        {"temperature": 1e-300},
        {"temperature": 9, "top_k": 1},
        {"temperature": 9, "top_p": 0},
    ],
    ids=str,
)
def test_ways_to_be_greedy(options, device, tmp_path):
    model = with_logits(np.float32([-3, 0.5, 0.625, -80, 0.25]), tmp_path, device)
    assert ids_of(model.generate([0], max_tokens=40, **options)) == [2] * 40


@pytest.mark.parametrize("best", [(0, 16384), (5, 6), (4099, 4, 20_000), (16_390, 32_774), (40_002,)], ids=str)
def test_greedy_takes_the_lowest_of_equal_ids_in_a_large_vocabulary(best, device, tmp_path, rng):
    logits = rng.uniform(-9, -1, 40_003).astype(np.float32)
    logits[list(best)] = -0.5
    [token] = with_logits(logits, tmp_path, device).generate([0], max_tokens=1)
    assert token.id == min(best)
    assert token.logprob == pytest.approx(-0.5 - np.logaddexp.reduce(logits, dtype=float), abs=2e-3)


def test_an_enormous_temperature_is_uniform_and_keeps_top_k(device, tmp_path):
    model = with_logits(np.float32([-300, 5, 6, -80, 2]), tmp_path, device)
    for top_k, wanted in (None, {0, 1, 2, 3, 4}), (3, {1, 2, 4}), (99, {0, 1, 2, 3, 4}):
        assert {
            token.id for token in model.generate([0], max_tokens=99, temperature=1e300, top_k=top_k, seed=1)
        } == wanted


def test_a_seed_repeats_whatever_came_before(device, tmp_path):
    model = Model(Toy().save(tmp_path), device=device)

    def answer(seed):
        return list(model.generate(random_ids(30), max_tokens=40, temperature=1, top_p=0.9, seed=seed))

    first = answer(2**64 - 1)
    assert len({tuple(each) for each in (first, answer(0), answer(None), answer(None))}) == 4
    assert answer(2**64 - 1) == first


@pytest.mark.gpu
def test_a_gpu_draws_the_same_numbers_as_the_cpu(tmp_path, rng):
    logits = rng.integers(-64, 64, 5000).astype(np.float32) / 16  # with many ties, which both keep or both drop
    options = {"max_tokens": 100, "temperature": 0.9, "top_k": 900, "top_p": 0.9, "seed": 2**40 + 3}
    on_cpu, on_gpu = (
        list(with_logits(logits, tmp_path, device).generate([0], **options)) for device in ("cpu", "cuda")
    )
    assert ids_of(on_gpu) == ids_of(on_cpu)


def test_options_come_from_the_generation_config(tmp_path):
    logits = np.float32([0, 1, 2, 3])

    def drawn(generation, **options):
        model = with_logits(logits, tmp_path, "cpu", **{"max_new_tokens": 90, **generation})
        return ids_of(model.generate([0], seed=0, **options))

    assert drawn({"temperature": 5}) == [3] * 90
    assert set(drawn({"do_sample": True, "temperature": 5})) == {0, 1, 2, 3}
    assert drawn({"do_sample": True}) == drawn({}, temperature=1)
    assert set(drawn({"top_k": 2}, temperature=5)) == {2, 3}
    assert set(drawn({"top_p": 0.4}, temperature=5)) == {2, 3}
    assert set(drawn({"top_k": 2}, temperature=5, top_k=3)) == {1, 2, 3}
    assert drawn({"do_sample": True}, temperature=0, max_tokens=2) == [3, 3]
    assert drawn({"eos_token_id": 3}) == drawn({"eos_token_id": [1, 3]}) == drawn({}, stop_ids=[3]) == []
    assert drawn({"eos_token_id": 3}, stop_ids=()) == [3] * 90


def test_the_configs_stop_id_serves_if_there_is_no_other(tmp_path):
    with_logits(np.float32([0, 1]), tmp_path, "cpu")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": 1}))
    assert list(Model(tmp_path, device="cpu").generate([0], max_tokens=5)) == []


@pytest.mark.parametrize(
    "stop_ids", ["3", ["</s>"], 3.0, True, [[3]], -1, 211, [3, 10**400], {}], ids=lambda each: str(each)[:9]
)
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_stop_id_that_could_never_come_is_refused(name, stop_ids, tmp_path):
    toy = Toy(eos_token_id=stop_ids if name == "config.json" else 3)
    with pytest.raises(ValueError, match=f"eos_token_id in {name} must be"):
        Model(toy.save(tmp_path, **{} if name == "config.json" else {"eos_token_id": stop_ids}))


def test_a_stop_id_beyond_the_vocabulary_is_harmless_beside_one_that_can_come(tmp_path):
    model = Model(Toy(eos_token_id=999).save(tmp_path, eos_token_id=[*range(211), 999]), device="cpu")
    assert list(model.generate([1], max_tokens=2)) == []


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"suppress_tokens": [1]},
        {"typical_p": 0.9, "do_sample": True},
        {"min_new_tokens": 5},
        {"do_sample": "false"},
    ],
    ids=str,
)
def test_a_setting_that_would_change_the_tokens_is_refused(setting, tmp_path):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Model(Toy().save(tmp_path, **setting))


def test_a_setting_for_sampling_does_not_refuse_a_greedy_model(tmp_path):
    with pytest.warns(UserWarning, match="ignored: typical_p"):
        Model(Toy().save(tmp_path, "compressed-tensors", typical_p=0.9), device="cpu")


@pytest.mark.filterwarnings("error")
def test_settings_that_change_nothing_pass_in_silence(tmp_path):
    neutral = {"num_beams": 1, "suppress_tokens": [], "typical_p": 1.0, "repetition_penalty": 1.0, "top_h": None}
    model = Model(Toy().save(tmp_path, "compressed-tensors", **neutral), device="cpu")
    assert len(list(model.generate([1], max_tokens=2))) == 2


def test_other_settings_are_ignored_with_one_warning(tmp_path):
    folder = Toy().save(tmp_path, "compressed-tensors", length_penalty=1.1, novel=1, bos_token_id=1, use_cache=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(Model(folder, device="cpu").generate([1], max_tokens=2))
    assert [(str(each.message).split(": ")[1], each.filename) for each in caught] == [
        ("length_penalty, novel", __file__)
    ]
