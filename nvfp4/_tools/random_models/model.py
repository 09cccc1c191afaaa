"""Language models with random weights, which are made in memory and need no files."""

import functools
import math
import re
from typing import Any, Literal

import numpy as np

from ..._core.formats import BFLOAT16, FLOAT32, FLOATS, FP8, NVFP4, Format, Shape
from ...llm._workbench import GeneratedCheckpoint, Program, generated_program
from ..reference.products import Sample
from .configs import Config

DenseLayers = Literal["router", "attention", "some", "all"]

_MOST_DRAWN = 4_000_037  # values of a dense matrix, which then repeat. It is prime, so rows do not


class RandomCheckpoint(GeneratedCheckpoint):
    """Makes up whatever is asked of it. Every block gets the same values, which a GPU holds a copy of for each.

    dense: which layers of blocks are not NVFP4. With "some", each may also be FP8. With "attention", the
        types are those that NVIDIA publishes: FP8 in attention and DeltaNet, and NVFP4 in MLPs and the head.
    """

    def __init__(self, blocks: int, dense: DenseLayers = "router") -> None:
        super().__init__()
        self._blocks, self._dense, self._rng = blocks, dense, np.random.default_rng(0)
        self._make = functools.cache(self._random)

    def generate(self, name: str, shape: Shape) -> tuple[Any, Any]:
        return self._make(re.sub(r"\d+", "", name), shape)

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        rng = self._rng
        if name.endswith("dt_bias"):  # so that heads forget within a few tokens, or over thousands
            return FLOAT32, rng.uniform(-9, -1, shape).astype(FLOAT32)
        if len(shape) == 1:
            return FLOAT32, rng.normal(0 if name.endswith("bias") else 1, 0.2, shape).astype(FLOAT32)
        # All blocks together add about as much as the embedding has. Tokens then stay apart, and choose other experts.
        rms = 1 if "embed" in name else 1 / math.sqrt(shape[-1])
        if name.endswith(("o_proj", "out_proj", "down_proj")):
            rms /= self._blocks
        if format := self._packed_format(name):
            scale = rms * math.sqrt(shape[-1]) * Sample.unit_scale(shape[-1], format)
            return format, Sample.random(rng, shape, scale, format).tensor()
        dtype = FLOATS[rng.integers(len(FLOATS))] if self._dense in ("some", "all") else BFLOAT16
        drawn = rng.normal(0, rms, min(math.prod(shape), _MOST_DRAWN)).astype(dtype)
        return dtype, np.resize(drawn, shape)

    def _packed_format(self, name: str) -> Format | None:
        if not name.endswith(("_proj", "_proj_qkv", "_proj_z")) or name.startswith("mtp."):
            return NVFP4 if self._dense == "attention" and name == "lm_head" else None
        if self._dense == "some":
            return (None, NVFP4, FP8)[self._rng.integers(3)]
        if self._dense == "all":
            return None
        return FP8 if self._dense == "attention" and "_attn." in name else NVFP4


def published_dense_layers(config: Config) -> DenseLayers:
    """Returns the `dense` that gives the formats in which such a model is usually published."""
    return "attention" if "qwen3_5" in config["model_type"] else "router"


def published_checkpoint(config: Config) -> RandomCheckpoint:
    return RandomCheckpoint(config["num_hidden_layers"], published_dense_layers(config))


def random_program(config: Config, dense: Any = None, *, wants_mtp: bool = False) -> Program:
    checkpoint = RandomCheckpoint(config["num_hidden_layers"], dense) if dense else published_checkpoint(config)
    return generated_program(config, checkpoint, wants_mtp=wants_mtp)
