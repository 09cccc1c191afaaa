"""The operations on several residual streams. The axes of `streams` are token, stream and column."""

from collections.abc import Mapping

import numpy as np

from ..._core.formats import FLOAT32, NDArray
from ..._cpu.activations import sigmoid, silu
from .._program import Mixer, NgramMemory
from .._weights import Weight
from .norms import rms_norm
from .recent import with_recent


def mix(op: Mixer, weights: Mapping[Weight, NDArray], streams: NDArray) -> tuple[NDArray, NDArray]:
    """Returns the mixed input, and the streams' shares of the block's result."""
    normed = (rms_norm(streams, op.epsilon).reshape(len(streams), -1) * weights[op.weight]).astype(FLOAT32)
    low, shares = np.split(normed @ weights[op.down].astype(FLOAT32).T / op.streams, [op.rank], axis=1)
    gates = sigmoid(silu(low) @ weights[op.up].astype(FLOAT32).T)
    return (gates * normed).reshape(streams.shape).mean(axis=1), 2 * sigmoid(shares)


def recall(
    op: NgramMemory, weights: Mapping[Weight, NDArray], inputs: NDArray, streams: NDArray, kept: NDArray, start: int
) -> NDArray:
    """Returns what one sequence's tokens from position `start` on add to their streams, and updates `kept`."""
    keys, value = np.split(inputs.reshape(len(inputs), -1, op.width), [-1], axis=1)
    gains = weights[op.match_gains].reshape(-1, op.width)
    match = (rms_norm(keys, op.epsilon) * rms_norm(streams, op.epsilon) * gains).sum(axis=-1, keepdims=True)
    recalled = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6))) * value
    taps = weights[op.convolution]
    normed = rms_norm(recalled, op.epsilon).reshape(len(inputs), -1) * weights[op.norm]
    window = with_recent(kept, normed, start, (len(taps) - 1) * op.dilation)
    convolved = sum(tap * window[at * op.dilation :][: len(inputs)] for at, tap in enumerate(taps))
    return recalled.reshape(len(inputs), -1) + silu(np.asarray(convolved))
