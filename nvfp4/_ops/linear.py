"""`Linear`, which is how one layer of a checkpoint is held and called."""

from typing import Any

from .._arrays.libraries import NUMPY, OWN, library_of
from .._core.formats import FLOATS, require_dtype
from .._runtime.transfer import copy_to, parse_device
from .gemv import gemv
from .tensor import PackedTensor, require_weights


class Linear:
    """A layer's weights and bias. `layer(x)` is `gemv(layer.weight, x, bias=layer.bias)`.

    `input_scale` is the global scale that activations were calibrated with. The layer stores it but does not apply it:
    to run W4A4, call `layer(nvfp4.quantize(x, global_scale=layer.input_scale))`.
    """

    __module__ = "nvfp4"

    def __init__(self, weight: PackedTensor, *, bias: Any = None, input_scale: float | None = None) -> None:
        require_weights("weight", weight)
        if bias is not None:
            view = library_of("bias", bias).read(bias)
            require_dtype("bias", view.dtype, FLOATS)
            view.broadcast_to("bias", weight.shape[:-1])
        self.weight = weight
        self.bias = bias
        self.input_scale = None if input_scale is None else float(input_scale)

    def to(self, device: str) -> "Linear":
        """Returns this layer on "cpu", "cuda" or "cuda:N"."""
        bias = self.bias
        if bias is not None:
            ordinal = parse_device(device)
            copy = copy_to(library_of("bias", bias).read(bias), ordinal).frozen()
            bias = (NUMPY if ordinal is None else OWN).export(copy)
        return Linear(self.weight.to(device), bias=bias, input_scale=self.input_scale)

    def __call__(
        self,
        x: Any,
        /,
        *,
        activation: str | None = None,
        residual: Any = None,
        experts: Any = None,
        expert_weights: Any = None,
        out: Any = None,
        dtype: Any = None,
        stream: Any = None,
        kernel: str | None = None,
    ) -> Any:
        return gemv(
            self.weight,
            x,
            bias=self.bias,
            activation=activation,
            residual=residual,
            experts=experts,
            expert_weights=expert_weights,
            out=out,
            dtype=dtype,
            stream=stream,
            kernel=kernel,
        )

    def __repr__(self) -> str:
        return f"Linear({self.weight!r}, bias={self.bias is not None}, input_scale={self.input_scale})"
