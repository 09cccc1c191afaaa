"""`nvfp4 bench --model NAME --generate`: a whole model of random weights, timed by the wall clock."""

import json
import statistics
import time
from typing import Any

import numpy as np

from .. import _driver
from .._core.formats import UINT8
from .._runtime.transfer import allocate
from ..llm import Model
from ..llm._program import Product, Step
from .random_model import CONFIGS, decoder_mismatch, logprob_mismatch, random_step, sampled
from .timing import Timer
from .workload import WrongResult

_ANSWER, _SAMPLES, _CHECKED_TOKENS = 128, 5, 40
_SHORT, _TIMED, _LONG = 128, 512, 4096  # prompts
_SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


def run(name: str, *, as_json: bool) -> None:
    timer = Timer(_driver.get_device(0))
    # The CPU would take minutes over the whole model, so it checks one block, and the whole must agree with itself.
    if mismatch := decoder_mismatch(random_step(CONFIGS[name] | {"num_hidden_layers": 1}), _CHECKED_TOKENS):
        raise WrongResult(f"with one block, {mismatch}")
    step = random_step(CONFIGS[name])
    limit = 1e6 / _read_time(timer, nbytes := _touched_bytes(step))
    model = Model._of(step, "cuda:0", _LONG + _ANSWER + 1)
    ids, logprobs = sampled(model, _TIMED)
    if mismatch := logprob_mismatch(ids, logprobs, model.logits(ids)):
        raise WrongResult(mismatch)

    speeds = {
        f"after a prompt of {_SHORT}": _speeds(model, _SHORT)[1],
        "the same with top-k and top-p": _speeds(model, _SHORT, **_SAMPLING)[1],
        f"after a prompt of {_LONG}": (long := _speeds(model, _LONG))[1],
        f"reading a prompt of {_TIMED}": _speeds(model, _TIMED)[0],
        f"reading a prompt of {_LONG}": long[0],
    }
    if as_json:
        facts = {"device": timer.device.name, "model": name, "bytes": nbytes, "limit": limit, "way": model._runner.way}
        print(json.dumps(facts | {"tokens_per_second": speeds}, indent=1))
        return
    print(f"{timer.device.name}: {name} with random weights, checked against the CPU, in tokens a second")
    print(f"a token touches {nbytes / 1e9:.2f} GB of weights; one plain read of as much allows {limit:,.0f}")
    print(f"it runs by {model._runner.way}")
    for what, speed in speeds.items():
        print(f"{what:>30}: {speed:7,.0f}" + ("" if what.startswith("reading") else f"  {speed / limit:.0%} of that"))


def _touched_bytes(step: Step) -> int:
    products = [each for each in (*step.body, *step.head) if isinstance(each, Product)]
    return sum(
        w.nbytes * each.experts.width // w.shape[0] if each.experts else w.nbytes
        for each in products
        for w in filter(None, (each.w, each.up))
    )


def _read_time(timer: Timer, nbytes: int) -> float:
    memory = allocate((1, nbytes), UINT8, timer.device.ordinal)
    return min(timer.chain(calls) for calls in timer.reads(memory, nbytes, overlap=False))


def _speeds(model: Model, length: int, **options: Any) -> tuple[float, float]:
    """Medians: of the prompt, up to the first token, and of the tokens after that."""
    rng, reading, writing = np.random.default_rng(0), [], []
    for seed in range(_SAMPLES):
        prompt = rng.integers(model._vocabulary, size=length).tolist()
        start = time.perf_counter()
        times = [time.perf_counter() for _ in model.generate(prompt, max_tokens=_ANSWER + 1, seed=seed, **options)]
        reading.append(length / (times[0] - start))
        writing.append(_ANSWER / (times[_ANSWER] - times[0]))
    return statistics.median(reading), statistics.median(writing)
