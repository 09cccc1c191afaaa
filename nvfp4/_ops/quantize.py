"""Dense values to NVFP4."""

from typing import Any

import numpy as np

from .. import _cpu
from .._arrays.libraries import JAX, OWN, Sources, library_of
from .._core.formats import BLOCK_COLUMNS, FLOAT32, FLOATS, SMALLEST_GLOBAL_SCALE, UINT8, require_dtype
from .._core.packed import Packed, check_global_scale, check_shape
from .._core.view import View
from .._runtime import convert
from .dispatch import Dispatch
from .tensor import Tensor, read_global_scale, tensor_of


def quantize(dense: Any, /, *, global_scale: Any = None, stream: Any = None) -> Tensor:
    """Quantises float16, bfloat16 or float32 values by ModelOpt's recipe, on the device that they are on.

    Without `global_scale`, each matrix (the last two axes) gets the one that fits its largest value.
    NaN or infinity is an error on the CPU. A GPU cannot wait to find out, and gives that block a NaN scale.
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

    device = values.device
    dispatch = Dispatch(device, sources, stream)
    *leading, columns = values.shape
    codes = dispatch.empty(library, (*leading, columns // 2), UINT8)
    scales = dispatch.empty(library, (*leading, columns // BLOCK_COLUMNS), UINT8)
    # An array is copied, because what a tensor owns must not change with the caller's memory.
    kept: View | float
    if scale is None:
        kept = dispatch.empty(library, (*leading[:-1], 1) if len(leading) > 1 else (), FLOAT32)
    else:
        kept = dispatch.empty(library, scale.shape, FLOAT32) if isinstance(scale, View) else scale
    packed = Packed(codes, scales, kept, blocked=False)
    dispatch.run(_cpu.quantize, convert.quantize, values, packed, scale)

    if device is None:
        if isinstance(kept, View):  # a scale that was found for one matrix is given as a number
            kept = kept.as_numpy().item() if scale is None and not kept.shape else kept.frozen()
        return tensor_of(Packed(codes.frozen(), scales.frozen(), kept, blocked=False), library, [], settled=True)
    # Later calls are ordered with the library that the memory came from.
    keeper = library if library is JAX or library.current_stream(device) is not None else OWN
    return tensor_of(packed, library, [(keeper, keeper.result(codes))])


def _require_usable(scale: View | float) -> None:
    """A GPU's array cannot be checked without waiting. There, an unusable value gives NaN scales."""
    if isinstance(scale, View) and scale.device is not None:
        return
    values = np.asarray(scale.as_numpy() if isinstance(scale, View) else scale)
    unusable = ~(np.isfinite(values) & (values >= SMALLEST_GLOBAL_SCALE))
    if unusable.any():
        raise ValueError(f"global_scale must be a positive, normal float32 to quantize with, got {values[unusable][0]}")
