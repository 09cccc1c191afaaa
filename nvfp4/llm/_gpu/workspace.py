"""The scratch memory that an operation needs only while it runs. All operations share one workspace for that."""

import itertools

from ..._core.chips import Chip
from ..._core.formats import FLOAT32
from ..._core.sizes import round_up
from ..._plan.kernels.gemm import most_scratch_bytes
from .._program import Attention, DeltaNet, Linear, Mamba2, Operation
from . import attention, delta_net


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
        case Linear(w) if w.is_packed:
            *_, rows, columns = w.shape
            vectors, experts = (step_tokens * op.experts.width, w.shape[0]) if op.experts else (step_tokens, 0)
            slots = vectors * round_up(rows, 4) * FLOAT32.itemsize if op.topk_weights else 0
            return {"product": most_scratch_bytes(vectors, columns, experts) + slots}
    return {}
