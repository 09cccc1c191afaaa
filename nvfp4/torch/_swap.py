"""Replaces a model's nn.Linear layers."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch

from .._core.formats import BLOCK_COLUMNS
from .._ops.linear import Linear as Layer
from .._ops.quantize import quantize
from ._linear import Linear

Layers = Mapping[str, Layer]

_MOST_REFUSALS_SHOWN = 10


def swap_linears(
    model: torch.nn.Module, layers: Layers | None = None, /, *, skip: str | Iterable[str] = ()
) -> list[str]:
    """Replaces every nn.Linear in `model` with an NVFP4 `Linear` on the same device, and returns their names.

    layers: what `nvfp4.load` gave, to take weights and biases from by name. Without it, the model's are quantised.
    skip: names to leave alone, or patterns such as "*.mlp.gate".

    A layer that is neither skipped nor fit to swap is a ValueError. After any error, the model is unchanged.
    """
    if isinstance(model, torch.nn.Linear):
        raise ValueError("a model cannot itself be swapped; for one layer, use nvfp4.torch.Linear")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    chosen = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear) and not any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    first_names = {module: name for name, module in reversed(chosen.items())}  # a shared layer stays shared
    distinct = {name: module for name, module in chosen.items() if first_names[module] == name}

    refusals = [f"{name}: {reason}" for name, old in distinct.items() if (reason := _refusal(name, old, layers))]
    if refusals:
        shown = refusals[:_MOST_REFUSALS_SHOWN] + ["..."] * (len(refusals) > _MOST_REFUSALS_SHOWN)
        heading = f"{len(refusals)} layer(s) cannot be swapped; to leave them as they are, name them in skip"
        raise ValueError("\n  ".join([heading, *shown]))

    replacements = {old: _replacement(name, old, layers) for name, old in distinct.items()}
    for name, old in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[old])
    return list(chosen)


def _refusal(name: str, old: torch.nn.Linear, layers: Layers | None) -> str | None:
    if type(old) is not torch.nn.Linear:
        return f"it is a {type(old).__name__}, which may do more than nn.Linear"
    if old._forward_hooks or old._forward_pre_hooks or "forward" in vars(old):
        return "it has hooks, which would be lost"
    if old.in_features % BLOCK_COLUMNS:
        return f"in_features must be a multiple of {BLOCK_COLUMNS}, got {old.in_features}"
    if layers is not None and name not in layers:
        return getattr(layers, "skipped", {}).get(name, "the checkpoint has no layer of that name")
    return None


def _replacement(name: str, old: torch.nn.Linear, layers: Layers | None) -> Linear:
    try:
        new = _quantized(old) if layers is None else _loaded(old, layers[name])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be swapped: {error}") from error
    return new.train(old.training)


def _quantized(old: torch.nn.Linear) -> Linear:
    weight = old.weight.detach()
    if weight.is_cuda and not weight.isfinite().all():  # on a GPU, quantize cannot wait to find out
        raise ValueError("values to quantize must be finite")
    return Linear(quantize(weight), bias=old.bias)


def _loaded(old: torch.nn.Linear, layer: Layer) -> Linear:
    if layer.weight.shape != (old.out_features, old.in_features):
        raise ValueError(f"its shape is {(old.out_features, old.in_features)}, the checkpoint's {layer.weight.shape}")
    if (layer.bias is None) != (old.bias is None):
        raise ValueError(f"only the {'model' if layer.bias is None else 'checkpoint'} gives it a bias")
    return Linear(layer.weight, bias=layer.bias, device="cpu" if old.weight.is_meta else old.weight.device)
