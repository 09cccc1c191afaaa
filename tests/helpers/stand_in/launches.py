"""The rules that a launch and a tensor map must keep, from CUDA's programming guide and the driver's manual."""

import math
from dataclasses import dataclass

from nvfp4._core.sizes import ceil_div, round_up

from tests.helpers.stand_in.chips import KIB
from tests.helpers.stand_in.cubins import Kernel
from tests.helpers.stand_in.rules import require

_MOST_GRID, _MOST_BLOCK, _MOST_CLUSTER = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 8
_SHARED_WITHOUT_OPT_IN = 48 * KIB
_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 16384
_SWIZZLE_BYTES = 0, 32, 64, 128  # by CUtensorMapSwizzle


@dataclass
class Function:
    """A kernel that has been loaded."""

    kernel: Kernel
    opted_in_bytes: int | None = None  # of dynamic shared memory


@dataclass
class Launch:
    function: Function
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: list[bytes]
    cluster: tuple[int, int, int] | None = None
    is_cooperative: bool = False
    is_programmatic: bool = False


def check_opt_in(chip, kernel, nbytes):
    total = kernel.static_shared_bytes + nbytes
    require(total <= chip.block_shared_bytes, "{} opts in to {} bytes of shared memory in all", kernel.name, total)


def check_launch(chip, launch):
    kernel, threads = launch.function.kernel, math.prod(launch.block)
    name, sizes = kernel.name, list(map(len, launch.arguments))
    require(
        sizes == kernel.parameter_sizes, "{} takes parameters of {} bytes, got {}", name, kernel.parameter_sizes, sizes
    )
    for what, sides, limits in ("grid", launch.grid, _MOST_GRID), ("block", launch.block, _MOST_BLOCK):
        require(
            all(0 < side <= most for side, most in zip(sides, limits, strict=True)),
            "{} has a {} of {}",
            name,
            what,
            sides,
        )
    require(threads <= kernel.most_threads, "{} has {} threads, beyond its launch bounds", name, threads)

    allowed = launch.function.opted_in_bytes
    allowed = _SHARED_WITHOUT_OPT_IN - kernel.static_shared_bytes if allowed is None else allowed
    shared = launch.shared_bytes
    require(shared <= allowed, "{} has {} bytes of dynamic shared memory, and may have {}", name, shared, allowed)
    resident = _blocks_on_an_sm(chip, kernel, threads, shared)
    require(resident, "{} has too few registers for {} threads", name, threads)

    require(chip.is_hopper_or_later or not launch.is_programmatic, "{} overlaps, which this chip cannot", name)
    if launch.cluster:
        require(chip.is_hopper_or_later, "{} has clusters, which this chip lacks", name)
        divides = not any(side % part for side, part in zip(launch.grid, launch.cluster, strict=True))
        is_portable = math.prod(launch.cluster) <= _MOST_CLUSTER
        require(divides and is_portable, "{} has clusters of {} in a grid of {}", name, launch.cluster, launch.grid)
    if launch.is_cooperative:
        blocks, most = math.prod(launch.grid), resident * chip.sm_count
        require(blocks <= most, "{} needs {} thread blocks to run at once, and {} can", name, blocks, most)


def _blocks_on_an_sm(chip, kernel, threads, shared_bytes):
    warps, shared = ceil_div(threads, 32), round_up(kernel.static_shared_bytes + shared_bytes + KIB, 128)
    by_registers = _SCHEDULERS * (_SCHEDULER_REGISTERS // (32 * round_up(kernel.registers, 8)))
    return min(by_registers // warps, chip.sm_threads // 32 // warps, chip.sm_shared_bytes // shared)


def check_tensor_map(chip, memory, pointer, shape, strides, box, swizzle):
    """Of bytes, with no interleave. `strides` leaves out the innermost axis."""
    require(chip.is_hopper_or_later, "this chip has no tensor maps")
    require(1 <= len(shape) <= 5 and all(0 < side <= 2**32 for side in shape), "a tensor map has shape {}", shape)
    require(pointer % 16 == 0, "a tensor map starts at {:#x}, which is not aligned", pointer)
    require(all(each % 16 == 0 and each < 2**40 for each in strides), "a tensor map has strides {}", strides)
    fits = box[0] % 16 == 0 and box[0] <= (_SWIZZLE_BYTES[swizzle] or 256) and math.prod(box) <= chip.block_shared_bytes
    require(fits and all(0 < side <= 256 for side in box), "a tensor map has a box of {}", box)
    memory.find(pointer, shape[0] + sum((side - 1) * stride for side, stride in zip(shape[1:], strides, strict=True)))
