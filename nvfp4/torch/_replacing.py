"""Builds the quantised module that replaces one of a model's modules, or says why it cannot be replaced."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .._checkpoint.dense import is_read_directly
from .._core.formats import BLOCK_COLUMNS, FLOAT32, global_scale_for
from .._ops.combine import stack, with_row_major_scales
from .._ops.linear import Linear as Layer
from .._ops.quantize import quantize
from .._ops.tensor import PackedTensor
from ._experts import Experts
from ._linear import Linear
from ._matching import Parts
from ._table import _Table
from ._weight import Device

Layers = Mapping[str, Layer]

_MOST_LISTED = 10
_STACKS = {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}


def listed(heading: str, lines: list[str]) -> str:
    ellipsis = ["..."] if len(lines) > _MOST_LISTED else []
    return "\n  ".join([heading, *lines[:_MOST_LISTED], *ellipsis])


def refusal(name: str, old: torch.nn.Module, parts: Parts | None, layers: Layers | None) -> str | None:
    """Returns why a module cannot be replaced, or None if it can. `layers` is None to quantise its own weight."""
    if old._forward_hooks or old._forward_pre_hooks or "forward" in vars(old):
        return "it has hooks, which would be lost"
    if is_read_directly(name):
        return "the model's code needs its weight dense"
    reason = _refusal_of_linear(old) if isinstance(old, torch.nn.Linear) else _refusal_of_experts(old)
    if reason or layers is None:
        return reason
    if not parts:
        return "the checkpoint has no layer of that name"
    for stored in parts.values():
        if stored not in layers:
            return getattr(layers, "skipped", {})[stored]
    return None


def _refusal_of_linear(old: torch.nn.Linear) -> str | None:
    # FalconLinear differs only in adding its bias separately.
    if type(old) is not torch.nn.Linear and type(old).__name__ != "FalconLinear":
        return f"it is a {type(old).__name__}, which may do more than nn.Linear"
    if old.in_features % BLOCK_COLUMNS:
        return f"in_features must be a multiple of {BLOCK_COLUMNS}, got {old.in_features}"
    return None


def is_stacked(module: torch.nn.Module) -> bool:
    """Returns whether a module has transformers' usual interface for experts, which `is_transposed` marks."""
    return hasattr(module, "is_transposed")


def _refusal_of_experts(old: torch.nn.Module) -> str | None:
    if not is_stacked(old) or not hasattr(old, "act_fn"):
        return f"it is a {type(old).__name__}, which is neither nn.Linear nor transformers' usual experts"
    has_own_gate = (
        getattr(getattr(old, "_apply_gate", None), "__name__", "_default_apply_gate") != "_default_apply_gate"
    )
    does_more = has_own_gate or getattr(old, "has_post_expert_norm", False) or not getattr(old, "is_concatenated", True)
    if does_more or set(old.state_dict()) not in _STACKS:
        return f"it is a {type(old).__name__}, whose experts have biases or do more than gate and project"
    return None


def replacement(name: str, old: Any, parts: Parts, layers: Layers, device: Device) -> torch.nn.Module:
    """Builds the module that replaces `old`, from a checkpoint's layers."""
    with _naming(name):
        if isinstance(old, torch.nn.Linear):
            return _in_place_of(old, _loaded(old, layers[parts[""]], device))
        if isinstance(old, torch.nn.Embedding):
            return _loaded_table(old, parts, layers).train(old.training)
        experts = _loaded_experts(old, {part: layers[stored] for part, stored in parts.items()}, device)
        return experts.train(old.training)


def quantized(group: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    """Quantises a group of nn.Linear layers by least squares, with one global scale, and returns the new modules."""
    largest = 0.0
    for name, old in group.items():
        with _naming(name):
            largest = max(largest, _largest_magnitude(old.weight.detach()))
    scale = float(global_scale_for(np.array(largest, FLOAT32), search=True))
    new: dict[str, torch.nn.Module] = {}
    for name, old in group.items():
        with _naming(name):
            weight = quantize(old.weight.detach(), global_scale=scale, search=True)
            new[name] = _in_place_of(old, Linear(weight, bias=old.bias))
    return new


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be swapped: {error}") from error


def _in_place_of(old: torch.nn.Linear, new: Linear) -> Linear:
    new._dtype = old.weight.dtype
    return new.train(old.training)


def _largest_magnitude(weight: torch.Tensor) -> float:
    if weight.is_meta:
        raise ValueError("its weight is on the meta device, and has no values")
    largest = weight.abs().max().item() if weight.numel() else 0.0
    if not math.isfinite(largest):  # On a GPU, `quantize` does not synchronise, so it cannot check this.
        raise ValueError("values to quantize must be finite")
    return largest


def _loaded(old: torch.nn.Linear, layer: Layer, device: Device) -> Linear:
    if layer.weight.shape != (old.out_features, old.in_features):
        raise ValueError(f"its shape is {(old.out_features, old.in_features)}, the checkpoint's {layer.weight.shape}")
    if (layer.bias is None) != (old.bias is None):
        raise ValueError(f"only the {'model' if layer.bias is None else 'checkpoint'} gives it a bias")
    return Linear(layer.weight, bias=layer.bias, device=device)


def _loaded_table(old: torch.nn.Embedding, parts: Parts, layers: Layers) -> _Table:
    wanted = [""] if parts.keys() == {""} else list(map(str, range(len(parts))))
    if lacking := [part for part in wanted if part not in parts]:
        raise ValueError(f"the checkpoint lacks its shard {lacking[0]}")
    shards = [layers[parts[part]].weight for part in wanted]
    rows, columns = old.weight.shape
    if sum(shard.shape[0] for shard in shards) != rows or any(shard.shape[1:] != (columns,) for shard in shards):
        raise ValueError(f"its shape is {(rows, columns)}, the checkpoint's {[shard.shape for shard in shards]!s:.200}")
    return _Table(shards, old.weight.dtype)


def _loaded_experts(old: Any, layers: dict[str, Layer], device: Device) -> Experts:
    """Builds `Experts` from stacks, with gate and up separate or fused, or from a layer for each expert."""
    if any(layer.bias is not None for layer in layers.values()):
        raise ValueError("only the checkpoint gives its experts biases")
    count, width, inner = (old.down_proj.mT if old.is_transposed else old.down_proj).shape
    unused = {part: layer.weight for part, layer in layers.items()}

    def take(part: str, shape: tuple[int, ...]) -> PackedTensor:
        wanted = [part] if part in unused else [f"{at}.{part}" for at in range(count)]
        if lacking := [each for each in wanted if each not in unused]:
            raise ValueError(f"the checkpoint lacks its {lacking[0]}")
        weight = unused.pop(part) if part in unused else stack(map(unused.pop, wanted))
        if weight.shape != shape:
            raise ValueError(f"the shape of its {part} is {shape}, the checkpoint's {weight.shape}")
        return weight

    gate: PackedTensor | None
    is_gated = hasattr(old, "gate_up_proj")
    if is_gated and any(part.endswith("gate_up") for part in unused):
        # Row-major scales can be sliced at any row.
        both = with_row_major_scales(take("gate_up", (count, 2 * inner, width)))
        gate, up = both[:, :inner], both[:, inner:]
    else:
        gate = take("gate", (count, inner, width)) if is_gated else None
        up = take("up", (count, inner, width))
    down = take("down", (count, width, inner))
    if unused:
        raise ValueError(f"it has {count} experts, and no place for the checkpoint's {next(iter(unused))}")
    is_silu = old.act_fn is torch.nn.functional.silu or type(old.act_fn).__name__ in ("SiLU", "SiLUActivation")
    return Experts(gate, up, down, activation=None if is_silu else old.act_fn, device=device)
