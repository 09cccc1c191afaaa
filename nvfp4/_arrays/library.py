"""What nvfp4 asks of an array library."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from .._core.formats import DType, Shape
from .._core.view import Layout, View
from .._runtime.transfer import allocate
from . import dlpack

Fingerprint = tuple[Any, Hashable]  # an operand's addresses, and its kind: all else that a call depends on
ABSENT: Fingerprint = None, None
UNKNOWN: Fingerprint = None, object()  # of an operand that only `read` can tell from others
Maker = Callable[[int], tuple[int, Any]]  # given the stream that will write it, a new result's address and the result


class Library:
    """Any producer of DLPack, and the defaults for those below. Results are numpy arrays or DeviceArrays."""

    def check_type(self, name: str, kind: type) -> None:
        """Refuses a class of the library's arrays that has no memory to read. Called once for each class."""

    def read(self, array: Any) -> View:
        return dlpack.read_capsule(dlpack.request_capsule(array, dlpack.NO_ORDERING))

    def fingerprint(self, array: Any) -> Fingerprint:
        """Quicker than `read`. Two GPU arrays are of one kind only if that would give them the same layout."""
        return UNKNOWN

    def hold(self, array: Any) -> Any:
        """A handle on the array's present memory, whatever is later assigned to the array itself."""
        return array

    def guard(self, name: str, held: Any) -> Callable[[], None] | None:
        """If the library can move that memory from under its handles: what raises once it has."""
        return None

    def current_stream(self, device: int) -> int | None:
        """The stream that the library's next operation would run on, if it tells."""
        return None

    def is_permanent_stream(self, stream: int, device: int) -> bool:
        """Whether `stream`, which is the current one, is never destroyed."""
        return False

    def empty(self, shape: Shape, dtype: DType, device: int | None, stream: int) -> View:
        """Memory for a result that `stream` will write."""
        return allocate(shape, dtype, device)

    def result(self, view: View) -> Any:
        """What `empty` gave, as the caller's kind of array."""
        return self.export(view)

    def maker(self, layout: Layout, is_current: bool) -> Maker:
        """`empty` and `result` for many calls. `is_current` promises that each will be on `current_stream`."""

        def make(stream: int) -> tuple[int, Any]:
            view = self.empty(layout.shape, layout.dtype, layout.device, stream)
            return view.pointer, self.result(view)

        return make

    def export(self, view: View) -> Any:
        """Any view as the caller's kind of array, without a copy."""
        return view.as_numpy() if view.device is None else sys.modules["nvfp4"].DeviceArray(view)

    def alias(self, view: View) -> Any:
        """Likewise for a view of the caller's own array, which should follow that memory if it moves."""
        return self.export(view)
