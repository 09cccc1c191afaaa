"""Drafts change how many steps an answer takes, and nothing else."""

import collections
import functools
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nvfp4._runtime.transfer import download
from nvfp4._tools.draft_speed import PredictableCheckpoint
from nvfp4._tools.random_model import random_program
from nvfp4.llm import Model, _drafts, _sampling
from nvfp4.llm._cpu.runner import CpuRunner
from nvfp4.llm._drafts import Drafting, DraftPlan, Lookup
from nvfp4.llm._families import build_program
from nvfp4.llm._gpu import cheaper_mtp, costs, params
from nvfp4.llm._gpu.launches import Launcher, in_order
from nvfp4.llm._options import Options
from nvfp4.llm._program import MOST_DRAFTS, Linear
from nvfp4.llm._runner import Segment, Sequence

from tests.helpers.answers import assert_no_page_is_held, errors_of, ids_of, limit_memory, text_of
from tests.helpers.models import BASE, HYBRID, HYBRID_MOE, Toy, assert_close, assert_runs_as, random_ids

WIDE = {"hidden_size": 256}  # enough for the id that follows to stand out
CONFIGS = {"text": BASE | WIDE, "hybrid": BASE | HYBRID | WIDE, "experts": BASE | HYBRID_MOE | WIDE}
CYCLE = 23
# For running by launches. In a trial, the resident kernel may agree and still be slower.
FAIR_REASONS = "NVFP4_LAUNCHES is set", "no TMA", "the resident kernel agreed"


def predictable(kind, device, drafts, *, is_right=True, wants_mtp=True, cycle=CYCLE, context=2000):
    config = CONFIGS[kind]
    checkpoint = PredictableCheckpoint(config, cycle, is_right=is_right)
    program = build_program(config, lambda: checkpoint, wants_mtp=wants_mtp and drafts != 0)
    model = Model._of(program, device, context, drafts=drafts)
    model._drafting = model._drafting._replace(cost=lambda drafts, position: 1 + 0.2 * drafts)  # as for a large one
    way = model._runner.way
    assert device == "cpu" or way.startswith("one resident kernel") or any(each in way for each in FAIR_REASONS), way
    return model


def cycled(length, cycle=CYCLE):
    return [at % cycle for at in range(length)]


def test_the_kernels_have_the_same_constants():
    assert MOST_DRAFTS + 1 == params.FEW_TOKENS
    assert (_drafts.HISTORY_TOKENS, _drafts.LONGEST_MATCH) == (params.HISTORY_TOKENS, params.LONGEST_MATCH)
    assert (_sampling.NOT_NUMBERS, _sampling.DRAFT_NOT_NUMBERS) == (params.NOT_NUMBERS, params.DRAFT_NOT_NUMBERS)


@pytest.fixture
def trained(fixtures):
    return fixtures / "models" / "qwen3.5", np.load(fixtures / "models" / "qwen3.5" / "logits.npz")


@pytest.mark.parametrize(
    ("decoder_device", "drafts"),
    [
        *(("cpu", drafts) for drafts in (0, 1, 2, 3, 7, None)),
        *(
            pytest.param(way, drafts, marks=pytest.mark.gpu)
            for way in ("launches", "resident")
            for drafts in (*range(8), None)
        ),
    ],
    indirect=["decoder_device"],
)
def test_the_trained_fixture_gives_its_tokens_in_few_rounds(trained, drafts, decoder_device, monkeypatch):
    """On a GPU, rounding may change a token whose margin is small. The answer then goes on from the fixture's."""
    # On a GPU, drafts do not pay in a model of four layers. These are the costs in a large one.
    monkeypatch.setattr(costs.Costs, "of", lambda self, drafts, position: 1 + 0.13 * drafts)
    folder, stored = trained
    model, rounds = Model(folder, device=decoder_device, drafts=drafts), 0
    for prompt, wanted, margins in zip(
        *(stored[name].tolist() for name in ("prompts", "greedy", "margins")), strict=True
    ):
        done = 0
        while done < len(wanted):
            answer = model.generate(prompt + wanted[:done], max_tokens=len(wanted) - done, temperature=0, stop_ids=())
            for token in answer:
                done += 1
                if token.id != wanted[done - 1]:
                    assert decoder_device != "cpu"
                    assert margins[done - 1] < 0.1
                    break
            rounds += answer.steps
            answer.close()
        rounds -= 1
    tokens_per_round = stored["greedy"][:, 1:].size / rounds
    if not drafts:
        assert tokens_per_round == 1 if drafts == 0 else tokens_per_round > 1.3
    else:
        assert tokens_per_round >= 0.98 * stored["tokens_per_round"][min(drafts, 3) - 1]


@pytest.mark.gpu
def test_a_head_in_nvfp4_drafts_nearly_as_well(trained, monkeypatch):
    monkeypatch.setattr(cheaper_mtp, "_FEWEST_VALUES", 0)
    folder, stored = trained
    model = Model(folder, device="cuda", drafts=3)
    assert {each.w.format.name for each in model._runner._program.mtp.draft if isinstance(each, Linear)} == {"nvfp4"}
    answers = [model.generate(each, max_tokens=128, temperature=0, stop_ids=()) for each in stored["prompts"].tolist()]
    assert [len(list(each)) for each in answers] == [128] * 4
    tokens_per_round = 4 * 127 / sum(each.steps - 1 for each in answers)
    print(f"{tokens_per_round:.3f} tokens a round")
    assert tokens_per_round > 0.9 * stored["tokens_per_round"][2]


@pytest.mark.gpu
def test_a_heads_experts_in_nvfp4_give_nearly_the_same_logits(fixtures, monkeypatch):
    monkeypatch.setattr(cheaper_mtp, "_FEWEST_VALUES", 1000)
    stored = np.load(fixtures / "models" / "qwen3.5-moe" / "logits.npz")
    got = draft_logits(Model(fixtures / "models" / "qwen3.5-moe", device="cuda"), stored["tokens"][:41].tolist())
    wanted = stored["draft_logits"][:40]
    assert 0.05 < np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)) < 0.4


def draft_logits(model, ids):
    """The head's guess after each id but the first, when it and all before it are true."""
    runner, sequence, rows = model._runner, Sequence(ids, Options()), []
    mtp = runner._program.mtp
    pages = [runner.new_page() for _ in range(0, len(ids), runner.page_tokens)]
    segment = functools.partial(
        Segment, sequence, pages=pages, state=[runner.new_page() for _ in range(runner.layout.state_pages)]
    )
    for at in range(1, len(ids)):
        list(runner.run([segment(at - 1, at, samples=False)]))
        batch = [segment(at, at + 1, samples=True)]
        if model.device == "cpu":
            runner._interpreter.forward(batch, mtp.start + mtp.draft)
            rows.append(runner._interpreter.buffers[runner._program.logits][0, 0])
            continue
        with runner._current():
            runner._inputs.write_batch(batch)
            list(runner._repeat([in_order(Launcher(runner._memory, 1, is_decode=True).of(mtp.start + mtp.draft))]))
        rows.append(runner.last_logits())
    return np.stack(rows)


@pytest.mark.parametrize(("name", "bound"), [("qwen3.5", 0.01), ("qwen3.5-moe", 0.03)])
def test_the_fixtures_draft_logits(fixtures, name, bound, device):
    stored = np.load(fixtures / "models" / name / "logits.npz")
    got = draft_logits(Model(fixtures / "models" / name, device=device), stored["tokens"].tolist())
    errors = np.linalg.norm(got - stored["draft_logits"], axis=1) / np.linalg.norm(stored["draft_logits"], axis=1)
    assert errors.max() <= 1e-4 if device == "cpu" else np.median(errors) <= bound
    assert errors[:4].max() <= 4 * bound  # where a token that should be hidden would matter most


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
    ("kind", "wants_mtp"), [("text", False), ("hybrid", False), ("hybrid", True), ("experts", True)]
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
        model._scheduler._inbox.put("news")  # which ends each run of steps early
    assert (got, warm.steps, warm.cached_tokens) == (wanted, cold.steps, model._runner.page_tokens)


@pytest.mark.parametrize("kind", ["text", "hybrid"])
def test_the_default_drafts_where_that_pays(kind, decoder_device):
    def drafted(model, answers):
        counts, run = [], model._runner.run

        def record(batch, limit, drafts):
            for results in run(batch, limit, drafts):
                counts.append(drafts)
                yield results

        model._runner.run = record
        assert {len(list(each)) for each in answers()} == {100}
        model._runner.run = run
        return counts

    right = predictable(kind, decoder_device, None)
    assert len(drafted(right, lambda: [right.generate(cycled(50), max_tokens=100)])) <= 25
    assert not any(drafted(right, lambda: [right.generate(cycled(9), max_tokens=100) for _ in range(8)]))
    wrong = predictable(kind, decoder_device, None, is_right=False, cycle=200)
    assert np.count_nonzero(drafted(wrong, lambda: [wrong.generate([0], max_tokens=100)])) <= (
        0 if kind == "text" else 15
    )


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


def continuation(ids, count):
    ids, best = ids[-_drafts.HISTORY_TOKENS :], (0, -1)
    for distance in range(1, len(ids)):
        pairs = (
            itertools.islice(zip(reversed(ids), reversed(ids[:-distance]), strict=False), _drafts.LONGEST_MATCH)
            if ids[-1] == ids[-1 - distance]
            else []
        )
        length = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        best = max(best, (length, -distance))
    return (ids[best[1] :] * count)[:count]


@given(st.lists(st.sampled_from([0, 1, 0xD800, 250_000]), min_size=1, max_size=60), st.integers(1, 7))
def test_the_lookup_continues_the_latest_longest_match(ids, count):
    lookup = Lookup()
    for length in range(1, len(ids) + 1, 3):
        assert lookup.drafts(ids[:length], count) == continuation(ids[:length], count)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 2, 9, 1500, 32768, 32769, 40_001])
def test_the_gpus_lookup_is_the_same(length):
    runner, rng = Model._of(random_program(BASE), "cuda", 50, drafts=7)._runner, np.random.default_rng(length)
    texts = [rng.integers(vocabulary, size=length).tolist() for vocabulary in (2, 5, 30, 211)]
    batch = [Segment(Sequence(ids, Options()), length - 1, length, [], True) for ids in texts]
    with runner._current():
        runner._inputs.write_batch(batch, 7)
        list(runner._repeat([in_order([Launcher(runner._memory, 32, drafts=7).draft_from_text()])]))
    inputs = download(runner._memory.scratch["inputs"])
    step = type(runner._inputs._inputs).from_buffer_copy(inputs).step
    assert [each.id for each in step.tokens[:32]] == [
        each for ids in texts for each in (ids[-1], *continuation(ids, 7))
    ]


def test_a_plan_never_takes_back_a_count_that_it_has_given():
    plan, rng, ids = (
        DraftPlan(Drafting(None, True, lambda drafts, position: 1 + 0.2 * drafts)),
        np.random.default_rng(0),
        [0],
    )
    promised, counts = [], []
    for step in range(600):
        count = plan.count
        assert promised[:1] in ([], [count])
        promised = ([count] * max(plan.steps, 1))[1:]
        kept = min(rng.geometric(0.1 if 200 < step < 500 else 0.99), count + 1)
        ids += [0] * kept
        plan.observe(ids, count, kept)
        counts.append(count)
    assert np.mean(counts[20:200]) < 0.3
    assert np.mean(counts[480:500]) > 4


def with_mtp(toy):
    width = toy.config["hidden_size"]
    block = {
        name.replace("model.layers.1", "mtp.layers.0"): each for name, each in toy.values.items() if "layers.1" in name
    }
    norms = {
        f"mtp.{name}.weight": toy.values["model.norm.weight"]
        for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    toy.values |= block | norms | {"mtp.fc.weight": np.eye(width, 2 * width, dtype=np.float32)}
    return toy


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda toy: toy.values.pop("mtp.norm.weight"), "lacks mtp.norm"),
        (lambda toy: toy.values.update({"mtp.fc.weight": np.ones((96, 96), np.float32)}), "mtp.fc must have shape"),
        (lambda toy: toy.values.update({"mtp.layers.1.norm.weight": np.ones(96, np.float32)}), "has mtp.layers.1.norm"),
        (lambda toy: toy.config.update(mtp_num_hidden_layers=2), "mtp_num_hidden_layers"),
        (lambda toy: toy.config.update(mtp_use_dedicated_embeddings=True), "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_damaged_or_unknown_head_is_named_and_can_be_left_out(damage, cause, tmp_path):
    damage(toy := with_mtp(Toy(**HYBRID)))
    for drafts in None, 2:
        with pytest.raises(ValueError, match=f"MTP head cannot be used, and drafts=0 runs without it: .*{cause}"):
            Model(toy.save(tmp_path), device="cpu", drafts=drafts)
    assert len(list(Model(tmp_path, device="cpu", drafts=0).generate([1], max_tokens=3))) == 3


def test_a_head_whose_logits_are_nan_is_named(tmp_path, decoder_device):
    toy = with_mtp(Toy(**HYBRID))
    assert Model(toy.save(tmp_path), device=decoder_device)._drafting.has_mtp
    toy.values["mtp.fc.weight"][3, 5] = np.nan
    with pytest.raises(ValueError, match="the MTP head's logits are NaN"):
        list(Model(toy.save(tmp_path), device=decoder_device, drafts=2).generate([1, 2], max_tokens=9))


@pytest.mark.parametrize("config", [{}, HYBRID, HYBRID_MOE], ids=["text", "hybrid", "experts"])
def test_rejected_drafts_leave_no_trace(config, decoder_device, tmp_path):
    """In a model whose logits depend strongly on all that came before, against transformers."""
    toy = with_mtp(Toy(**config)) if config else Toy()
    model = Model(toy.save(tmp_path), device=decoder_device, drafts=4)
    assert_runs_as(model, Toy(**config).logits, random_ids(model._runner.page_tokens - 20), count=60)
    answer = model.generate([1], max_tokens=60, temperature=1, seed=0)
    assert len(list(answer)) == 60
    assert 20 < answer.steps <= (55 if config else 60)


def test_a_checkpoint_without_its_head_drafts_from_the_text(tmp_path):
    model = Model(Toy(**HYBRID, mtp_num_hidden_layers=1).save(tmp_path), device="cpu", drafts=3)
    answer = model.generate(random_ids(5), max_tokens=9, logit_bias={4: 100})
    assert (ids_of(answer), answer.steps, model._drafting.has_mtp) == ([4] * 9, 4, False)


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
