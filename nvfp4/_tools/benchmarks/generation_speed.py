"""`nvfp4 bench --model NAME --generate`: times a whole model of random weights by the wall clock."""

import json
import statistics
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from ... import _driver
from ..._core.formats import UINT8
from ..._runtime.transfer import allocate
from ...llm import Model
from ...llm._workbench import bytes_per_token, how_steps_run, start_model, vocabulary_size
from ..random_models.configs import CONFIGS, with_few_blocks
from ..random_models.model import random_program
from ..reference.decoder import decoder_mismatch, logprob_mismatch, sample_answer
from .errors import WrongResult
from .timing import Timer

_ANSWER, _CHECKED_TOKENS, _REPEATS = 128, 40, 5
_SHORT, _MEDIUM, _LONG, _LONGEST, _CHAT = 128, 512, 4096, 32768, 32000  # These are prompts' lengths, in tokens.
_SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_SPEED = "tokens per second"


def run(name: str, *, as_json: bool) -> None:
    timer = Timer(_driver.get_device(0))
    # The CPU would take minutes over the whole model, so it checks a few blocks. The whole model is checked
    # against itself: the logprobs from decoding must agree with the logits from a prefill of the same ids.
    if mismatch := decoder_mismatch(random_program(with_few_blocks(CONFIGS[name])), _CHECKED_TOKENS):
        raise WrongResult(f"with a few blocks, {mismatch}")
    program = random_program(CONFIGS[name])
    nbytes = bytes_per_token(program)
    limit = 1e6 / _read_time(timer, nbytes)
    model = start_model(program, "cuda:0", _LONGEST + _ANSWER + 1)
    ids, logprobs = sample_answer(model, _MEDIUM)
    if mismatch := logprob_mismatch(ids, logprobs, model.logits(ids)):
        raise WrongResult(mismatch)

    figures, way = _Client(model, vocabulary_size(model)).measure(), how_steps_run(model)
    if as_json:
        facts = {"device": timer.device.name, "model": name, "bytes": nbytes, "limit": limit, "way": way}
        print(json.dumps(facts | {unit.replace(" ", "_"): each for unit, each in figures.items()}, indent=1))
        return
    print(f"{timer.device.name}: {name} with random weights and no drafts, checked against the CPU")
    print(f"a token touches {nbytes / 1e9:.2f} GB of weights; one plain read of as much allows {limit:,.0f} {_SPEED}")
    print(f"a lone token runs by {way}")
    for unit, each in figures.items():
        decimals = 2 if unit == "seconds" else 1
        for what, figure in each.items():
            print(f"{what:>42}: {figure:9,.{decimals}f} {unit}")


class _Speeds(NamedTuple):
    """Tokens a second: of a prompt, timed up to the answer's first token, and of the answer's tokens after that."""

    prefill: float
    decode: float


def _read_time(timer: Timer, nbytes: int) -> float:
    """Returns the microseconds that a plain read of that many bytes takes."""
    memory = allocate((1, nbytes), UINT8, timer.device.ordinal)
    return min(timer.chain(calls) for calls in timer.reads(memory, nbytes, overlap=False))


class _Client:
    """Times a model through its public interface. Prompts are random, so only `_next_turn` hits the prefix cache."""

    def __init__(self, model: Model, vocabulary: int) -> None:
        self._model, self._vocabulary, self._rng = model, vocabulary, np.random.default_rng(1)

    def measure(self) -> dict[str, dict[str, float]]:
        """Returns every figure, by its unit and then by its label."""
        alone = {
            length: self._alone(length, 1 if length == _LONGEST else _REPEATS)
            for length in (_SHORT, _MEDIUM, _LONG, _LONGEST)
        }
        return {
            _SPEED: {
                **{f"after a prompt of {length}": alone[length].decode for length in (_SHORT, _LONG, _LONGEST)},
                f"after {_SHORT}, with top-k and top-p": self._alone(_SHORT, _REPEATS, **_SAMPLING).decode,
                f"after {_SHORT}, beside a busy Python thread": self._beside_a_busy_thread(),
                **{
                    f"{count} sequences at once, in all": statistics.median(self._together(count) for _ in range(3))
                    for count in (2, 8, 32)
                },
                **{f"reading a prompt of {length}": alone[length].prefill for length in (_MEDIUM, _LONG, _LONGEST)},
            },
            "milliseconds": {f"first token of a turn of 30 after {_CHAT}": 1e3 * self._next_turn()},
            "seconds": {f"200 prompts of {_SHORT}, with answers of 32": self._many()},
        }

    def _prompt(self, length: int) -> list[int]:
        return self._rng.integers(self._vocabulary, size=length).tolist()

    def _alone(self, length: int, repeats: int, **options: Any) -> _Speeds:
        """Returns the median speeds of one request at a time, with a prompt of that length."""
        prefill, decode = [], []
        for seed in range(repeats):
            prompt, start = self._prompt(length), time.perf_counter()
            answer = self._model.generate(prompt, max_tokens=_ANSWER + 1, seed=seed, **options)
            times = [time.perf_counter() for _ in answer]
            prefill.append(length / (times[0] - start))
            decode.append(_ANSWER / (times[_ANSWER] - times[0]))
        return _Speeds(statistics.median(prefill), statistics.median(decode))

    def _beside_a_busy_thread(self) -> float:
        """Returns the decode speed while another thread competes for the GIL."""
        is_done = threading.Event()

        def spin() -> None:
            while not is_done.is_set():
                pass

        thread = threading.Thread(target=spin)
        thread.start()
        try:
            return self._alone(_SHORT, _REPEATS).decode
        finally:
            is_done.set()
            thread.join()

    def _together(self, count: int) -> float:
        """Returns the total tokens a second of `count` concurrent answers, from when all have their first token."""
        answers = [self._model.generate(self._prompt(_SHORT), max_tokens=_ANSWER + 1) for _ in range(count)]
        rounds = [time.perf_counter() for _ in zip(*answers, strict=True)]
        return count * _ANSWER / (rounds[_ANSWER] - rounds[0])

    def _next_turn(self) -> float:
        """Returns the median seconds to the first token when a long, cached chat gets 30 new tokens."""
        chat, times = self._prompt(_CHAT - 100), []
        for _ in range(1 + _REPEATS):
            start = time.perf_counter()
            answer = self._model.generate(chat, max_tokens=100)
            chat = [*chat, next(answer).id]
            times.append(time.perf_counter() - start)
            chat = [*chat, *(token.id for token in answer)][:_CHAT] + self._prompt(30)
        return statistics.median(times[1:])

    def _many(self) -> float:
        """Returns the seconds that it takes to answer 200 prompts that all arrive at once."""
        prompts, start = [self._prompt(_SHORT) for _ in range(200)], time.perf_counter()
        answers = [self._model.generate(prompt, max_tokens=32) for prompt in prompts]
        if any(len(list(answer)) != 32 for answer in answers):
            raise WrongResult("an answer ended early")
        return time.perf_counter() - start
