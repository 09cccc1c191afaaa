"""Language models with random weights, which are made in memory and need no files."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..._core.formats import BFLOAT16, FLOAT32, FLOATS, FP8, NVFP4, Format, NDArray, Shape
from ...llm._workbench import GeneratedCheckpoint, Program, generated_program
from ..reference.products import Sample
from .configs import Config
from .table import random_table

DenseLayers = Literal["router", "attention", "experts", "some", "all"]

# A dense matrix repeats its values after this many. The number is prime, so that no two rows are the same.
_MOST_DRAWN = 4_000_037
EMBEDDINGS = "embed_tokens", "embeddings"

_USUAL: dict[str, DenseLayers] = {"qwen3_5": "attention", "nemotron": "attention", "qwen4_moe": "experts"}


class RandomCheckpoint(GeneratedCheckpoint):
    """Gives every tensor random values. All blocks and experts share theirs, but a GPU still holds a copy for each.

    dense: the formats of the blocks' projections, or None for those that such a model is usually published in.
        Routers, mixers, the embedding and an MTP head are always dense.
        "router": all are NVFP4.
        "attention": as NVIDIA publishes them, FP8 in attention, DeltaNet and Mamba-2, and NVFP4 in MLPs and also the LM
            head. Nemotron-H's attention is dense, and its routers are float32.
        "experts": as Red Hat publishes Qwen4, NVFP4 in routed experts, and FP8 elsewhere.
        "some": each is NVFP4, FP8 or dense, at random.
        "all": all are dense.
    """

    def __init__(self, config: Config, dense: DenseLayers | None = None) -> None:
        super().__init__()
        self._family, self._blocks = config["model_type"], config["num_hidden_layers"]
        self._dense = dense or next((mix for start, mix in _USUAL.items() if self._family.startswith(start)), "router")
        self.integers_taken: dict[str, NDArray] = {}
        self.table_shapes: dict[str, Shape] = {}
        self._head_rows = config.get("ngram_vocab_size_base", 0)
        self._is_tied, self._rng = config.get("tie_word_embeddings", False), np.random.default_rng(0)
        self._make = functools.cache(self._random)

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) and not (self._is_tied and name.endswith("lm_head"))

    def generate(self, name: str, shape: Shape) -> tuple[Any, Any]:
        """Generates one tensor for all names that differ only in their digits, so blocks and experts share it."""
        return self._make(re.sub(r"\d+", "", name), shape)

    def integers(self, name: str, length: int) -> NDArray:
        sizes = self._head_rows + np.arange(length)
        values = sizes if name.endswith("sizes") else sizes.cumsum() - sizes
        if name.endswith("multipliers"):
            values = np.random.default_rng(0).integers(2**44, size=length) | 1
        return self.integers_taken.setdefault(name, values)

    def table(self, name: str, rows: int, width: int) -> Callable[[NDArray], NDArray]:
        self.table_shapes[name] = rows, width
        return random_table(rows, width)

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        rng = self._rng
        if len(shape) == 1:
            return FLOAT32, self._vector(name, shape[0]).astype(FLOAT32)
        rms = 1 if name.endswith(EMBEDDINGS) and not self._is_tied else 1 / math.sqrt(shape[-1])
        # The blocks together must not swamp the embedding, or all tokens would look alike and choose the same experts.
        # "convd" is conv1d, since the name has lost its digits.
        if name.endswith(("o_proj", "out_proj", "down_proj", "ple.value_proj", "ple.convd")):
            rms /= self._blocks
        if format := self._packed_format(name):
            scale = rms * math.sqrt(shape[-1]) * Sample.unit_scale(shape[-1], format)
            return format, Sample.random(rng, shape, scale, format).tensor()
        dtype = FLOATS[rng.integers(len(FLOATS))] if self._dense in ("some", "all") else BFLOAT16
        dtype = FLOAT32 if name.endswith("mixer.gate") else dtype
        drawn = rng.normal(0, rms, min(math.prod(shape), _MOST_DRAWN)).astype(dtype)
        return dtype, np.resize(drawn, shape)

    def _vector(self, name: str, length: int) -> NDArray:
        if name.endswith("dt_bias"):  # In this range, some heads forget within a few tokens and some over thousands.
            return self._rng.uniform(-9, -1, length)
        values = self._rng.normal(0 if name.endswith("bias") else 1, 0.2, length)
        if name.endswith("correction_bias"):  # A larger one would make all tokens choose the same experts.
            return values / 20
        if name == "model.norm" and self._is_tied:  # With equal signs, every token would be followed by itself.
            return values * self._rng.choice([-1, 1], length)
        if not self._family.startswith("gemma"):
            return values
        # Gemma scales its blocks' results, its scores and its router's input by these weights.
        gains = {
            "post_attention_layernorm": 1 / self._blocks,
            "post_feedforward_layernorm": 1 / self._blocks,
            "k_norm": 1 / math.sqrt(length),
            "scale": math.sqrt(length),
        }
        leaf = name.rpartition(".")[2]
        return np.full(length, 0.99) if leaf == "layer_scalar" else values * gains.get(leaf, 1)

    def _packed_format(self, name: str) -> Format | None:
        """Returns the format of the matrix with that name, or None if it is dense."""
        if not name.endswith(("_proj", "_proj_qkv", "_proj_z")) or name.startswith("mtp."):
            return NVFP4 if self._dense == "attention" and name == "lm_head" else None
        if self._dense == "some":
            return (None, NVFP4, FP8)[self._rng.integers(3)]
        if self._dense == "all":
            return None
        if self._dense == "experts":
            return NVFP4 if ".experts." in name else FP8
        if self._dense == "attention" and re.search(r"mixer\.[qkvo]_proj", name):
            return None
        return FP8 if self._dense == "attention" and re.search(r"_attn\.|mixer\.(in|out)_proj", name) else NVFP4


def random_program(config: Config, dense: DenseLayers | None = None, *, wants_mtp: bool = False) -> Program:
    """Returns the config's program with random weights. `dense` is as for `RandomCheckpoint`."""
    return generated_program(config, RandomCheckpoint(config, dense), wants_mtp=wants_mtp)
