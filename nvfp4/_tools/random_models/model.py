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

# A dense matrix repeats its values after this many. The number is prime, so that no two rows are the same.
_MOST_DRAWN = 4_000_037


class RandomCheckpoint(GeneratedCheckpoint):
    """Gives every tensor random values. All blocks and experts share theirs, but a GPU still holds a copy for each.

    blocks: the number of blocks in the model, by which their output projections are scaled down.
    dense: the formats of the blocks' projections. Routers, the embedding and an MTP head are always dense.
        "router": all are NVFP4.
        "attention": as NVIDIA publishes them, FP8 in attention and DeltaNet, and NVFP4 in MLPs and also the LM head.
        "some": each is NVFP4, FP8 or dense, at random.
        "all": all are dense.
    """

    def __init__(self, blocks: int, dense: DenseLayers = "router") -> None:
        super().__init__()
        self._blocks, self._dense, self._rng = blocks, dense, np.random.default_rng(0)
        self._make = functools.cache(self._random)

    def generate(self, name: str, shape: Shape) -> tuple[Any, Any]:
        return self._make(re.sub(r"\d+", "", name), shape)

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        rng = self._rng
        if name.endswith("dt_bias"):  # In this range, some heads forget within a few tokens and some over thousands.
            return FLOAT32, rng.uniform(-9, -1, shape).astype(FLOAT32)
        if len(shape) == 1:
            return FLOAT32, rng.normal(0 if name.endswith("bias") else 1, 0.2, shape).astype(FLOAT32)
        rms = 1 if "embed" in name else 1 / math.sqrt(shape[-1])
        # The blocks together must not swamp the embedding, or all tokens would look alike and choose the same experts.
        if name.endswith(("o_proj", "out_proj", "down_proj")):
            rms /= self._blocks
        if format := self._packed_format(name):
            scale = rms * math.sqrt(shape[-1]) * Sample.unit_scale(shape[-1], format)
            return format, Sample.random(rng, shape, scale, format).tensor()
        dtype = FLOATS[rng.integers(len(FLOATS))] if self._dense in ("some", "all") else BFLOAT16
        drawn = rng.normal(0, rms, min(math.prod(shape), _MOST_DRAWN)).astype(dtype)
        return dtype, np.resize(drawn, shape)

    def _packed_format(self, name: str) -> Format | None:
        """Returns the format of the matrix with that name, or None if it is dense."""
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
    """Returns the config's program with random weights. `dense` is as for `RandomCheckpoint`, or None as published."""
    checkpoint = RandomCheckpoint(config["num_hidden_layers"], dense) if dense else published_checkpoint(config)
    return generated_program(config, checkpoint, wants_mtp=wants_mtp)
