"""Calls that have been made before.

A decode loop makes the same calls again and again. Checking and packing one costs more than launching it, so a call
whose operands have the same fingerprints goes straight to its launch. Without `out`, nothing can overlap the result,
so x may be anywhere. Only addresses and layouts are kept, so no array is kept alive.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._arrays.library import UNKNOWN, Library
from .._arrays.ordering import note_launch, stream_handle
from .._core.view import WIDEST_LOAD, Layout
from .._driver import LEGACY_STREAM
from .._runtime.caches import Bounded


class Repeat(NamedTuple):
    """A launch that needs no ordering between libraries."""

    launch: Any  # an Enqueue with `out`, and else a Movable
    library: Library | None  # whose current stream it runs on; None if the caller gave a stream
    device: int
    result: Layout


_seen: Bounded[Repeat] = Bounded(4096)


def remember(key: tuple[Hashable, ...], repeat: Repeat | None) -> None:
    if repeat is not None and UNKNOWN not in key:
        _seen.put(key, repeat)


def run_again(key: Hashable, stream: Any) -> bool:
    """For a call with `out`. Returns whether it was known, and so has been launched."""
    repeat = _seen.get(key)
    if repeat is None:
        return False
    launch, library, device, _ = repeat
    stream = library.current_stream(device) or LEGACY_STREAM if library else stream_handle(stream)
    launch(stream)
    if library and stream != LEGACY_STREAM:
        note_launch(library, stream, device)
    return True


def make_again(key: Hashable, stream: Any, x_library: Library, x_address: int) -> Any:
    """For a call without `out`. Returns its result if it was known, and else None."""
    repeat = _seen.get(key)
    if repeat is None:
        return None
    launch, library, device, layout = repeat
    stream = library.current_stream(device) or LEGACY_STREAM if library else stream_handle(stream)
    address, result = x_library.new_result(layout, stream)
    if address % WIDEST_LOAD != layout.misalignment:  # as a user's own allocator could make it
        return None
    launch(x_address, address)(stream)
    if library and stream != LEGACY_STREAM:
        note_launch(library, stream, device)
    return result
