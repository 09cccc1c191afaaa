"""Drafts change how many steps an answer takes, and nothing else."""

import collections
import functools
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nvfp4._tools.random_models.predictable import PredictableCheckpoint
from nvfp4.llm import Model, _sampling
from nvfp4.llm._cpu.runner import CpuRunner
from nvfp4.llm._drafts import lookup
from nvfp4.llm._families import build_program
from nvfp4.llm._gpu import drafts as gpu_drafts
from nvfp4.llm._gpu import params
from nvfp4.llm._options import Options
from nvfp4.llm._program import MOST_DRAFTS

from tests.helpers.answers import assert_no_page_is_held, errors_of, ids_of, limit_memory, text_of
from tests.helpers.families import GEMMA4_MOE, NEMOTRON_H, QWEN4_MOE
from tests.helpers.models import BASE, HYBRID, HYBRID_MOE, assert_close

WIDE = {"hidden_size": 256}  # enough for the id that follows to stand out
CONFIGS = {"text": BASE | WIDE, "hybrid": BASE | HYBRID | WIDE, "experts": BASE | HYBRID_MOE | WIDE}
CONFIGS |= {"gemma": GEMMA4_MOE | WIDE | {"final_logit_softcapping": 30}, "mamba": NEMOTRON_H | WIDE}
CONFIGS["streams"] = QWEN4_MOE | WIDE
CYCLE = 23
# For running by launches. In a trial, the resident kernel may agree and still be slower.
FAIR_REASONS = "NVFP4_LAUNCHES is set", "no TMA", "the resident kernel agreed"


def costs_of_a_large_model(positions, is_narrow):
    return [1 + 0.2 * drafts for drafts in range(min(64 // len(positions), 8))]


def predictable(kind, device, drafts, *, is_right=True, wants_mtp=True, cycle=CYCLE, context=2000):
    config = CONFIGS[kind]
    checkpoint = PredictableCheckpoint(config, cycle, is_right=is_right)
    program = build_program(config, lambda: checkpoint, wants_mtp=wants_mtp and drafts != 0)
    model = Model._of(program, device, context, drafts=drafts)
    model._drafting = model._drafting._replace(costs=costs_of_a_large_model)
    way = model._runner.way
    has_no_choice = device == "cpu" or kind in ("gemma", "mamba", "streams")
    assert has_no_choice or way.startswith("one resident kernel") or any(each in way for each in FAIR_REASONS), way
    return model


def cycled(length, cycle=CYCLE):
    return [at % cycle for at in range(length)]


def test_the_kernels_have_the_same_constants():
    assert MOST_DRAFTS + 1 == params.FEW_TOKENS
    assert (lookup.HISTORY_TOKENS, lookup.LONGEST_MATCH) == (params.HISTORY_TOKENS, params.LONGEST_MATCH)
    assert (_sampling.NOT_NUMBERS, _sampling.DRAFT_NOT_NUMBERS) == (params.NOT_NUMBERS, params.DRAFT_NOT_NUMBERS)


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("drafts", [1, 3, 7])
def test_right_drafts_are_all_kept_across_pages(kind, drafts, decoder_device):
    model = predictable(kind, decoder_device, drafts)
    start = model._runner.page_tokens - 13
    answer = model.generate(cycled(start), max_tokens=41)
    tokens = list(answer)
    assert ids_of(tokens) == cycled(start + 41)[start:]
    assert answer.steps == 1 + 40 // (drafts + 1)
    assert_close(errors_of(model, cycled(start), tokens), model.device)


@pytest.fixture(scope="module")
def models():
    """They last, since a property test has many examples."""
    return functools.cache(
        lambda kind, device, way, drafts, wants_mtp: predictable(kind, device, drafts, wants_mtp=wants_mtp, context=530)
    )


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
@pytest.mark.parametrize(
    ("kind", "wants_mtp"),
    [
        ("text", False),
        ("hybrid", False),
        ("hybrid", True),
        ("experts", True),
        ("gemma", False),
        ("mamba", True),
        ("streams", True),
    ],
)
def test_rejections_stops_and_full_contexts_anywhere_in_a_round(models, kind, wants_mtp, decoder_device, request, data):
    """Sampling strays from the cycle now and then, and penalties make it stray more as it goes."""
    way, on_cpu = request.node.callspec.params["decoder_device"], decoder_device == "cpu"
    model, plain = (models(kind, decoder_device, way, each, wants_mtp) for each in (7, 0))
    model._drafting = model._drafting._replace(fixed=data.draw(st.sampled_from([*range(1, 8), None])))
    cases = []
    for _ in range(data.draw(st.sampled_from([1, 1, 2, 3, 9]))):
        length = data.draw(st.sampled_from([1, 24, 120] + [500, 520] * (not on_cpu))) + data.draw(st.integers(0, 8))
        options = {
            "max_tokens": data.draw(st.integers(1, 26)),
            "temperature": data.draw(st.sampled_from([0, 1.5, 2.5])),
            "stop_ids": data.draw(st.sets(st.integers(0, 2 * CYCLE), max_size=1)),
            "seed": data.draw(st.integers(0, 99)),
            "top_logprobs": 2,
        }
        options |= data.draw(
            st.sampled_from([{}, {"frequency_penalty": 2, "presence_penalty": 2}, {"repetition_penalty": 1.5}])
        )
        cases.append((cycled(length), options))
    answers = [model.generate(prompt, **options) for prompt, options in cases]
    for (prompt, options), answer in zip(cases, answers, strict=True):
        tokens, other = list(answer), plain.generate(prompt, **options)
        wanted = list(other)
        assert answer.steps <= len(tokens) <= min(options["max_tokens"], 530 - len(prompt))
        if tokens:
            assert errors_of(plain, prompt, tokens).max() < (1e-3 if on_cpu else 0.2)
        same = len(list(itertools.takewhile(bool, map(int.__eq__, ids_of(tokens), ids_of(wanted)))))
        if same == len(tokens) == len(wanted):
            assert answer.finish_reason == other.finish_reason
        else:  # which only a near tie may cause
            assert not on_cpu
            assert is_a_near_tie(plain, prompt + ids_of(tokens[:same]), len(prompt), options)
        assert [token.top[0][1] >= token.logprob for token in tokens] == [True] * len(tokens)
    assert_no_page_is_held(model)


def is_a_near_tie(model, ids, prompt_tokens, options):
    """Whether noise of rounding's size in the logits can change the next token."""
    logits, rng = model.logits(ids)[-1], np.random.default_rng(0)
    resolved = Options(**options | {"stop_ids": frozenset()})
    noisy = (logits + rng.normal(0, 0.05 * logits.std(), len(logits)) for _ in range(50))
    return len({_sampling.choose(each, resolved, ids, prompt_tokens).id for each in noisy}) > 1


@pytest.mark.parametrize("kind", ["text", "hybrid"])
def test_a_stop_or_a_full_context_at_each_place_in_a_round(kind, decoder_device):
    model = predictable(kind, decoder_device, 7, context=60)
    for count in range(1, 12):
        stopped = model.generate(cycled(2 * CYCLE), stop_ids=[count])
        assert (ids_of(stopped), stopped.finish_reason) == (list(range(count)), "stop")
        full = model.generate(cycled(60 - count))
        assert (ids_of(full), full.finish_reason) == (cycled(60)[-count:], "length")
        assert full.steps == 1 + (count + 6) // 8


def test_penalties_count_the_drafts_before(decoder_device):
    """In a cycle of 2, each id comes four times in a step, and the penalty breaks the cycle within one."""
    model, plain = (predictable("text", decoder_device, each, cycle=2) for each in (7, 0))
    for penalty in 0.6, 0.8, 1, 1.3:
        answer, other = (
            each.generate(cycled(10, 2), max_tokens=40, frequency_penalty=penalty) for each in (model, plain)
        )
        got, wanted = ids_of(answer), ids_of(other)
        end = next(at for at, each in enumerate(wanted) if each > 1)
        assert end > 8
        assert got[:end] == wanted[:end]
        assert got[end] > 1
        assert answer.steps < 40


@pytest.mark.parametrize("kind", ["text", "hybrid"])
def test_sampled_frequencies_are_those_without_drafts(kind, device):
    """The seeds differ, since with the same ones the answers are the same."""
    options, count = {"max_tokens": 4, "temperature": 5, "top_k": 3}, 300

    def frequencies(drafts, first_seed):
        model = predictable(kind, device, drafts, cycle=3)
        answers, patterns = [], []
        for first in range(first_seed, first_seed + count, 10):  # so few that a step has room for their drafts
            answers += [model.generate(cycled(6, 3), seed=first + at, **options) for at in range(10)]
            patterns += [tuple(map(int.__eq__, ids_of(each), cycled(4, 3))) for each in answers[-10:]]
        return collections.Counter(patterns), sum(each.steps for each in answers)

    (ours, steps), (theirs, plain_steps) = frequencies(3, 0), frequencies(0, count)
    assert 2.1 * count < steps < 0.95 * plain_steps
    cells = [(ours[each], theirs[each]) for each in ours | theirs if ours[each] + theirs[each] >= 10]
    assert len(cells) >= 4
    assert sum((a - b) ** 2 / (a + b) for a, b in cells) < 3 * len(cells)  # χ²


@pytest.mark.parametrize("kind", ["text", "hybrid"])
def test_a_seed_repeats_by_default_whatever_is_cached_and_however_it_is_read(kind, decoder_device):
    model = predictable(kind, decoder_device, None)
    prompt, options = cycled(model._runner.page_tokens + 40), {"temperature": 1.6, "seed": 3}
    cold = model.generate(prompt, max_tokens=150, **options)
    wanted = list(cold)
    assert 20 < cold.steps < 140
    warm, got = model.generate(prompt, max_tokens=150, **options), []
    for token in warm:
        got.append(token)
        model._engine._inbox.put("a change")  # This ends each run of steps early.
    assert (got, warm.steps, warm.cached_tokens) == (wanted, cold.steps, model._runner.page_tokens)


@pytest.mark.parametrize("kind", ["text", "hybrid"])
def test_the_default_drafts_where_that_pays(kind, decoder_device):
    def drafted(model, answers):
        counts, run = [], model._runner.run

        def record(batch, limit, drafts, chore):
            for results in run(batch, limit, drafts, chore):
                counts.append(drafts.count)
                yield results

        model._runner.run = record
        assert {len(list(each)) for each in answers()} == {100}
        model._runner.run = run
        return counts

    right = predictable(kind, decoder_device, None)
    assert len(drafted(right, lambda: [right.generate(cycled(50), max_tokens=100)])) <= 25
    assert len(drafted(right, lambda: [right.generate(cycled(50), max_tokens=100) for _ in range(8)])) <= 45
    assert not any(drafted(right, lambda: [right.generate(cycled(9), max_tokens=100) for _ in range(33)])[:20])
    wrong = predictable(kind, decoder_device, None, is_right=False, cycle=200)
    assert np.count_nonzero(drafted(wrong, lambda: [wrong.generate([0], max_tokens=100)])) <= (
        0 if kind == "text" else 15
    )


def forbid(answer, token, vocabulary):
    """Gives an answer masks by which `token` is never followed by the next id up. Returns the drafts of each call."""
    request, calls = answer._request, []

    def masks(drafts):
        calls.append(drafts)
        allowed = np.ones((1 + len(drafts), vocabulary + -vocabulary % 32), bool)
        allowed[np.equal([request.ids[-1], *drafts], token), :] = np.arange(allowed.shape[1]) == 2
        return np.packbits(allowed, axis=1, bitorder="little").view(np.int32)

    request.masks = masks
    return calls


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("drafts", [0, 1, 3, 7])
def test_each_draft_has_its_own_mask_and_a_neighbour_keeps_its_drafts(kind, drafts, decoder_device):
    """The mask makes 2 follow 9. The answers cross into a second page."""
    model = predictable(kind, decoder_device, drafts)
    prompt = cycled(CYCLE * (model._runner.page_tokens // CYCLE))
    free, masked = (model.generate(prompt, max_tokens=57) for _ in range(2))
    calls = forbid(masked, 9, model._vocabulary)
    free_tokens, masked_tokens = zip(*zip(free, masked, strict=True), strict=True)
    assert (ids_of(free_tokens), ids_of(masked_tokens)) == (cycled(57), [0, 1, *(2 + at % 8 for at in range(55))])
    assert max(map(len, calls)) == drafts
    # A few steps have no drafts, while the other's prompt is prefilled. The mask rejects up to seven more.
    assert max(free.steps, masked.steps - 7) <= 3 + 56 // (drafts + 1)
    assert_close(errors_of(model, prompt, masked_tokens), model.device)
    assert_no_page_is_held(model)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["hybrid", "experts"])
@pytest.mark.parametrize("answers", [1, 3])
def test_drafts_are_narrow_only_for_answers_with_low_ids(kind, answers, monkeypatch):
    monkeypatch.setattr(gpu_drafts, "_FEWEST_NARROW_IDS", 0)
    for cycle, is_narrow in (100, True), (210, False):
        model = predictable(kind, "cuda", 3, cycle=cycle)
        assert model._runner.narrow_ids == 128
        prompts = [cycled(2 * cycle + (0 if is_narrow else 140) + 3 * at, cycle) for at in range(answers)]
        running = [model.generate(prompt, max_tokens=101, top_logprobs=1) for prompt in prompts]
        for prompt, answer in zip(prompts, running, strict=True):
            assert ids_of(answer) == cycled(len(prompt) + 101, cycle)[len(prompt) :]
            assert answer.steps <= 26 + 2 * answers
        assert any(key[2].is_narrow for key in model._runner._steps.kept if key[0] == "_decode") == is_narrow


@pytest.mark.gpu
def test_an_answer_that_moves_on_to_high_ids_soon_gets_its_drafts_back(monkeypatch):
    monkeypatch.setattr(gpu_drafts, "_FEWEST_NARROW_IDS", 0)
    model = predictable("hybrid", "cuda", 3, cycle=210)
    answer = model.generate(cycled(47, 210), max_tokens=161)
    assert ids_of(answer) == cycled(208, 210)[47:]
    assert 41 < answer.steps <= 41 + 10, "a few narrow drafts must have missed"


def test_answers_with_drafts_wait_and_start_again_in_little_memory(monkeypatch):
    monkeypatch.setattr(CpuRunner, "page_tokens", 8)
    model = predictable("hybrid", "cpu", 5)
    limit_memory(model, 6)
    answers = [model.generate(cycled(length), max_tokens=48 - length) for length in (5, 16, 31)]
    columns = zip(*itertools.zip_longest(*answers), strict=True)
    assert [ids_of(filter(None, each)) for each in columns] == [cycled(48)[n:] for n in (5, 16, 31)]
    assert [ids_of(model.generate(cycled(9), max_tokens=39))] == [cycled(48)[9:]]
    assert {each.finish_reason for each in answers} == {"length"}
    assert_no_page_is_held(model)


PARAGRAPH = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, polished the great lens, and "
    "wrote the weather in his log. When the fog came in from the sea, he rang the bell until morning, and no ship was "
    "ever lost on his rocks."
)


def test_smollm_repeats_a_paragraph_in_fewer_steps_than_tokens(smollm, decoder_device):
    model = Model(smollm, device=decoder_device)
    request = f'Repeat this paragraph exactly, but change "fog" to "storm".\n\n{PARAGRAPH}'
    answer = model.generate([{"role": "user", "content": request}], temperature=0, max_tokens=60)
    tokens = list(answer)
    print(f"{len(tokens)} tokens in {answer.steps} steps:", text_of(tokens))
    assert answer.steps < 0.7 * len(tokens)
