"""The public products."""

from typing import Any

from .._arrays.libraries import OWN, Sources, fingerprint, library_of, read_out
from .._core.formats import float_dtype
from .._core.packed import Packed
from .._core.view import View
from . import repeats
from .call import Call
from .tensor import Tensor


def gemv(
    w: Tensor,
    x: Any,
    /,
    *,
    bias: Any = None,
    experts: Any = None,
    out: Any = None,
    dtype: Any = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """`w @ x + bias` for each vector in `x`, with the shapes of `numpy.matvec`. Runs where `w` is.

    x: `[..., K]` in float16, bfloat16 or float32, or a `Tensor`.
    experts: ids `[T, k]` into `w` of `[E, M, K]`. Then `x` is `[T, 1, K]` or `[T, k, K]`, and the result `[T, k, M]`.
    out, dtype: the result's dtype is `out`'s, else `dtype`, else `x`'s (float16 for a `Tensor`).
    stream: an integer handle or anything with `__cuda_stream__`; by default, the current stream of `x`'s library.
    kernel: forces "direct", "tma" or "cp_async". A diagnostic, whose names may change.
    """
    return _run(w, None, x, bias, experts, out, dtype, stream, kernel)


def gated_gemv(
    gate: Tensor,
    up: Tensor,
    x: Any,
    /,
    *,
    experts: Any = None,
    out: Any = None,
    dtype: Any = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """`silu(gate @ x) * (up @ x)` in one launch, rounded once. The keywords are those of `gemv`."""
    return _run(gate, _require_tensor(up), x, None, experts, out, dtype, stream, kernel)


def _run(
    w: Tensor, up: Tensor | None, x: Any, bias: Any, experts: Any, out: Any, dtype: Any, stream: Any, kernel: str | None
) -> Any:
    key: tuple[Any, ...] = ()
    if out is not None and isinstance(w, Tensor):
        key = (
            w._serial,
            None if up is None else up._serial,
            x._serial if isinstance(x, Tensor) else fingerprint(x),
            None if bias is None else fingerprint(bias),
            None if experts is None else fingerprint(experts),
            fingerprint(out),
            None if dtype is None else float_dtype(dtype),
            kernel,
            stream is None,
        )
        if repeats.run_again(key, stream):
            return out

    vectors: Packed | View
    if isinstance(x, Tensor):
        library, vectors, sources = x._library, x._packed, list(x._sources)
    else:
        library = library_of("x", x)
        vectors, sources = library.read(x), [(library, x)]
    biases = None if bias is None else _read("bias", bias, sources)
    ids = None if experts is None else _read("experts", experts, sources)
    target = None if out is None else read_out(out, sources)
    wanted = None if dtype is None else float_dtype(dtype)

    weights, settled = [], True
    for tensor in (_require_tensor(w),) if up is None else (_require_tensor(w), up):
        weights.append(tensor._packed)
        sources += tensor._sources
        settled &= tensor._settled

    call = Call(weights, vectors, biases, ids, sources, settled)
    if target is not None:
        repeats.remember(key, call.run(target, stream, kernel))
        return out
    target = call.empty_result(library, wanted, stream)
    call.run(target, stream, kernel)
    return library.result(target)


def _require_tensor(weights: Any) -> Tensor:
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights must be an nvfp4.Tensor, got {type(weights).__name__}")
    return weights


def _read(name: str, array: Any, sources: Sources) -> View:
    library = library_of(name, array)
    view = library.read(array)
    if not (library is OWN and view.readonly):  # a layer's own bias, which nothing writes
        sources.append((library, array))
    return view
