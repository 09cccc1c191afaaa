"""Replaces the layers of a model that is already built."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from .._checkpoint.dense import is_in_mtp_head, is_read_directly
from .._checkpoint.fused import fused_matrix, fused_set, grouped
from .._checkpoint.layers import Layers as LoadedLayers
from ._experts import Experts
from ._linear import Linear
from ._matching import Parts, match
from ._replacing import Layers, is_stacked, listed, quantized, refusal, replacement


def swap_linears(
    model: torch.nn.Module, layers: Layers | None = None, /, *, skip: str | Iterable[str] = ()
) -> list[str]:
    """Replaces every nn.Linear in `model` with a quantised `Linear` on the same device, and returns their names.

    layers: what `nvfp4.load` gave, to take weights and biases from by name. Stacked experts that it has are replaced
        too, and a warning names layers of which the model has none. Without it, the model's own weights are quantised.
    skip: names to leave alone, or patterns such as "*.mlp.gate".

    When the model's own weights are quantised, layers that serving engines fuse, such as q, k and v, share a global
    scale, and skipping one leaves them all. Layers that must stay dense, such as dt_proj or an MTP head, are left.

    A layer that is neither skipped nor fit to swap is a ValueError. After any error, the model is unchanged.
    """
    if isinstance(model, torch.nn.Linear):
        raise ValueError("a model cannot itself be swapped; for one layer, use nvfp4.torch.Linear")
    modules = modules_with_weights(model)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    matches = match(modules, {name: name for name in (*(layers or ()), *getattr(layers, "skipped", ()))})
    skipped = {name for name in modules if _is_skipped([name, matches.get(name, {}).get("", name)], patterns)}
    if layers is None:
        linears = [name for name, old in modules.items() if isinstance(old, torch.nn.Linear)]
        skipped |= {name for name in linears if is_read_directly(name) or is_in_mtp_head(name, {})}
        left_sets = {fused_set(name) for name in linears if name in skipped}
        skipped |= {name for name in linears if fused_set(name) in left_sets}
    if isinstance(layers, LoadedLayers) and layers.skipped.keys() <= set(patterns):
        _refuse_unscaled(matches, layers)
    offered = [name for name in layers or () if not _is_skipped([name], patterns)]
    wanted = _wanted(modules, matches, set(offered))
    chosen = {
        name: old
        for name, old in modules.items()
        if name not in skipped and (name in wanted or _is_chosen(model, name, old, matches.get(name), layers))
    }
    first_names = {module: name for name, module in reversed(chosen.items())}  # A shared layer stays shared.
    distinct = {name: module for name, module in chosen.items() if first_names[module] == name}

    reasons = {name: refusal(name, old, matches.get(name), layers) for name, old in distinct.items()}
    if refusals := [f"{name}: {reason}" for name, reason in reasons.items() if reason]:
        heading = f"{len(refusals)} layer(s) cannot be swapped; to leave them as they are, name them in skip"
        raise ValueError(listed(heading, refusals))
    new: dict[str, torch.nn.Module] = {}
    if layers is None:
        for group in grouped(distinct, fused_matrix):
            new |= quantized({name: distinct[name] for name in group})
    else:
        new = {name: replacement(name, old, matches[name], layers, _device_of(old)) for name, old in distinct.items()}

    accounted_for = {*chosen, *skipped, *(name for name, old in modules.items() if isinstance(old, Linear | Experts))}
    used = {stored for name in accounted_for for stored in matches.get(name, {}).values()}
    warn_of_unused([name for name in offered if name not in used])
    for name, old in chosen.items():
        model.set_submodule(name, new[first_names[old]])
    return list(chosen)


def _refuse_unscaled(matches: dict[str, Parts], layers: LoadedLayers) -> None:
    """Raises if a skipped layer of the model is in FP8.

    A caller who skips all of `layers.skipped` will load those from `layers.tensors`, where FP8 has no scale applied.
    """
    in_fp8 = {name.removesuffix(".weight") for name, tensor in layers.tensors._stored.items() if tensor.is_fp8}
    names = [name for parts in matches.values() for name in parts.values() if name in in_fp8 and name in layers.skipped]
    if names:
        heading = f"{len(names)} skipped layer(s) are in FP8, and are wrong without their scales; use from_pretrained"
        raise ValueError(listed(heading, [f"{name}: {layers.skipped[name]}" for name in names]))


def modules_with_weights(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear | Linear | Experts) or list(module.parameters(recurse=False))
    }


def warn_of_unused(names: list[str]) -> None:
    if names:
        warnings.warn(listed(f"{len(names)} layer(s) of the checkpoint are not used:", names), stacklevel=3)


def _is_skipped(names: list[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _wanted(modules: dict[str, torch.nn.Module], matches: dict[str, Parts], offered: set[str]) -> set[str]:
    """Returns the modules whose weights the checkpoint has quantised. One left unreplaced would stay random."""
    placed = {stored for parts in matches.values() for stored in parts.values()}
    has_stray_experts = any("expert" in name for name in offered - placed)

    def is_offered(name: str, old: torch.nn.Module) -> bool:
        if name in matches:
            return not offered.isdisjoint(matches[name].values())
        return has_stray_experts and is_stacked(old)

    return {
        name
        for name, old in modules.items()
        if name and not isinstance(old, Linear | Experts) and is_offered(name, old)
    }


def _is_chosen(model: Any, name: str, old: torch.nn.Module, parts: Parts | None, layers: Layers | None) -> bool:
    if isinstance(old, torch.nn.Linear):
        return layers is None or bool(parts) or not _is_tied_head(model, old)
    return layers is not None and bool(parts) and old is not model and not refusal(name, old, parts, layers)


def _is_tied_head(model: Any, layer: torch.nn.Linear) -> bool:
    """Returns whether a layer is a head tied to the embedding.

    A model without weights may only say so in its config.
    """
    if any(isinstance(each, torch.nn.Embedding) and each.weight is layer.weight for each in model.modules()):
        return True
    ties = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    return bool(ties and hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is layer)


def _device_of(old: torch.nn.Module) -> torch.device | str:
    weight = next(old.parameters())
    return "cpu" if weight.is_meta else weight.device
