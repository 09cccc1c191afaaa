"""Launches of the GEMV kernels. All but the addresses is packed once for each problem."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .. import _driver
from .._core.chips import MAX_GRID_SIDE
from .._core.operands import ROLES, Role, Views
from .._plan.choose import choose, choose_by_rule, key_of
from .._plan.kernels import Config
from .._plan.launch import GemvPlan
from .._plan.problem import Matrix, Problem, Strided
from . import params, tuned
from .caches import memoize
from .cubins import chip_of
from .launches import Enqueue, Prepared, in_turn
from .switches import log, rules_only

_put_address, _put_float, _put_batch = (struct.Struct(form).pack_into for form in ("Q", "f", "II"))
_ORIGIN = params.Gemv.origin.offset
_encode_tensor_map = memoize(16384)(_driver.encode_tensor_map)  # from addresses alone, so it never goes stale


@memoize(1024)
def prepare(problem: Problem, kernel: str | None, settled: bool) -> "PreparedGemv":
    assert problem.device is not None
    device = _driver.get_device(problem.device)
    chip = chip_of(device)
    overlap = settled and chip.has_tma
    key = key_of(problem, overlap)
    if rules_only():
        config, source = choose_by_rule(problem, chip, kernel, overlap)
    else:
        config, source = choose(problem, chip, kernel, overlap, tuned.winners(device).get(key))
    log(f"{key} on cuda:{device.ordinal}: {config}, from the {source}{' for a forced kernel' if kernel else ''}")
    return PreparedGemv(problem, config, overlap, source)


class PreparedGemv:
    def __init__(self, problem: Problem, config: Config, overlap: bool, source: str = "caller") -> None:
        assert problem.device is not None
        self.config, self.source = config, source
        self._device = device = _driver.get_device(problem.device)
        plan = config.plan(problem, chip_of(device))
        self._tensor_maps = plan.tensor_maps
        p = params.Gemv(
            rows=problem.rows,
            columns=problem.columns,
            gated=problem.gated,
            inner_size=problem.inner,
            expert_count=problem.experts,
            x_row=problem.x_row,
            x_scale=params.GlobalScale(number=1),
            **plan.fields,
        )
        # What changes from call to call: an operand's place in `Operands`, one of its views, and an offset in `p`.
        self._addresses: list[tuple[int, int, int]] = []
        self._numbers: list[tuple[int, int]] = []  # likewise, for global scales that are not arrays
        for at, (role, operand) in enumerate(zip(ROLES, problem.operands, strict=True)):
            if operand is not None:
                addresses, number = _pack(p, role, operand)
                self._addresses += [(at, view, offset) for view, offset in enumerate(addresses)]
                self._numbers += [] if number is None else [(at, number)]
        self._template = bytes(p)
        sizes = len(self._template), *[_driver.TENSOR_MAP_BYTES] * len(plan.tensor_maps)
        self._pieces = [(origin, Prepared(device, piece, sizes, overlap)) for origin, piece in _split_grid(plan)]

    def bind(self, operands: Views) -> Enqueue:
        p = bytearray(self._template)
        present: Sequence[Any] = operands
        for at, view, offset in self._addresses:
            _put_address(p, offset, present[at].views[view].pointer)
        for at, offset in self._numbers:
            _put_float(p, offset, present[at].global_scale)
        maps = []
        if self._tensor_maps:
            for w, tiles in zip((operands.w, operands.weights[-1]), self._tensor_maps, strict=True):
                maps.append(_encode_tensor_map(self._device, w.codes.pointer, *tiles))
        if len(self._pieces) == 1:
            return self._pieces[0][1].bind(bytes(p), *maps)
        steps = []
        for origin, prepared in self._pieces:
            _put_batch(p, _ORIGIN, *origin)
            steps.append(prepared.bind(bytes(p), *maps))
        return in_turn(steps)


def _pack(p: params.Gemv, role: Role, operand: Matrix | Strided) -> tuple[list[int], int | None]:
    """Writes an operand's strides and type into `p`, and returns where its addresses and its number will go."""

    def offset(field: ctypes.Structure) -> int:
        return ctypes.addressof(field) - ctypes.addressof(p)

    def put(field: params.Strided, strides: Strided) -> int:
        field.outer, field.inner, field.step = strides.outer, strides.inner, strides.step
        return offset(field) + params.Strided.data.offset

    packed_fields = p.matrix(role.name)
    if packed_fields is None:
        assert isinstance(operand, Strided)
        address = put(getattr(p, role.name), operand)
        setattr(p, f"{role.name}_type", params.TYPE_NUMBERS[operand.dtype.name])
        p.has_epilogue_arrays |= role.in_epilogue
        return [address], None
    matrix, scale = packed_fields
    if isinstance(operand, Strided):  # a dense x, whose type is in the kernel's name
        return [put(matrix.codes, operand)], None
    matrix.tile_step = operand.tile_step
    addresses = [put(matrix.codes, operand.codes), put(matrix.scales, operand.scales)]
    if operand.global_scale is None:
        return addresses, offset(scale) + params.GlobalScale.number.offset
    p.has_epilogue_arrays = True
    return [*addresses, put(scale.rows, operand.global_scale)], None


def _split_grid(plan: GemvPlan) -> Iterator[tuple[tuple[int, int], GemvPlan]]:
    """Grids that the driver takes, each with the place on the two leading axes where it begins."""
    row_groups, passes, outer = plan.grid
    for z in range(0, outer, MAX_GRID_SIDE):
        for y in range(0, passes, MAX_GRID_SIDE):
            grid = row_groups, min(passes - y, MAX_GRID_SIDE), min(outer - z, MAX_GRID_SIDE)
            yield (z, y * plan.fields["vectors"]), replace(plan, grid=grid)
