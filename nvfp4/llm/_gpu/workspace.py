"""The scratch memory that an operation needs only while it runs. All operations share one workspace for that."""

import itertools

from ..._core.chips import Chip
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32
from ..._core.sizes import round_up
from ..._plan.kernels.gemm import most_scratch_bytes
from .._program import Attention, DeltaNet, Index, Linear, Mamba2, Mixer, NgramMemory, Operation
from . import attention, delta_net
from .stacks import row_pitches

SCORED_TOKENS = 128  # An index scores this many tokens at a time, which divides a span.


def scores_pitch(op: Index) -> int:
    return round_up(op.max_positions // op.group_positions + 1, 4)


def terms_pitch(op: Mixer) -> int:
    return round_up(op.down.shape[0] + 2, 4)


def workspace_offsets(op: Operation, chip: Chip, step_tokens: int) -> tuple[dict[str, int], int]:
    """Returns where each of an operation's areas starts, by the name of its kernel's parameter, and where they end."""
    sizes = _sizes(op, chip, step_tokens)
    *offsets, end = itertools.accumulate((round_up(each, 256) for each in sizes.values()), initial=0)
    return dict(zip(sizes, offsets, strict=True)), end


def _sizes(op: Operation, chip: Chip, step_tokens: int) -> dict[str, int]:
    match op:
        case Attention():
            return attention.scratch_sizes(op, chip, step_tokens)
        case DeltaNet() | Mamba2():
            return delta_net.scratch_sizes(op, step_tokens)
        case Index():
            queries = step_tokens * op.heads * op.head_size * FLOAT16.itemsize
            return {"queries": queries, "scores": SCORED_TOKENS * scores_pitch(op) * FLOAT32.itemsize}
        case Mixer():
            return {
                "terms": step_tokens * op.streams * terms_pitch(op) * FLOAT32.itemsize,
                "normed": step_tokens * op.x.width * BFLOAT16.itemsize,
                "hidden": step_tokens * row_pitches(op.up)[0],
            }
        case NgramMemory():
            return {"normed": step_tokens * op.out.width * FLOAT32.itemsize}
        case Linear(w) if w.is_packed:
            *_, rows, columns = w.shape
            vectors = step_tokens * (op.experts.width if op.experts else op.groups)
            experts = w.shape[0] if op.experts else 0
            slots = vectors * round_up(rows, 4) * FLOAT32.itemsize if op.topk_weights else 0
            return {"product": most_scratch_bytes(vectors, columns, experts) + slots}
    return {}
