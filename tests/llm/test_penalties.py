"""Penalties, biases, top logprobs and scores."""

import collections

import numpy as np
import pytest

from nvfp4.llm import Model

from tests.helpers.answers import ids_of, logprob_errors
from tests.helpers.models import Toy, assert_close, random_ids, with_logits


def greedy(logits, prompt, count, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    """Written as the options are defined, a token at a time."""
    answer = []
    for _ in range(count):
        counts, changed = collections.Counter(answer), []
        for token, logit in enumerate(logits.tolist()):
            if token in prompt or token in counts:
                logit = logit * repetition_penalty if logit < 0 else logit / repetition_penalty
            logit -= presence_penalty * (token in counts) + frequency_penalty * counts[token]
            changed.append(logit + (logit_bias or {}).get(token, 0))
        answer.append(int(np.argmax(changed)))
    return answer


OPTIONS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 1.3},
    {"frequency_penalty": 0.37},
    {"logit_bias": {4: 100, 9: -100}},
    {"repetition_penalty": 1.2, "presence_penalty": -0.21, "frequency_penalty": 0.53, "logit_bias": {0: 2.9, 1: -3}},
]


@pytest.mark.parametrize("mean", [-9, 0], ids=["negative", "of both signs"])
def test_each_answer_of_a_batch_has_its_own_penalties(mean, device, tmp_path, rng):
    logits, prompt = rng.normal(mean, 2, 37).astype(np.float32), [3, 5, 8, 13, 21]
    model = with_logits(logits, tmp_path, device)
    logits = model.logits([0])[0]
    for _ in range(2):  # the second time with the memory of the first's
        answers = [model.generate(prompt, max_tokens=40, **options) for options in ({}, *OPTIONS)]
        for answer, options in zip(answers, ({}, *OPTIONS), strict=True):
            tokens = list(answer)
            assert ids_of(tokens) == greedy(logits, prompt, 40, **options), options
            own = logits[ids_of(tokens)] - np.logaddexp.reduce(logits, dtype=float)
            np.testing.assert_allclose([token.logprob for token in tokens], own, atol=1e-4)


def test_the_checkpoints_penalty_is_applied(device, tmp_path):
    logits = np.float32([2, 1.9, 1.85, 0])
    model = with_logits(logits, tmp_path, device, repetition_penalty=1.1)
    assert ids_of(model.generate([0], max_tokens=4)) == [1, 2, 0, 0]
    assert ids_of(model.generate([0], max_tokens=4, repetition_penalty=1)) == [0] * 4


def test_a_bias_acts_before_the_filters(device, tmp_path):
    model = with_logits(np.float32([5, 4, 0, -1]), tmp_path, device)
    answer = model.generate([0], max_tokens=200, temperature=1, top_k=2, logit_bias={0: -100, 3: 5}, seed=0)
    assert {token.id for token in answer} == {1, 3}


@pytest.mark.parametrize(("vocabulary", "count"), [(7, 20), (23, 1), (23, 0), (20_000, 20)])
def test_top_logprobs_are_the_models_own(vocabulary, count, device, tmp_path, rng):
    logits = rng.normal(0, 3, vocabulary).astype(np.float32)
    logits[1:5] = logits.max() + np.float32([0, 1, 1, 2])  # which tie, and are one thread's on a GPU
    model = with_logits(logits, tmp_path, device)
    logits = model.logits([0])[0].astype(np.float64)
    best = np.argsort(-logits, kind="stable")[:count]
    for token in model.generate([0], max_tokens=3, top_logprobs=count, temperature=2, logit_bias={4: -100}):
        assert [each for each, _ in token.top] == best.tolist()
        np.testing.assert_allclose(
            [each for _, each in token.top], (logits - np.logaddexp.reduce(logits))[best], atol=1e-4
        )


@pytest.mark.parametrize("length", [1, 2, 65, 513, 700])
def test_scores_are_the_logprobs_of_the_logits(length, device, tmp_path):
    toy, ids = Toy(), random_ids(length)
    scores = Model(toy.save(tmp_path), device=device).score(ids)
    assert (scores.shape, scores.dtype) == ((length - 1,), np.float32)
    if length > 1:
        assert_close(logprob_errors(scores, ids[1:], toy.logits(ids)[:-1]), device)


def test_a_score_that_is_not_a_number_is_an_error(device, tmp_path):
    toy = Toy()
    toy.values["model.embed_tokens.weight"][7, 3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        Model(toy.save(tmp_path), device=device).score([1, 2, 7, 3])


@pytest.mark.parametrize("vocabulary", [37, 70_001])
def test_a_mask_leaves_only_its_ids_and_only_for_its_answer(vocabulary, device, tmp_path, rng):
    logits = rng.normal(0, 0.5, vocabulary).astype(np.float32)
    logits[1] = 20
    model, allowed = with_logits(logits, tmp_path, device), [0, 5, 31, 32, vocabulary // 2, vocabulary - 1]
    ranked = sorted(allowed, key=lambda each: -logits[each])
    for options, wanted in (
        ({}, ranked[:1]),
        ({"temperature": 1}, allowed),
        ({"temperature": 1, "top_k": 2}, ranked[:2]),
        ({"temperature": 1, "top_k": 20, "top_p": 0.999}, allowed),
        ({"logit_bias": {1: 100, ranked[0]: -50}}, ranked[1:2]),
    ):
        free, masked = model.generate([0], max_tokens=3), model.generate([0], max_tokens=70, seed=0, **options)
        bits = np.isin(np.arange(vocabulary + -vocabulary % 32), allowed)
        mask = np.packbits(bits, bitorder="little").view(np.int32)
        masked._request.masks = lambda drafts, mask=mask: np.tile(mask, (1 + len(drafts), 1))
        tokens = list(masked)
        assert ({token.id for token in tokens}, ids_of(free)) == (set(wanted), [1] * 3)
        assert tokens[0].logprob < -15
