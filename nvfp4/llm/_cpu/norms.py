"""The RMS norm, which several operations use."""

import numpy as np

from ..._core.formats import NDArray


def rms_norm(x: NDArray, epsilon: float) -> NDArray:
    return x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=-1, keepdims=True) + epsilon)
