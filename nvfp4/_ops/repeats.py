"""Calls that have been made before.

A decode loop makes the same calls on the same buffers again and again. Checking and packing one costs
more than launching it, so a call whose operands have the same fingerprints goes straight to its launch.
Only addresses and layouts are kept, so no array is kept alive.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._arrays.library import UNKNOWN, Library
from .._arrays.ordering import note_launch, stream_handle
from .._driver import LEGACY_STREAM
from .._runtime.caches import Bounded
from .._runtime.launches import Enqueue


class Repeat(NamedTuple):
    """A launch that needs no ordering between libraries."""

    launch: Enqueue
    library: Library | None  # whose current stream it runs on; None if the caller gave a stream
    device: int


_seen: Bounded[Repeat] = Bounded(4096)


def remember(key: tuple[Hashable, ...], repeat: Repeat | None) -> None:
    if repeat is not None and UNKNOWN not in key:
        _seen.put(key, repeat)


def run_again(key: Hashable, stream: Any) -> bool:
    """Returns whether the call was known, and so has been launched."""
    repeat = _seen.get(key)
    if repeat is None:
        return False
    launch, library, device = repeat
    if library is None:
        launch(stream_handle(stream))
        return True
    current = library.current_stream(device) or LEGACY_STREAM
    launch(current)
    if current != LEGACY_STREAM:
        note_launch(library, current, device)
    return True
