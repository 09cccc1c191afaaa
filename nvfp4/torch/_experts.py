"""Defines the module that replaces a block's stacked experts."""

import re
from collections.abc import Callable
from typing import Any

import torch

from .._ops.combine import with_row_major_scales
from .._ops.gemv import gated_gemv, gemv
from .._ops.tensor import PackedTensor, require_weights
from ._dispatch import Product
from ._weight import BUFFERS, Device, HeldWeight, as_weight, check_input, dequantize

Activation = Callable[[torch.Tensor], torch.Tensor]


class _Stack(HeldWeight):
    __module__ = "nvfp4.torch"

    def __init__(self, weight: PackedTensor, device: Device) -> None:
        super().__init__()
        # With blocked scales, every sum over experts would take two launches.
        self._keep_copy(with_row_major_scales(weight), device)

    def extra_repr(self) -> str:
        return f"shape={self._held.shape}"


class Experts(torch.nn.Module):
    """`Σ_j p[t, j] · down_e(activation(gate_e(x[t])) * up_e(x[t]))` with `e = ids[t, j]`, from copies of the stacks.

    `gate` and `up` are `[E, I, H]`, and `down` is `[E, H, I]`. `activation` is SiLU by default. With `gate=None`, it is
    applied to up's result.
    """

    __module__ = "nvfp4.torch"

    def __init__(
        self,
        gate: PackedTensor | None,
        up: PackedTensor,
        down: PackedTensor,
        *,
        activation: Activation | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        stacks = [up, down] if gate is None else [gate, up, down]
        for stack in stacks:
            require_weights("each of the weights", stack, "; see nvfp4.stack")
        shape, shapes = up.shape, [stack.shape for stack in stacks]
        if len(shape) != 3 or shapes[0] != shape or down.shape != (shape[0], shape[2], shape[1]):
            raise ValueError(f"gate and up must be [E, I, H] and down [E, H, I], got shapes {shapes}")
        device = up.device if device is None else device
        self.num_experts, self.activation = shape[0], activation
        # As it saves and loads, transformers would rename or split parts with the usual names.
        self.gate_stack = None if gate is None else _Stack(gate, device)
        self.up_stack, self.down_stack = _Stack(up, device), _Stack(down, device)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Takes x of `[T, H]`, and ids and p of `[T, k]`, under the names that transformers gives them."""
        x, ids, activation = hidden_states, top_k_index, self.activation or torch.nn.functional.silu
        if x.ndim != 2 or ids.ndim != 2 or ids.shape[0] != x.shape[0] or top_k_weights.shape != ids.shape:
            shapes = [tuple(each.shape) for each in (x, ids, top_k_weights)]
            raise ValueError(f"x must be [T, H], and the ids and their weights [T, k], got shapes {shapes}")
        if self.gate_stack is None:
            hidden = activation(_SPREAD.apply(x, ids, *self.up_stack._parts()))
        elif self.activation is None and (self.gate_stack.scales is None) == (self.up_stack.scales is None):
            hidden = _GATED.apply(x, ids, *self.gate_stack._parts(), *self.up_stack._parts())
        else:
            gate, up = (_SPREAD.apply(x, ids, *stack._parts()) for stack in (self.gate_stack, self.up_stack))
            hidden = activation(gate) * up
        return _SUM.apply(hidden, ids, top_k_weights, *self.down_stack._parts())


def _spread(x: torch.Tensor, ids: torch.Tensor, *buffers: torch.Tensor) -> torch.Tensor:
    check_input(x, *buffers[:2])
    return gemv(as_weight(*buffers), x.contiguous()[:, None], experts=ids)


def _gated(x: torch.Tensor, ids: torch.Tensor, *buffers: torch.Tensor) -> torch.Tensor:
    check_input(x, *buffers[:2])
    return gated_gemv(as_weight(*buffers[:3]), as_weight(*buffers[3:]), x.contiguous()[:, None], experts=ids)


def _sum(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *buffers: torch.Tensor) -> torch.Tensor:
    return gemv(as_weight(*buffers), x.contiguous(), experts=ids, expert_weights=weights)


def _fake_spread(x: torch.Tensor, ids: torch.Tensor, codes: torch.Tensor, scales: Any, *_: Any) -> torch.Tensor:
    check_input(x, codes, scales)
    return x.new_empty((*ids.shape, codes.shape[1]))


def _fake_sum(x: torch.Tensor, ids: torch.Tensor, weights: Any, codes: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return x.new_empty((ids.shape[0], codes.shape[1]))


# The dense versions below define the derivatives. They run every token through every expert, so that no shape depends
# on the ids.


def _choices(ids: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return (ids[..., None] == torch.arange(codes.shape[0], device=ids.device)).float()


def _dense_spread(x: torch.Tensor, ids: torch.Tensor, *buffers: torch.Tensor) -> torch.Tensor:
    products = torch.einsum("tk,emk->tem", x.float(), dequantize(torch.float32, *buffers))
    return (_choices(ids, buffers[0]) @ products).to(x.dtype)


def _dense_gated(x: torch.Tensor, ids: torch.Tensor, *buffers: torch.Tensor) -> torch.Tensor:
    gate, up = _dense_spread(x.float(), ids, *buffers[:3]), _dense_spread(x.float(), ids, *buffers[3:])
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def _dense_sum(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *buffers: torch.Tensor) -> torch.Tensor:
    inputs = (_choices(ids, buffers[0]) * weights[..., None]).mT @ x.float()
    return torch.einsum("tek,emk->tm", inputs, dequantize(torch.float32, *buffers)).to(x.dtype)


class _Backward(torch.autograd.Function):
    """Saves only the arguments, and dequantises the weights during the backward pass."""

    @staticmethod
    def forward(ctx: Any, product: Product, *arguments: torch.Tensor) -> torch.Tensor:
        ctx.dense = product.dense
        ctx.save_for_backward(*arguments)
        return product.apply(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        arguments = dict(enumerate(ctx.saved_tensors))
        wanted = {at: each for at, each in arguments.items() if ctx.needs_input_grad[1 + at]}
        pull_back = torch.func.vjp(lambda varied: ctx.dense(*(arguments | varied).values()), wanted)[1]
        [grads] = pull_back(grad)
        return None, *map(grads.get, arguments)


def _schema(name: str, *weights: str) -> str:
    return f"{name}(Tensor x, Tensor ids, {', '.join(weights)}) -> Tensor"


_UP_BUFFERS = re.sub(r"(Tensor\?? )", r"\1up_", BUFFERS)
_SPREAD = Product(_schema("experts", BUFFERS), _spread, _fake_spread, _dense_spread, _Backward)
_GATED = Product(_schema("gated_experts", BUFFERS, _UP_BUFFERS), _gated, _fake_spread, _dense_gated, _Backward)
# Exported programs store the names of an op's arguments, so "shares", the top-k weights, must not be renamed.
_SUM = Product(_schema("sum_of_experts", "Tensor shares", BUFFERS), _sum, _fake_sum, _dense_sum, _Backward)
