"""Every cache of plans, launches and calls is made here, so that one call empties them all."""

import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from .._core.packed import intern_packed_layout
from .._core.view import intern_layout

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")

_clearers: list[Callable[[], None]] = [intern_layout.cache_clear, intern_packed_layout.cache_clear]


def memoize(capacity: int) -> Callable[[Function], Function]:
    """Returns an LRU-cache decorator whose cache `reset` empties."""

    def decorate(function: Function) -> Function:
        cached = functools.lru_cache(capacity)(function)
        _clearers.append(cached.cache_clear)
        return cast(Function, cached)

    return decorate


class BoundedCache(OrderedDict[Hashable, Value]):
    """A dict that evicts its oldest entry when `put` finds it full, and that `reset` empties."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        _clearers.append(self.clear)

    def put(self, key: Hashable, value: Value) -> None:
        if len(self) >= self.capacity:
            self.popitem(last=False)
        self[key] = value


def reset() -> None:
    """Empties every cache. Call it when the tuning, the cubins or the description of a GPU has changed."""
    for clear in _clearers:
        clear()


# At a fork another thread may hold the lock of a prepared launch, which the child could then never take.
os.register_at_fork(after_in_child=reset)
