"""POST /v1/completions."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from ...llm import Answer, Token
from ..errors import Json
from .bodies import List, TopCount
from .choices import Choices, ChoicesBody, finite
from .reply import Choice

_DEFAULTS = {"max_tokens": 16}  # This is OpenAI's default.
_LOGPROBS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def _many(prompt: Any) -> Any:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_many else [prompt]


def _checked_prompt(prompt: Any) -> Any:
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
        raise ValueError("must be a string or a list of token ids")
    return prompt


class _Body(ChoicesBody):
    prompt: Annotated[List[Annotated[Any, AfterValidator(_checked_prompt)]], BeforeValidator(_many)]
    echo: bool = False
    logprobs: TopCount | None = Field(None, validation_alias=AliasChoices("logprobs", "top_logprobs"))

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)


class Completion(Choices):
    body: _Body
    body_type = _Body
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def prepare(self) -> list[Callable[[], Choice]]:
        body, model = self.body, self.served.model
        top = {"top_logprobs": body.logprobs or 0}
        options = _DEFAULTS | body.options() | top | {"json_schema": body.answer_schema()}
        prompts = list(map(model.encode, body.prompt))

        def open(index: int) -> Choice:
            at, number = divmod(index, body.n)
            ids, text = prompts[at], body.prompt[at]
            if not isinstance(text, str):  # Only an echo, and the offsets that come with logprobs, need its text.
                text = model.decode(ids) if body.echo or body.logprobs is not None else ""
            echo = self.answers.echo(ids, **top) if body.echo and body.logprobs is not None else None
            return self._chunks(index, text, echo, self.answers.generate(ids, number, options))

        return [functools.partial(open, index) for index in range(body.answers)]

    def empty_part(self, index: int) -> Json:
        return self._part(index, "", [], [])

    def joined(self, parts: list[Json]) -> Json:
        whole = parts[-1] | {"text": "".join(each["text"] for each in parts)}
        if self.body.logprobs is not None:
            whole["logprobs"] = {name: [it for each in parts for it in each["logprobs"][name]] for name in _LOGPROBS}
        return whole

    def _part(self, index: int, text: str, tokens: list[Token], offsets: list[int]) -> Json:
        logprobs = None if self.body.logprobs is None else self._logprobs(tokens, offsets)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}

    async def _chunks(self, index: int, prompt: str, echo: Answer | None, answer: Answer) -> Choice:
        if self.body.echo:
            yield [self.chunk(self._part(index, prompt, [], []))]
        at = 0
        while echo and (tokens := await echo.read()):
            offsets = []
            for token in tokens:  # The tokenizer may have added a special token or a space that the text lacks.
                offsets.append(at)
                piece = token.text or self.served.spelling(token.id)
                at += next(len(each) for each in (piece, piece.removeprefix(" "), "") if prompt.startswith(each, at))
            yield [self.chunk(self._part(index, "", tokens, offsets))]
        at = len(prompt)
        while tokens := await self.answers.read(answer):
            offsets = []
            for token in tokens:
                offsets.append(at)
                at += len(token.text)
            yield [self.chunk(self._part(index, "".join(token.text for token in tokens), tokens, offsets))]
        self.answers.finish(answer)
        yield [self.chunk(self.empty_part(index) | {"finish_reason": answer.finish_reason})]

    def _logprobs(self, tokens: list[Token], offsets: list[int]) -> Json:
        """Returns the logprobs of these tokens. Those of a prompt's first token are None."""
        logprobs = [None if math.isnan(each.logprob) else finite(each.logprob) for each in tokens]
        tops = [None if math.isnan(each.logprob) else self._top(each) for each in tokens]
        return dict(zip(_LOGPROBS, (list(map(self.served.shown, tokens)), logprobs, tops, offsets), strict=True))

    def _top(self, token: Token) -> Json:
        """Returns the top logprobs by spelling, with the token's own. Of two ids spelled alike, the likelier wins."""
        top: Json = {}
        for each, logprob in *token.top, (token.id, token.logprob):
            top.setdefault(
                self.served.shown(token) if each == token.id else self.served.spelling(each), finite(logprob)
            )
        return top
