"""Starts a runner for a program, and sizes its context and its prefix cache by the memory that is then free."""

from typing import NamedTuple

from .. import _driver
from .._core import host_memory
from ._cache.resume import pages_to_cache
from ._cpu.runner import CpuRunner
from ._gpu.runner import GpuRunner
from ._program import Program, with_8_bit_cache, with_room_for

LONGEST_CONTEXT = 2**29  # The kernels count positions in 32 bits.


class RunSettings(NamedTuple):
    """The settings of `Model` that a runner needs. On a GPU, `is_resident` asks for the resident kernel or launches."""

    context: int | None
    drafts: int | None = 0
    cache: int | None = None
    kv_bits: int = 16
    is_resident: bool | None = None


def start_runner(
    program: Program, ordinal: int | None, settings: RunSettings
) -> tuple[CpuRunner | GpuRunner, int, int]:
    """Returns the runner, the context, and the budget of the prefix cache in pages. No ordinal means the CPU."""
    if settings.kv_bits == 8:
        program = with_8_bit_cache(program)
    if settings.context and settings.context > program.max_positions:
        program = with_room_for(program, settings.context)
    runner: CpuRunner | GpuRunner
    if ordinal is None:
        runner = CpuRunner(program)
        free_pages = host_memory.available_bytes() // runner.layout.page_bytes
    else:
        runner = GpuRunner(program, _driver.get_device(ordinal), settings.drafts, settings.is_resident)
        free_pages = runner.room()
    layout = runner.layout
    fitting = max(layout.most_tokens(runner.room()), layout.page_tokens)
    context = settings.context or min(program.max_positions, fitting, LONGEST_CONTEXT)

    if settings.cache is None:
        budget = max(pages_to_cache(layout, context), free_pages // 4)
    else:
        budget = settings.cache // layout.page_bytes
    if ordinal is None:  # A GPU that is full evicts, but a host that is full kills the process.
        budget = min(budget, free_pages // 2)
    return runner, context, budget
