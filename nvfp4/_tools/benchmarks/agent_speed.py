"""`nvfp4 bench --model NAME --agent`: times the work of a coding agent, whose context grows at every turn.

The model has its full size and random weights, but is built to count through the ids, so that every token can be
checked. Its drafts are right five times in six, whether they come from an MTP head or from the text.
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ... import _driver
from ...llm._workbench import generated_program, start_model, vocabulary_size
from ..random_models.configs import CONFIGS
from ..random_models.predictable import FallibleCheckpoint
from .errors import WrongResult

SYSTEM_TOKENS, READ_TOKENS, WRITTEN_TOKENS = 10_000, 3_000, 400
_LONG_TURNS, _CONVERSATIONS, _SHORT_TURNS = 16, 4, 5
_WRONG_SHARE = 1 / 6


class Turn(NamedTuple):
    prefilled: int  # This many of the prompt's tokens were not cached.
    first_token_seconds: float
    writing_seconds: float  # This runs from the first token to the last.
    steps: int


def run(name: str, *, as_json: bool) -> None:
    gpu = _driver.get_device(0)
    agent = Agent(name, SYSTEM_TOKENS + _LONG_TURNS * (READ_TOKENS + WRITTEN_TOKENS))
    figures: dict[str, dict[str, float] | None] = {}
    for what, conversations, turns in (
        (f"one conversation of {_LONG_TURNS} turns", 1, _LONG_TURNS),
        (f"{_CONVERSATIONS} conversations of {_SHORT_TURNS} turns at once", _CONVERSATIONS, _SHORT_TURNS),
    ):
        try:
            figures[what] = agent.measure(conversations, turns)
        except MemoryError:  # A small GPU may still hold the shorter conversations.
            figures[what] = None
    if as_json:
        print(json.dumps({"device": gpu.name, "model": name, "figures": figures}, indent=1))
        return
    print(f"{gpu.name}: {name}, built to be predictable, with five drafts in six right. Every token was checked")
    print(f"a system prompt has {SYSTEM_TOKENS:,} tokens, and a turn reads {READ_TOKENS:,} and writes {WRITTEN_TOKENS}")
    for what, row in figures.items():
        print(f"{what}:" if row else f"{what}: its KV cache does not fit in this GPU's memory")
        for label, figure in (row or {}).items():
            print(f"{label.replace('_', ' '):>34}: {figure:10,.{2 if figure < 100 else 0}f}")


class Agent:
    """Holds conversations with a model, through its public interface."""

    def __init__(self, name: str, context: int | None, device: str = "cuda:0", kv_bits: int = 16) -> None:
        config, self._rng = CONFIGS[name], np.random.default_rng(0)
        # No id comes twice in a conversation's answers, so prompt lookup finds only what `reading` has put there.
        self._cycle = _LONG_TURNS * (WRITTEN_TOKENS + 1) + 1
        program = generated_program(config, FallibleCheckpoint(config, self._cycle, _WRONG_SHARE), wants_mtp=True)
        self.model = start_model(program, device, context, drafts=None, kv_bits=kv_bits)
        self.answer(self.reading(0))  # This loads the kernels, and builds the commonest graphs.

    def measure(self, conversations: int, turns: int) -> dict[str, float]:
        """Times conversations that start at once with one system prompt, which nothing has cached."""
        system = self.filler(SYSTEM_TOKENS)
        readings = [[self.reading(turn) for turn in range(turns)] for _ in range(conversations)]

        def converse(own_readings: list[list[int]]) -> list[Turn]:
            chat, done = system, []
            for reading in own_readings:
                written, turn = self.answer(chat + reading)
                chat = chat + reading + written
                done.append(turn)
            return done

        start = time.perf_counter()
        with ThreadPoolExecutor(conversations) as threads:
            done = [turn for each in threads.map(converse, readings) for turn in each]
        later_tokens = len(done) * (WRITTEN_TOKENS - 1)
        return {
            "seconds": time.perf_counter() - start,
            "tokens_prefilled": sum(each.prefilled for each in done),
            "median_seconds_to_a_first_token": statistics.median(each.first_token_seconds for each in done),
            "tokens_per_second_of_one_answer": later_tokens / sum(each.writing_seconds for each in done),
            "tokens_per_step": later_tokens / sum(each.steps - 1 for each in done),
        }

    def answer(self, prompt: list[int]) -> tuple[list[int], Turn]:
        """Answers a prompt that ends with a `reading`, and checks every token."""
        start, ids, times = time.perf_counter(), [], []
        answer = self.model.generate(prompt, max_tokens=WRITTEN_TOKENS)
        for token in answer:
            ids.append(token.id)
            times.append(time.perf_counter())
        if ids != list(range(prompt[-1] + 1, prompt[-1] + 1 + WRITTEN_TOKENS)):
            raise WrongResult("an answer is not the one that the model was built to give")
        return ids, Turn(len(prompt) - answer.cached_tokens, times[0] - start, times[-1] - times[0], answer.steps)

    def reading(self, turn: int) -> list[int]:
        """Returns a turn's new text. It ends with the id that its answer counts on from.

        For prompt lookup, it also quotes that answer, with a stray id after one token in six.
        """
        first, quote = turn * (WRITTEN_TOKENS + 1), []
        for each in range(first, first + WRITTEN_TOKENS + 1):
            quote += [each, *self.filler(1)] if self._rng.random() < _WRONG_SHARE else [each]
        return [*quote, *self.filler(READ_TOKENS - len(quote) - 1), first]

    def filler(self, length: int) -> list[int]:
        """Returns random ids that no answer has."""
        return self._rng.integers(self._cycle, vocabulary_size(self.model), length).tolist()
