"""Defines the module that replaces nn.Linear."""

import math
from typing import Any

import torch

from .._arrays.libraries import TORCH, fingerprints, library_of
from .._arrays.library import ABSENT
from .._core.blocked import SCALE_TILE_ROWS
from .._core.formats import FLOATS, require_dtype
from .._core.operands import Operands
from .._core.sizes import runs
from .._ops import repeats
from .._ops.gemv import make_and_remember
from .._ops.tensor import PackedTensor, require_weights
from .._runtime.transfer import copy_to
from ._dispatch import Product
from ._weight import BUFFERS, Device, HeldWeight, as_dense, as_weight, check_input, dequantize

# With more tokens than this, the weights are dequantised for torch's matmul. The key is (x is on a GPU, x's dtype).
# On an H100, dequantising takes less of the GPU's time but more of the host's, so an eager model gains only beyond 1536
# tokens. Only bfloat16 switches on a GPU: torch's float32 matmul is slow there, and float16 would lose small weights.
MOST_GEMV_TOKENS = {(True, torch.bfloat16): 1536} | {
    (False, dtype): 64 for dtype in (torch.float16, torch.bfloat16, torch.float32)
}
TILE_VALUES = 1 << 26  # At most about this many weights are dequantised at a time.


class Linear(HeldWeight):
    """`x @ weight.T + bias` with a copy of an `[M, K]` NVFP4 or FP8 weight, on `device` or else where the weight is.

    `bias` is any library's array of `[M]`. The result has the dtype of `x`.
    """

    __module__ = "nvfp4.torch"

    bias: torch.nn.Parameter | None

    def __init__(self, weight: PackedTensor, *, bias: Any = None, device: Device = None) -> None:
        super().__init__()
        require_weights("weight", weight, "; see nvfp4.quantize")
        if len(weight.shape) != 2:
            raise ValueError(f"weight must have shape [M, K], got {weight.shape}")
        self.out_features, self.in_features = weight.shape
        self._keep_copy(weight, device)
        self.register_parameter("bias", None if bias is None else self._copy_bias(bias))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        try:
            bias = self._parameters["bias"]  # This dict is faster than attribute access.
        except KeyError:  # A wrapper, such as DataParallel, has removed the parameter.
            bias = self.bias
        buffers = self._buffers
        return _LINEAR.apply(x, bias, buffers["codes"], buffers["scales"], buffers["global_scale"])

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _copy_bias(self, bias: Any) -> torch.nn.Parameter:
        view = library_of("bias", bias).read(bias)
        require_dtype("bias", view.dtype, FLOATS)
        if view.shape != (self.out_features,):
            raise ValueError(f"bias must have shape {(self.out_features,)}, got {view.shape}")
        return torch.nn.Parameter(TORCH.export(copy_to(view, self._held._packed.device)), requires_grad=False)


def _run(x: torch.Tensor, bias: Any, codes: torch.Tensor, scales: Any, scale: torch.Tensor) -> torch.Tensor:
    """Runs the layer. An eager model is bound by the host, so a cached launch is tried before anything is checked."""
    weight = as_weight(codes, scales, scale)
    x = x.contiguous()
    weight_at, weight_kind = weight._fingerprint
    x_at, x_kind = TORCH.fingerprint(x)
    bias_at, bias_kind = ABSENT if bias is None else fingerprints([bias])[0]
    key = "linear", weight_kind, x_kind, bias_kind
    # The addresses are in the order of the fields of `Operands`.
    result = repeats.make_again(key, None, (weight_at, x_at, None, bias_at, None, None, None))
    if result is not None:
        return result

    check_input(x, codes, scales)
    if x.numel() <= MOST_GEMV_TOKENS.get((x.is_cuda, x.dtype), math.inf) * x.shape[-1]:
        return make_and_remember(key, Operands(weight, x, bias=bias))
    with torch._C._DisableAutocast():
        if x.is_cuda:
            return _multiply_by_tiles(weight, x, bias)
        return _multiply_by_tiles(weight, x.float(), bias).to(x.dtype)


def _multiply_by_tiles(weight: PackedTensor, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows, columns = weight.shape
    bias = None if bias is None else bias.to(x.dtype)
    # Blocked scales can be sliced only at a multiple of SCALE_TILE_ROWS.
    step = SCALE_TILE_ROWS * max(1, TILE_VALUES // (SCALE_TILE_ROWS * columns))
    if rows <= step:
        return torch.nn.functional.linear(x, as_dense(weight, x.dtype), bias)
    vectors = x.view(-1, columns)
    out = x.new_empty((len(vectors), rows))
    for part in runs(rows, step):
        if bias is None:
            torch.mm(vectors, as_dense(weight[part], x.dtype).T, out=out[:, part])
        else:
            torch.addmm(bias[part], vectors, as_dense(weight[part], x.dtype).T, out=out[:, part])
    return out.view(*x.shape[:-1], rows)


def _fake(x: torch.Tensor, bias: Any, codes: torch.Tensor, scales: Any, _: torch.Tensor) -> torch.Tensor:
    check_input(x, codes, scales)
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _dense(x: torch.Tensor, bias: torch.Tensor | None, *buffers: torch.Tensor) -> torch.Tensor:
    products = x.float() @ dequantize(torch.float32, *buffers).T
    return (products if bias is None else products + bias).to(x.dtype)


class _Backward(torch.autograd.Function):
    """Saves only the quantised weight for the backward pass, and neither x nor a dense weight."""

    @staticmethod
    def forward(ctx: Any, product: Product, x: torch.Tensor, bias: Any, *buffers: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*buffers)
        return product.apply(x, bias, *buffers)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wide = grad.float() if grad.dtype == torch.float16 else grad
        x_grad = wide @ dequantize(wide.dtype, *ctx.saved_tensors) if ctx.needs_input_grad[1] else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return None, x_grad, bias_grad, None, None, None


_LINEAR = Product(f"linear(Tensor x, Tensor? bias, {BUFFERS}) -> Tensor", _run, _fake, _dense, _Backward)
