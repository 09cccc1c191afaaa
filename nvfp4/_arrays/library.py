"""The interface through which nvfp4 works with an array library."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from .._core.formats import DType, Shape
from .._core.view import Layout, View
from .._runtime.transfer import allocate
from . import dlpack

# A fingerprint is an operand's addresses and its kind, which is everything else that a call depends on.
Fingerprint = tuple[Any, Hashable]
ABSENT: Fingerprint = None, None  # for an operand that was not given
UNKNOWN: Fingerprint = None, object()  # for an operand with no quick fingerprint, whose calls are never cached
# A maker is given the stream that will write a result. It allocates that, and returns its address and the array.
Maker = Callable[[int], tuple[int, Any]]


class Library:
    """Handles the arrays of any DLPack producer, and is the base class for the libraries that nvfp4 knows.

    By default, results are numpy arrays on the host and DeviceArrays on a GPU.
    """

    def check_type(self, name: str, kind: type) -> None:
        """Raises if arrays of the class `kind` have no memory to read. It is called once for each class."""

    def read(self, array: Any) -> View:
        return dlpack.read_capsule(dlpack.request_capsule(array, dlpack.NO_ORDERING))

    def fingerprint(self, array: Any) -> Fingerprint:
        """Returns the array's fingerprint, which is quicker than `read`.

        Two GPU arrays may have the same kind only if `read` would give them the same layout.
        """
        return UNKNOWN

    def hold(self, array: Any) -> Any:
        """Returns a handle on the array's present memory, which is unaffected if the array is given other memory."""
        return array

    def guard(self, name: str, held: Any) -> Callable[[], None] | None:
        """Returns a function that raises once the memory of `held` has moved, or None if the library cannot move it."""
        return None

    def current_stream(self, device: int) -> int | None:
        """Returns the stream that the library's next operation would run on, or None if it does not say."""
        return None

    def is_permanent_stream(self, stream: int, device: int) -> bool:
        """Returns whether `stream`, which must be the current one, will never be destroyed."""
        return False

    def empty(self, shape: Shape, dtype: DType, device: int | None, stream: int) -> View:
        """Allocates memory for a result that `stream` will write."""
        return allocate(shape, dtype, device)

    def result(self, view: View) -> Any:
        """Returns a view that came from `empty` as one of the library's arrays."""
        return self.export(view)

    def maker(self, layout: Layout, is_current: bool) -> Maker:
        """Returns a function that does `empty` and `result` for a repeated call.

        `is_current` promises that it will always be given the library's current stream.
        """

        def make(stream: int) -> tuple[int, Any]:
            view = self.empty(layout.shape, layout.dtype, layout.device, stream)
            return view.pointer, self.result(view)

        return make

    def export(self, view: View) -> Any:
        """Returns any view as one of the library's arrays, without a copy."""
        return view.as_numpy() if view.device is None else sys.modules["nvfp4"].DeviceArray(view)

    def alias(self, view: View) -> Any:
        """Exports a view of part of the caller's own array, so that the result follows that memory if it moves."""
        return self.export(view)
