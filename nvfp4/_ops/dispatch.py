"""The one place that sends an operation to the CPU or to a GPU."""

from collections.abc import Callable
from typing import Any, TypeVarTuple

from .. import _driver
from .._arrays.libraries import JAX, Sources
from .._arrays.library import Library
from .._arrays.ordering import choose_stream, only_library, run_ordered
from .._core.formats import DType, Shape
from .._core.view import View
from .._runtime.launches import Bind, Enqueue
from .repeats import Repeat

Arguments = TypeVarTuple("Arguments")


class Dispatch:
    """Decides where one operation runs, and runs it there.

    That is the CPU if `device` is None. On a GPU it is `stream` or, if that is None, the current stream of the library
    that `sources` come from.
    """

    __slots__ = ("_device", "_sources", "_stream", "_stream_owner")

    def __init__(self, device: int | None, sources: Sources, stream: Any = None) -> None:
        if device is None and stream is not None:
            raise ValueError(f"stream is for arrays on a GPU, got {stream=} on the cpu")
        self._device, self._sources = device, sources
        self._stream, self._stream_owner = (0, None) if device is None else choose_stream(stream, sources, device)

    @property
    def is_captured(self) -> bool:
        """Whether the operation's stream is being captured into a CUDA graph."""
        return self._device is not None and _driver.is_capturing(_driver.get_device(self._device), self._stream)

    def empty(self, library: Library, shape: Shape, dtype: DType) -> View:
        """Allocates memory from `library` for the operation to write."""
        return library.empty(shape, dtype, self._device, self._stream)

    def run(
        self, on_cpu: Callable[[*Arguments], None], on_gpu: Callable[[*Arguments], Enqueue], *arguments: *Arguments
    ) -> Enqueue | None:
        """Calls `on_cpu` and returns None, or else enqueues the launch that `on_gpu` makes and returns that."""
        if self._device is None:
            on_cpu(*arguments)
            return None
        launch = on_gpu(*arguments)
        run_ordered(launch, self._stream, self._stream_owner, self._sources, self._device, arguments)
        return launch

    def wait(self) -> None:
        """Waits on the host for all the work on the operation's stream, if it runs on a GPU."""
        if self._device is not None:
            _driver.synchronize(_driver.get_device(self._device), self._stream)

    def repeat(self, launch: Enqueue | Bind, result: View, library: Library | None = None) -> Repeat | None:
        """Returns a `Repeat` of this operation, or None if it ran on the CPU or must be ordered between libraries.

        With a `library`, `launch` is a `Bind`, and each repeat allocates a new result from that library.
        """
        if self._stream_owner:
            needs_ordering = only_library(self._sources) is not self._stream_owner
        else:
            needs_ordering = any(library is JAX for library, _ in self._sources)
        if needs_ordering or self._device is None:
            return None
        make = library.maker(result.layout, is_current=library is self._stream_owner) if library else None
        return Repeat(launch, self._stream_owner, self._device, make, result.layout.misalignment)
