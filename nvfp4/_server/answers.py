"""Counts and times the open answers of one request, and closes them when the request ends."""

import time
from typing import Any

from ..llm import Answer, Token
from .errors import Json
from .events import Usage
from .record import Record
from .served import Served


class Answers:
    def __init__(self, served: Served, record: Record) -> None:
        self._served, self._record = served, record
        self._open: dict[Answer, _Progress] = {}
        self._is_closed = False

    @property
    def usage(self) -> Usage:
        """Returns the token counts of all the request's answers so far, with each prompt counted once."""
        return self._record.usage

    def generate(self, ids: list[int], number: int, options: Json) -> Answer:
        """Starts answer `number` of those to one prompt. Any seed is offset by `number`, so that they differ."""
        seed = options.get("seed")
        options = {
            "stop_ids": self._served.stop_ids,
            **options,
            "seed": None if seed is None else (seed + number) % 2**64,
        }
        return self._keep(self._served.model.generate(ids, **options), is_first=number == 0)

    def echo(self, ids: list[int], **options: Any) -> Answer:
        return self._keep(self._served.model.echo(ids, **options), is_first=False)

    async def read(self, answer: Answer) -> list[Token]:
        """Waits for a generated answer's next tokens, and returns them. An empty list means that it has ended."""
        tokens, progress, now = await answer.read(), self._open[answer], time.perf_counter()
        if progress.last_time is None and progress.counts_prompt:
            self._record.add_prompt(answer.prompt_tokens, answer.cached_tokens)
        if tokens:
            self._record.add_tokens(len(tokens), progress.last_time, now)
        progress.tokens, progress.last_time = progress.tokens + len(tokens), now
        return tokens

    def finish(self, answer: Answer, *, unused: int = 0) -> None:
        """Ends an answer. `unused` counts the last tokens that were read but lie past a stop string."""
        if progress := self._open.pop(answer, None):
            self._record.end_answer(accepted_drafts=max(progress.tokens - answer.steps, 0), unused=unused)
        answer.close()

    def close(self) -> None:
        self._is_closed = True
        for answer in list(self._open):
            self.finish(answer)

    def _keep(self, answer: Answer, *, is_first: bool) -> Answer:
        self._open[answer] = _Progress(counts_prompt=is_first)
        if self._is_closed:
            answer.close()
            raise ConnectionAbortedError("the client left while its request was being started")
        return answer


class _Progress:
    def __init__(self, *, counts_prompt: bool) -> None:
        self.counts_prompt, self.tokens = counts_prompt, 0
        self.last_time: float | None = None
