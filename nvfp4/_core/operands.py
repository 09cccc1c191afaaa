"""The operands of a product, each described once.

Everything that treats them alike loops over this table: the key of a repeated call, reading, the checks of dtypes,
devices and overlap, the upload of host operands, strides, and binding. So a new operand is a line here, its shape
rule in _plan/shapes.py, fields of the same name in the kernels' parameters, and its arithmetic.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_type_hints

from .formats import FLOATS, INT32, INT64, DType
from .packed import Packed, PackedLayout
from .view import Layout, View

P = TypeVar("P", covariant=True)  # what stands for NVFP4 or FP8 values
A = TypeVar("A", covariant=True)  # and for an array


@dataclass(frozen=True, slots=True, eq=False)
class Role:
    dtypes: tuple[DType, ...] = ()  # that it may have as an array
    takes_tensor: bool = False
    weights: bool = False  # it is a matrix, and the call runs where it is
    own_axes: int = 1  # as an array, how many follow the call's leading axes
    by_expert: bool = False  # with ids, its leading axis is the experts' and not the call's
    in_epilogue: bool = False  # kernels read it when the sums are done
    like_result: bool = False  # it has the result's shape, and if it is only read, it may be `out` itself
    written: bool = False
    name: str = ""
    required: bool = False


_WEIGHTS = Role(takes_tensor=True, weights=True, by_expert=True)


class Operands(NamedTuple, Generic[P, A]):
    """One call's operands: as they were given, or as views, layouts or strides."""

    w: Annotated[P, _WEIGHTS]
    x: Annotated[P | A, Role(FLOATS, takes_tensor=True)]
    up: Annotated[P | None, _WEIGHTS] = None  # with it, `w` is the gate
    bias: Annotated[A | None, Role(FLOATS, by_expert=True, in_epilogue=True)] = None
    experts: Annotated[A | None, Role((INT32, INT64), own_axes=0)] = None
    expert_weights: Annotated[A | None, Role(FLOATS, own_axes=0)] = None
    residual: Annotated[A | None, Role(FLOATS, like_result=True)] = None
    # The last, so that `[:-1]` is the inputs.
    out: Annotated[A | None, Role(FLOATS, like_result=True, written=True)] = None

    @property
    def weights(self) -> tuple[P, ...]:
        return (self.w,) if self.up is None else (self.w, self.up)


ROLES: tuple[Role, ...] = tuple(
    replace(hint.__metadata__[0], name=name, required=name not in Operands._field_defaults)
    for name, hint in get_type_hints(Operands, include_extras=True).items()
)

Views = Operands[Packed, View]
Layouts = Operands[PackedLayout, Layout]
Addresses = Sequence[Any]  # the `addresses` of each operand in turn, or None


def layouts_of(views: Views) -> Layouts:
    return Operands._make([None if view is None else view.layout for view in views])


def addresses_of(views: Iterable[Packed | View | None]) -> Addresses:
    return [None if view is None else view.addresses for view in views]
