"""Collapses any number of leading (batch) axes to the two that kernels have, which are called outer and inner."""

from dataclasses import dataclass
from typing import NamedTuple

from .._core.formats import Shape

_LONGEST_AXIS = 2**31 - 1


class _Axis(NamedTuple):
    size: int
    # The index of the last original axis that was merged into this one, whose strides this one has. It is None for a
    # placeholder that stands for no original axis.
    innermost: int | None
    shared: bool  # whether every index along this axis uses the same weights


@dataclass(frozen=True)
class Axes:
    """The outer and inner axes that a call's leading axes were collapsed to."""

    _outer: _Axis
    _inner: _Axis

    @property
    def outer(self) -> int:
        return self._outer.size

    @property
    def inner(self) -> int:
        return self._inner.size

    @property
    def shared(self) -> bool:
        """Whether every vector along the inner axis is multiplied by the same weights."""
        return self._inner.shared

    def strides(self, leading: Shape) -> tuple[int, int]:
        """Returns an operand's outer and inner strides, given its strides along the original leading axes."""
        outer, inner = (0 if axis.innermost is None else leading[axis.innermost] for axis in (self._outer, self._inner))
        return outer, inner


def collapse(shape: Shape, *, weights: list[Shape], others: list[Shape]) -> Axes:
    """Merges neighbouring axes of `shape` wherever every operand can step through both with one stride.

    Each operand is given as its strides along `shape`. `weights` are the operands that select the matrix, so an axis
    along which all of them have stride 0 is shared. Raises ValueError if more than two axes remain.
    """
    unused = _Axis(1, None, False)
    if 0 in shape:
        return Axes(unused, _Axis(0, None, False))

    axes: list[_Axis] = []
    for at, size in enumerate(shape):
        if size == 1:
            continue
        before = axes[-1].innermost if axes else None
        if before is not None and all(strides[before] == strides[at] * size for strides in weights + others):
            size *= axes.pop().size
        axes.append(_Axis(size, at, shared=not any(strides[at] for strides in weights)))
    if len(axes) > 2 or any(axis.size > _LONGEST_AXIS for axis in axes):
        raise ValueError(
            f"the leading axes must collapse to at most two strided axes, each shorter than 2^31, but {shape} "
            f"gives {tuple(axis.size for axis in axes)}; make the operands contiguous, or loop over an axis"
        )
    # Vectors can share a pass over the weights only along the inner axis, so a shared axis goes there. Otherwise the
    # longer axis does.
    padded = [unused] * (2 - len(axes)) + axes
    outer, inner = sorted(padded, key=lambda axis: (axis.shared, axis.size))
    return Axes(outer, inner)


def collapse_tokens(shape: Shape, operands: list[Shape]) -> Axes:
    """Collapses the axes of a call that sums over the last axis of `shape`, which holds each token's experts.

    That axis becomes the inner one, and all the others must merge into the outer one.
    """
    tokens = collapse(shape[:-1], weights=[], others=[strides[:-1] for strides in operands])
    if tokens.outer > 1 or shape[-1] > _LONGEST_AXIS:
        raise ValueError(
            f"with expert_weights, the axes before the slots must collapse to one strided axis, but {shape} does not; "
            "make the operands contiguous, or loop over an axis"
        )
    return Axes(tokens._inner, _Axis(shape[-1], len(shape) - 1, shared=False))
