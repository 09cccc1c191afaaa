"""The module that stands in for nn.Linear."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from .._arrays.libraries import TORCH, library_of
from .._core.formats import FLOAT32, FLOATS, require_dtype
from .._core.packed import Packed
from .._core.view import View
from .._ops.tensor import Tensor
from .._runtime.transfer import copy_packed, copy_to, parse_device
from . import _ops


class Linear(torch.nn.Module):
    """`x @ weight.T + bias` with a copy of an `[M, K]` NVFP4 weight, on `device` or else where the weight is.

    `bias` is any library's array of `[M]`. The result has the dtype of `x`.
    """

    __module__ = "nvfp4.torch"

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor
    bias: torch.nn.Parameter | None

    def __init__(self, weight: Tensor, *, bias: Any = None, device: torch.device | str | None = None) -> None:
        super().__init__()
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight must be an nvfp4.Tensor, got {type(weight).__name__}; see nvfp4.quantize")
        if len(weight.shape) != 2:
            raise ValueError(f"weight must have shape [M, K], got {weight.shape}")
        self.out_features, self.in_features = weight.shape
        ordinal = parse_device(str(weight.device if device is None else device))
        self.register_parameter("bias", None if bias is None else _copy_bias(bias, self.out_features, ordinal))
        self._keep_copy(weight, ordinal)

    @property
    def weight(self) -> Tensor:
        """The buffers as one tensor, without a copy."""
        return _ops.as_weight(self.codes, self.scales, self.global_scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _ops.linear(x, (self.codes, self.scales, self.global_scale), self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _keep_copy(self, weight: Tensor, device: int | None) -> None:
        """The buffers are views of a settled tensor, since only launches on such weights may overlap."""
        packed, scale = weight._packed, weight._packed.global_scale
        # A number would be compiled into graphs, where loading new weights could not reach it.
        if not isinstance(scale, View):
            scale = View.of_numpy(np.array(scale, FLOAT32))
        elif scale.unbroadcast().shape == (1,):
            scale = scale[0]
        self._settled = Tensor._owning(copy_packed(Packed(packed.codes, packed.scales, scale, packed.blocked), device))
        self._settled._immutable = False  # load_state_dict writes it
        for name, view in zip(("codes", "scales", "global_scale"), self._settled._packed.views, strict=True):
            self.register_buffer(name, TORCH.export(view))
        _ops.remember(self._settled, self.codes, self.scales, self.global_scale)

    def _keep_copy_on(self, device: torch.device) -> None:
        self._keep_copy(self.weight, parse_device(str(device)))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half` and the like. The weight follows the device, but not the dtype."""
        device = fn(self.codes.new_empty(0)).device
        if device != self.codes.device:
            self._keep_copy_on(device)
        kept = {id(self.codes), id(self.scales), id(self.global_scale)}
        return super()._apply(lambda tensor: tensor if id(tensor) in kept else fn(tensor), recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Without the padding that rows may have on a GPU."""
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        for name in "codes", "scales":
            destination[prefix + name] = destination[prefix + name].contiguous()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.weight is not self._settled:  # assign=True replaced the buffers
            self._keep_copy_on(self.codes.device)
        elif self.codes.is_cuda:
            torch.cuda.synchronize(self.codes.device)  # nothing may still be writing a settled tensor

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_settled"}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_buffers": dict(state["_buffers"])})  # type: ignore[no-untyped-call]
        self._keep_copy_on(self.codes.device)


def _copy_bias(bias: Any, length: int, device: int | None) -> torch.nn.Parameter:
    view = library_of("bias", bias).read(bias)
    require_dtype("bias", view.dtype, FLOATS)
    if view.shape != (length,):
        raise ValueError(f"bias must have shape {(length,)}, got {view.shape}")
    return torch.nn.Parameter(TORCH.export(copy_to(view, device)), requires_grad=False)
