"""Plans the launch of the resident kernel for some number of tokens, which is mostly how it divides shared memory.

Every phase uses the same scratch area, so that is as large as the largest phase needs. The rest of an SM's shared
memory becomes the ring of slots through which the weights stream, one box to a slot.
"""

import ctypes
from dataclasses import dataclass

from ..._core.chips import Chip
from ..._core.formats import FLOAT32, FP8
from ..._core.sizes import ceil_div
from ..._plan.launch import Plan
from .._program import Linear, Program
from .attention import Decode
from .delta_net import step_shared_bytes
from .params import FEW_TOKENS, ROUTE_BYTES
from .phases import Unsuitable, plan_resident, require
from .resident_params import (
    BOX_ROWS,
    BOX_TILES,
    GROUPS,
    MOST_SLOTS,
    SLOT_BYTES,
    STATIC_BYTES,
    THREADS,
    WARPS,
    PhaseEntry,
)
from .resident_plan import AttentionPhase, DeltaNetPhase, Phase, ProductPhase, ResidentPlan, box_columns

# An SM requests only as many weights ahead as its share of memory's bandwidth delivers in this time. Its reads of
# hand-offs queue behind those requests, so more would delay them.
_IN_FLIGHT_NANOSECONDS = 1450
_PIECE_COLUMNS = 256  # With one token, x is scaled to fit float16 in pieces of this many columns.


@dataclass(frozen=True)
class ResidentLaunch:
    plan: Plan
    slots: int  # The number of slots in the ring.
    # The most boxes that an SM has in flight: while it fetches ahead for a later layer, and while it fetches for the
    # layer that it is multiplying.
    in_flight: tuple[int, int]


def resident_launch(plan: ResidentPlan, chip: Chip, tokens: int) -> ResidentLaunch:
    """Returns the launch for a step of so many tokens, or raises Unsuitable if they do not fit on an SM."""
    scratch = max(_scratch_bytes(phase, chip, tokens) for phase in plan.phases)
    room = chip.shared_bytes_each(1)
    percent = 100 * (room - STATIC_BYTES) // room
    # Each of the GROUPS warps that fetch has the same number of slots, so the ring is sized in slots for each warp.
    slots_each = min((room * percent // 100 - scratch) // (GROUPS * SLOT_BYTES), MOST_SLOTS)
    require(slots_each > 0, f"its largest phase takes {scratch:,} bytes of shared memory, and leaves no ring")
    launch = Plan(
        "resident",
        f"resident_{_kernel_tokens(tokens)}_{plan.head_size}",
        grid=(chip.sm_count, 1, 1),
        threads=(THREADS + 32 * GROUPS, 1),
        shared_bytes=GROUPS * slots_each * SLOT_BYTES + scratch,
        shared_percent=percent,
        cooperative=True,
    )
    bytes_in_flight = _IN_FLIGHT_NANOSECONDS * chip.memory_speed / chip.sm_count
    ahead_each = max(round(bytes_in_flight / (GROUPS * SLOT_BYTES)), 1)
    in_flight = GROUPS * min(ahead_each, slots_each), GROUPS * min(ahead_each + 1, slots_each)
    return ResidentLaunch(launch, GROUPS * slots_each, in_flight)


def resident_sizes(program: Program, chip: Chip) -> list[int]:
    """Returns the most bytes of the hand-offs and of the table of phases, or [] if the kernel is unsuitable."""
    try:
        plan = plan_resident(program, chip)
    except Unsuitable:
        return []
    return [plan.handoff_bytes(FEW_TOKENS), len(plan.phases) * ctypes.sizeof(PhaseEntry)]


def _kernel_tokens(tokens: int) -> int:
    """Returns the most tokens of the kernel that runs so many: there is one for a single token, and one for several."""
    return 1 if tokens == 1 else FEW_TOKENS


def _scratch_bytes(phase: Phase, chip: Chip, tokens: int) -> int:
    if isinstance(phase, AttentionPhase):
        return Decode(phase.operation, chip).shared_bytes(WARPS, fresh=_kernel_tokens(tokens))
    if isinstance(phase, DeltaNetPhase):
        return step_shared_bytes(tokens)
    # The choice of experts has ended before the product starts, so they use the same bytes.
    router_bytes = tokens * ROUTE_BYTES * phase.router.logits.width if phase.router else 0
    return max(_product_bytes(phase, chip, tokens), router_bytes)


def _product_bytes(phase: ProductPhase, chip: Chip, tokens: int) -> int:
    """Returns the scratch bytes of the busiest SM, as one_token.cuh and several_tokens.cuh lay them out."""
    linear, bands, boxes = phase.operation, phase.bands.most_each, phase.boxes
    if isinstance(linear, Linear) and linear.experts:
        most_chosen = min(tokens * linear.experts.width, linear.w.shape[0])
        if linear.adds:
            boxes *= most_chosen
        else:
            bands = ceil_div(most_chosen * phase.bands.count, chip.sm_count)
    require(bands * BOX_ROWS <= THREADS, f"a layer has more than {THREADS} rows for each SM")
    if not isinstance(linear, Linear):
        return 0

    rows = bands * phase.sides * BOX_ROWS
    row_scales = bands * boxes * BOX_ROWS if linear.topk_weights and linear.w.format is FP8 else 0
    if tokens > 1:
        warps_sums = 2 * WARPS * BOX_ROWS  # Every warp's partial sums of two bands.
        return FLOAT32.itemsize * ((warps_sums + rows) * FEW_TOKENS + row_scales)
    pieces = boxes * box_columns(linear.w) // _PIECE_COLUMNS
    x_bytes = 2 * pieces * _PIECE_COLUMNS
    partial_sums = rows * BOX_TILES * min(boxes, GROUPS)
    return x_bytes + FLOAT32.itemsize * (partial_sums + pieces + row_scales)  # Each piece has one float, its unit.
