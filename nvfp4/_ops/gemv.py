"""The public matrix-vector products."""

from collections.abc import Hashable
from typing import Any

from .._arrays.libraries import OWN, Sources, fingerprints, library_of, read_out
from .._core.formats import DType, float_dtype
from .._core.operands import ROLES, Operands, Views
from .._core.packed import Packed
from .._core.view import View
from . import repeats
from .call import Call
from .tensor import PackedTensor, require_weights


def gemv(
    w: PackedTensor,
    x: Any,
    /,
    *,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    experts: Any = None,
    expert_weights: Any = None,
    out: Any = None,
    dtype: Any = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """Returns `w @ x + bias + residual` for each vector in `x`, shaped as by `numpy.matvec`. It runs where `w` is.

    x: `[..., K]` in float16, bfloat16 or float32, or with NVFP4 weights a `Tensor`.
    activation: "relu2" gives `relu(w @ x + bias)²`, before any expert weights and residual.
    residual: has the result's shape, and may be `out` itself.
    experts: ids `[T, k]` into `w` of `[E, M, K]`. Then `x` is `[T, 1, K]` or `[T, k, K]`, and the result `[T, k, M]`.
    expert_weights: `[T, k]`, by which each token's products are multiplied and summed. The result is then `[T, M]`.
    out, dtype: the result's dtype is `out`'s, else `dtype`, else `x`'s (float16 for a `Tensor`).
    stream: an integer handle or anything with `__cuda_stream__`; by default, the current stream of `x`'s library.
    kernel: forces "direct", "tma", "cp_async" or "gemm". A diagnostic, whose names may change.
    """
    if activation not in (None, "relu2"):
        raise ValueError(f"activation must be None or 'relu2', got {activation!r}")
    return _run((w, x, None, bias, experts, expert_weights, residual, out), dtype, stream, kernel, activation)


def gated_gemv(
    gate: PackedTensor,
    up: PackedTensor,
    x: Any,
    /,
    *,
    activation: str = "silu",
    experts: Any = None,
    out: Any = None,
    dtype: Any = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """Returns `activation(gate @ x) * (up @ x)`, computed in one launch and rounded once.

    activation: "silu", or "gelu_tanh" for GELU in its approximation by tanh. The other keywords are as in `gemv`.
    """
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f"activation must be 'silu' or 'gelu_tanh', got {activation!r}")
    if up is None:  # further on, None would be taken to mean a product that is not gated
        require_weights("weights", up)
    return _run((gate, x, up, None, experts, None, None, out), dtype, stream, kernel, activation)


def _run(given: tuple[Any, ...], dtype: Any, stream: Any, kernel: str | None, activation: str | None) -> Any:
    """Runs a product, by way of `repeats` if the same call has been made before.

    `given` has the operands in the order of `Operands`. It is a plain tuple because building an `Operands` would slow
    down repeated calls.
    """
    wanted = None if dtype is None else float_dtype(dtype)
    out = given[-1]
    if out is not None:
        key: tuple[Hashable, ...] = (*fingerprints(given), kernel, activation, stream is None)
        if not repeats.run_again(key, stream):
            repeats.remember(key, Call(*read_operands(given), stream, kernel, activation).fill_out())
        return out

    addresses, kinds = zip(*fingerprints(given[:-1]))  # noqa: B905 (a keyword would double the cost of the zip)
    key = *kinds, kernel, activation, stream is None, wanted
    result = repeats.make_again(key, stream, addresses)
    return make_and_remember(key, given, wanted, stream, kernel, activation) if result is None else result


def make_and_remember(
    key: tuple[Hashable, ...],
    given: tuple[Any, ...],
    dtype: DType | None = None,
    stream: Any = None,
    kernel: str | None = None,
    activation: str | None = None,
) -> Any:
    """Checks and runs a call that has no `out`, remembers it under `key`, and returns its result.

    `key` must have each operand's kind as an item, and must differ between calls whose options differ.
    """
    call = Call(*read_operands(given), stream, kernel, activation)
    x = given[1]
    library = x._library if isinstance(x, PackedTensor) else library_of("x", x)
    view, repeat = call.make_result(library, dtype)
    repeats.remember(key, repeat)
    return library.result(view)


def read_operands(given: tuple[Any, ...]) -> tuple[Views, Sources, bool]:
    """Returns the operands as views, the arrays to order the call with, and whether the weights are constant."""
    views: list[Packed | View | None] = []
    sources: Sources = []
    weight_sources: Sources = []  # these go last, so they choose the stream only if no other operand does
    constant_weights = True
    for role, operand in zip(ROLES, given):  # noqa: B905 (a keyword would double the cost of the zip)
        if operand is None and not role.required:
            views.append(None)
        elif role.takes_tensor and isinstance(operand, PackedTensor):
            views.append(operand._packed)
            if role.weights:
                weight_sources.extend(operand._sources)
                constant_weights = constant_weights and operand._is_constant
            else:
                sources.extend(operand._sources)
        elif role.weights:
            require_weights("weights", operand)
        elif role.written:
            views.append(read_out(operand, sources))
        else:
            library = library_of(role.name, operand)
            views.append(view := library.read(operand))
            # A read-only DeviceArray, such as a layer's own bias, is never written and needs no ordering.
            if role.required or not (library is OWN and view.readonly):
                sources.append((library, operand))
    return Operands._make(views), sources + weight_sources, constant_weights
