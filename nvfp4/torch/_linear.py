"""The module that stands in for nn.Linear."""

import math
from typing import Any

import torch

from .._arrays.libraries import TORCH, library_of
from .._core.blocked import SCALE_TILE_ROWS
from .._core.formats import FLOATS, require_dtype
from .._ops.gemv import gemv
from .._ops.tensor import Tensor
from .._runtime.transfer import copy_to
from ._dispatch import Product
from ._weight import BUFFERS, Device, HeldWeight, as_weight, check_input, dequantize

# By whether x is on a GPU and by its dtype: beyond these, weights are dequantised for torch's matmul. An H100 gains by
# that from 512 tokens on, but the host pays for it, so 1536 is an estimate for an eager model. A GPU's float32 matmul
# is slow, and float16 would lose small weights.
MOST_GEMV_TOKENS = {(True, torch.bfloat16): 1536} | {
    (False, dtype): 64 for dtype in (torch.float16, torch.bfloat16, torch.float32)
}
TILE_VALUES = 1 << 26  # dequantised at a time


class Linear(HeldWeight):
    """`x @ weight.T + bias` with a copy of an `[M, K]` NVFP4 weight, on `device` or else where the weight is.

    `bias` is any library's array of `[M]`. The result has the dtype of `x`.
    """

    __module__ = "nvfp4.torch"

    bias: torch.nn.Parameter | None

    def __init__(self, weight: Tensor, *, bias: Any = None, device: Device = None) -> None:
        super().__init__()
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight must be an nvfp4.Tensor, got {type(weight).__name__}; see nvfp4.quantize")
        if len(weight.shape) != 2:
            raise ValueError(f"weight must have shape [M, K], got {weight.shape}")
        self.out_features, self.in_features = weight.shape
        self._keep_copy(weight, device)
        self.register_parameter("bias", None if bias is None else self._copy_bias(bias))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        try:
            bias = self._parameters["bias"]  # which is quicker than the attribute
        except KeyError:  # a wrapper, such as DataParallel, has taken it out
            bias = self.bias
        return _LINEAR(x, bias, *self._parts())

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _copy_bias(self, bias: Any) -> torch.nn.Parameter:
        view = library_of("bias", bias).read(bias)
        require_dtype("bias", view.dtype, FLOATS)
        if view.shape != (self.out_features,):
            raise ValueError(f"bias must have shape {(self.out_features,)}, got {view.shape}")
        return torch.nn.Parameter(TORCH.export(copy_to(view, self._settled._packed.device)), requires_grad=False)


def _run(x: torch.Tensor, bias: torch.Tensor | None, codes: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
    check_input(x, codes)
    weight = as_weight(codes, *scales)
    if x.numel() <= MOST_GEMV_TOKENS.get((x.is_cuda, x.dtype), math.inf) * x.shape[-1]:
        return gemv(weight, x.contiguous(), bias=bias)
    vectors = x.reshape(-1, x.shape[-1]).to(x.dtype if x.is_cuda else torch.float32)
    return _multiply_by_tiles(weight, vectors, bias).to(x.dtype).view(*x.shape[:-1], -1)


def _multiply_by_tiles(weight: Tensor, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows, columns = weight.shape
    step = SCALE_TILE_ROWS * max(1, TILE_VALUES // (SCALE_TILE_ROWS * columns))  # where blocked scales can be cut
    scratch, out = x.new_empty((min(step, rows), columns)), x.new_empty((len(x), rows))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        tile = weight[part].dequantize(out=scratch[: rows - start])  # on torch's stream, because `out` is torch's
        if bias is None:
            torch.mm(x, tile.T, out=out[:, part])
        else:
            torch.addmm(bias[part].to(x.dtype), x, tile.T, out=out[:, part])
    return out


def _fake(x: torch.Tensor, bias: torch.Tensor | None, codes: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    check_input(x, codes)
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _dense(x: torch.Tensor, bias: torch.Tensor | None, *buffers: torch.Tensor) -> torch.Tensor:
    products = x.float() @ dequantize(torch.float32, *buffers).T
    return (products if bias is None else products + bias).to(x.dtype)


class _Backward(torch.autograd.Function):
    """It keeps neither x nor a dense weight."""

    @staticmethod
    def forward(ctx: Any, product: Product, x: torch.Tensor, bias: Any, *buffers: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*buffers)
        return product(x, bias, *buffers)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wide = grad.float() if grad.dtype == torch.float16 else grad
        x_grad = wide @ dequantize(wide.dtype, *ctx.saved_tensors) if ctx.needs_input_grad[1] else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return None, x_grad, bias_grad, None, None, None


_LINEAR = Product(f"linear(Tensor x, Tensor? bias, {BUFFERS}) -> Tensor", _run, _fake, _dense, _Backward)
