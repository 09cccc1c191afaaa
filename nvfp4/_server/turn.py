"""Runs one turn of a chat: encodes its prompt, builds the grammar of its calls, and parses its answers into events."""

import bisect
import collections
import functools
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from ..llm import Answer, SchemaError, Token
from .answers import Answers
from .chat import Chat, no_parameters
from .dialects.lark import Lark, Tool
from .dialects.parser import Parser
from .dialects.schemas import Inexpressible, Parameters
from .errors import Json, refusal
from .events import End, Event, Usage
from .served import Served


class Update(NamedTuple):
    """Holds what an answer has produced since the last update. The last event of an answer is an End."""

    events: list[Event]
    tokens: list[Token]


class Turn:
    """Runs one turn. The constructor encodes the prompt and `open` may compile a grammar, so call both in a thread."""

    def __init__(self, served: Served, chat: Chat, answers: Answers) -> None:
        self._served, self._chat, self._answers = served, chat, answers
        self._tools = _callable_tools(chat)
        stop = chat.options.get("stop", served.stop_strings)
        self._stop = [stop] if isinstance(stop, str) else stop
        if chat.is_continued and (chat.schema is not None or chat.tool_choice == "required"):
            raise refusal(
                "messages", "ends with the assistant's, which cannot be continued under a schema or a forced call"
            )
        self.ids = served.prompts.encode(chat)
        start, end = served.model.thought_markers
        written = chat.messages[-1]["content"] if chat.is_continued else ""
        self._is_thinking = served.model.is_thinking(self.ids) or (
            written.lstrip().startswith(start) and end not in written
        )
        # This is set once the schemas fail to compile. Those of non-strict tools are then not enforced.
        self._drops_schemas = False

    def open(self, number: int = 0) -> AsyncIterator[Update]:
        """Starts answer `number`. Stop strings are left to the parser, which knows which text is content."""
        options = self._chat.options | {"stop": ()}
        try:
            answer = self._answers.generate(self.ids, number, options | self._grammars)
        except SchemaError:
            if self._drops_schemas or all(each.is_strict for each in self._tools):
                raise
            self._drops_schemas = True
            vars(self).pop("_grammars", None)
            return self.open(number)
        return self._updates(answer)

    @functools.cached_property
    def _grammars(self) -> Json:
        """Returns the options for `generate` that force calls or a schema.

        Non-strict tools are enforced if possible.
        """
        chat, dialect, lark = self._chat, self._served.dialects[0], Lark(self._served.special_markers)
        is_free = chat.tool_choice == "auto" and chat.schema is None
        if not self._tools or (is_free and not any(each.is_strict for each in self._tools)):
            return {"json_schema": chat.schema}
        tools = [
            each._replace(parameters=Parameters({})) if self._drops_schemas and not each.is_strict else each
            for each in self._tools
        ]
        try:
            calls = dialect.forced_rule(lark, tools, chat.is_parallel)
            only_calls = start = lark.source(calls)
            if is_free:
                start = lark.source(dialect.optional_rule(lark, tools, chat.is_parallel))
            elif chat.tool_choice == "auto":
                start = lark.source(f"{calls} | {lark.json(chat.schema or {})}")
        except (Inexpressible, ValueError, RecursionError) as error:
            raise SchemaError(f"a tool's schema cannot be used: {error}") from None
        return {"grammar": start, "thought_grammar": only_calls if dialect.opener else None}

    async def _updates(self, answer: Answer) -> AsyncIterator[Update]:
        served, tools = self._served, {each.name: each.parameters for each in self._tools}
        parser = Parser(
            served.dialects,
            tools,
            served.model.thought_markers,
            is_thinking=self._is_thinking,
            is_parallel=self._chat.is_parallel,
            stop=self._stop,
        )
        starts, length = list[int](), 0  # These are the offset of each token's text, and the length of all the text.
        # This holds the tokens that a stop string may yet cut, each with its offset.
        waiting = collections.deque[tuple[int, Token]]()
        while True:
            tokens, events = await self._answers.read(answer), list[Event]()
            for run in _runs(tokens, served):
                texts = [each.text or self._marker_text(each, parser) for each in run]
                for token, text in zip(run, texts, strict=True):
                    starts.append(length)
                    waiting.append((length, token))
                    length += len(text)
                events += parser.feed("".join(texts))
            if not tokens:
                events += parser.finish(is_cut=answer.finish_reason != "stop")
            end = events[-1] if events and isinstance(events[-1], End) else None
            sure = []  # No stop string can cut these tokens any more.
            while waiting and (not self._stop or waiting[0][0] + len(waiting[0][1].text) <= parser.settled):
                if end and end.stop_string and waiting[0][0] == parser.settled:
                    break
                sure.append(waiting.popleft()[1])
            if end is None:
                yield Update(events, sure)
                continue
            if waiting and (kept := parser.settled - waiting[0][0]) > 0:
                token = waiting.popleft()[1]
                sure.append(token._replace(text=token.text[:kept]))
            thought = bisect.bisect_left(starts, parser.thought_length)
            usage = Usage(answer.prompt_tokens, answer.cached_tokens, len(starts) - len(waiting), thought)
            self._answers.finish(answer, unused=len(waiting))
            yield Update([*events[:-1], end._replace(usage=usage)], sure)
            return

    def _marker_text(self, token: Token, parser: Parser) -> str:
        """Returns the text to parse for a token that has none.

        That is the spelling of a special token that is markup or is inside a call, and otherwise nothing.
        """
        served = self._served
        if not served.is_special(token.id):
            return ""
        spelling = served.spelling(token.id)
        marks_a_thought = any(each.startswith(spelling) for each in served.model.thought_markers)
        marks_a_call = self._tools and spelling in served.special_markers
        return spelling if marks_a_thought or marks_a_call or parser.is_in_call else ""


def _runs(tokens: list[Token], served: Served) -> Iterator[list[Token]]:
    """Splits tokens before each special one, since its text depends on the parser's state after the earlier ones."""
    start = 0
    for at, token in enumerate(tokens):
        if not token.text and served.is_special(token.id):
            yield tokens[start:at]
            start = at
    yield tokens[start:]


def _callable_tools(chat: Chat) -> list[Tool]:
    functions = [each["function"] for each in chat.tools]
    tools = {
        each["name"]: Tool(each["name"], Parameters(_schema_of(each)), bool(each.get("strict"))) for each in functions
    }
    if len(tools) < len(functions):
        raise refusal("tools", "has two functions of the same name")
    if chat.allowed_tools is not None:
        if not tools.keys() >= set(chat.allowed_tools):
            raise refusal("tool_choice", "names a function that is not in tools")
        tools = {name: tools[name] for name in chat.allowed_tools}
    if chat.tool_choice == "required" and not tools:
        raise refusal("tool_choice", "is required, and there are no tools")
    return list(tools.values())


def _schema_of(function: Json) -> Json:
    return no_parameters() if function.get("parameters") is None else function["parameters"]
