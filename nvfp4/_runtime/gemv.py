"""Launches of the GEMV kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import _driver
from .._core.chips import MAX_GRID_SIDE
from .._core.formats import FLOAT32
from .._core.operands import Views
from .._core.view import View
from .._plan.choose import choose, choose_by_rule, key_of
from .._plan.kernels import Config
from .._plan.launch import GemvPlan
from .._plan.problem import Problem
from .._plan.slots import in_two_launches, needs_two_launches
from . import params, tuned
from .arguments import Arguments, put_address
from .caches import memoize
from .cubins import chip_of
from .launches import Enqueue, Prepared, in_turn
from .switches import log, rules_only

_put_batch = struct.Struct("II").pack_into
_ORIGIN, _X, _OUT = params.Gemv.origin.offset, params.Gemv.x.offset, params.Gemv.out.offset
_GEMV_BYTES = ctypes.sizeof(params.Gemv)
_encode_tensor_map = memoize(16384)(_driver.encode_tensor_map)  # from addresses alone, so it never goes stale

Movable = Callable[[int, int], Enqueue]  # the same product, with a dense x and `out` at these addresses


@memoize(1024)
def prepare(problem: Problem, kernel: str | None, settled: bool) -> "PreparedGemv | PreparedWithScratch":
    assert problem.device is not None
    device = _driver.get_device(problem.device)
    if needs_two_launches(problem, chip_of(device), kernel):
        return PreparedWithScratch(problem, device, kernel)
    return _choose(problem, device, kernel, settled)


def _choose(problem: Problem, device: _driver.Device, kernel: str | None, settled: bool) -> "PreparedGemv":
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
        self.arguments = Arguments(problem, plan.fields)
        sizes = _GEMV_BYTES, *[_driver.TENSOR_MAP_BYTES] * len(plan.tensor_maps)
        self._pieces = [(origin, Prepared(device, piece, sizes, overlap)) for origin, piece in _split_grid(plan)]

    def bind(self, operands: Views) -> Enqueue:
        return self.bind_packed(self.arguments.fill(operands), self.tensor_maps(operands))

    def bind_movable(self, operands: Views) -> Movable:
        template, maps = self.arguments.fill(operands), self.tensor_maps(operands)
        return lambda x, out: self.bind_packed(_moved(template, x, out), maps)

    def tensor_maps(self, operands: Views) -> list[bytes]:
        if not self._tensor_maps:
            return []
        pairs = zip((operands.w, operands.weights[-1]), self._tensor_maps, strict=True)
        return [_encode_tensor_map(self._device, w.codes.pointer, *tiles) for w, tiles in pairs]

    def bind_packed(self, p: bytearray, maps: list[bytes]) -> Enqueue:
        if len(self._pieces) == 1:
            return self._pieces[0][1].bind(bytes(p), *maps)
        steps = []
        for origin, prepared in self._pieces:
            _put_batch(p, _ORIGIN, *origin)
            steps.append(prepared.bind(bytes(p), *maps))
        return in_turn(steps)


class PreparedWithScratch:
    """A sum over experts in two launches. The memory between them is taken and given back in the stream's order."""

    def __init__(self, problem: Problem, device: _driver.Device, kernel: str | None) -> None:
        products, sums, plan, self._scratch_bytes = in_two_launches(problem)
        self._device = device
        # It follows an allocation, which it cannot overlap.
        self._products = _choose(products, device, kernel, settled=False)
        self.config, self.source = self._products.config, self._products.source
        self._sum_arguments = Arguments(sums, {})
        self._sums = Prepared(device, plan, (_GEMV_BYTES,), chip_of(device).has_tma)

    def bind(self, operands: Views) -> Enqueue:
        assert operands.out is not None
        return self.bind_movable(operands)(operands.x.views[0].pointer, operands.out.pointer)

    def bind_movable(self, operands: Views) -> Movable:
        unknown = View(0, (), (), FLOAT32, self._device.ordinal, False, None)
        products = self._products.arguments.fill(operands._replace(out=unknown))
        sums = self._sum_arguments.fill(operands._replace(x=unknown))
        maps = self._products.tensor_maps(operands)

        def enqueue(x: int, out: int, stream: int) -> None:
            with _driver.scratch(self._device, self._scratch_bytes, stream) as address:
                self._products.bind_packed(_moved(products, x, address), maps)(stream)
                self._sums.launch((bytes(_moved(sums, address, out)),), stream)

        return lambda x, out: functools.partial(enqueue, x, out)


def _moved(template: bytearray, x: int, out: int) -> bytearray:
    p = template.copy()
    put_address(p, _X, x)
    put_address(p, _OUT, out)
    return p


def _split_grid(plan: GemvPlan) -> Iterator[tuple[tuple[int, int], GemvPlan]]:
    """Grids that the driver takes, each with the place on the two leading axes where it begins."""
    row_groups, passes, outer = plan.grid
    for z in range(0, outer, MAX_GRID_SIDE):
        for y in range(0, passes, MAX_GRID_SIDE):
            grid = row_groups, min(passes - y, MAX_GRID_SIDE), min(outer - z, MAX_GRID_SIDE)
            yield (z, y * plan.fields["vectors"]), replace(plan, grid=grid)
