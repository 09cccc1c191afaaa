"""A cache that takes a repeated call straight to its launch.

A decode loop makes the same calls again and again, and checking one costs more than launching it. An operand's
fingerprint is its addresses and its kind, which is everything else that the call depends on, such as its layout.

A call with `out` is a repeat if all of its operands have the same fingerprints as before. A call without `out` gets a
new result, which no input can overlap, so only the kinds need to match. All of a model's layers of one shape then share
an entry. The cache keeps no array alive.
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
    """What it takes to launch a call again. Only calls that need no ordering between libraries have one."""

    launch: Any  # an Enqueue if the call has `out`, and otherwise a Bind
    stream_owner: Library | None  # the library whose current stream it runs on, or None if the caller gives a stream
    device: int
    make: Any  # the Maker that allocates each new result, or None if the call has `out`
    misalignment: int  # the address modulo WIDEST_LOAD that the launch was planned for the result to have


_seen: BoundedCache[Repeat] = BoundedCache(4096)


def remember(key: tuple[Hashable, ...], repeat: Repeat | None) -> None:
    """Caches `repeat` under `key`, unless it is None or an operand's fingerprint is UNKNOWN.

    Only the items of `key` itself are checked for that, so no operand's fingerprint or kind may be nested deeper.
    """
    if repeat is not None and not any(item is UNKNOWN or item is UNKNOWN[1] for item in key):
        _seen.put(key, repeat)


def run_again(key: Hashable, stream: Any) -> bool:
    """Launches a call that has `out` if it is in the cache, and returns whether it was."""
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
    """Launches a call that has no `out` and returns its new result, or returns None if the cache cannot serve it."""
    repeat = _seen.get(key)
    if repeat is None:
        return None
    stream_owner, device = repeat.stream_owner, repeat.device
    stream = stream_owner.current_stream(device) if stream_owner else stream_handle(stream)
    address, result = repeat.make(stream)
    if address % WIDEST_LOAD != repeat.misalignment:  # a user's own allocator may align results differently each time
        return None
    repeat.launch((*inputs, (address,)))(stream)
    if stream_owner and stream != LEGACY_STREAM:
        note_launch(stream_owner, stream, device)
    return result
