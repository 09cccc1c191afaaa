"""POST /v1/completions."""

import math
from collections.abc import AsyncIterator

from ..llm import Answer, Token
from .bodies import CompletionBody
from .errors import Json
from .reply import Reply, finite

_DEFAULTS = {"max_tokens": 16}  # as OpenAI's
_LOGPROBS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


class Completion(Reply):
    body: CompletionBody
    body_type, id_prefix, whole_object, chunk_object = CompletionBody, "cmpl-", "text_completion", "text_completion"

    def start(self) -> None:
        body, model = self.body, self.served.model
        top = {"top_logprobs": body.logprobs or 0}
        options = {**top, "json_schema": body.answer_schema()}
        needs_text = body.echo or body.logprobs is not None
        for prompt in body.prompt:
            ids = model.encode(prompt)
            text = prompt if isinstance(prompt, str) else model.decode(ids) if needs_text else ""
            for number in range(body.n):
                echo = self._keep(model.echo(ids, **top)) if body.echo and body.logprobs is not None else None
                answer = self._generate(ids, number, _DEFAULTS | body.options(number) | options)
                self.choices.append(self._parts(len(self.choices), text, echo, answer))

    def joined(self, parts: list[Json]) -> Json:
        whole = parts[-1] | {"text": "".join(each["text"] for each in parts)}
        if self.body.logprobs is not None:
            whole["logprobs"] = {name: [it for each in parts for it in each["logprobs"][name]] for name in _LOGPROBS}
        return whole

    async def _parts(self, index: int, prompt: str, echo: Answer | None, answer: Answer) -> AsyncIterator[Json]:
        def part(text: str, tokens: list[Token], offsets: list[int], reason: str | None = None) -> Json:
            logprobs = None if self.body.logprobs is None else self._logprobs(tokens, offsets)
            return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

        if self.body.echo:
            yield part(prompt, [], [])
        at = 0
        while echo and (tokens := await echo.read()):
            offsets = []
            for token in tokens:  # the tokenizer may have added a special token or a space, which the text lacks
                offsets.append(at)
                piece = token.text or self.served.spelling(token.id)
                at += next(len(each) for each in (piece, piece.removeprefix(" "), "") if prompt.startswith(each, at))
            yield part("", tokens, offsets)
        at = len(prompt)
        while tokens := await self._read(answer):
            offsets = [(at := at + len(token.text)) - len(token.text) for token in tokens]
            yield part("".join(token.text for token in tokens), tokens, offsets)
        yield part("", [], [], answer.finish_reason)

    def _logprobs(self, tokens: list[Token], offsets: list[int]) -> Json:
        """The first token of a prompt has none."""
        logprobs = [None if math.isnan(each.logprob) else finite(each.logprob) for each in tokens]
        tops = [None if math.isnan(each.logprob) else self._top(each) for each in tokens]
        return dict(zip(_LOGPROBS, (list(map(self.served.shown, tokens)), logprobs, tops, offsets), strict=True))

    def _top(self, token: Token) -> Json:
        """With the token itself. Of two ids that are spelled alike, the likelier counts."""
        top: Json = {}
        for each, logprob in *token.top, (token.id, token.logprob):
            top.setdefault(
                self.served.shown(token) if each == token.id else self.served.spelling(each), finite(logprob)
            )
        return top
