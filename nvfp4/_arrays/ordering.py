"""Chooses a call's stream, and orders it against the libraries that its arrays come from.

Arrays of the library whose stream the call runs on need nothing: that library's work, and its
reuse of freed memory, already follow that stream.
"""

from typing import Any

from .. import _driver
from .._runtime.launches import Enqueue
from . import dlpack
from .libraries import DLPACK, JAX, OWN, Sources
from .library import Library


def choose_stream(given: Any, sources: Sources, device: int) -> tuple[int, Library | None]:
    """With the library whose current stream it is, unless it was given."""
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
    """The one that they all come from, if there is one."""
    first = sources[0][0] if sources else None
    for library, _ in sources:
        if library is not first:
            return None
    return first


def note_launch(library: Library, stream: int, device: int) -> None:
    """After a launch on the library's current stream, so that the caller may drop our memory at once."""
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
    """Calls `launch(stream)`, which uses `views`. With no `stream_owner`, the caller gave the stream."""
    if stream_owner and only_library(sources) is stream_owner:
        launch(stream)
    else:
        _run_among_libraries(launch, stream, stream_owner is None, sources, _driver.get_device(device), views)
    if stream_owner and stream != _driver.LEGACY_STREAM:
        note_launch(stream_owner, stream, device)


def _run_among_libraries(
    launch: Enqueue, stream: int, given: bool, sources: Sources, gpu: _driver.Device, views: object
) -> None:
    """A caller who gives the stream does the ordering, but cannot for JAX, nor for an export that is a copy."""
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
        capsules = [dlpack.request_capsule(array, stream) for array in exporters]  # which makes `stream` wait
        launch(stream)
        done = _driver.Event(gpu, stream)
        for other in others:
            done.make_stream_wait(other)
        if capsules:
            _driver.hold_until(gpu, done, (views, capsules))  # the views hold the exports that the kernel reads
    if JAX in libraries:
        _driver.synchronize(gpu, stream)
