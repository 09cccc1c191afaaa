"""Launches of the GEMV kernels. All but the addresses is packed once for each problem."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace

from .. import _driver
from .._core.chips import MAX_GRID_SIDE
from .._core.packed import Packed
from .._core.view import View
from .._plan.choose import choose, key_of
from .._plan.kernels import Config
from .._plan.launch import GemvPlan
from .._plan.problem import Matrix, Problem, Strided
from . import params, tuned
from .caches import memoize
from .cubins import chip_of
from .launches import Enqueue, Prepared, in_turn

_encode_tensor_map = memoize(16384)(_driver.encode_tensor_map)  # from addresses alone, so it never goes stale


@memoize(1024)
def prepare(problem: Problem, kernel: str | None, settled: bool) -> "PreparedGemv":
    assert problem.device is not None
    device = _driver.get_device(problem.device)
    chip = chip_of(device)
    overlap = settled and chip.has_tma
    config = choose(problem, chip, kernel, overlap, tuned.winners(device).get(key_of(problem, overlap))).config
    return PreparedGemv(problem, config, overlap)


class PreparedGemv:
    """Holds no reference to any array, so caching it keeps no memory alive."""

    def __init__(self, problem: Problem, config: Config, overlap: bool) -> None:
        assert problem.device is not None
        self.config = config
        self._device = device = _driver.get_device(problem.device)
        self._plan = plan = config.plan(problem, chip_of(device))
        self._template = _pack(problem, plan)
        sizes = ctypes.sizeof(params.Gemv), *[_driver.TENSOR_MAP_BYTES] * len(plan.tensor_maps)
        self._pieces = [(origin, Prepared(device, piece, sizes, overlap)) for origin, piece in _split_grid(plan)]

    def bind(self, weights: list[Packed], x: Packed | View, bias: View | None, ids: View | None, out: View) -> Enqueue:
        """Returns what enqueues the product of these arrays on a stream."""
        p = params.Gemv.from_buffer_copy(self._template)
        for w, matrix, scale in zip(weights, p.w, p.w_scale, strict=False):
            _point_at(w, matrix, scale)
        if isinstance(x, Packed):
            _point_at(x, p.x, p.x_scale)
        else:
            p.x.codes.data = x.pointer
        p.out.data = out.pointer
        if bias is not None:
            p.bias.data = bias.pointer
        if ids is not None:
            p.ids.data = ids.pointer
        maps = [
            _encode_tensor_map(self._device, w.codes.pointer, tiles.shape, tiles.strides, tiles.box)
            for w, tiles in zip(weights, self._plan.tensor_maps, strict=False)
        ]
        steps = []
        for p.origin, prepared in self._pieces:
            steps.append(prepared.bind(bytes(p), *maps))
        return in_turn(steps)


def _split_grid(plan: GemvPlan) -> Iterator[tuple[params.Batch, GemvPlan]]:
    """Grids that the driver takes, each with the place on the two leading axes where it begins."""
    row_groups, passes, outer = plan.grid
    for z in range(0, outer, MAX_GRID_SIDE):
        for y in range(0, passes, MAX_GRID_SIDE):
            grid = row_groups, min(passes - y, MAX_GRID_SIDE), min(outer - z, MAX_GRID_SIDE)
            yield params.Batch(z, y * plan.fields["vectors"]), replace(plan, grid=grid)


def _point_at(packed: Packed, matrix: params.Matrix, scale: params.GlobalScale) -> None:
    matrix.codes.data, matrix.scales.data = packed.codes.pointer, packed.scales.pointer
    if isinstance(packed.global_scale, View):
        scale.rows.data = packed.global_scale.pointer
    else:
        scale.number = packed.global_scale


def _pack(problem: Problem, plan: GemvPlan) -> params.Gemv:
    def strided(operand: Strided | None) -> params.Strided:
        return params.Strided(0, operand.outer, operand.inner, operand.step) if operand else params.Strided()

    def matrix(operand: Matrix) -> params.Matrix:
        return params.Matrix(strided(operand.codes), strided(operand.scales), operand.tile_step)

    def type_number(operand: Strided | None) -> int:
        return params.TYPE_NUMBERS[operand.dtype.name] if operand else 0

    x = problem.x
    x_scale = x.global_scale if isinstance(x, Matrix) else None
    return params.Gemv(
        rows=problem.rows,
        columns=problem.columns,
        gated=problem.gated,
        inner_size=problem.inner,
        expert_count=problem.experts,
        has_epilogue_arrays=any((problem.bias, x_scale, *(w.global_scale for w in problem.weights))),
        ids_type=type_number(problem.ids),
        bias_type=type_number(problem.bias),
        out_type=type_number(problem.out),
        ids=strided(problem.ids),
        w=tuple(matrix(w) for w in problem.weights),
        x=matrix(x) if isinstance(x, Matrix) else params.Matrix(strided(x)),
        x_row=problem.x_row,
        out=strided(problem.out),
        bias=strided(problem.bias),
        w_scale=tuple(params.GlobalScale(strided(w.global_scale)) for w in problem.weights),
        x_scale=params.GlobalScale(strided(x_scale), 1.0),
        **plan.fields,
    )
