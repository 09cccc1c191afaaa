"""Calls that have been made before.

A decode loop makes the same calls again and again, and checking one costs more than launching it. So a call with `out`
goes straight to its launch if its operands have the same fingerprints. Without `out`, nothing can overlap the result,
so they need only be of the same kinds, and all of a model's layers of one shape share an entry. No array is kept alive.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from .._arrays.library import UNKNOWN, Library
from .._arrays.ordering import note_launch, stream_handle
from .._core.operands import Addresses
from .._core.view import WIDEST_LOAD
from .._driver import LEGACY_STREAM
from .._runtime.caches import BoundedCache


@dataclass(slots=True)
class Repeat:
    """A launch that needs no ordering between libraries."""

    launch: Any  # an Enqueue with `out`, and else a Bind
    stream_owner: Library | None  # whose current stream it runs on; None if the caller gave a stream
    device: int
    make: Any  # without `out`, the result's Maker
    misalignment: int  # of the result


_seen: BoundedCache[Repeat] = BoundedCache(4096)


def remember(key: tuple[Hashable, ...], repeat: Repeat | None) -> None:
    """Each of the operands' fingerprints, or else of their kinds, must be an item of `key`."""
    if repeat is not None and not any(item is UNKNOWN or item is UNKNOWN[1] for item in key):
        _seen.put(key, repeat)


def run_again(key: Hashable, stream: Any) -> bool:
    """For a call with `out`. Returns whether it was known, and so has been launched."""
    repeat = _seen.get(key)
    if repeat is None:
        return False
    stream_owner, device = repeat.stream_owner, repeat.device
    stream = stream_owner.current_stream(device) if stream_owner else stream_handle(stream)
    repeat.launch(stream)
    if stream_owner and stream != LEGACY_STREAM:
        note_launch(stream_owner, stream, device)
    return True


def make_again(key: Hashable, stream: Any, inputs: Addresses) -> Any:
    """For a call without `out`. Returns its result if it was known, and else None."""
    repeat = _seen.get(key)
    if repeat is None:
        return None
    stream_owner, device = repeat.stream_owner, repeat.device
    stream = stream_owner.current_stream(device) if stream_owner else stream_handle(stream)
    address, result = repeat.make(stream)
    if address % WIDEST_LOAD != repeat.misalignment:  # as a user's own allocator could make it
        return None
    repeat.launch((*inputs, (address,)))(stream)
    if stream_owner and stream != LEGACY_STREAM:
        note_launch(stream_owner, stream, device)
    return result
