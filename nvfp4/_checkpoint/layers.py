"""Opens a checkpoint as a lazy mapping of layers."""

import bisect
import difflib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from .._core.formats import FP8, Format, NDArray, Shape
from .._ops.linear import Linear
from .._ops.tensor import PackedTensor
from .describe import StoredLayer, describe, own_parts
from .folder import Contents, absolute, read_config, read_headers
from .fp8 import block_sizes, describe_fp8, reason_to_widen
from .headers import WIDE_FLOATS
from .identify import Identifier
from .names import group_by_layer
from .producers import Producer, Unusable, producer_named
from .read import read_array, read_input_scale, read_weight
from .records import Record, read_records
from .shard import StoredTensor
from .steps import find_steps, recorded_steps
from .widen import Widened

Stored = TypeVar("Stored")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Summary:
    shape: Shape  # This counts values, not bytes.
    format: Format
    producer: str
    has_bias: bool
    has_input_scale: bool


class _Lazy(Mapping[str, Value], Generic[Stored, Value]):
    """A mapping that reads a value only when it is asked for. Mapping's own `in` would read it just to test the key."""

    def __init__(self, stored: dict[str, Stored]) -> None:
        self._stored = stored

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._stored else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class Tensors(_Lazy[StoredTensor, NDArray]):
    """Maps the name of each tensor that is not part of a loaded layer to a read-only array."""

    def __getitem__(self, name: str) -> NDArray:
        return read_array(self._stored[name])

    def __repr__(self) -> str:
        return f"<{len(self)} tensors that are not part of a loaded layer>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class Layers(_Lazy[StoredLayer, Linear]):
    """Maps names to the NVFP4 and FP8 layers of a checkpoint.

    `skipped` maps the name of each other layer to the reason, `tensors` has the rest of the model, and `config` is its
    config.json.
    """

    def __init__(self, path: Path, contents: Contents, records: list[Record], given: Producer | None = None) -> None:
        super().__init__({})
        self._path, self._folder, self._given = path, contents.folder, given
        # The cache is weak: a weight that is still in use is not scanned or rearranged again, and any other is freed.
        self._weights: weakref.WeakValueDictionary[str, PackedTensor] = weakref.WeakValueDictionary()
        self.skipped: dict[str, str] = {}
        self._to_widen: dict[str, StoredLayer] = {}  # These are the skipped FP8 layers that can still be dequantised.
        self._parts_to_widen: set[str] = set()  # These are the names of their codes and scales.
        self._lost, self._all_tensors = contents.lost, contents.tensors

        whole = path.is_dir() or path.suffix.lower() == ".json"
        rest = {name: tensor for name, tensor in contents.tensors.items() if whole or tensor.shard.path == path}
        groups = group_by_layer(contents.tensors)
        identifier = Identifier(contents, groups, records, given)
        steps = find_steps(contents, groups, records)
        blocks = block_sizes(records)
        # A layer for which a config records a rotation is wrong without that rotation, even if it is dense.
        self._rotated = {name: why for each in records for why, names in recorded_steps(each, groups) for name in names}
        for name in [name for name, parts in groups.items() if any(part.name in rest for part in parts.values())]:
            try:
                producer = identifier.producer_of(name, groups[name])
                if producer.format is FP8:
                    layer = describe_fp8(name, producer, groups[name], blocks, contents.tensors)
                else:
                    layer = describe(name, producer, groups[name])
                if name in steps:
                    raise Unusable(steps[name])
            except Unusable as reason:
                self.skipped[name] = str(reason)
                continue
            own = own_parts(producer, groups[name])
            if why := reason_to_widen(layer):
                self.skipped[name], self._to_widen[name] = why, layer
                self._parts_to_widen |= {tensor.name for tensor in own if tensor is not layer.bias}
                continue
            self._stored[name] = layer
            for tensor in own:
                rest.pop(tensor.name, None)
        self.tensors = Tensors(rest)

    def _dense_tensors(self, dtype: str = "BF16") -> dict[str, StoredTensor]:
        """Returns what `tensors` holds, with each skipped FP8 layer that can be dequantised as a tensor of `dtype`."""
        rest = {name: tensor for name, tensor in self.tensors._stored.items() if name not in self._parts_to_widen}
        return rest | {layer.codes.name: Widened.of(layer, dtype) for layer in self._to_widen.values()}

    @functools.cached_property
    def _unpacked_stacks(self) -> dict[str, StoredTensor]:
        """Returns the 3-D tensors with one value in each element, whose shapes can show if they are transposed."""
        tensors = *self.tensors._stored.values(), *(layer.codes for layer in self._stored.values())
        return {
            each.name: each for each in tensors if len(each.shape) == 3 and (each.is_fp8 or each.dtype in WIDE_FLOATS)
        }

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_config(self._folder)

    def __getitem__(self, name: str) -> Linear:
        if name not in self._stored:
            raise KeyError(self._explain_absence(name))
        layer, weight = self._stored[name], self._weights.get(name)
        if weight is None:
            weight = self._weights[name] = read_weight(layer)
        return Linear(weight, bias=layer.bias.map() if layer.bias else None, input_scale=read_input_scale(layer))

    @functools.cached_property
    def _sorted_names(self) -> list[str]:
        return sorted([*self._stored, *self.skipped])

    def _explain_absence(self, name: str) -> str:
        if name in self.skipped:
            return f"layer {name} was skipped: {self.skipped[name]}"
        # A model can have 100,000 names, too many to compare, so only those that sort near this one are compared.
        at = bisect.bisect(self._sorted_names, str(name))
        near = difflib.get_close_matches(str(name), self._sorted_names[max(at - 50, 0) : at + 50], n=1)
        return f"{self._path} has no layer {name}" + (f"; a similar name is {near[0]}" if near else "")

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy or a pickle open the same path again."""
        return functools.partial(load, producer=self._given.name.lower() if self._given else None), (str(self._path),)

    def __repr__(self) -> str:
        return f"<{len(self)} layers and {len(self.skipped)} skipped, from {self._path}>"

    def _summaries(self) -> dict[str, Summary]:
        """Returns a summary of each layer, without reading more than the headers."""
        return {
            name: Summary(each.shape, each.producer.format, each.producer.name, bool(each.bias), bool(each.input_scale))
            for name, each in self._stored.items()
        }


def load(path: str | os.PathLike[str], *, producer: str | None = None) -> Layers:
    """Opens a checkpoint: a folder, an index, or a safetensors or GGUF file.

    Gives a mapping from names to NVFP4 and FP8 `Linear` layers on the host, each read when it is taken. Layers in
    another format, that need a step which `Linear` does not apply, or whose layout is in doubt are left out, and
    `.skipped` maps their names to the reasons. `.tensors` and `.config` have the rest of the model.

    producer: who wrote it, such as "modelopt" or "comfyui", for a file that does not say.
    """
    return open_layers(absolute(path), producer, is_optional=lambda name: False)


def open_layers(path: Path, producer: str | None, is_optional: Callable[[str], bool]) -> Layers:
    """Does what `load` does, but allows the tensors that `is_optional` accepts to be missing from their shards."""
    given = producer_named(producer)
    contents = read_headers(path, is_optional)
    return Layers(path, contents, read_records(contents, forgiving=given is not None), given)


load.__module__ = "nvfp4"  # Pickles refer to it by this name.
