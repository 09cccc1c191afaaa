"""Checks that a product's operands fit together, and works out the shape of the result."""

import numpy as np

from .._core.formats import NVFP4, Shape, require_dtype
from .._core.operands import ROLES, Layouts
from .._core.packed import PackedLayout
from .._core.view import Layout, broadcast_strides, device_name


def result_shape(operands: Layouts) -> Shape:
    """Checks every operand but `out`, and returns the shape of the result."""
    shape = product_shape(operands)
    ids, weights, residual = operands.experts, operands.expert_weights, operands.residual
    if weights is not None:
        if ids is None:
            raise ValueError("expert_weights need experts, got none")
        if weights.shape != ids.shape or ids.shape[-1:] in ((), (0,)) or shape[-2] == 0:
            raise ValueError(
                "expert_weights and experts must have the same shape, [..., k] with k at least 1, "
                f"got {weights.shape} and {ids.shape}"
            )
        shape = *shape[:-2], shape[-1]
    if residual is not None and residual.shape != shape:
        raise ValueError(f"residual must have the result's shape, {shape}, got {residual.shape}")
    return shape


def product_shape(operands: Layouts) -> Shape:
    """Returns the shape of the products before any sum over experts, and checks the operands that decide it."""
    _check_devices_and_dtypes(operands)
    w, x, up, bias, ids = operands.w, operands.x, operands.up, operands.bias, operands.experts
    if len(w.shape) < 2:
        raise ValueError(f"weights must have shape [..., M, K], got {w.shape}")
    if 0 in w.shape:
        raise ValueError(f"weights must not be empty, got shape {w.shape}")
    if up and up.shape != w.shape:
        raise ValueError(f"gate and up must have the same shape, got {w.shape} and {up.shape}")
    if up and up.format != w.format:
        raise TypeError("gate and up must have one format, got an nvfp4.Tensor and an FP8Tensor")
    if isinstance(x, PackedLayout) and not x.format == w.format == NVFP4:
        raise TypeError(
            "x must be float16, bfloat16 or float32, or an nvfp4.Tensor if the weights are one, "
            f"got {x.format.name} x and {w.format.name} weights"
        )
    if x.shape[-1:] != w.shape[-1:]:
        raise ValueError(
            f"x must have K = {w.shape[-1]} values in its last axis, like the weights, got shape {x.shape}"
        )
    if ids is not None:
        if len(w.shape) != 3:
            raise ValueError(f"with experts, weights must have shape [E, M, K], got {w.shape}")
        if len(x.shape) != len(ids.shape) + 1:
            raise ValueError(
                "x must have exactly one more axis than experts, such as [T, 1, K] or [T, k, K] for ids of [T, k], "
                f"got x of shape {x.shape} and ids of shape {ids.shape}"
            )

    name, leading = ("the weights", w.shape[:-2]) if ids is None else ("experts", ids.shape)
    try:
        shape = *np.broadcast_shapes(leading, x.shape[:-1]), w.shape[-2]
    except ValueError:
        raise ValueError(f"the leading axes of {name} and x must broadcast, got {leading} and {x.shape[:-1]}") from None
    if bias is not None:
        broadcast_strides("bias", bias.shape, bias.strides, shape if ids is None else w.shape[:-1])
    return shape


def _check_devices_and_dtypes(operands: Layouts) -> None:
    device = operands.w.device
    # If x is on the host, it is copied to the weights' GPU, so other operands may be on the host too.
    allowed = {device, None} if operands.x.device is None else {device}
    for role, operand in zip(ROLES, operands[:-1], strict=False):
        if operand is not None and operand.device not in ({device} if role.weights else allowed):
            raise ValueError(
                f"operands must be on the same device, got {role.name} on {device_name(operand.device)} "
                f"and weights on {device_name(device)}"
            )
        if isinstance(operand, Layout):
            require_dtype(role.name, operand.dtype, role.dtypes)
