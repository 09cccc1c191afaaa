"""Many answers at once, the cache that they share, and what happens when memory or a reader gives out."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nvfp4 import _driver
from nvfp4.llm import Model
from nvfp4.llm._cache import resume
from nvfp4.llm._cpu.runner import CpuRunner

from tests.helpers.answers import assert_no_page_is_held, errors_of, ids_of, limit_memory, watch
from tests.helpers.models import HYBRID, HYBRID_MOE, MOE, Toy, assert_close, random_ids


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(CpuRunner, "page_tokens", 8)


def load(tmp_path, device, **config):
    return Model(Toy(max_position_embeddings=8192, **config).save(tmp_path), device=device)


@pytest.fixture(params=[{}, HYBRID], ids=["attention", "hybrid"])
def model(request, tmp_path, decoder_device):
    return load(tmp_path, decoder_device, **request.param)


@pytest.fixture
def hybrid(tmp_path, device):
    return load(tmp_path, device, **HYBRID)


def page(model):
    return model._runner.page_tokens


def test_open_answers_share_steps(model):
    batches, prompts = watch(model), [[*random_ids(1 + length % 7), length] for length in range(70)]
    answers = [model.generate(prompt, max_tokens=5, temperature=1, seed=at) for at, prompt in enumerate(prompts)]
    assert batches == [], "nothing runs until something is read"
    tokens = [list(answer) for answer in answers]
    assert max(len(each) for each in batches if each[0] < page(model)) == min(64, page(model))
    assert {(len(each), answer.steps, answer.finish_reason) for each, answer in zip(tokens, answers, strict=True)} == {
        (5, 5, "length")
    }
    assert_close(np.concatenate([errors_of(model, *each) for each in zip(prompts, tokens, strict=True)]), model.device)


def test_more_answers_than_a_step_holds_can_be_read_in_turn(tmp_path, device):
    model = load(tmp_path, device, num_hidden_layers=1)
    model._runner.max_sequences = 2
    answers = [model.generate([at], stop_ids=()) for at in range(5)]
    assert len([next(answer) for _ in range(2) for answer in answers]) == 10
    assert {answer.finish_reason for answer in answers} == {None}


@pytest.mark.parametrize("beyond", [-1, 0, 1, 5])
def test_a_prompts_start_is_not_read_twice_and_the_bits_are_the_same(model, beyond):
    size, options = page(model), {"max_tokens": 6, "temperature": 1, "seed": 1, "top_logprobs": 3}
    prompt = random_ids(3 * size + beyond)
    cold = model.generate(prompt, **options)
    wanted = list(cold)
    list(model.generate(prompt[:size] + random_ids(2 * size), max_tokens=1))
    batches, warm = watch(model), model.generate(prompt, **options)
    assert list(warm) == wanted
    assert (cold.cached_tokens, warm.cached_tokens) == (0, (len(prompt) - 1) // size * size)
    assert (warm.prompt_tokens, batches[0]) == (len(prompt), [len(prompt) - warm.cached_tokens])


def test_a_page_serves_only_a_prompt_with_the_same_start(model):
    size, prompt = page(model), random_ids(2 * page(model) + 3)
    list(model.generate(prompt, max_tokens=1))
    for changed, cached in (0, 0), (size - 1, 0), (size, size), (2 * size, 2 * size):
        answer = model.generate([*prompt[:changed], (prompt[changed] + 1) % 211, *prompt[changed + 1 :]], max_tokens=1)
        assert (len(list(answer)), answer.cached_tokens) == (1, cached)


def test_prompts_that_arrive_together_read_their_common_start_once(model):
    size, batches = page(model), watch(model)
    answers = [model.generate([*random_ids(2 * size), at], max_tokens=2) for at in range(3)]
    assert [len(list(answer)) for answer in answers] == [2] * 3
    assert sum(each[0] for each in batches if each[0] >= size) == 2 * size
    assert [answer.cached_tokens for answer in answers] == [0, 2 * size, 2 * size]


def cached_tokens(model, prompt):
    answer = model.generate(prompt, max_tokens=1)
    assert len(list(answer)) == 1
    return answer.cached_tokens


def test_a_snapshot_for_each_serves_several_long_chats(hybrid, monkeypatch):
    monkeypatch.setattr(resume, "_REWRITTEN_TOKENS", 2)
    size, cache = page(hybrid), hybrid._engine.cache
    cache.budget, cache.host.max_pages = 3 * (5 + hybrid._runner.layout.state_pages), 0
    chats = [random_ids(5 * size + 4 + at) for at in range(3)]
    assert [cached_tokens(hybrid, chat) for chat in chats] == [0] * 3
    assert [cached_tokens(hybrid, [*chat, 1]) for chat in chats] == [5 * size] * 3


def test_a_turn_whose_end_is_rewritten_goes_on_from_the_page_before(hybrid, monkeypatch):
    """As when a template drops the last turn's thinking, whose opening the prompt had."""
    monkeypatch.setattr(resume, "_REWRITTEN_TOKENS", 3)
    size = page(hybrid)
    first = random_ids(5 * size + 1)
    second, options = [*first[:-3], *random_ids(7)], {"max_tokens": 5, "temperature": 1, "seed": 0}
    list(hybrid.generate(first, max_tokens=3))
    answer = hybrid.generate(second, **options)
    tokens = list(answer)
    assert answer.cached_tokens == 4 * size
    assert_close(errors_of(hybrid, second, tokens), hybrid.device)


def test_a_start_with_no_snapshot_is_prefilled_once_more_and_kept_once(hybrid, monkeypatch):
    monkeypatch.setattr(resume, "_REWRITTEN_TOKENS", 0)
    size = page(hybrid)
    prompts = [random_ids(3 * size) + random_ids(2 * size + 1 + at) for at in range(3)]
    assert [cached_tokens(hybrid, prompt) for prompt in prompts] == [0, 0, 3 * size]
    assert_no_page_is_held(hybrid)
    assert hybrid._engine.cache.kept == 3 + 3 * 2 + 4 * hybrid._runner.layout.state_pages


def test_only_an_answer_that_could_not_fit_alone_fails_for_memory(model):
    size = page(model)
    limit_memory(model, 2)
    prompts = [random_ids(size - 2), random_ids(2 * size + 1), random_ids(size - 1), random_ids(2 * size - 1)]
    fitting, too_long, also_fitting, growing = (model.generate(prompt, max_tokens=6) for prompt in prompts)
    for answer in too_long, growing:
        with pytest.raises(
            model._runner.out_of_memory, match=f"does not fit in the free memory, which holds {2 * size:,}"
        ):
            list(answer)
    tokens = list(fitting), list(also_fitting)
    assert [len(each) for each in tokens] == [6, 6]
    assert_close(
        np.concatenate([errors_of(model, *each) for each in zip(prompts[::2], tokens, strict=True)]), model.device
    )
    assert_no_page_is_held(model)


def test_an_answer_can_be_closed_from_another_thread_during_prefill(model):
    answer, run, batches = model.generate(random_ids(6 * page(model))), model._runner.run, []

    def close_after_one(batch, *rest):
        batches.append(batch)
        answer.close()
        return run(batch, *rest)

    model._runner.run = close_after_one
    assert (list(answer), answer.finish_reason) == ([], "closed")
    assert_no_page_is_held(model)
    assert len(batches) == 1


def test_an_answer_that_nobody_reads_stops_running_and_a_dropped_one_lets_go(model):
    whole = list(model.generate([5, 6], max_tokens=9))
    answer = model.generate([5, 6], stop_ids=())
    assert next(answer) == whole[0]
    time.sleep(0.5)
    assert len(answer._request.ids) < 64
    del answer
    assert list(model.generate([5, 6], max_tokens=9)) == whole
    assert_no_page_is_held(model)


@pytest.mark.parametrize("config", [{}, MOE, HYBRID_MOE], ids=["dense", "experts", "hybrid"])
def test_a_nan_in_one_answer_reaches_no_other_and_not_the_next_user_of_its_page(config, decoder_device, tmp_path):
    toy = Toy(**config)
    toy.values["model.embed_tokens.weight"][7] = np.nan
    model, options = Model(toy.save(tmp_path), device=decoder_device), {"max_tokens": 4, "logit_bias": {7: -100}}
    good, bad, later = (model.generate(prompt, **options) for prompt in ([1, 2], [7] * 6, [3, 4, 5]))
    assert len(list(good)) == len(list(later)) == 4
    with pytest.raises(ValueError, match="NaN"):
        next(bad)
    assert [len(list(answer)) for answer in [model.generate([1, at], **options) for at in range(4)]] == [4] * 4


def test_a_failed_step_ends_its_answers_and_leaves_the_model_usable(model):
    wanted, run = list(model.generate([1, 2], max_tokens=3)), model._runner.run
    model._runner.run = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        next(model.generate([1, 2]))
    model._runner.run = run
    assert list(model.generate([1, 2], max_tokens=3)) == wanted


def test_a_request_that_fails_to_get_a_page_ends_no_other(model):
    new_page, failures = model._runner.new_page, [RuntimeError("once")]

    def fail_once():
        if failures:
            raise failures.pop()
        return new_page()

    model._runner.new_page = fail_once
    failing, other = (model.generate([1, 2], max_tokens=3) for _ in range(2))
    with pytest.raises(RuntimeError, match="once"):
        next(failing)
    assert len(list(other)) == 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_model_usable(tmp_path, device, rng):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    model = load(tmp_path, device, num_hidden_layers=1)
    wanted, interrupts = list(model.generate([1, 2], max_tokens=4)), 0
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in 10 ** rng.uniform(-5.5, -2.5, 1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                list(model.generate([1, 2], max_tokens=4))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert interrupts > 100
    assert ids_of(model.generate([1, 2], max_tokens=4)) == ids_of(wanted)
    assert_no_page_is_held(model)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_prompts_closes_and_threads_in_little_memory(seed, decoder_device, tmp_path):
    rng = np.random.default_rng(seed)
    model = load(tmp_path, decoder_device, **({}, {"model_type": "mistral", "sliding_window": 21}, HYBRID)[seed % 3])
    size, pages = page(model), (5, 7, 40, 40, 5, 9)[seed]
    starts = [rng.integers(211, size=3 * size).tolist() for _ in range(2)]

    def random_job():
        length = max(1, int(rng.integers(4)) * size + int(rng.integers(-6, 4)))
        prompt = (starts[rng.integers(2)][: rng.integers(4) * size] + rng.integers(211, size=length).tolist())[:length]
        options = {"max_tokens": int(rng.integers(1, 12)), "temperature": 1, "seed": int(rng.integers(99))}
        return prompt, options, int(rng.integers(4)) if rng.random() < 0.25 else None

    def read(jobs):
        answers = [model.generate(prompt, **options) for prompt, options, _ in jobs]
        tokens = []
        for answer, (_, options, closed_after) in zip(answers, jobs, strict=True):
            tokens.append(list(itertools.islice(answer, closed_after)))
            assert closed_after is not None or len(tokens[-1]) == options["max_tokens"]
            answer.close()
        return tokens

    groups = [[random_job() for _ in range(rng.integers(1, 6))] for _ in range(6)]
    lone_prompt, lone_options = starts[0][: 2 * size + 3], {"max_tokens": 8, "temperature": 1, "seed": 0}
    wanted = list(Model(tmp_path, device=decoder_device).generate(lone_prompt, **lone_options))
    limit_memory(model, pages)
    with ThreadPoolExecutor(3) as threads:
        answers = [tokens for group in threads.map(read, groups) for tokens in group]
    assert_no_page_is_held(model)
    assert model._runner.room() >= 0
    assert list(model.generate(lone_prompt, **lone_options)) == wanted

    prompts = [prompt for group in groups for prompt, _, _ in group]
    errors = [errors_of(model, prompt, tokens) for prompt, tokens in zip(prompts, answers, strict=True) if tokens]
    assert_close(np.concatenate(errors), model.device)
    assert max(map(max, errors)) < 0.15


@pytest.mark.gpu
def test_steps_without_graphs_give_the_same_bits(tmp_path, monkeypatch):
    def answer():
        model = load(tmp_path, "cuda", **MOE)
        tokens = list(model.generate(random_ids(600), max_tokens=20, temperature=1, seed=0))
        return tokens, {isinstance(step, _driver.KernelGraph) for step in model._runner._steps.kept.values()}

    wanted, are_graphs = answer()
    monkeypatch.setenv("NVFP4_NO_GRAPHS", "1")
    assert (are_graphs, answer()) == ({True}, (wanted, {False}))


@pytest.mark.gpu
def test_a_model_loads_and_runs_beside_a_thread_that_waits_for_the_whole_gpu(gpu, tmp_path):
    is_done = threading.Event()

    def synchronize():
        while not is_done.is_set():
            gpu.synchronize()

    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(synchronize)
        try:
            assert [len(list(load(tmp_path, "cuda").generate([1, 2], max_tokens=3))) for _ in range(3)] == [3] * 3
        finally:
            is_done.set()
        other.result()
