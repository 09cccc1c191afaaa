"""Holds NVFP4 or FP8 values as a module's buffers."""

import pickle
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .._arrays.libraries import FINGERPRINTERS, NUMPY, OWN, TORCH
from .._core.formats import FLOAT32, FP8, NVFP4, Shape
from .._core.packed import Packed
from .._core.view import View
from .._ops.tensor import FP8Tensor, PackedTensor, Tensor, from_arrays, tensor_of
from .._runtime.transfer import copy_packed, parse_device
from ._dispatch import define
from ._saving import wrap_save_pretrained

BUFFERS = "Tensor codes, Tensor? scales, Tensor global_scale"  # This goes in an op's schema. FP8 has no scales.
Device = torch.device | str | None

_AS_BYTES = {
    NVFP4: {"codes": torch.float4_e2m1fn_x2, "scales": torch.float8_e4m3fn},
    FP8: {"codes": torch.float8_e4m3fn},
}
# A model's code may use these attributes to compute with a weight. `data` and `detach` are left out, since they are how
# it would write to one.
_READERS = frozenset(("T", "mT", "t", "transpose", "view", "reshape", "unsqueeze", "chunk", "split", "float", "type"))
# Modules' weights are keyed by their buffers' addresses, which are unique while they live, and their codes' shape.
_remembered: weakref.WeakValueDictionary[tuple[object, ...], PackedTensor] = weakref.WeakValueDictionary()


def as_weight(codes: torch.Tensor, scales: torch.Tensor | None, global_scale: torch.Tensor) -> PackedTensor:
    """Returns buffers as a packed tensor. A module's own weight is found in a cache, and any other is validated."""
    key = codes.data_ptr(), 0 if scales is None else scales.data_ptr(), global_scale.data_ptr(), codes.shape
    if weight := _remembered.get(key):
        return weight
    return from_arrays(
        codes, scales, global_scale, "rows" if scales is None or scales.ndim <= codes.ndim else "blocked"
    )


def _shape_of(codes: torch.Tensor, scales: torch.Tensor | None) -> Shape:
    return (*codes.shape[:-1], codes.shape[-1] * (1 if scales is None else 2))


def as_dense(weight: PackedTensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantises a weight into a tensor that torch allocates, on torch's current stream."""
    return tensor_of(weight._packed, TORCH, [(TORCH, None)]).dequantize(dtype=dtype)


def _fake_dequantize(dtype: torch.dtype, codes: torch.Tensor, scales: Any, _: torch.Tensor) -> torch.Tensor:
    return codes.new_empty(_shape_of(codes, scales), dtype=dtype)


def _dequantize(dtype: torch.dtype, *buffers: torch.Tensor) -> torch.Tensor:
    return as_dense(as_weight(*buffers), dtype)


dequantize = define(f"dequantize(ScalarType dtype, {BUFFERS}) -> Tensor", _dequantize, _fake_dequantize)


def check_input(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor | None) -> None:
    columns = _shape_of(codes, scales)[-1]
    if not x.ndim or x.shape[-1] != columns:
        raise ValueError(f"x must have {columns} features in its last axis, got shape {tuple(x.shape)}")
    if x.device != codes.device:
        raise ValueError(f"x must be on the layer's device, {codes.device}, got {x.device}")


class HeldWeight(torch.nn.Module):
    """A module whose buffers are a copy of one NVFP4 or FP8 tensor."""

    codes: torch.Tensor
    scales: torch.Tensor | None
    global_scale: torch.Tensor
    _dtype = torch.float32  # A dense weight in its place would have this dtype.

    def __init_subclass__(cls) -> None:
        # torch.multiprocessing would share the buffers, which it can do only with memory that torch allocated.
        ForkingPickler.register(cls, lambda module: (pickle.loads, (pickle.dumps(module),)))

    @property
    def weight(self) -> Any:
        """Returns the buffers as one `nvfp4.Tensor` or `FP8Tensor`, without a copy."""
        if torch.compiler.is_compiling():  # The compiler drops this op again if only its dtype or shape is used.
            return dequantize(self._dtype, *self._parts())
        return _WeightOfModule.of(as_weight(*self._parts()), self._dtype)

    def _parts(self) -> tuple[Any, Any, Any]:
        buffers = self._buffers  # This dict is faster than attribute access.
        return buffers["codes"], buffers["scales"], buffers["global_scale"]

    def _keep_copy(self, weight: PackedTensor, device: Device) -> None:
        """Copies a weight into the module's buffers.

        Any kernel may write to a buffer without torch knowing, so launches on these weights never read them before the
        previous kernel has finished.
        """
        packed, scale = weight._packed, weight._packed.global_scale
        # A Python number would be baked into compiled graphs, where loading new weights could not change it.
        if not isinstance(scale, View):
            scale = View.of_numpy(np.array(scale, FLOAT32))
        elif scale.unbroadcast().shape == (1,):
            scale = scale[0]
        ordinal = parse_device(str(weight.device if device is None else device))
        copy = copy_packed(Packed(packed.codes, packed.scales, scale, packed.blocked), ordinal)
        for name, view in ("codes", copy.codes), ("scales", copy.scales), ("global_scale", copy.views[-1]):
            self.register_buffer(name, None if view is None else TORCH.export(view))
        self._held = tensor_of(copy, NUMPY if ordinal is None else OWN, [(TORCH, self.codes.detach())])
        _remembered[*copy.addresses, self.codes.shape] = self._held
        wrap_save_pretrained(HeldWeight)  # Every way of making a layer passes through here, including unpickling.

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Implements `to`, `cuda`, `half` and the like. The buffers move to the new device, but keep their dtypes."""
        moved = fn(self.codes.new_empty(0, dtype=self._dtype))
        if moved.device != self.codes.device:
            self._keep_copy(self.weight, moved.device)
        self._dtype = moved.dtype
        kept = set(map(id, self._parts()))
        return super()._apply(lambda tensor: tensor if id(tensor) in kept else fn(tensor), recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Saves the buffers without the padding that their rows may have on a GPU."""
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        for name in _AS_BYTES[self._held._format]:
            destination[prefix + name] = destination[prefix + name].contiguous()
        if self.scales is None and not keep_vars:  # As uint8, a file's reader could not tell FP8 from NVFP4 codes.
            destination[f"{prefix}codes"] = destination[f"{prefix}codes"].view(torch.float8_e4m3fn)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        state = dict(state_dict)
        # torch would convert these by value, so view them as bytes.
        for name, narrow in _AS_BYTES[self._held._format].items():
            if isinstance(given := state.get(prefix + name), torch.Tensor):
                if given.dtype not in (torch.uint8, narrow):
                    raise TypeError(f"{prefix}{name} must be torch.uint8 or {narrow}, got {given.dtype}")
                state[prefix + name] = given.view(torch.uint8)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)
        if as_weight(*self._parts()) is not self._held:  # This means that assign=True replaced the buffers.
            self._keep_copy(self.weight, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_held"}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_buffers": dict(state["_buffers"])})  # type: ignore[no-untyped-call]
        self._keep_copy(self.weight, None)


class _DeviceName(str):
    @property
    def type(self) -> str:
        return self.partition(":")[0]


class _WeightOfModule(PackedTensor):
    """A packed tensor that also acts as a parameter: a model's code can read its dtype, its device and its values."""

    __slots__ = ("dtype",)
    dtype: torch.dtype
    requires_grad = is_meta = False

    @staticmethod
    def of(tensor: PackedTensor, dtype: torch.dtype) -> Any:
        weight: Any = object.__new__(_Nvfp4OfModule if isinstance(tensor, Tensor) else _Fp8OfModule)
        for name in PackedTensor.__slots__:
            if name != "__weakref__":
                setattr(weight, name, getattr(tensor, name))
        weight.dtype = dtype
        return weight

    @property
    def device(self) -> str:
        return _DeviceName(super().device)

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _dense(self) -> torch.Tensor:
        return as_dense(self, self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (name.endswith("_") and not name.endswith("__")) or isinstance(kwargs.get("out"), _WeightOfModule):
            return NotImplemented  # A write to a dense copy would be lost.
        args, kwargs = tree_map_only(_WeightOfModule, cls._dense, (args, kwargs))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _READERS:
            raise AttributeError(f"a quantised layer's weight has no {name}; to keep the layer dense, name it in skip")
        return getattr(self._dense(), name)

    def __matmul__(self, other: Any) -> Any:
        return self._dense() @ other

    def __getitem__(self, key: Any) -> Any:
        return self.of(super().__getitem__(key), self.dtype)

    def to(self, device: Any) -> Any:
        return self._dense().to(device) if isinstance(device, torch.dtype) else super().to(device)


class _Nvfp4OfModule(_WeightOfModule, Tensor):
    __slots__ = ()


class _Fp8OfModule(_WeightOfModule, FP8Tensor):
    __slots__ = ()


FINGERPRINTERS[_Nvfp4OfModule] = FINGERPRINTERS[_Fp8OfModule] = FINGERPRINTERS[Tensor]
