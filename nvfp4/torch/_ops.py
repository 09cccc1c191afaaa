"""The custom ops. Weights go in as plain tensors, so that one compiled graph serves every layer of a shape."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._core.blocked import SCALE_TILE_ROWS
from .._ops.gemv import gemv
from .._ops.tensor import Tensor

# One pass of gemv. Beyond it, weights are dequantised for torch's matmul.
MOST_GEMV_TOKENS = 64
TILE_VALUES = 1 << 24  # dequantised at a time

Buffers = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # codes, scales and global scale

_remembered: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


def _key(codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> tuple[object, ...]:
    return codes.data_ptr(), scales.data_ptr(), global_scale.data_ptr(), codes.shape


def remember(weight: Tensor, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> None:
    """Notes that these are `weight`'s own memory, whose addresses nothing else can have while it lives."""
    _remembered[_key(codes, scales, global_scale)] = weight


def as_weight(codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> Tensor:
    """A remembered weight needs no checking, and its launches may overlap. Any other tensors are wrapped."""
    weight = _remembered.get(_key(codes, scales, global_scale))
    return weight or Tensor(codes, scales, global_scale, scale_layout="blocked" if scales.ndim == 3 else "rows")


def linear(x: torch.Tensor, buffers: Buffers, bias: torch.Tensor | None) -> torch.Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Differentiable.apply(x, bias, *buffers)  # type: ignore[no-untyped-call]
    return _LINEAR(x, bias, *buffers)


def _linear(x: torch.Tensor, bias: torch.Tensor | None, *buffers: torch.Tensor) -> torch.Tensor:
    weight, result = as_weight(*buffers), _empty_result(x, bias, *buffers)
    rows, columns = weight.shape
    if x.numel() <= MOST_GEMV_TOKENS * columns:
        gemv(weight, x.contiguous(), bias=bias, out=result)
    else:
        _multiply_by_tiles(weight, x.reshape(-1, columns), bias, result.view(-1, rows))
    return result


def _empty_result(x: torch.Tensor, bias: torch.Tensor | None, codes: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    rows, row_bytes = codes.shape
    if x.shape[-1:] != (2 * row_bytes,):
        raise ValueError(f"x must have {2 * row_bytes} features in its last axis, got shape {tuple(x.shape)}")
    if x.device != codes.device:
        raise ValueError(f"x must be on the layer's device, {codes.device}, got {x.device}")
    return x.new_empty((*x.shape[:-1], rows))


def _multiply_by_tiles(weight: Tensor, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    rows, columns = weight.shape
    step = SCALE_TILE_ROWS * max(
        1, TILE_VALUES // (SCALE_TILE_ROWS * columns)
    )  # blocked scales are cut at SCALE_TILE_ROWS
    scratch = x.new_empty((min(step, rows), columns))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        tile = weight[part].dequantize(out=scratch[: rows - start])  # on torch's stream, because `out` is torch's
        if bias is None:
            torch.mm(x, tile.T, out=out[:, part])
        else:
            torch.addmm(bias[part].to(x.dtype), x, tile.T, out=out[:, part])


def _dequantize(dtype: torch.dtype, *buffers: torch.Tensor) -> torch.Tensor:
    return as_weight(*buffers).dequantize(out=_empty_dense(dtype, *buffers))


def _empty_dense(dtype: torch.dtype, codes: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return codes.new_empty((codes.shape[0], 2 * codes.shape[1]), dtype=dtype)


def _define(name: str, arguments: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """torch.library.custom_op would take several times as long on each call."""
    qualified = f"nvfp4::{name}"
    torch.library.define(qualified, f"({arguments}, Tensor codes, Tensor scales, Tensor global_scale) -> Tensor")
    torch.library.register_kernel(qualified, None, kernel)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.nvfp4, name).default


_LINEAR = _define("linear", "Tensor x, Tensor? bias", _linear, _empty_result)
_DEQUANTIZE = _define("dequantize", "ScalarType dtype", _dequantize, _empty_dense)


class _Differentiable(torch.autograd.Function):
    """In x and the bias. It is kept apart from the op, so that inference does not pay for it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, *buffers: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*buffers)
        return _LINEAR(x, bias, *buffers)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x_grad = grad @ _DEQUANTIZE(grad.dtype, *ctx.saved_tensors) if ctx.needs_input_grad[0] else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return x_grad, bias_grad, None, None, None
