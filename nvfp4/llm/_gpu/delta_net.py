"""The sizes of the state and scratch memory of DeltaNet and Mamba-2. They must agree with ptx/decoder/params.cuh."""

import ctypes

from ..._core.formats import FLOAT32
from ..._core.sizes import round_up
from .._program import DeltaNet, Recurrence
from .params import (
    CHUNK_TOKENS,
    DELTA_TOKEN_BYTES,
    FEW_TOKENS,
    MAX_SEQUENCES,
    SCAN_WARPS,
    STATE_SIZE,
    ChunkTerms,
    PendingUpdates,
)

SCAN_COLUMNS = 16 * SCAN_WARPS  # A thread block of the scan has this many columns of a head's values.


def convolved_heads(op: Recurrence) -> int:
    return 2 * op.key_heads + op.value_heads


def state_columns(op: Recurrence) -> int:
    """Returns the size that a head of values is padded to."""
    return STATE_SIZE if isinstance(op, DeltaNet) else round_up(op.value_size, SCAN_COLUMNS)


def state_bytes(op: Recurrence) -> int:
    taps, channels = op.convolution.shape
    nbytes = FLOAT32.itemsize * (op.value_heads * state_columns(op) * STATE_SIZE + (taps - 1 + FEW_TOKENS) * channels)
    return round_up(nbytes + op.value_heads * ctypes.sizeof(PendingUpdates), 256)


def most_chunks(tokens: int, segments: int) -> int:
    """Returns how many numbers the scan's chunks may take, as ptx/decoder/delta_chunks.cuh gives them out."""
    return tokens // CHUNK_TOKENS + segments


def scratch_sizes(op: Recurrence, step_tokens: int) -> dict[str, int]:
    return {
        "mixed": FLOAT32.itemsize * step_tokens * convolved_heads(op) * STATE_SIZE,
        "gates": FLOAT32.itemsize * step_tokens * op.value_heads * 2,
        "chunks": most_chunks(step_tokens, MAX_SEQUENCES) * op.value_heads * ctypes.sizeof(ChunkTerms),
    }


def step_shared_bytes(tokens: int) -> int:
    """Returns a thread block's shared memory in a decode step with up to this many tokens of one sequence."""
    return ctypes.sizeof(PendingUpdates) + tokens * DELTA_TOKEN_BYTES
