"""Quantises dense values to NVFP4."""

from typing import Any

import numpy as np

from .. import _cpu
from .._arrays.libraries import JAX, OWN, Sources, library_of
from .._core.formats import BLOCK_COLUMNS, FLOAT32, FLOATS, SMALLEST_GLOBAL_SCALE, UINT8, require_dtype
from .._core.packed import Packed, check_global_scale, check_shape
from .._core.view import View, device_name
from .._runtime import convert
from .._runtime.transfer import upload
from .dispatch import Dispatch
from .tensor import Tensor, read_global_scale, tensor_of


def quantize(
    dense: Any, /, *, global_scale: Any = None, search: bool = False, moments: Any = None, stream: Any = None
) -> Tensor:
    """Quantises float16, bfloat16 or float32 values on the device that they are on, by default as ModelOpt does.

    search: whether to try ten scales around the usual one for each block, and keep the one with least squared error.
    moments: float32 `[K/16, 16, 16]`, the mean of x·xᵀ within each block of the layer's inputs. If given, the search
        minimises the error of the products, and not that of the weights.

    Without `global_scale`, each matrix (the last two axes) gets the one that fits its largest value, or for a search
    twice that.
    NaN or infinity is an error on the CPU. On a GPU, checking would mean waiting, so that block gets a NaN scale.
    `stream` is as in `gemv`.
    """
    library = library_of("dense", dense)
    values = library.read(dense)
    require_dtype("dense", values.dtype, FLOATS)
    check_shape(values.shape)
    sources: Sources = [(library, dense)]
    scale = None if global_scale is None else read_global_scale(global_scale, values.device, sources)
    if scale is not None:
        check_global_scale(scale, values.shape, values.device)
        _require_usable(scale)

    if not isinstance(search, bool | np.bool_):
        raise TypeError(f"search must be True or False, got {search!r:.100}")
    moments_view = None if moments is None else _read_moments(moments, values, sources)

    device = values.device
    dispatch = Dispatch(device, sources, stream)
    uploaded_moments = moments_view is not None and not any(array is moments for _, array in sources)
    if uploaded_moments and dispatch.is_captured:
        raise ValueError("a copy from the host cannot be captured in a graph; pass moments that are on the GPU")
    *leading, columns = values.shape
    codes = dispatch.empty(library, (*leading, columns // 2), UINT8)
    scales = dispatch.empty(library, (*leading, columns // BLOCK_COLUMNS), UINT8)
    # A global scale that is an array is copied, so that the tensor does not change if the caller's array does.
    stored_scale: View | float
    if scale is None:
        stored_scale = dispatch.empty(library, (*leading[:-1], 1) if len(leading) > 1 else (), FLOAT32)
    else:
        stored_scale = dispatch.empty(library, scale.shape, FLOAT32) if isinstance(scale, View) else scale
    packed = Packed(codes, scales, stored_scale, blocked=False)
    searches = bool(search) or moments is not None
    dispatch.run(_cpu.quantize, convert.quantize, values, packed, scale, searches, moments_view)
    if uploaded_moments and stream is not None:
        dispatch.wait()  # the uploaded copy is freed on return, and a free does not wait for a caller's stream

    if device is None:
        # A scale that was found for a single matrix is returned as a Python number.
        if isinstance(stored_scale, View):
            is_one_number = scale is None and not stored_scale.shape
            stored_scale = stored_scale.as_numpy().item() if is_one_number else stored_scale.frozen()
        frozen = Packed(codes.frozen(), scales.frozen(), stored_scale, blocked=False)
        return tensor_of(frozen, library, [], is_constant=True)
    # Later calls on this tensor must be ordered with the library that allocated its memory.
    allocator = library if library is JAX or library.current_stream(device) is not None else OWN
    return tensor_of(packed, library, [(allocator, allocator.result(codes))])


def _read_moments(moments: Any, values: View, sources: Sources) -> View:
    """Returns a view of `moments` on the same device as `values`.

    Moments on the host are checked and copied there. Moments on a GPU are used in place, and their values cannot be
    checked: a NaN among them leaves its blocks with the usual scale.
    """
    library = library_of("moments", moments)
    view = library.read(moments)
    shape = values.shape[-1] // BLOCK_COLUMNS, BLOCK_COLUMNS, BLOCK_COLUMNS
    require_dtype("moments", view.dtype, (FLOAT32, np.dtype(np.float64)) if view.device is None else (FLOAT32,))
    if view.shape != shape:
        raise ValueError(f"moments must have shape {shape}, for K = {values.shape[-1]}, got {view.shape}")
    if view.device is None:
        on_host = view.as_numpy()
        if not (np.isfinite(on_host).all() and (on_host.diagonal(axis1=1, axis2=2) >= 0).all()):
            raise ValueError("moments must be finite, with no negative diagonal, as the mean of x·xᵀ is")
        # Only the ratios within a block matter, so each is scaled to at most 1, where the search cannot overflow.
        largest = np.abs(on_host).max(axis=(1, 2), keepdims=True)
        return upload((on_host / np.where(largest, largest, 1)).astype(FLOAT32), values.device)
    if view.device != values.device:
        raise ValueError(f"moments must be on the host or with the values, got {device_name(view.device)}")
    if not view.layout.is_contiguous() or view.pointer % 16:
        raise ValueError("moments on a GPU must be contiguous, and aligned to 16 bytes")
    sources.append((library, moments))
    return view


def _require_usable(scale: View | float) -> None:
    """Raises unless every global scale is a positive, normal float32.

    An array on a GPU cannot be checked without waiting for it. There, an unusable value gives NaN block scales.
    """
    if isinstance(scale, View) and scale.device is not None:
        return
    values = np.asarray(scale.as_numpy() if isinstance(scale, View) else scale)
    unusable = ~(np.isfinite(values) & (values >= SMALLEST_GLOBAL_SCALE))
    if unusable.any():
        raise ValueError(f"global_scale must be a positive, normal float32 to quantize with, got {values[unusable][0]}")
