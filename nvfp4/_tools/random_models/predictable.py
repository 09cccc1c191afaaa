"""A model of random weights whose answers are known in advance, so that drafts can be right."""

import math
from typing import Any

import numpy as np

from ..._core.formats import BFLOAT16, NVFP4, Shape
from ..._ops.tensor import Tensor
from .configs import Config
from .model import RandomCheckpoint, published_dense_layers

_E4M3_ONE = 0x38


class PredictableCheckpoint(RandomCheckpoint):
    """Weights with which each of the first `cycle` ids is followed by the next, and the last of them by 0.

    An MTP head always drafts the right id, or with `is_right=False` never does.
    """

    def __init__(self, config: Config, cycle: int, *, is_right: bool = True) -> None:
        super().__init__(config["num_hidden_layers"], published_dense_layers(config))
        self.cycle, self._is_right = cycle, is_right
        self._norm_offset = 1 if "qwen3_5" in config["model_type"] else 0  # That family adds 1 to its norms' weights.

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        format, values = super()._random(name, shape)
        if name == "lm_head" and format is NVFP4:  # With block scales of 1, no row outweighs another.
            scales = np.full(values.scales.shape, _E4M3_ONE, np.uint8)
            return format, Tensor(values.codes, scales, 1 / math.sqrt(8 * shape[1]))
        if name.endswith("embed_tokens"):  # An id's embedding is the head's row for the next id, which then wins.
            head = self._make("lm_head", shape)[1][: self.cycle]
            rows = np.roll(head.astype(np.float32) if isinstance(head, np.ndarray) else head.dequantize(), -1, axis=0)
            values[: self.cycle] = rows / rows.std(axis=1, keepdims=True)
        if "norm" in name and "linear_attn" not in name:
            values -= self._norm_offset
        if name == "mtp.fc":  # This passes the token's embedding through, or negates it to make drafts wrong.
            values = np.eye(*shape, dtype=np.float32) * (1 if self._is_right else -1)
            return BFLOAT16, values.astype(BFLOAT16)
        return format, values
