"""Prepares launches of the GEMV kernels for a problem, and binds them to addresses."""

import ctypes
import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .. import _driver
from .._core.chips import MAX_GRID_SIDE
from .._core.operands import Addresses, Operands
from .._plan.choose import choose, key_of
from .._plan.kernels import Config
from .._plan.launch import GemvPlan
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
_GEMM_MAPS_BYTES = 4 * _driver.TENSOR_MAP_BYTES  # The GEMM takes four maps, though it may use fewer.
# A tensor map depends only on an address and a geometry, and not on the memory there, so it never goes stale.
_encode_tensor_map = memoize(16384)(_driver.encode_tensor_map)


@memoize(1024)
def prepare(
    problem: Problem, kernel: str | None, constant_weights: bool, has_scratch: bool = False
) -> "PreparedProduct":
    """Chooses and prepares the launches for a problem. `kernel` is a name that the user has forced, or None.

    `has_scratch` promises that the caller passes any scratch memory to `bind_with`. Otherwise that memory is allocated
    on the stream just before the launch, which then cannot overlap the previous kernel.
    """
    device = _device_of(problem)
    chip = chip_of(device)
    if needs_two_launches(problem, chip, kernel):
        return _SumOverExperts(problem, kernel, constant_weights and has_scratch)
    overlap = constant_weights and chip.has_tma
    key = key_of(problem, overlap)
    config, source = choose(problem, chip, kernel, overlap, None if rules_only() else tuned.winners(device).get(key))
    log(f"{key} on cuda:{device.ordinal}: {config}, from the {source}{' for a forced kernel' if kernel else ''}")
    return prepare_config(problem, config, overlap, source, has_scratch=has_scratch)


def prepare_config(
    problem: Problem, config: Config, overlap: bool, source: str = "caller", *, has_scratch: bool = False
) -> "PreparedProduct":
    plan = config.plan(problem, chip_of(_device_of(problem)))
    if plan.scratch:
        return _AfterInputs(problem, config, source, plan, overlap and has_scratch)
    return _OneLaunch(problem, config, source, plan, overlap)


class PreparedProduct(ABC):
    """The launches of one configuration for one problem, which lack only the operands' addresses.

    `source` says who chose the configuration: "rules", "tuning" or "caller".
    """

    scratch_bytes = 0

    def __init__(self, problem: Problem, config: Config, source: str) -> None:
        self._device, self.config, self.source = _device_of(problem), config, source

    def bind(self, addresses: Addresses) -> Enqueue:
        """Binds the launches. Any scratch memory is allocated and freed around them, in stream order."""
        if not self.scratch_bytes:
            return self.bind_with(addresses, 0)

        def enqueue(stream: int) -> None:
            with _driver.scratch(self._device, self.scratch_bytes, stream) as scratch:
                self.bind_with(addresses, scratch)(stream)

        return enqueue

    @abstractmethod
    def bind_with(self, addresses: Addresses, scratch: int) -> Enqueue:
        """Binds the launches, with the caller's own memory of `scratch_bytes` at the address `scratch`."""


class _OneLaunch(PreparedProduct):
    def __init__(self, problem: Problem, config: Config, source: str, plan: GemvPlan, overlap: bool) -> None:
        super().__init__(problem, config, source)
        device = self._device
        self._has_maps = bool(plan.tensor_maps)
        self._encode = _map_encoder(problem, plan)
        self._arguments = Arguments(problem, plan.fields)
        sizes = (_GEMV_BYTES, _driver.TENSOR_MAP_BYTES * len(plan.tensor_maps)) if self._has_maps else (_GEMV_BYTES,)
        self._pieces = [(origin, Prepared(device, piece, sizes, overlap)) for origin, piece in _split_grid(plan)]

    def bind_with(self, addresses: Addresses, scratch: int) -> Enqueue:
        p = self._arguments.fill(addresses)
        maps = (self._encode(addresses),) if self._has_maps else ()
        if len(self._pieces) == 1:
            return functools.partial(self._pieces[0][1].launch, (p, *maps))
        steps = []
        for origin, prepared in self._pieces:
            _put_batch(p, _ORIGIN, *origin)
            steps.append(prepared.bind(bytes(p), *maps))
        return in_turn(steps)


class _AfterInputs(PreparedProduct):
    """A kernel that follows the launches which put its inputs in scratch memory."""

    def __init__(self, problem: Problem, config: Config, source: str, plan: GemvPlan, overlap: bool) -> None:
        super().__init__(problem, config, source)
        assert plan.scratch is not None
        self.scratch_bytes, offsets, fields, (first, *rest) = plan.scratch
        self._arguments = Arguments(problem, plan.fields)
        sizes = _GEMV_BYTES, ctypes.sizeof(params.Gemm)
        # A later launch may always overlap, since none of these kernels reads anything until it has waited.
        has_tma = chip_of(self._device).has_tma
        self._encode = _map_encoder(problem, plan)
        self._before = [Prepared(self._device, first, sizes, overlap)]
        self._before += [Prepared(self._device, each, sizes, has_tma) for each in rest]
        self._product = Prepared(self._device, plan, (*sizes, _GEMM_MAPS_BYTES), has_tma)

        @functools.lru_cache(16)
        def gemm_at(scratch: int) -> bytes:
            return bytes(params.Gemm(**fields, **{name: scratch + offset for name, offset in offsets.items()}))

        self._gemm_at = gemm_at

    def bind_with(self, addresses: Addresses, scratch: int) -> Enqueue:
        arguments = self._arguments.fill(addresses), self._gemm_at(scratch)
        maps = self._encode(addresses).ljust(_GEMM_MAPS_BYTES, b"\0")

        def enqueue(stream: int) -> None:
            for each in self._before:
                each.launch(arguments, stream)
            self._product.launch((*arguments, maps), stream)

        return enqueue


class _SumOverExperts(PreparedProduct):
    """A product that writes each slot's result to scratch memory, and then a launch that sums those."""

    def __init__(self, problem: Problem, kernel: str | None, overlap: bool) -> None:
        products, sums, plan, self._slots_bytes = in_two_launches(problem)
        self._products = prepare(products, kernel, overlap, True)
        super().__init__(problem, self._products.config, self._products.source)
        self.scratch_bytes = self._slots_bytes + self._products.scratch_bytes
        self._sum_arguments = Arguments(sums, {})
        self._sums = Prepared(self._device, plan, (_GEMV_BYTES,), chip_of(self._device).has_tma)

    def bind_with(self, addresses: Addresses, scratch: int) -> Enqueue:
        operands: Operands[Any, Any] = Operands._make(addresses)
        slots = (scratch + self._products.scratch_bytes,)
        sums = self._sums.bind(bytes(self._sum_arguments.fill(operands._replace(x=slots))))
        return in_turn([self._products.bind_with(operands._replace(out=slots), scratch), sums])


def _device_of(problem: Problem) -> _driver.Device:
    assert problem.device is not None
    return _driver.get_device(problem.device)


def _map_encoder(problem: Problem, plan: GemvPlan) -> Callable[[Addresses], bytes]:
    """Returns a function that encodes a plan's tensor maps, for weights at some addresses."""
    device = _device_of(problem)
    up = Operands._fields.index("up" if problem.gated else "w")

    @functools.lru_cache(256)
    def encode(*starts: int) -> bytes:
        pairs = zip(starts, plan.tensor_maps, strict=False)
        return b"".join(_encode_tensor_map(device, start + each.offset, *each.geometry) for start, each in pairs)

    return lambda addresses: encode(addresses[0][0], addresses[up][0], addresses[0][1], addresses[up][1])


def _split_grid(plan: GemvPlan) -> Iterator[tuple[tuple[int, int], GemvPlan]]:
    """Splits a plan into grids within CUDA's limits, and yields each with its first (outer, inner) index."""
    row_groups, passes, outer = plan.grid
    for z in range(0, outer, MAX_GRID_SIDE):
        for y in range(0, passes, MAX_GRID_SIDE):
            grid = row_groups, min(passes - y, MAX_GRID_SIDE), min(outer - z, MAX_GRID_SIDE)
            yield (z, y * plan.fields["vectors"]), replace(plan, grid=grid)
