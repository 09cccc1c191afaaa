"""How the resident kernel divides an SM's shared memory, for some number of tokens."""

import ctypes
from dataclasses import dataclass

from ..._core.chips import Chip
from ..._core.formats import FP8
from ..._core.sizes import ceil_div
from ..._plan.launch import Plan
from .._program import Attention, Linear, Program
from .attention import Decode
from .params import DELTA_TOKEN_BYTES, FEW_TOKENS, ROUTE_BYTES
from .phases import Phase, ResidentPlan, Unsuitable, box_columns, plan_resident, require
from .resident_params import BAND_ROWS, BOX_TILES, GROUPS, MOST_SLOTS, SLOT_BYTES, STATIC_BYTES, THREADS, WARPS
from .resident_params import Phase as BoundPhase

_IN_FLIGHT_NANOSECONDS = 1450  # of the SM's share of memory's speed. With more on their way, hand-offs are late
_PIECE_COLUMNS = 256  # of one token's x, which share a unit


@dataclass(frozen=True)
class ResidentLaunch:
    plan: Plan
    slots: int
    in_flight: tuple[int, int]  # boxes: of a later layer, and of the one being multiplied


def resident_launch(plan: ResidentPlan, chip: Chip, tokens: int) -> ResidentLaunch:
    scratch = max(_scratch_bytes(phase, chip, tokens) for phase in plan.phases)
    room = chip.shared_bytes_each(1)
    percent = 100 * (room - STATIC_BYTES) // room
    laps = min((room * percent // 100 - scratch) // (GROUPS * SLOT_BYTES), MOST_SLOTS)
    require(laps > 0, f"its largest phase takes {scratch:,} bytes of shared memory, and leaves no ring")
    launch = Plan(
        "resident",
        f"resident_{_most(tokens)}_{plan.head_size}",
        grid=(chip.sm_count, 1, 1),
        threads=(THREADS + 32 * GROUPS, 1),
        shared_bytes=GROUPS * laps * SLOT_BYTES + scratch,
        shared_percent=percent,
        cooperative=True,
    )
    ahead = max(round(_IN_FLIGHT_NANOSECONDS * chip.memory_speed / chip.sm_count / (GROUPS * SLOT_BYTES)), 1)
    return ResidentLaunch(launch, GROUPS * laps, (GROUPS * min(ahead, laps), GROUPS * min(ahead + 1, laps)))


def resident_sizes(program: Program, chip: Chip) -> list[int]:
    """Returns the most bytes of the hand-offs and of the table of phases, if the resident kernel suits the program."""
    try:
        plan = plan_resident(program, chip)
    except Unsuitable:
        return []
    return [plan.parts_bytes + FEW_TOKENS * plan.token_bytes, len(plan.phases) * ctypes.sizeof(BoundPhase)]


def _most(tokens: int) -> int:
    """That the kernel for so many takes."""
    return 1 if tokens == 1 else FEW_TOKENS


def _scratch_bytes(phase: Phase, chip: Chip, tokens: int) -> int:
    if isinstance(phase.operation, Attention):
        return Decode(phase.operation, chip).shared_bytes(WARPS, fresh=_most(tokens))
    if phase.work == "delta_net":
        return tokens * DELTA_TOKEN_BYTES
    return max(
        _product_bytes(phase, chip, tokens), tokens * ROUTE_BYTES * phase.router.logits.width if phase.router else 0
    )


def _product_bytes(phase: Phase, chip: Chip, tokens: int) -> int:
    """As in one_token.cuh and several_tokens.cuh."""
    linear, bands, summed = phase.operation, phase.numbers["most_bands"], 1
    if isinstance(linear, Linear) and linear.experts:
        chosen = min(tokens * linear.experts.width, linear.w.shape[0])
        if linear.adds:
            summed = chosen
        else:
            bands = ceil_div(chosen * phase.numbers["bands"], chip.sm_count)
    require(bands * BAND_ROWS <= THREADS, f"a layer has more than {THREADS} rows for each SM")
    if not isinstance(linear, Linear):
        return 0
    sums, boxes = bands * phase.numbers["sides"] * BAND_ROWS, summed * phase.numbers["boxes"]
    row_scales = bands * boxes * BAND_ROWS if linear.topk_weights and linear.w.format is FP8 else 0
    if tokens > 1:
        return 4 * ((2 * WARPS * BAND_ROWS + sums) * FEW_TOKENS + row_scales)
    pieces = boxes * box_columns(linear.w) // _PIECE_COLUMNS
    return pieces * 2 * _PIECE_COLUMNS + 4 * (sums * BOX_TILES * min(boxes, GROUPS) + pieces + row_scales)
