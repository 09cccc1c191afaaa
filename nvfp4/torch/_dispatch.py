"""Routes a call to its kernel, directly or through a torch op.

Weights are passed as plain tensors, so that one compiled graph serves all the layers of a shape.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

Function = Callable[..., torch.Tensor]

_LIBRARY = torch.library.Library("nvfp4", "FRAGMENT")  # type: ignore[no-untyped-call]


def define(schema: str, run: Function, fake: Function) -> Any:
    """Registers and returns an op. One from torch.library.custom_op would take several times as long to call."""
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    torch.library.register_kernel(f"nvfp4::{name}", None, run)
    torch.library.register_fake(f"nvfp4::{name}", fake)
    return getattr(torch.ops.nvfp4, name).default


class Product:
    """Wraps a differentiable op whose first argument is x.

    `dense` computes the same result with torch's own ops, and defines the derivatives. `backward` is an autograd
    function, applied to `(product, *arguments)`, that needs less memory than `dense` for ordinary backpropagation.
    """

    def __init__(self, schema: str, run: Function, fake: Function, dense: Function, backward: Any) -> None:
        self.op = define(schema, run, fake)
        self.dense = dense
        self._run = run
        self._backward = backward
        _LIBRARY.impl(self.op, self._with_derivatives, "Autograd")  # type: ignore[no-untyped-call]

    def apply(self, *arguments: Any) -> torch.Tensor:
        """Runs the op.

        Torch's dispatcher is slow, so it is skipped unless a compiler, tracer or mode needs the call.
        """
        if (
            is_compiling()
            or type(arguments[0]) is not torch.Tensor
            or _len_torch_function_stack()
            or _len_torch_dispatch_stack()
            or _is_tracing()
            or _is_transformed()
        ):
            return self.op(*arguments)
        if is_grad_enabled() and _any_requires_grad(arguments):
            return self._backward.apply(self, *arguments)
        return self._run(*arguments)

    def _with_derivatives(self, *arguments: Any) -> torch.Tensor:
        if _is_transformed():
            return self.dense(*arguments)
        if is_grad_enabled() and _any_requires_grad(arguments):
            return self._backward.apply(self, *arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self.op(*arguments)


def _any_requires_grad(arguments: tuple[Any, ...]) -> bool:
    return any(each is not None and each.requires_grad for each in arguments)


def _is_transformed() -> bool:
    """Returns whether a torch.func transform or forward-mode differentiation is active."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()
