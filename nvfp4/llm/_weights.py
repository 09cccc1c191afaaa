"""Gives the decoder a checkpoint's weights.

Headers are checked at once, and values are read when a device needs them.
"""

import functools
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .._checkpoint.describe import HARMLESS, StoredLayer
from .._checkpoint.encode import encode, shared_scale
from .._checkpoint.headers import FLOAT_DTYPES
from .._checkpoint.layers import Layers, open_layers
from .._checkpoint.names import is_transposed_stack
from .._checkpoint.on_load import groups_to_quantise, is_quantised_on_load
from .._checkpoint.read import read_stack, require_finite
from .._checkpoint.selection import Job
from .._checkpoint.shard import StoredTensor
from .._checkpoint.widen import Widened
from .._core.formats import FLOAT32, NVFP4, DType, Format, NDArray, Shape
from .._ops.combine import concatenate, stack, with_row_major_scales
from .._ops.tensor import PackedTensor, Tensor
from ._table_files import open_table

_READERS, _SECONDS_BETWEEN_LINES = 8, 3
_log = logging.getLogger("nvfp4.loading")
_MTP = re.compile(r"(.*\.)?mtp(?=\.)")
# An MTP head that is stored as a numbered block has these parts, which no ordinary block has.
_NUMBERED_MTP_PARTS = "eh_proj", "enorm", "hnorm"
_IGNORED = re.compile(rf"(\.|_proj_)({HARMLESS.pattern}|inv_freq|(cos|sin)_cached|prob_output_scale)$")


@dataclass(frozen=True, eq=False)
class Weight:
    shape: Shape
    format: Format | DType
    read: Callable[[], Any]  # This returns a packed tensor or an array, on the host.
    layer: StoredLayer | None = None  # This is the stored layer, if the weight is exactly that layer.
    # These are the checkpoint's names for the weights that this one is made from, in order.
    sources: tuple[str, ...] = ()
    # This reads only the given rows of each matrix. It is set where that is less work than reading them all.
    read_rows: Callable[[range], Any] | None = None

    @property
    def is_packed(self) -> bool:
        """Returns whether the weight is in NVFP4 or FP8, the formats that `gemv` takes."""
        return isinstance(self.format, Format)

    @property
    def nbytes(self) -> int:
        values = math.prod(self.shape)
        return self.format.nbytes(values) if isinstance(self.format, Format) else values * self.format.itemsize

    def widened(self) -> "Weight":
        if self.is_packed:
            return Weight(self.shape, FLOAT32, lambda: self.read().dequantize())
        return Weight(self.shape, FLOAT32, lambda: self.read().astype(FLOAT32))

    def mapped(self, function: Callable[[NDArray], NDArray], shape: Shape | None = None) -> "Weight":
        """Returns a float32 weight that reads as `function` applied to this one's values in float32."""
        return Weight(shape or self.shape, FLOAT32, lambda: function(self.widened().read()).astype(FLOAT32, order="C"))

    def reordered(self, order: NDArray) -> "Weight":
        """Returns a weight whose row i, or value i of a vector, is number `order[i]` of this one's."""

        def read() -> Any:
            values = self.read()
            if not self.is_packed:
                return values[order]
            runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
            return concatenate([values[int(run[0]) : int(run[-1]) + 1] for run in runs])

        return self if np.array_equal(order, range(self.shape[0])) else self._part(self.shape, read)

    def rows(self, start: int, stop: int) -> "Weight":
        shape = *self.shape[:-2], stop - start, self.shape[-1]
        if self.read_rows:
            return self._part(shape, functools.partial(self.read_rows, range(start, stop)))
        return self._part(shape, lambda: self.read()[..., start:stop, :])

    def columns(self, start: int, stop: int) -> "Weight":
        return Weight((*self.shape[:-1], stop - start), self.format, lambda: self.read()[..., start:stop])

    def _part(self, shape: Shape, read: Callable[[], Any]) -> "Weight":
        """Returns a weight that is made of some of this one's rows, and keeps its `sources`."""
        return Weight(shape, self.format, read, sources=self.sources)


def joined(parts: Sequence[Weight]) -> Weight:
    """Concatenates matrices or vectors of one format along their first axis."""
    if len(parts) == 1:
        return parts[0]
    join: Any = concatenate if parts[0].is_packed else np.concatenate
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return Weight(shape, parts[0].format, lambda: join([part.read() for part in parts]), sources=_sources(parts))


def stacked(parts: Sequence[Weight]) -> Weight:
    """Stacks experts' matrices. A stack has one format, so if theirs differ, all are widened to float32."""
    if len({part.format.name for part in parts}) > 1:
        parts = [part.widened() for part in parts]
    shape, layers = (len(parts), *parts[0].shape), [part.layer for part in parts if part.layer]
    if len(layers) == len(parts):
        return Weight(shape, parts[0].format, lambda: read_stack(layers), sources=_sources(parts))
    join: Any = stack if parts[0].is_packed else np.stack
    return Weight(shape, parts[0].format, lambda: join([part.read() for part in parts]), sources=_sources(parts))


def _sources(parts: Sequence[Weight]) -> tuple[str, ...]:
    return tuple(name for part in parts for name in part.sources)


def read_all(weights: list[Weight], read: Callable[[Weight], Any], doing: str) -> dict[Weight, Any]:
    """Calls `read` on each weight, on several threads, and returns the results.

    Progress goes to a bar on a terminal, and otherwise to the log every few seconds. `doing` is its label.
    """
    done = {}
    done_bytes, total = 0, sum(w.nbytes for w in weights)
    last_time = time.monotonic()
    _log.info("%s %.2f GB of weights", doing, total / 1e9)
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, _READERS)) as pool,
        tqdm(total=total, desc=doing, unit="B", unit_scale=True, leave=False, disable=None, delay=1) as progress,
    ):
        for weight, result in zip(weights, pool.map(read, weights), strict=True):
            done[weight] = result
            progress.update(weight.nbytes)
            done_bytes += weight.nbytes
            if progress.disable and time.monotonic() > last_time + _SECONDS_BETWEEN_LINES:
                last_time = time.monotonic()
                _log.info("%s the weights: %d%%", doing, 100 * done_bytes // total)
    return done


class UnusableMtpHead(ValueError):
    """Says why a checkpoint's MTP head cannot be used. The model can run without it."""


class Checkpoint:
    """Holds a checkpoint's weights, by their names without ".weight".

    With `quantize`, a model in 16 bits or in FP8 with block scales is quantised as it is read. Any other FP8 layer that
    no kernel takes is widened to bfloat16.
    """

    def __init__(self, folder: Path, device: str, producer: str | None = None, *, quantize: bool = True) -> None:
        self._folder, self._taken = folder, set[str]()
        self._layers = layers = open_layers(folder, producer, is_optional=lambda name: bool(_MTP.match(name)))
        self._skipped = layers.skipped | {name.removesuffix(".weight"): why for name, why in layers._lost.items()}
        tensors = layers._dense_tensors()
        self._weights = {name: _from_layer(layers, name) for name in layers}
        self._weights |= {
            f"{name}.bias": _from_tensor(layer.bias) for name, layer in layers._stored.items() if layer.bias
        }
        self._others = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items()}
        if quantize and is_quantised_on_load(layers):
            groups = groups_to_quantise(layers)
            self.quantize(groups, device)
            _log.info("quantising %d layers to NVFP4 as they are read", sum(map(len, groups)))

    def quantize(self, groups: list[list[Job]], device: str) -> None:
        """Arranges for these layers to be quantised by least squares when read. Each group shares a global scale."""
        for group in groups:
            scale = functools.cache(functools.partial(shared_scale, group, search=True))
            for job in group:
                # A stack may become a layer for each expert, and is then no longer known by its own name.
                for holder in self._weights, self._others, self._skipped:
                    holder.pop(job.tensor.name.removesuffix(".weight"), None)
                self._weights[job.name] = _from_job(job, scale, device)

    def __contains__(self, name: str) -> bool:
        return name in self._weights or name in self._others or name in self._skipped

    def take(self, name: str, shape: Shape) -> Weight:
        self._taken.add(name)
        weight, other = self._weights.get(name), self._others.get(name)
        if weight is None and other and other.dtype in FLOAT_DTYPES:
            is_stack = len(other.shape) == 3 and ".experts." in name
            weight = _from_stack(other, self._is_transposed(other, shape)) if is_stack else _from_tensor(other)
        if weight is None and name in self:
            reason = self._skipped.get(name) or f"it is {self._others[name].dtype}"
            raise ValueError(f"{name} of {self._folder} cannot be used: {reason}")
        if weight is None:
            raise ValueError(f"{self._folder} lacks {name}, which its config.json gives the shape {shape}")
        if weight.shape != shape:
            raise ValueError(f"{name} must have shape {shape} by config.json, got {weight.shape}")
        return replace(weight, sources=(name,))

    def integers(self, name: str, length: int) -> NDArray:
        """Reads a short vector of int64."""
        self._taken.add(name)
        tensor = self._others.get(name)
        if tensor is None or (tensor.dtype, tensor.shape) != ("I64", (length,)):
            got = f"{tensor.dtype} of shape {tensor.shape}" if tensor else "none"
            raise ValueError(f"{name} of {self._folder} must be {length} values of I64, got {got}")
        return tensor.read()

    def table(self, name: str, rows: int, width: int) -> Callable[[NDArray], NDArray]:
        """Returns a function that reads given rows of a table that stays in its files."""
        table, names = open_table(self._layers._all_tensors, name, rows, width)
        self._taken |= {each.removesuffix(".weight") for each in names}
        return table

    def _is_transposed(self, stack: StoredTensor, shape: Shape) -> bool:
        """Returns whether a dense stack of experts is stored as [E, K, M], as in Qwen3-VL, rather than as `shape`."""
        experts, rows, columns = stack.shape
        if rows != columns:
            return (experts, columns, rows) == shape
        is_transposed = is_transposed_stack(stack, self._layers._unpacked_stacks)
        if is_transposed is None and not stack.name.endswith(".weight"):  # A module's weight is never transposed.
            raise ValueError(
                f"{stack.name} of {self._folder} cannot be used: its matrices are square, and nothing shows whether "
                "they are stored transposed"
            )
        return bool(is_transposed)

    def mtp_prefix(self) -> str | None:
        """Returns the prefix of the names of the MTP head's tensors, or None if there are none."""
        found = (_MTP.match(name) for name in (*self._weights, *self._others, *self._skipped))
        return next((each[0] for each in found if each), None)

    def refuse_further_blocks(self, prefix: str, blocks: int, mtp_blocks: int) -> None:
        """Raises if there are more blocks than the config gives: `UnusableMtpHead` if the extras are all MTP heads."""
        pattern = re.compile(rf"{re.escape(prefix)}layers\.(\d+)\.")
        error = None
        for name in (*self._weights, *self._others):
            if (block := pattern.match(name)) and int(block[1]) >= blocks + mtp_blocks:
                message = f"{self._folder} has {name}, but num_hidden_layers in its config.json is {blocks}"
                if not any(block[0] + part in self for part in _NUMBERED_MTP_PARTS):
                    raise ValueError(message)
                error = UnusableMtpHead(f"{message}, and it declares no such MTP head")
        if error:
            raise error

    def check_mtp_values(self) -> None:
        """Reads the MTP head, and raises `UnusableMtpHead` if any of its scales or values is not finite."""
        try:
            for name in filter(_MTP.match, self._taken):
                if tensor := self._others.get(name):
                    require_finite(tensor)
                elif (layer := self._layers._stored.get(name)) and layer.codes.is_fp8:
                    require_finite(Widened.of(layer, "F32"))
                else:
                    self._weights[name].read()  # Reading an NVFP4 layer checks its scales.
        except ValueError as error:
            raise UnusableMtpHead(str(error)) from error

    def refuse_leftovers(self, modules: Iterable[str]) -> None:
        """Raises if these modules have anything that the model did not use, such as a bias or a recorded rotation."""
        prefixes = tuple(f"{module}." for module in modules)
        for name in (*self._weights, *self._others):
            if name not in self._taken and name.startswith(prefixes) and not _IGNORED.search(name):
                raise ValueError(f"{self._folder} has {name}, for which its config.json has no place")
        for name, reason in self._layers._rotated.items():
            if f"{name}.".startswith(prefixes):
                raise ValueError(f"{name} of {self._folder} cannot be used: {reason}")


def _from_tensor(tensor: StoredTensor) -> Weight:
    return Weight(tensor.shape, FLOAT_DTYPES[tensor.dtype], tensor.map)


def _from_stack(stack: StoredTensor, is_transposed: bool) -> Weight:
    """Returns a dense stack as a weight. One that must be transposed or widened is copied a matrix at a time."""
    if not (is_transposed or isinstance(stack, Widened)):
        return _from_tensor(stack)
    experts, height, width = stack.shape
    dtype = FLOAT_DTYPES[stack.dtype]
    shape = (experts, width, height) if is_transposed else stack.shape

    def read_rows(rows: range) -> NDArray:
        values, wanted = np.empty((experts, len(rows), shape[2]), dtype), slice(rows.start, rows.stop)
        for expert in range(experts):
            stored = range(expert * height, (expert + 1) * height)
            values[expert] = stack.read(stored).T[wanted] if is_transposed else stack.read(stored[wanted])
        return values

    return Weight(shape, dtype, lambda: read_rows(range(shape[1])), read_rows=read_rows)


def _from_layer(layers: Layers, name: str) -> Weight:
    def read() -> PackedTensor:
        return with_row_major_scales(layers[name].weight)  # The kernels read row-major scales faster than blocked ones.

    stored = layers._stored[name]
    return Weight(stored.shape, stored.producer.format, read, stored)


def _from_job(job: Job, scale: Callable[[], float], device: str) -> Weight:
    def read_rows(rows: range) -> Tensor:
        layer = encode(replace(job, rows=job.rows[rows.start : rows.stop]), scale(), device, search=True)
        assert layer.scales is not None
        return Tensor(np.ascontiguousarray(layer.codes), np.ascontiguousarray(layer.scales), layer.global_scale)

    return Weight(job.shape, NVFP4, lambda: read_rows(range(len(job.rows))), read_rows=read_rows)
