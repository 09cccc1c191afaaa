"""Dequantises the layers that a model needs dense, into the tensors that transformers expects."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._checkpoint.layers import Layers
from .._checkpoint.names import is_transposed_stack
from .._core.formats import NDArray, Shape
from ._matching import Parts
from ._transformers import Deferred, Renamer


def stacks_of(name: str, module: Any, parts: Parts, layers: Layers) -> dict[str, Deferred]:
    """Stacks experts that are stored as separate layers, for a family whose loader takes only stacks.

    Returns an empty dict if the layers do not exactly fill the module's stacks.
    """
    shapes = {leaf: tuple(stack.shape) for leaf, stack in module.named_parameters()}
    is_usual = getattr(module, "is_concatenated", True) and not getattr(module, "is_transposed", False)
    if not is_usual or shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return {}
    count, width, inner = shapes["down_proj"]
    each = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    wanted = {f"{at}.{part}": shape for at in range(count) for part, shape in each.items()}
    stored = {part: layers._stored.get(layer) for part, layer in parts.items()}
    if wanted != {part: layer.shape if layer and not layer.bias else None for part, layer in stored.items()}:
        return {}
    return {
        f"{name}.{leaf}": Deferred(
            functools.partial(_joined, layers, [parts[key] for key in wanted if key.endswith(halves)], shapes[leaf])
        )
        for leaf, halves in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",)))
    }


def weights_of(names: Iterable[str], layers: Layers, renamer: Renamer) -> dict[str, Deferred]:
    """Returns these layers' dense weights by parameter name. A stack is a parameter itself, with no ".weight"."""
    keys = {name: f"{name}.weight" if renamer.has_place(f"{name}.weight") else name for name in names}
    return {key: Deferred(functools.partial(_as_stored, layers, name)) for name, key in keys.items()}


def with_square_stacks_in_rows(state: dict[str, Any], layers: Layers, renamer: Renamer) -> dict[str, Any]:
    """Transposes the stacks of experts that transformers should, but would not because they are square."""
    stacks, state = layers._unpacked_stacks, dict(state)
    for name in stacks.keys() & state.keys():
        _, rows, columns = stacks[name].shape
        if rows == columns and is_transposed_stack(stacks[name], stacks) and renamer.transposes_by_shape(name):
            state[name] = _transposed(state[name])
    return state


def _transposed(stack: Any) -> Any:
    return Deferred(lambda: stack.read().swapaxes(1, 2)) if isinstance(stack, Deferred) else stack.mT.contiguous()


def _as_stored(layers: Layers, name: str) -> NDArray:
    """Dequantises a layer with its axes in the file's order, which is how transformers would find a dense one."""
    values: NDArray = layers[name].weight.dequantize()
    return values.swapaxes(1, 2) if layers._stored[name].arrangement == "transposed" else values


def _joined(layers: Layers, names: list[str], shape: Shape) -> NDArray:
    stack = np.empty(shape, np.float32)
    for name, place in zip(names, stack.reshape(len(names), -1, shape[-1]), strict=True):
        layers[name].weight.dequantize(out=place)
    return stack
