"""A model of random weights whose answers are known in advance, so that drafts can be right."""

import math
from typing import Any

import numpy as np

from ..._core.formats import BFLOAT16, BLOCK_COLUMNS, NVFP4, Shape
from ..._ops.tensor import Tensor
from .configs import Config
from .model import EMBEDDINGS, RandomCheckpoint

_E4M3_ONE = 0x38
# This is the layer with which an MTP head takes the embedding. A name here has no digits.
_JOINERS = "mtp.fc", "mtp.layers..eh_proj", "mtp.fc_embedding"


class PredictableCheckpoint(RandomCheckpoint):
    """Weights with which each of the first `cycle` ids is followed by the next, and the last of them by 0.

    An MTP head always drafts the right id, or with `is_right=False` never does.
    """

    def __init__(self, config: Config, cycle: int, *, is_right: bool = True) -> None:
        super().__init__(config | {"tie_word_embeddings": False})
        self.cycle, self._is_right = cycle, is_right
        # These families add 1 to their norms' weights.
        self._norm_offset = 1 if config["model_type"].startswith(("qwen3_5", "qwen4")) else 0

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        format, values = super()._random(name, shape)
        if name == "lm_head" and format is NVFP4:  # With block scales of 1, no row outweighs another.
            scales = np.full(values.scales.shape, _E4M3_ONE, np.uint8)
            return format, Tensor(values.codes, scales, 1 / math.sqrt(8 * shape[1]))
        if name.endswith(EMBEDDINGS):  # An id's embedding is the head's row for the next id, which then wins.
            head = self._make("lm_head", shape)[1][: self.cycle]
            rows = np.roll(head.astype(np.float32) if isinstance(head, np.ndarray) else head.dequantize(), -1, axis=0)
            values[: self.cycle] = rows / rows.std(axis=1, keepdims=True)
        if "norm" in name and "linear_attn" not in name:
            values -= self._norm_offset
        if name == "mtp.fc_hidden":
            values[:] = 0
        if name in _JOINERS:  # This passes the token's embedding through, or negates it to make drafts wrong.
            values = np.eye(*shape, dtype=np.float32) * (1 if self._is_right else -1)
            return BFLOAT16, values.astype(BFLOAT16)
        return format, values


class FallibleCheckpoint(PredictableCheckpoint):
    """Gives the same answers, but its MTP head drafts a wrong id after a random `wrong_share` of the ids.

    The LM head sees only the first half of an embedding, which says what comes next. The second half says what the
    MTP head will guess, and its first layer moves that half to the front.
    """

    def __init__(self, config: Config, cycle: int, wrong_share: float) -> None:
        super().__init__(config, cycle)
        rng, ids = np.random.default_rng(1), np.arange(cycle)
        is_wrong = rng.random(cycle) < wrong_share
        # After each id, the head drafts what follows this other id.
        self._mistaken_for = np.where(is_wrong, (ids + rng.integers(1, cycle, cycle)) % cycle, ids)

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        format, values = super()._random(name, shape)
        half = shape[-1] // 2
        if name == "lm_head" and format is NVFP4:
            scales = np.where(np.arange(values.scales.shape[1]) < half // BLOCK_COLUMNS, values.scales, 0)
            return format, Tensor(values.codes, scales.astype(np.uint8), values.global_scale)
        if name == "lm_head":
            values[:, half:] = 0
        if name.endswith(EMBEDDINGS):
            values[: self.cycle, half:] = values[self._mistaken_for, :half]
        if name in _JOINERS:  # Its first columns take the embedding, and any others the hidden state.
            values, half = np.zeros_like(values), len(values) // 2
            values[:half, half : 2 * half] = np.eye(half)
        return format, values
