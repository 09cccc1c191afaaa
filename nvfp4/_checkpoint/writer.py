"""Writes layers and arrays as a sharded checkpoint, holding no more than one shard in memory."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.formats import E4M3, FLOAT32, FP8, NVFP4, NDArray, Shape
from .configs import Json, config_files, without_records
from .folder import INDEX, absolute, open_files
from .fused import refuse_unfusable
from .headers import DTYPES, WIDE_FLOATS
from .layers import Layers
from .names import group_by_layer
from .producers import ANY_FP8, COMPRESSED_TENSORS, MODELOPT, Producer, Scheme
from .read import refuse_nan
from .staging import Staging, staged

FORMATS = {"modelopt": MODELOPT, "compressed-tensors": COMPRESSED_TENSORS}
SHARD_BYTES = 2_000_000_000  # A larger tensor gets a shard to itself.


class HostLayer(NamedTuple):
    codes: NDArray  # These are uint8, for a matrix or a stack.
    scales: NDArray | None  # These are uint8 and row-major. FP8 has None.
    global_scale: NDArray | float  # This broadcasts to [M] or [E, M].
    bias: NDArray | None = None
    input_scale: float | None = None


@contextmanager
def writing(folder: str | os.PathLike[str], format: str, config: Json | None) -> Iterator["Writer"]:
    """Yields a `Writer`. The checkpoint appears when the block ends without an error."""
    if format not in FORMATS:
        raise ValueError(f"format must be {' or '.join(map(repr, FORMATS))}, got {format!r}")
    plain = without_records(config)
    with staged(absolute(folder)) as staging:
        writer = Writer(staging, FORMATS[format])
        yield writer
        writer.finish(plain)


class Writer:
    def __init__(self, staging: Staging, producer: Producer) -> None:
        self.producer, self.nbytes, self._staging = producer, 0, staging
        self._pending: dict[str, NDArray] = {}
        self._pending_bytes = 0
        self._shards: list[Path] = []
        self._shard_of: dict[str, int] = {}
        self._layers: dict[str, Scheme] = {}
        self._global_scales: dict[str, NDArray] = {}  # Only NVFP4 layers have an entry.
        self._files: dict[str, Path] = {}

    def make_room(self, nbytes: int) -> None:
        """Writes out the current shard if `nbytes` more would not fit. Call it before allocating something large."""
        if self._pending_bytes + nbytes > SHARD_BYTES:
            self._flush()

    def add_arrays(self, arrays: dict[str, NDArray]) -> None:
        self.make_room(sum(array.nbytes for array in arrays.values()))
        for name, array in arrays.items():
            if name in self._shard_of or name == "__metadata__":
                raise ValueError(f"the name {name} is taken")
            if array.dtype not in DTYPES.values():
                raise TypeError(f"{name} has dtype {array.dtype}, which safetensors cannot hold")
            self._shard_of[name] = len(self._shards)
            self._pending[name] = np.asarray(array, order="C")  # safetensors ignores strides.
            self._pending_bytes += array.nbytes
            self.nbytes += array.nbytes

    def add_layer(self, name: str, layer: HostLayer) -> None:
        shape = (FP8 if layer.scales is None else NVFP4).shape_of(layer.codes.shape)
        if len(shape) == 3 and self.producer is not MODELOPT:
            raise ValueError(f"{name} is a stack, which {self.producer.name} cannot hold; save each expert as a layer")
        if len(shape) not in (2, 3) or 0 in shape:
            raise ValueError(f"{name} must be a matrix or a stack of them, and not empty, got shape {shape}")
        if layer.input_scale is not None and not layer.input_scale > 0:
            raise ValueError(f"the input scale of {name} must be positive, got {layer.input_scale}")
        scheme, parts = self._fp8_parts(name, layer) if layer.scales is None else self._nvfp4_parts(name, layer, shape)
        if layer.bias is not None:
            parts["bias"] = np.broadcast_to(layer.bias, shape[:-1])

        if len(shape) == 2:
            self.add_arrays({f"{name}.{part}": array for part, array in parts.items()})
        else:  # ModelOpt stores a stack transposed, as a parameter of its module.
            parts = {part: array.swapaxes(1, 2) if array.ndim == 3 else array for part, array in parts.items()}
            codes = parts.pop(MODELOPT.codes)
            self.add_arrays({name: codes} | {f"{name}_{part}": array for part, array in parts.items()})
        self._layers[name] = scheme

    def _nvfp4_parts(self, name: str, layer: HostLayer, shape: Shape) -> tuple[Scheme, dict[str, NDArray]]:
        assert layer.scales is not None
        refuse_nan(f"layer {name}", shape, layer.scales, blocked=False)
        if (scale := _one_for_each_matrix(layer.global_scale, shape[:-1])) is None:
            raise ValueError(f"{name} has a global scale for each row, which no format can hold; save its parts apart")
        producer = self.producer
        self._global_scales[name] = self._stored_scale(name, scale)
        parts = {
            producer.codes: layer.codes,
            producer.scales: layer.scales.view(E4M3),
            producer.global_scale: self._global_scales[name],
        }
        if layer.input_scale is not None:
            parts[producer.input_scale] = self._stored_scale(name, np.array(layer.input_scale, FLOAT32))
        return Scheme(NVFP4, layer.input_scale is not None), parts

    def _fp8_parts(self, name: str, layer: HostLayer) -> tuple[Scheme, dict[str, NDArray]]:
        """Returns an FP8 layer's scheme and tensors.

        Engines expect a single weight scale to come with an input scale, so a layer that has no input scale is written
        with a scale for each row.
        """
        rows = layer.codes.shape[:-1]
        is_modelopt = self.producer is MODELOPT
        scale = None if layer.input_scale is None else _one_for_each_matrix(layer.global_scale, rows)
        numbers = {ANY_FP8.global_scale: scale, ANY_FP8.input_scale: layer.input_scale}
        parts = {
            part: np.array(number, FLOAT32, ndmin=0 if is_modelopt else 1)
            for part, number in numbers.items()
            if number is not None
        }
        if scale is None:
            each_row = np.broadcast_to(np.asarray(layer.global_scale, FLOAT32), rows)
            parts[ANY_FP8.global_scale] = each_row if is_modelopt and len(rows) == 1 else each_row[..., None]
        for part, values in parts.items():
            if not np.isfinite(values).all():
                raise ValueError(f"the {part} of {name} must be finite, got {values[~np.isfinite(values)][0]}")
        scheme = Scheme(FP8, layer.input_scale is not None, by_row=scale is None)
        return scheme, {ANY_FP8.codes: layer.codes.view(E4M3), **parts}

    def _stored_scale(self, name: str, factor: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            stored = (1 / factor).reshape(1) if self.producer.divides else factor
        if not (np.isfinite(factor) & np.isfinite(stored)).all():
            raise ValueError(f"{name} has a global scale of {factor}, which {self.producer.name} cannot hold")
        return stored

    def add_file(self, name: str, source: Path) -> None:
        self._files[name] = shutil.copyfile(source, self._staging.new_draft())

    def _flush(self) -> None:
        import safetensors.numpy

        if self._pending:
            self._shards.append(self._staging.new_draft())
            try:
                safetensors.numpy.save_file(self._pending, self._shards[-1], {"format": "pt"})
            except safetensors.SafetensorError as error:
                raise OSError(f"could not write to {self._staging.folder}: {error}") from None
            self._pending, self._pending_bytes = {}, 0

    def finish(self, config: Json) -> None:
        if not self._layers:
            raise ValueError("a checkpoint must have at least one NVFP4 or FP8 layer, got none")
        self._flush()
        names = [f"model-{at + 1:05}-of-{len(self._shards):05}.safetensors" for at in range(len(self._shards))]
        places = {name: names[at] for name, at in self._shard_of.items()}
        dense = self._read_back()
        # Fusing matters only to serving engines, which need one of these keys to open a checkpoint.
        if config.keys() & {"model_type", "architectures"}:
            refuse_unfusable(self._layers, self._global_scales, dense)
        files = config_files(self.producer, config, self._layers, dense)
        for name, value in (files | {INDEX: {"metadata": {"total_size": self.nbytes}, "weight_map": places}}).items():
            self._files[name] = self._staging.new_draft()
            self._files[name].write_text(json.dumps(value, indent=2) + "\n")
        # The shards are published last, so until the very end a reader finds one missing and refuses the folder.
        self._staging.publish(self._files | dict(zip(names, self._shards, strict=True)))

    def _read_back(self) -> list[str]:
        """Reopens the shards to check that they load as the same layers, and returns the names of the dense layers.

        An array's name could otherwise make it part of a layer, and change what that layer means.
        """
        contents = open_files(self._shards)
        layers = Layers(self._staging.folder, contents, [], self.producer)
        groups = group_by_layer(contents.tensors)
        for name in self._layers.keys() - layers.keys():
            raise ValueError(f"layer {name} would not load again: {layers.skipped.get(name, 'its name is ambiguous')}")
        for name in layers.keys() - self._layers.keys():
            raise ValueError(f"the arrays of {name} are a quantised layer's; pass it as a Linear, Tensor or FP8Tensor")
        weights = {name: groups[name].get("weight") for name in layers.skipped}
        for name, weight in weights.items():
            if weight is None or weight.dtype not in WIDE_FLOATS:
                raise ValueError(f"the arrays of {name} are quantised in a way that the config could not record")
        return list(weights)


def _one_for_each_matrix(scale: Any, rows: Shape) -> NDArray | None:
    """Collapses global scales to one for each matrix, or to one in all. Returns None if a matrix's rows differ."""
    each_row = np.broadcast_to(np.asarray(scale, FLOAT32), rows)
    each_matrix: NDArray = each_row[..., 0]
    if not np.array_equal(each_row, np.broadcast_to(each_matrix[..., None], rows), equal_nan=True):
        return None
    return np.array(each_matrix.flat[0] if (each_matrix == each_matrix.flat[0]).all() else each_matrix)
