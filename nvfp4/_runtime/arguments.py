"""Packs the `Gemv` struct that GEMV kernels take. Everything but the addresses is packed once for each problem."""

import ctypes
import struct
from collections.abc import Callable

from .._core.operands import ROLES, Addresses, Role
from .._plan.problem import Matrix, Problem, Strided
from . import params

_put_address, _put_float = (struct.Struct(form).pack_into for form in ("Q", "f"))


class Arguments:
    def __init__(self, problem: Problem, fields: dict[str, int]) -> None:
        p = params.Gemv(
            rows=problem.rows,
            columns=problem.columns,
            gated=problem.gated,
            activation=params.ACTIVATION_NUMBERS[problem.activation or "none"],
            sizes=(problem.outer, problem.inner),
            expert_count=problem.experts,
            x_row=problem.x_row,
            x_scale=params.GlobalScale(number=1),
            **fields,
        )
        # Each patch is a value that changes from call to call: (the operand's index, the index in its `addresses`, the
        # function that writes it, its offset in the struct).
        self._patches: list[tuple[int, int, Callable[..., None], int]] = []
        for at, (role, operand) in enumerate(zip(ROLES, problem.operands, strict=True)):
            if operand is not None:
                offsets, number_offset = _pack(p, role, operand)
                self._patches += [(at, part, _put_address, offset) for part, offset in enumerate(offsets)]
                if number_offset is not None:
                    self._patches.append((at, len(offsets), _put_float, number_offset))
        self._template = bytearray(p)

    def fill(self, addresses: Addresses) -> bytearray:
        """Returns a new copy of the struct, with these addresses written into it."""
        p = self._template.copy()
        for at, part, put, offset in self._patches:
            put(p, offset, addresses[at][part])
        return p


def _fields_of_tensor(p: params.Gemv, operand: str) -> tuple[params.Matrix, params.GlobalScale] | None:
    """Returns the fields of `p` for an operand that can be quantised, which is w, up or x.

    For any other operand it returns None, and `p` has a `Strided` field of the operand's own name.
    """
    if operand in ("w", "up"):
        side = 1 if operand == "up" else 0
        return p.w[side], p.w_scale[side]
    return (p.x, p.x_scale) if operand == "x" else None


def _pack(p: params.Gemv, role: Role, operand: Matrix | Strided) -> tuple[list[int], int | None]:
    """Writes an operand's strides and type into `p`.

    Returns the offsets in `p` at which its addresses belong, and the offset for its global scale if that is a number,
    or else None.
    """

    def offset(field: ctypes.Structure) -> int:
        return ctypes.addressof(field) - ctypes.addressof(p)

    def put(field: params.Strided, strides: Strided) -> int:
        field.outer, field.inner, field.step = strides.outer, strides.inner, strides.step
        return offset(field) + params.Strided.data.offset

    packed_fields = _fields_of_tensor(p, role.name)
    if packed_fields is None:
        assert isinstance(operand, Strided)
        address = put(getattr(p, role.name), operand)
        setattr(p, f"{role.name}_type", params.TYPE_NUMBERS[operand.dtype.name])
        if role.in_epilogue:
            p.has_epilogue_arrays = True
        return [address], None
    matrix, scale = packed_fields
    if isinstance(operand, Strided):  # x is dense, and its dtype is part of the kernel's name
        return [put(matrix.codes, operand)], None
    matrix.tile_step = operand.tile_step
    addresses = [put(matrix.codes, operand.codes), put(matrix.scales, operand.scales)]
    if operand.global_scale is None:
        return addresses, offset(scale) + params.GlobalScale.number.offset
    p.has_epilogue_arrays = True
    return [*addresses, put(scale.rows, operand.global_scale)], None
