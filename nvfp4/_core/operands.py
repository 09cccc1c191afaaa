"""The table of a product's operands, in which each is described once.

All code that treats operands alike loops over this table: building the key of a repeated call, reading arrays, checking
dtypes, devices and overlap, uploading host operands, working out strides, and binding addresses. So a new operand needs
a line here, a shape rule in _plan/shapes.py, fields of the same name in the kernels' parameters, and its arithmetic.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_type_hints

from .formats import FLOATS, INT32, INT64, DType
from .packed import Packed, PackedLayout
from .view import Layout, View

P = TypeVar("P", covariant=True)  # the type that represents an NVFP4 or FP8 tensor
A = TypeVar("A", covariant=True)  # the type that represents a plain array


@dataclass(frozen=True, slots=True, eq=False)
class Role:
    """How one operand is read, checked and passed to a kernel."""

    dtypes: tuple[DType, ...] = ()  # the dtypes that it may have if it is a plain array
    takes_tensor: bool = False  # whether it may be an NVFP4 or FP8 tensor
    weights: bool = False  # whether it is a weight matrix, whose device decides where the call runs
    own_axes: int = 1  # if it is a plain array, how many axes follow the call's leading axes
    by_expert: bool = False  # whether, in a call with expert ids, its leading axis is indexed by expert
    in_epilogue: bool = False  # whether kernels read it in the epilogue, after the sums are done
    like_result: bool = False  # whether it has the result's shape; such an input may be `out` itself
    written: bool = False
    name: str = ""  # ROLES fills in this and `required` from the fields of `Operands`
    required: bool = False


_WEIGHTS = Role(takes_tensor=True, weights=True, by_expert=True)


class Operands(NamedTuple, Generic[P, A]):
    """One call's operands, in any one form: as the caller gave them, or as views, layouts or strides."""

    w: Annotated[P, _WEIGHTS]
    x: Annotated[P | A, Role(FLOATS, takes_tensor=True)]
    up: Annotated[P | None, _WEIGHTS] = None  # if it is given, `w` is the gate
    bias: Annotated[A | None, Role(FLOATS, by_expert=True, in_epilogue=True)] = None
    experts: Annotated[A | None, Role((INT32, INT64), own_axes=0)] = None
    expert_weights: Annotated[A | None, Role(FLOATS, own_axes=0)] = None
    residual: Annotated[A | None, Role(FLOATS, like_result=True)] = None
    # `out` must stay last, so that `[:-1]` is the inputs.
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
Addresses = Sequence[Any]  # each operand's `addresses` in the order of `Operands`, or None if it is absent


def layouts_of(views: Views) -> Layouts:
    return Operands._make([None if view is None else view.layout for view in views])


def addresses_of(views: Iterable[Packed | View | None]) -> Addresses:
    return [None if view is None else view.addresses for view in views]
