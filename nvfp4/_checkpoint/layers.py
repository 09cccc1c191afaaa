"""A checkpoint as a lazy mapping of layers."""

import bisect
import difflib
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.formats import Shape
from .._ops.linear import Linear
from .._ops.tensor import Tensor
from .folder import read_headers
from .names import group_by_layer
from .producers import StoredLayer, Unusable, describe
from .read import read_input_scale, read_weight
from .unmarked import find_unmarked


@dataclass(frozen=True)
class Summary:
    shape: Shape  # in values
    producer: str
    has_bias: bool
    has_input_scale: bool


class Layers(Mapping[str, Linear]):
    """The NVFP4 layers of a checkpoint. `skipped` maps the name of each other layer to the reason."""

    def __init__(self, path: Path, stored: dict[str, StoredLayer], skipped: dict[str, str]) -> None:
        self.skipped = skipped
        self._path, self._stored = path, stored
        # A weight that is still in use is not scanned or rearranged again; one that is not holds no memory.
        self._weights: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()

    def __getitem__(self, name: str) -> Linear:
        if name not in self._stored:
            raise KeyError(self._explain_absence(name))
        layer, weight = self._stored[name], self._weights.get(name)
        if weight is None:
            weight = self._weights[name] = read_weight(layer)
        return Linear(weight, bias=layer.bias.map() if layer.bias else None, input_scale=read_input_scale(layer))

    def _explain_absence(self, name: str) -> str:
        if name in self.skipped:
            return f"layer {name} was skipped: {self.skipped[name]}"
        # A model can have 100,000 names, too many to compare, so only those that sort beside this one are.
        names = sorted([*self._stored, *self.skipped])
        at = bisect.bisect(names, str(name))
        near = difflib.get_close_matches(str(name), names[max(at - 50, 0) : at + 50], n=1)
        return f"{self._path} has no layer {name}" + (f"; a similar name is {near[0]}" if near else "")

    def __contains__(self, name: object) -> bool:
        """Mapping's own would read the layer."""
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle opens the same path again."""
        return load, (str(self._path),)

    def __repr__(self) -> str:
        return f"<{len(self)} NVFP4 layers and {len(self.skipped)} skipped, from {self._path}>"

    def _summaries(self) -> dict[str, Summary]:
        """From the headers alone."""
        return {
            name: Summary(layer.shape, layer.producer.name, layer.bias is not None, layer.input_scale is not None)
            for name, layer in self._stored.items()
        }


def load(path: str | os.PathLike[str]) -> Layers:
    """Opens a ModelOpt, compressed-tensors or torchao checkpoint: a folder, a safetensors file or an index.

    Gives a mapping from names to `Linear` layers on the host. Only headers are read until a layer is taken, and its
    weights are then a read-only map of the file. Layers that are not NVFP4, or that need a step which `Linear` does
    not apply, are left out, and `.skipped` maps their names to the reasons.
    """
    source = Path(path).expanduser().absolute()  # not resolved: a link's neighbours are the rest of the checkpoint
    contents = read_headers(source)
    groups = group_by_layer(contents.tensors)
    whole = source.is_dir() or source.suffix == ".json"

    stored, skipped = {}, {}
    for name, parts in groups.items():
        if whole or any(tensor.shard.path == source for tensor in parts.values()):
            try:
                stored[name] = describe(name, parts, contents.metadata)
            except Unusable as reason:
                skipped[name] = str(reason)
    skipped |= find_unmarked(contents, groups, stored)
    return Layers(source, {name: layer for name, layer in stored.items() if name not in skipped}, skipped)


load.__module__ = "nvfp4"  # as pickles name it
