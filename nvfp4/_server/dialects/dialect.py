"""What every dialect provides, and where it puts the calls that it reads."""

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

ID_LETTERS, ID_LENGTH = string.ascii_letters + string.digits, 9  # Mistral's templates take no other ids


class Outcome(enum.Enum):
    """What came after an opener."""

    NO_CALL = enum.auto()  # the opener is only text, and the search goes on after it
    MALFORMED = enum.auto()  # a call with no name that can be read. The cursor is past it, so no value is searched
    WHOLE = enum.auto()
    UNFINISHED = enum.auto()  # its JSON is left open, so that no client can run it


class Calls:
    """Takes calls from a dialect, and makes events of those to known tools.

    is_in_thought: whether the calls may turn out to be mentions, so that a dialect need not look far past one.
    """

    def __init__(
        self, tools: Mapping[str, Parameters], emit: Callable[[Event], None], *, is_parallel: bool, is_in_thought: bool
    ) -> None:
        self._tools, self._emit, self._is_parallel, self.is_in_thought = tools, emit, is_parallel, is_in_thought
        self.count = self.unknown_count = 0
        self._is_muted = False
        # What a dialect has found by looking to the end of the answer, so that it need not look again.
        self.has_open_quote = self.is_rest_balanced = False

    def start(self, name: str) -> Parameters:
        """Commits to a call. Gives its tool's schema, which for an unknown tool allows anything."""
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
    """`shown` is a chat with a call to `probe`, as the model's template writes it."""

    opener: ClassVar[str]  # it is empty where a call can only start the answer
    line_opener: ClassVar[str] = ""  # what also opens a call, but only at the start of a line
    markers: ClassVar[tuple[str, ...]] = ()  # all of its markup that a tokenizer may have as special tokens

    def __init__(self, shown: str) -> None:
        self.shown = shown

    @abstractmethod
    def is_the_templates(self) -> bool:
        """Whether the template writes calls in this form."""

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        """Reads from the start of an opener to the end of its call."""

    @abstractmethod
    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        """Gives the rule for the rest of a turn of calls."""

    def forced_rule(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        opener = lark.marker(self.opener) if self.opener else ""
        return f"{opener} {self.rule_after_opener(lark, tools, is_parallel)}"

    def optional_rule(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        """Gives the rule for any text, in which a call that starts must keep to its schema."""
        if self.opener in lark.special_ids:
            return f"{ANY_TEXT} ({self.forced_rule(lark, tools, is_parallel)})?"
        opening = lark.lazy(f"{ANY_TEXT} {text(self.opener)}")
        return f"{ANY_TEXT} | {opening} {self.rule_after_opener(lark, tools, is_parallel)}"

    def fit(self, messages: list[Json]) -> list[Json]:
        """Rewrites a chat's earlier calls and thoughts into the only shape that the family's templates take."""
        return messages
