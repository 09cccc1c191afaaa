"""Chooses a call's stream, and orders the call with the work of the libraries that its arrays come from.

If a call runs on a library's current stream, that library's arrays need no ordering: its own work, and its reuse of
freed memory, already follow that stream. That library is called the stream's owner.
"""

from typing import Any

from .. import _driver
from .._runtime.launches import Enqueue
from . import dlpack
from .libraries import DLPACK, JAX, OWN, Sources
from .library import Library


def choose_stream(given: Any, sources: Sources, device: int) -> tuple[int, Library | None]:
    """Returns the stream to run on, and the library whose current stream it is, or None if the caller gave it."""
    if given is not None:
        return stream_handle(given), None
    for library, _ in sources:
        if library is not OWN and (current := library.current_stream(device)) is not None:
            return current, library
    return _driver.LEGACY_STREAM, OWN


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = int((protocol() if callable(protocol) else protocol)[1])
    elif not isinstance(stream, int) or isinstance(stream, bool):
        raise TypeError(f"stream must be an integer handle or have __cuda_stream__, got {type(stream).__name__}")
    if stream < 0:
        raise ValueError(f"a stream's handle cannot be negative, got {stream}")
    return stream or _driver.LEGACY_STREAM


def only_library(sources: Sources) -> Library | None:
    """Returns the library that all of `sources` come from, or None if there are several or no sources."""
    first = sources[0][0] if sources else None
    for library, _ in sources:
        if library is not first:
            return None
    return first


def note_launch(library: Library, stream: int, device: int) -> None:
    """Notes a launch on the library's current stream, so that a later free of nvfp4's memory waits for it.

    The caller may then drop a tensor or a DeviceArray as soon as the call returns.
    """
    tracker = _driver.in_use(_driver.get_device(device))
    if stream in tracker.permanent_streams:
        return
    if not tracker.has_event(stream) and library.is_permanent_stream(stream, device):
        tracker.permanent_streams.add(stream)
    else:
        tracker.record_launch(stream)


def run_ordered(
    launch: Enqueue, stream: int, stream_owner: Library | None, sources: Sources, device: int, views: object
) -> None:
    """Calls `launch(stream)`, ordered with the libraries of `sources`.

    `stream_owner` is None if the caller gave the stream. `views` holds the memory that the launch uses, and is kept
    alive if the kernel reads DLPack exports.
    """
    if stream_owner and only_library(sources) is stream_owner:
        launch(stream)
    else:
        _run_among_libraries(launch, stream, stream_owner is None, sources, _driver.get_device(device), views)
    if stream_owner and stream != _driver.LEGACY_STREAM:
        note_launch(stream_owner, stream, device)


def _run_among_libraries(
    launch: Enqueue, stream: int, given: bool, sources: Sources, gpu: _driver.Device, views: object
) -> None:
    """Launches with whatever ordering each library needs: events, DLPack's own handshake, or a wait for JAX.

    A caller who gives the stream orders the current streams, so no events are used for those. But the caller cannot
    order JAX's work, nor a DLPack export that is a copy.
    """
    libraries = {library for library, _ in sources}
    currents = set() if given else {library.current_stream(gpu.ordinal) for library in libraries}
    others = [other for other in currents if other is not None and other != stream]
    exporters = [array for library, array in sources if library is DLPACK]
    if not (others or exporters):
        launch(stream)
    elif _driver.is_capturing(gpu, stream):
        # A graph cannot wait for work outside it, and whoever replays one keeps its arrays alive.
        if any(map(dlpack.exports_copies, exporters)):
            raise ValueError("a graph cannot be captured with an array whose every DLPack export is a fresh copy")
        launch(stream)
    else:
        for other in others:
            _driver.Event(gpu, other).make_stream_wait(stream)
        # Each producer makes `stream` wait for its data as it exports.
        capsules = [dlpack.request_capsule(array, stream) for array in exporters]
        launch(stream)
        done = _driver.Event(gpu, stream)
        for other in others:
            done.make_stream_wait(other)
        if capsules:
            _driver.hold_until(gpu, done, (views, capsules))  # the views hold the exports that the kernel reads
    if JAX in libraries:
        _driver.synchronize(gpu, stream)
