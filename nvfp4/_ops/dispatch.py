"""The one place where an operation goes to the CPU or to a GPU."""

from collections.abc import Callable
from typing import Any, TypeVarTuple

from .._arrays.libraries import Sources
from .._arrays.library import Library
from .._arrays.ordering import choose_stream, run_ordered
from .._core.formats import DType, Shape
from .._core.view import View
from .._runtime.launches import Enqueue

Arguments = TypeVarTuple("Arguments")


class Dispatch:
    """Where one operation runs: on the CPU if `device` is None, and else on `stream` or that of its `sources`."""

    __slots__ = ("_chooser", "_device", "_sources", "_stream")

    def __init__(self, device: int | None, sources: Sources, stream: Any = None) -> None:
        if device is None and stream is not None:
            raise ValueError(f"stream is for arrays on a GPU, got {stream=} on the cpu")
        self._device, self._sources = device, sources
        self._stream, self._chooser = (0, None) if device is None else choose_stream(stream, sources, device)

    def empty(self, library: Library, shape: Shape, dtype: DType) -> View:
        """Memory for the operation to write."""
        return library.empty(shape, dtype, self._device, self._stream)

    def run(
        self, on_cpu: Callable[[*Arguments], None], on_gpu: Callable[[*Arguments], Enqueue], *arguments: *Arguments
    ) -> Enqueue | None:
        """Returns the launch, if there was one."""
        if self._device is None:
            on_cpu(*arguments)
            return None
        launch = on_gpu(*arguments)
        run_ordered(launch, self._stream, self._chooser, self._sources, self._device, arguments)
        return launch
