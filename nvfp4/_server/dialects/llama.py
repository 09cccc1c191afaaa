"""Handles the calls of Llama 3, which have no marker: the answer is {"name": NAME, "parameters": {...}}."""

import re

from ..errors import Json
from .cursor import Cursor, Waits
from .dialect import Calls, Dialect, Outcome
from .json_text import json_call_rule, read_json_call
from .lark import Lark, Tool

_BETWEEN_CALLS = re.compile(r"[\s;]*")


class Llama(Dialect):
    opener = ""

    def matches_template(self) -> bool:
        return '"parameters": {"key"' in self.shown

    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        outcome, end = Outcome.NO_CALL, cursor.at
        yield from cursor.skip_spaces()
        while (yield from cursor.sees("{")):
            if (latest := (yield from read_json_call(cursor, calls, is_marked=False))) is Outcome.NO_CALL:
                break
            if (outcome := latest) is Outcome.UNFINISHED:
                return outcome
            end = cursor.at
            yield from cursor.run(_BETWEEN_CALLS)
        cursor.at = end
        return outcome

    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        """Returns the rule for a single call, since Llama's templates take only one at a time."""
        return f'{json_call_rule(lark, tools, "parameters")} "}}"'

    def optional_rule(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        return rf"{self.forced_rule(lark, tools, is_parallel)} | /\s*[^{{\s](?s:.*)/"

    def fit(self, messages: list[Json]) -> list[Json]:
        """Splits a turn with several calls into a turn for each, placed just before its result."""
        fitted, waiting = list[Json](), list[Json]()
        for message in messages:
            count = 1 if message["role"] == "tool" else len(waiting)
            fitted += [*waiting[:count], message]
            del waiting[:count]
            if len(calls := message.get("tool_calls", [])) > 1:
                fitted.pop()
                waiting = [message | {"tool_calls": [each]} for each in calls]
        return fitted + waiting
