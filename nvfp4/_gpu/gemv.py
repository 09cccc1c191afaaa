"""Launches of the GEMV kernels. All but the addresses is packed once for each problem."""

import ctypes
import functools
import threading

from .. import _driver
from .._arrays.view import View
from .._packed import Packed
from .._plan.chips import MAX_GRID_SIDE
from .._plan.choose import Config, choose
from .._plan.launch import Plan
from .._plan.problem import Matrix, Problem, Strided
from . import params, tuned
from .cubins import chip_of, find_kernel


@functools.lru_cache(maxsize=1024)
def prepare(problem: Problem, kernel: str | None, settled: bool) -> "PreparedGemv":
    assert problem.device is not None
    device = _driver.get_device(problem.device)
    chip = chip_of(device)
    overlap = settled and chip.has_tma
    config = tuned.winners(device).get(tuned.key_of(problem, overlap))
    if config is None or kernel not in (None, config.kernel) or not config.fits(problem, chip):
        config = choose(problem, chip, kernel, overlap)
    return PreparedGemv(problem, config, overlap)


class PreparedGemv:
    """Holds no reference to any array, so caching it keeps no memory alive."""

    def __init__(self, problem: Problem, config: Config, overlap: bool) -> None:
        assert problem.device is not None
        self.config, self.overlap = config, overlap
        self._device = device = _driver.get_device(problem.device)
        self._plan = plan = config.plan(problem, chip_of(device))
        self._params = p = _pack(problem, plan)
        self._maps = [ctypes.create_string_buffer(128) for _ in plan.tensor_maps]
        self._lock = threading.Lock()  # the driver reads the arguments with the GIL released

        # ctypes makes a new object each time that a nested field is named, so these are kept.
        self._weight_fields = [(w.codes, w.scales, g.rows, g) for w, g in zip(p.w, p.w_scale, strict=True)]
        self._x_fields = p.x.codes, p.x.scales, p.x_scale.rows, p.x_scale
        self._out, self._bias, self._ids = p.out, p.bias, p.ids

        kernel = find_kernel(device, plan.kernel, plan.symbol, plan.shared_percent)
        row_groups, passes, outer = plan.grid
        self._launches = [
            (
                params.Batch(z, y * p.vectors),
                _driver.Launch(
                    device,
                    kernel,
                    (row_groups, min(passes - y, MAX_GRID_SIDE), min(outer - z, MAX_GRID_SIDE)),
                    plan.threads,
                    [p, *self._maps],
                    shared_bytes=plan.shared_bytes,
                    overlap=overlap,
                ),
            )
            for z in range(0, outer, MAX_GRID_SIDE)
            for y in range(0, passes, MAX_GRID_SIDE)
        ]

    def launch(
        self, weights: list[Packed], x: Packed | View, bias: View | None, ids: View | None, out: View, stream: int
    ) -> None:
        with self._lock:
            _point_at(weights[0], *self._weight_fields[0])
            _point_at(weights[-1], *self._weight_fields[1])
            if isinstance(x, Packed):
                _point_at(x, *self._x_fields)
            else:
                self._x_fields[0].data = x.pointer
            self._out.data = out.pointer
            if bias is not None:
                self._bias.data = bias.pointer
            if ids is not None:
                self._ids.data = ids.pointer
            if self._maps:
                for buffer, w, tiles in zip(self._maps, weights, self._plan.tensor_maps, strict=False):
                    buffer.raw = _driver.encode_tensor_map(
                        self._device, w.codes.pointer, tiles.shape, tiles.strides, tiles.box
                    )
            for origin, launch in self._launches:
                self._params.origin = origin
                launch(stream)


def _point_at(
    packed: Packed, codes: params.Strided, scales: params.Strided, rows: params.Strided, scale: params.GlobalScale
) -> None:
    codes.data, scales.data = packed.codes.pointer, packed.scales.pointer
    if isinstance(packed.global_scale, View):
        rows.data = packed.global_scale.pointer
    else:
        scale.number = packed.global_scale


def _pack(problem: Problem, plan: Plan) -> params.Gemv:
    def strided(operand: Strided | None) -> params.Strided:
        return params.Strided(0, operand.outer, operand.inner, operand.step) if operand else params.Strided()

    def matrix(operand: Matrix) -> params.Matrix:
        return params.Matrix(strided(operand.codes), strided(operand.scales), operand.tile_step)

    def type_number(operand: Strided | None) -> int:
        return params.TYPE_NUMBERS[operand.dtype.name] if operand else 0

    x, gate_and_up = problem.x, (problem.weights[0], problem.weights[-1])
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
        w=tuple(matrix(w) for w in gate_and_up),
        x=matrix(x) if isinstance(x, Matrix) else params.Matrix(strided(x)),
        x_row=problem.x_row,
        out=strided(problem.out),
        bias=strided(problem.bias),
        w_scale=tuple(params.GlobalScale(strided(w.global_scale)) for w in gate_and_up),
        x_scale=params.GlobalScale(strided(x_scale), 1.0),
        **plan.fields,
    )
