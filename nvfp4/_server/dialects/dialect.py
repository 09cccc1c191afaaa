"""Defines the interface of a dialect, and the object to which it reports the calls that it reads."""

import enum
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

from ..errors import Json
from ..events import Arguments, CallStart, Event
from .cursor import Cursor, Waits
from .lark import ANY_TEXT, Lark, Tool, text
from .schemas import Parameters

ID_LETTERS, ID_LENGTH = string.ascii_letters + string.digits, 9  # Mistral's templates accept no other ids.


class Outcome(enum.Enum):
    """Says what came after an opener, which is the marker that starts a call."""

    NO_CALL = enum.auto()  # The opener is only text, and the search goes on after it.
    # The call has no readable name. The cursor is past it, so its values are not searched for calls.
    MALFORMED = enum.auto()
    WHOLE = enum.auto()
    UNFINISHED = enum.auto()  # The call's JSON is left open, so that no client can run it.


class Calls:
    """Receives calls from a dialect, and emits events for those that name known tools.

    is_in_thought: whether the calls may turn out to be mentions, so that a dialect need not look far past one.
    """

    def __init__(
        self, tools: Mapping[str, Parameters], emit: Callable[[Event], None], *, is_parallel: bool, is_in_thought: bool
    ) -> None:
        self._tools, self._emit, self._is_parallel, self.is_in_thought = tools, emit, is_parallel, is_in_thought
        self.count = self.unknown_count = 0
        self._is_muted = False
        # A dialect caches here what it found by scanning to the end of the answer, so that it need not scan again.
        self.has_open_quote = self.is_rest_balanced = False

    def start(self, name: str) -> Parameters:
        """Commits to a call, and returns its tool's schema, which for an unknown tool allows anything."""
        self._is_muted = name not in self._tools or (self.count > 0 and not self._is_parallel)
        if name not in self._tools:
            self.unknown_count += 1
        elif not self._is_muted:
            self.count += 1
            self._emit(CallStart("".join(secrets.choice(ID_LETTERS) for _ in range(ID_LENGTH)), name))
        return self._tools.get(name, Parameters({}))

    def knows(self, name: str) -> bool:
        return name in self._tools

    def write(self, piece: str) -> None:
        if piece and not self._is_muted:
            self._emit(Arguments(piece))


class Dialect(ABC):
    """Parses and forces one format of call. `shown` is a chat with the call `probe(key=1)`, as rendered."""

    opener: ClassVar[str]  # This starts a call. It is empty if a call can only be at the start of the answer.
    line_opener: ClassVar[str] = ""  # This also starts a call, but only at the start of a line.
    markers: ClassVar[tuple[str, ...]] = ()  # This is all the markup that a tokenizer may have as special tokens.

    def __init__(self, shown: str) -> None:
        self.shown = shown

    @abstractmethod
    def matches_template(self) -> bool:
        """Returns whether the template writes calls in this form."""

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        """Reads from the start of an opener to the end of its call."""

    @abstractmethod
    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        """Returns the grammar rule for everything after the first opener, in a turn that consists of calls."""

    def forced_rule(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        opener = lark.marker(self.opener) if self.opener else ""
        return f"{opener} {self.rule_after_opener(lark, tools, is_parallel)}"

    def optional_rule(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        """Returns the rule for free text in which any call that starts must follow its schema."""
        if self.opener in lark.special_ids:
            return f"{ANY_TEXT} ({self.forced_rule(lark, tools, is_parallel)})?"
        opening = lark.lazy(f"{ANY_TEXT} {text(self.opener)}")
        return f"{ANY_TEXT} | {opening} {self.rule_after_opener(lark, tools, is_parallel)}"

    def fit(self, messages: list[Json]) -> list[Json]:
        """Rewrites a chat's earlier calls and thoughts into the only shape that the family's templates take."""
        return messages
