"""Prepares launches of the GEMV kernels for a problem, and binds them to addresses."""

import ctypes
import functools
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import _driver
from .._core.chips import MAX_GRID_SIDE
from .._core.operands import Addresses, Operands
from .._plan.choose import choose, key_of
from .._plan.kernels import Config
from .._plan.launch import GemvPlan, TensorMap
from .._plan.problem import Problem
from .._plan.slots import in_two_launches, needs_two_launches
from . import params, tuned
from .arguments import Arguments
from .caches import memoize
from .cubins import chip_of
from .launches import Enqueue, Prepared, in_turn
from .switches import log, rules_only

_put_batch = struct.Struct("II").pack_into
_ORIGIN, _GEMV_BYTES = params.Gemv.origin.offset, ctypes.sizeof(params.Gemv)
# A tensor map depends only on an address and a geometry, and not on the memory there, so it never goes stale.
_encode_tensor_map = memoize(16384)(_driver.encode_tensor_map)


@memoize(1024)
def prepare(problem: Problem, kernel: str | None, constant_weights: bool) -> "PreparedGemv | PreparedWithScratch":
    """Chooses and prepares the launches for a problem. `kernel` is a name that the user has forced, or None."""
    assert problem.device is not None
    device = _driver.get_device(problem.device)
    if needs_two_launches(problem, chip_of(device), kernel):
        return PreparedWithScratch(problem, device, kernel)
    return _choose(problem, device, kernel, constant_weights)


def _choose(problem: Problem, device: _driver.Device, kernel: str | None, constant_weights: bool) -> "PreparedGemv":
    chip = chip_of(device)
    overlap = constant_weights and chip.has_tma
    key = key_of(problem, overlap)
    config, source = choose(problem, chip, kernel, overlap, None if rules_only() else tuned.winners(device).get(key))
    log(f"{key} on cuda:{device.ordinal}: {config}, from the {source}{' for a forced kernel' if kernel else ''}")
    return PreparedGemv(problem, config, overlap, source)


class PreparedGemv:
    """The launch of one configuration for one problem, which lacks only the operands' addresses.

    `source` says who chose the configuration: "rules", "tuning" or "caller".
    """

    def __init__(self, problem: Problem, config: Config, overlap: bool, source: str = "caller") -> None:
        assert problem.device is not None
        self.config, self.source = config, source
        self._device = device = _driver.get_device(problem.device)
        plan = config.plan(problem, chip_of(device))
        self._up = Operands._fields.index("up" if problem.gated else "w")
        self._has_maps = bool(plan.tensor_maps)
        self._encode = functools.lru_cache(256)(functools.partial(_encode_tensor_maps, device, plan.tensor_maps))
        self._arguments = Arguments(problem, plan.fields)
        sizes = (_GEMV_BYTES, _driver.TENSOR_MAP_BYTES * len(plan.tensor_maps)) if self._has_maps else (_GEMV_BYTES,)
        self._pieces = [(origin, Prepared(device, piece, sizes, overlap)) for origin, piece in _split_grid(plan)]

    def bind(self, addresses: Addresses) -> Enqueue:
        p = self._arguments.fill(addresses)
        w, up = addresses[0], addresses[self._up]
        maps = (self._encode(w[0], up[0], w[1], up[1]),) if self._has_maps else ()
        if len(self._pieces) == 1:
            return functools.partial(self._pieces[0][1].launch, (p, *maps))
        steps = []
        for origin, prepared in self._pieces:
            _put_batch(p, _ORIGIN, *origin)
            steps.append(prepared.bind(bytes(p), *maps))
        return in_turn(steps)


class PreparedWithScratch:
    """A sum over experts in two launches, with scratch memory that is allocated and freed in stream order."""

    def __init__(self, problem: Problem, device: _driver.Device, kernel: str | None) -> None:
        products, sums, plan, self.scratch_bytes = in_two_launches(problem)
        self._device = device
        # The first launch follows the allocation of the scratch memory, which it cannot overlap.
        self._products = _choose(products, device, kernel, constant_weights=False)
        self.config, self.source = self._products.config, self._products.source
        self._sum_arguments = Arguments(sums, {})
        self._sums = Prepared(device, plan, (_GEMV_BYTES,), chip_of(device).has_tma)

    def bind(self, addresses: Addresses) -> Enqueue:
        def enqueue(stream: int) -> None:
            with _driver.scratch(self._device, self.scratch_bytes, stream) as scratch:
                self.bind_with(addresses, scratch)(stream)

        return enqueue

    def bind_with(self, addresses: Addresses, scratch: int) -> Enqueue:
        """Binds both launches, with the caller's own scratch memory of `scratch_bytes` at the address `scratch`."""
        operands: Operands[Any, Any] = Operands._make(addresses)
        sums = self._sums.bind(bytes(self._sum_arguments.fill(operands._replace(x=(scratch,)))))
        return in_turn([self._products.bind(operands._replace(out=(scratch,))), sums])


def _encode_tensor_maps(device: _driver.Device, maps: tuple[TensorMap, ...], *addresses: int) -> bytes:
    return b"".join(_encode_tensor_map(device, at, *tiles) for at, tiles in zip(addresses, maps, strict=False))


def _split_grid(plan: GemvPlan) -> Iterator[tuple[tuple[int, int], GemvPlan]]:
    """Splits a plan into grids within CUDA's limits, and yields each with its first (outer, inner) index."""
    row_groups, passes, outer = plan.grid
    for z in range(0, outer, MAX_GRID_SIDE):
        for y in range(0, passes, MAX_GRID_SIDE):
            grid = row_groups, min(passes - y, MAX_GRID_SIDE), min(outer - z, MAX_GRID_SIDE)
            yield (z, y * plan.fields["vectors"]), replace(plan, grid=grid)
