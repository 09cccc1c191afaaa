"""The activations that products can apply, by the names that `activation=` takes."""

import math
from collections.abc import Callable

import numpy as np

from .._core.formats import NDArray


def sigmoid(x: NDArray) -> NDArray:
    return 1 / (1 + np.exp(-x))


def silu(x: NDArray) -> NDArray:
    return x * sigmoid(x)


def _gelu_tanh(x: NDArray) -> NDArray:
    """Returns GELU, with (1 + tanh(u)) / 2 computed as sigmoid(2u), which stays accurate for very negative x."""
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


ACTIVATIONS: dict[str | None, Callable[[NDArray], NDArray]] = {
    None: lambda x: x,
    "silu": silu,
    "gelu_tanh": _gelu_tanh,
    "relu2": lambda x: x * np.maximum(x, 0),
}
