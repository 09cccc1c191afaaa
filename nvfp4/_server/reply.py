"""What the two endpoints share: a request's open answers, and its response as chunks or whole."""

import functools
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from ..llm import Answer, Model, Token
from .bodies import Body
from .call_grammar import CallGrammar
from .errors import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Served:
    """A model, with what is worked out once for all requests."""

    def __init__(self, model: Model, name: str) -> None:
        self.model, self.name, self.created = model, name, int(time.time())
        self.stop_ids, self.call_grammar = model.stop_ids, CallGrammar(model)
        self.token_bytes = functools.cache(model.token_bytes)
        model.generate([0], json_schema={}).close()  # the first schema indexes the vocabulary, and holds the GIL

    def spelling(self, token_id: int) -> str:
        """As OpenAI writes it, which for part of a character is as escapes."""
        try:
            return self.token_bytes(token_id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token_id))

    def shown(self, token: Token) -> str:
        """Without any part of it that a stop string has cut."""
        spelling = self.spelling(token.id)
        return token.text if token.text and token.text in spelling else spelling


class Reply(ABC):
    """`start` may take long, so it has a thread. `choices` then has the streamed parts of each choice."""

    body_type: ClassVar[type[Body]]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, served: Served, body: Any) -> None:
        self.served, self.body, self.choices = served, body, list[AsyncIterator[Json]]()
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": served.name}
        self._open: list[Answer] = []
        self._first_answers: list[Answer] = []  # of each prompt
        self._tokens, self._is_closed = 0, False

    @abstractmethod
    def start(self) -> None:
        """Opens every answer. A ValueError is the request's fault."""

    @abstractmethod
    def joined(self, parts: list[Json]) -> Json:
        """A whole choice."""

    def close(self) -> None:
        self._is_closed, self.choices = True, []
        for answer in self._open:
            answer.close()

    def chunk(self, choices: list[Json], *, has_usage: bool = False) -> Json:
        usage = {"usage": self._usage() if has_usage else None} if self.body.stream_options.include_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **usage}

    def whole(self, choices: list[list[Json]]) -> Json:
        joined = list(map(self.joined, choices))
        return {**self._head, "object": self.whole_object, "choices": joined, "usage": self._usage()}

    def _generate(self, ids: list[int], number: int, options: Json) -> Answer:
        stop_ids = self.served.stop_ids if self.body.stop_ids is None else self.body.stop_ids
        answer = self._keep(self.served.model.generate(ids, stop_ids=stop_ids, **options))
        self._first_answers += [answer] * (number == 0)
        return answer

    def _keep(self, answer: Answer) -> Answer:
        self._open.append(answer)
        if self._is_closed:
            answer.close()
            raise ConnectionAbortedError("the client left while its request was being started")
        return answer

    async def _read(self, answer: Answer) -> list[Token]:
        tokens = await answer.read()
        self._tokens += len(tokens)
        return tokens

    def _usage(self) -> Json:
        prompt = sum(each.prompt_tokens for each in self._first_answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._first_answers)},
        }


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
