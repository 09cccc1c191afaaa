"""DeltaNet and Mamba-2: ptx/decoder/delta_net.cu and delta_prefill.cu."""

from collections.abc import Iterator

from ...._core.sizes import ceil_div
from ..._program import Mamba2, Recurrence
from ..arguments import delta_net_params
from ..delta_net import SCAN_COLUMNS, convolved_heads, most_chunks, state_columns, step_shared_bytes
from ..params import MAX_SEQUENCES, SCAN_SHARED_BYTES, SCAN_WARPS, SOLVE_SHARED_BYTES, STATE_WARPS
from .kernel_call import BESIDE_PRODUCTS, KernelCall, StepShape

_SEGMENTS_AT_ONCE = 6  # The scan has thread blocks for this many segments, since those with none take time too.


def decode(op: Recurrence, step: StepShape) -> KernelCall:
    symbol = f"{'mamba' if isinstance(op, Mamba2) else 'delta'}_step_{step.fresh}"
    p, grid = delta_net_params(op, step.memory), (op.value_heads, step.sequences, 1)
    shared = step_shared_bytes(step.fresh)
    return KernelCall("delta_net", symbol, grid, STATE_WARPS, p, shared, step.percent_for(shared))


def prefill(op: Recurrence, step: StepShape) -> Iterator[KernelCall]:
    p, segments = delta_net_params(op, step.memory), min(step.other_tokens + (1 if step.spans else 0), MAX_SEQUENCES)
    each_head = step.tokens, ceil_div(convolved_heads(op), SCAN_WARPS), 1
    each_chunk = most_chunks(step.tokens, segments), ceil_div(op.key_heads, SCAN_WARPS), 1
    each_state = op.value_heads, state_columns(op) // SCAN_COLUMNS, min(segments, _SEGMENTS_AT_ONCE)
    for symbol, grid, shared in (
        ("delta_convolve", each_head, 0),
        ("delta_solve", each_chunk, SOLVE_SHARED_BYTES),
        ("delta_scan", each_state, SCAN_SHARED_BYTES),
        ("delta_finish", each_head, 0),
    ):
        # If the scan started early, its few thread blocks would crowd onto the first SMs to come free.
        yield KernelCall(
            "delta_prefill", symbol, grid, SCAN_WARPS, p, shared, BESIDE_PRODUCTS, may_overlap=symbol != "delta_scan"
        )
