"""DeltaNet and Mamba-2 in numpy, one token after another."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._core.formats import FLOAT32, NDArray
from ..._cpu.activations import sigmoid, silu
from .._program import DeltaNet, Mamba2, Recurrence
from .._weights import Weight
from .norms import rms_norm

# To be able to roll back to a position, the runner adds it as a key. Each layer whose whole state changes then appends
# its arrays, each with a copy as it was just after that position.
SavedStates = dict[int, list[tuple[NDArray, NDArray]]]


def recur(
    op: Recurrence,
    weights: Mapping[Weight, NDArray],
    inputs: NDArray,
    arrays: list[NDArray],
    start: int,
    saved: SavedStates,
) -> NDArray:
    """Returns the results for one sequence's tokens from position `start` on, and updates the `arrays` of its state."""
    state, past = arrays
    tokens, is_delta_net = len(inputs), isinstance(op, DeltaNet)
    qkv, z, gates = np.split(inputs, np.cumsum([past.shape[1], op.out.width]), axis=1)
    window = np.concatenate([past, qkv])
    past[:] = window[tokens:]
    mixed = np.einsum("tcn,nc->tc", sliding_window_view(window, len(past) + 1, 0), weights[op.convolution])
    if isinstance(op, Mamba2) and op.convolution_bias:
        mixed += weights[op.convolution_bias]
    both, values = np.split(silu(mixed), [2 * op.key_heads * op.key_size], axis=1)
    both, values = both.reshape(tokens, -1, 1, op.key_size), values.reshape(tokens, -1, 1, op.value_size)
    betas = time_steps = np.logaddexp(0, gates[:, -op.value_heads :] + weights[op.dt_bias])
    if is_delta_net:
        both = both / np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + 1e-6)
        betas = sigmoid(gates[:, : op.value_heads])
    queries, keys = np.split(both.repeat(op.value_heads // op.key_heads, axis=1), 2, axis=1)
    decays = np.exp(-weights[op.rates] * time_steps)

    out = np.empty(values.shape, FLOAT32)
    steps = queries, keys, values, decays[..., None, None], betas[..., None, None]
    for at, (query, key, value, decay, beta) in enumerate(zip(*steps, strict=True)):
        state *= decay
        state += key.swapaxes(1, 2) * (beta * (value - key @ state if is_delta_net else value))
        out[at] = query @ state
        if start + at in saved:
            saved[start + at] += (state, state.copy()), (past, window[at + 1 : at + 1 + len(past)])
    if isinstance(op, DeltaNet):
        results = rms_norm(out * op.key_size**-0.5, op.epsilon) * weights[op.norm]
    else:
        results = out + weights[op.skips][:, None, None] * values
    return results.reshape(tokens, -1) * (sigmoid(z) if isinstance(op, DeltaNet) and op.has_sigmoid_gate else silu(z))
