"""Language models with random weights, in no file, and a comparison of the GPU's results for one with the CPU's."""

import argparse
import functools
import math
import re
from typing import Any, Literal

import numpy as np

from ..._core.formats import BFLOAT16, FLOAT32, FLOATS, FP8, NVFP4, Format, NDArray, Shape
from ...llm import Model
from ...llm._families import build_program
from ...llm._program import Program
from ...llm._weights import Checkpoint, Weight
from ..reference.products import Sample

Config = dict[str, Any]

_MOST_DRAWN = 4_000_037  # values of a dense matrix, which then repeat. It is prime, so rows do not
_STACK = re.compile(r"switch_mlp|experts\.\D")
_MTP_STACK = re.compile(r"mtp\..*experts\.(gate_up|down)_proj")
_MEDIAN_ERROR, _HIGH_ERROR = 0.02, 0.06  # of ‖error‖ / ‖logits‖ over tokens: the median and the 90th percentile


def _config(family: str, blocks: int, width: int, heads: int, kv_heads: int, vocabulary: int, **more: Any) -> Config:
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "num_attention_heads": heads, "vocab_size": vocabulary}
    return {"model_type": family, **sizes, "num_key_value_heads": kv_heads, "head_dim": 128, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_6: Config = {"head_dim": 256, "max_position_embeddings": 262144}
CONFIGS = {
    "Llama-3.1-8B": _config("llama", 32, 4096, 32, 8, 128256, intermediate_size=14336, max_position_embeddings=131072),
    "Qwen2.5-14B": _config("qwen2", 48, 5120, 40, 8, 152064, intermediate_size=13824),
    "Qwen3-30B-A3B": _config("qwen3_moe", 48, 2048, 32, 4, 151936, **_EXPERTS),
    "Qwen3.6-27B": _config(
        "qwen3_5_text", 64, 5120, 24, 4, 248320, **_QWEN3_6, intermediate_size=17408, linear_num_value_heads=48
    ),
    "Qwen3.6-35B-A3B": _config("qwen3_5_moe_text", 40, 2048, 16, 2, 248320, **_QWEN3_6),  # the rest is its defaults
}


def model_name(text: str) -> str:
    for name in CONFIGS:
        if name.lower() == text.lower():
            return name
    raise argparse.ArgumentTypeError(f"must be {' or '.join(CONFIGS)}, got {text!r}")


def small_config(rng: np.random.Generator, number: int, *, is_hybrid: bool = False) -> Config:
    """Four in a row have each family, and each kernel's size of head. A hybrid has DeltaNet in its first block."""

    def pick(*values: Any) -> Any:
        return values[rng.integers(len(values))]

    families = ("qwen3_5_moe_text", "qwen3_5_text") if is_hybrid else ("qwen3_moe", "llama", "mistral", "qwen2")
    kv_heads, family, hybrid = pick(1, 2, 3), families[number % len(families)], {}
    if is_hybrid:
        hybrid = {
            "full_attention_interval": 2,
            "linear_num_key_heads": (key_heads := pick(1, 2)),
            "linear_num_value_heads": key_heads * pick(1, 2, 3),
            "linear_key_head_dim": pick(24, 128),
            "linear_value_head_dim": pick(48, 128),
            "shared_expert_intermediate_size": pick(48, 128),
        }
    return _config(
        *(family, 2, pick(96, 144, 256), kv_heads * pick(1, 2, 5, 11), kv_heads, pick(101, 1000, 5003)),
        head_dim=pick(*((16, 48, 64), (80, 128), (144, 256))[number % 3]),
        intermediate_size=pick(80, 256),
        sliding_window=pick(5, 100, 400) if family == "mistral" else None,
        attention_bias=pick(False, True),
        num_experts=pick(4, 37),
        num_experts_per_tok=pick(3, 4),
        moe_intermediate_size=pick(48, 128),
        **hybrid,
    )


class RandomCheckpoint(Checkpoint):
    """Makes up whatever is asked of it. Every block gets the same values, which a GPU holds a copy of for each.

    dense: which layers of blocks are not NVFP4. With "some", each may also be FP8. With "attention", the
        types are those that NVIDIA publishes: FP8 in attention and DeltaNet, and NVFP4 in MLPs and the head.
    """

    def __init__(self, blocks: int, dense: Literal["router", "attention", "some", "all"] = "router") -> None:
        self._blocks, self._dense, self._rng = blocks, dense, np.random.default_rng(0)
        self._make = functools.cache(self._random)
        self.taken: dict[str, Weight] = {}

    def __contains__(self, name: str) -> bool:
        """Experts come one by one, as most producers store them, and an MTP head's in stacks."""
        return not _STACK.search(name) or bool(_MTP_STACK.fullmatch(name))

    def mtp_prefix(self) -> str:
        return "mtp"

    def take(self, name: str, shape: Shape) -> Weight:
        format, values = self._make(re.sub(r"\d+", "", name), shape)
        self.taken[name] = Weight(shape, format, lambda: values)
        return self.taken[name]

    def refuse_further_blocks(self, prefix: str, blocks: int, mtp_blocks: int) -> None:
        """It has only what was taken."""

    def refuse_leftovers(self, modules: Any) -> None:
        """It has only what was taken."""

    def _random(self, name: str, shape: Shape) -> tuple[Any, Any]:
        rng = self._rng
        if name.endswith("dt_bias"):  # so that heads forget within a few tokens, or over thousands
            return FLOAT32, rng.uniform(-9, -1, shape).astype(FLOAT32)
        if len(shape) == 1:
            return FLOAT32, rng.normal(0 if name.endswith("bias") else 1, 0.2, shape).astype(FLOAT32)
        # All blocks together add about as much as the embedding has. Tokens then stay apart, and choose other experts.
        rms = 1 if "embed" in name else 1 / math.sqrt(shape[-1])
        rms /= self._blocks if name.endswith(("o_proj", "out_proj", "down_proj")) else 1
        if format := self._packed_format(name):
            scale = rms * math.sqrt(shape[-1]) * Sample.unit_scale(shape[-1], format)
            return format, Sample.random(rng, shape, scale, format).tensor()
        dtype = FLOATS[rng.integers(len(FLOATS))] if self._dense in ("some", "all") else BFLOAT16
        return dtype, np.resize(rng.normal(0, rms, min(math.prod(shape), _MOST_DRAWN)).astype(dtype), shape)

    def _packed_format(self, name: str) -> Format | None:
        if not name.endswith(("_proj", "_proj_qkv", "_proj_z")) or name.startswith("mtp."):
            return NVFP4 if self._dense == "attention" and name == "lm_head" else None
        if self._dense == "some":
            return (None, NVFP4, FP8)[self._rng.integers(3)]
        return None if self._dense == "all" else FP8 if self._dense == "attention" and "_attn." in name else NVFP4


def published_checkpoint(config: Config) -> RandomCheckpoint:
    """With the types that such a model usually has."""
    return RandomCheckpoint(config["num_hidden_layers"], "attention" if "qwen3_5" in config["model_type"] else "router")


def random_program(config: Config, dense: Any = None, *, wants_mtp: bool = False) -> Program:
    checkpoint = RandomCheckpoint(config["num_hidden_layers"], dense) if dense else published_checkpoint(config)
    return build_program(config, lambda: checkpoint, wants_mtp=wants_mtp)


def decoder_mismatch(program: Program, tokens: int, is_resident: bool | None = None, drafts: int = 0) -> str | None:
    """Describes how the GPU differs from the CPU, if it does, over a prompt and what it generates to make `tokens`."""
    on_gpu = Model._of(program, "cuda:0", tokens, is_resident, drafts)
    ids, logprobs = sampled(on_gpu, tokens)
    wanted = Model._of(program, "cpu", tokens).logits(ids)
    errors = np.linalg.norm(on_gpu.logits(ids) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    mismatch = _excess("logits", errors) or logprob_mismatch(ids, logprobs, wanted)
    return mismatch and f"{mismatch}, by {on_gpu._runner.way}"


def sampled(model: Model, tokens: int) -> tuple[list[int], list[float]]:
    """A random prompt with a drawn answer, and the logprobs of the answer."""
    prompt = np.random.default_rng(0).integers(model._vocabulary, size=tokens - min(30, tokens * 3 // 4)).tolist()
    answer = list(model.generate(prompt, max_tokens=tokens - len(prompt), temperature=1, top_k=90, top_p=0.99, seed=0))
    return prompt + [token.id for token in answer], [token.logprob for token in answer]


def logprob_mismatch(ids: list[int], logprobs: list[float], logits: NDArray) -> str | None:
    """Each error is counted in the RMS of its logits, as theirs is."""
    rows = logits[-len(logprobs) - 1 : -1].astype(np.float64)
    wanted = rows[np.arange(len(rows)), ids[-len(rows) :]] - np.logaddexp.reduce(rows, axis=1)
    return _excess("logprobs", np.abs(logprobs - wanted) / np.sqrt(np.mean(rows**2, axis=1)))


def _excess(what: str, errors: NDArray) -> str | None:
    """The worst is not bounded, since rounding can tip a router's choice."""
    median, high = np.percentile(errors, (50, 90))
    if median <= _MEDIAN_ERROR and high <= _HIGH_ERROR:
        return None
    return f"{what} are off by {median:.3g} at the median, and by {high:.3g} at the 90th percentile"
