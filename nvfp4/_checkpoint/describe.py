"""Works out from the headers how a layer's tensors fit together, or why they cannot be used."""

import re
from dataclasses import dataclass
from typing import Literal

from .._core.blocked import tiles_shape
from .._core.formats import BLOCK_BYTES, BLOCK_COLUMNS, Shape
from .headers import FLOAT_DTYPES, WIDE_FLOATS
from .identify import COMFY_MARKER, require_parts
from .names import Parts
from .producers import MODELOPT, STATE_DICT, Producer, Unusable
from .shard import StoredTensor

# These parts describe the KV cache, activations or calibration, and do not affect the layer's product.
HARMLESS = re.compile(
    r"[qkv]_(scale|bias|zero_point)|(input|output)_(global_)?(scale(_2)?|zero_point)|activation_scale|weight_shape"
    r"|.*_quantizer\._\w*amax"
)
_KINDS = {"F16": "16-bit (F16)", "BF16": "16-bit (BF16)"}
_MXFP4 = "it is MXFP4 (blocks of 32 with power-of-two scales), not NVFP4"

Arrangement = Literal["rows", "blocked", "transposed", "unknown"]


@dataclass(frozen=True)
class StoredLayer:
    name: str
    producer: Producer
    shape: Shape  # This is [M, K] or [E, M, K], counted in values rather than bytes.
    arrangement: Arrangement
    codes: StoredTensor
    scales: StoredTensor | None  # In GGUF this is the same tensor as `codes`, which holds both. FP8 has None.
    global_scale: StoredTensor | None
    input_scale: StoredTensor | None
    bias: StoredTensor | None
    # In FP8, a block of this many stored rows and columns shares one value of `global_scale`.
    span: Shape | None = None


def own_parts(producer: Producer, parts: Parts) -> list[StoredTensor]:
    """Returns the tensors that belong to the layer itself, and have no meaning without it."""
    return [tensor for part, tensor in parts.items() if part in (*producer.parts, COMFY_MARKER, "weight_shape")]


def describe(name: str, producer: Producer, parts: Parts) -> StoredLayer:
    _require_nvfp4_dtypes(producer, parts)
    if _extras(producer, parts) and producer.scales and not parts.keys() & {producer.scales, producer.global_scale}:
        raise Unusable(f"it is not NVFP4: it has {', '.join(sorted(parts))}")

    require_parts(producer, parts, [producer.codes, producer.scales])
    codes, scales = parts[producer.codes], parts[producer.scales or producer.codes]
    shape, arrangement = _find_arrangement(producer, codes, scales)
    if producer.needs_global_scale:
        require_parts(producer, parts, [producer.global_scale])
    refuse_extras(producer, parts)

    global_scale, input_scale, bias = (parts.get(part) for part in producer.parts[2:])
    if global_scale:
        _check_global_scale(producer, shape, global_scale)
    check_bias(shape, bias)
    return StoredLayer(
        name, producer, shape, arrangement, codes, scales, global_scale, usable_input_scale(input_scale), bias
    )


def _extras(producer: Producer, parts: Parts) -> list[str]:
    known = (*producer.parts, COMFY_MARKER)
    return [part for part in sorted(parts) if part not in known and not HARMLESS.fullmatch(part)]


def refuse_extras(producer: Producer, parts: Parts) -> None:
    if extras := _extras(producer, parts):
        need = "a low-rank branch" if any("lora" in part.lower() for part in extras) else "a further step"
        raise Unusable(f"it needs {need} that is not applied ({', '.join(extras)})")


def usable_input_scale(scale: StoredTensor | None) -> StoredTensor | None:
    """Returns the input scale if it is a single float, and otherwise None.

    No product needs it, so any other is dropped. Experts share their input, so a scale for each expert has no use.
    """
    return scale if scale and scale.size == 1 and scale.dtype in WIDE_FLOATS else None


def _require_nvfp4_dtypes(producer: Producer, parts: Parts) -> None:
    if "blocks" in parts:
        raise Unusable(_MXFP4)
    codes = parts.get(producer.codes) or parts.get("weight")
    scales = parts.get(producer.scales)
    if codes and codes.dtype != producer.code_dtype:
        if codes.is_fp8:
            kind = "in a layout" if codes.dtype == "F8_E4M3" else f"of a kind, {codes.dtype},"
            raise Unusable(f"its weights are FP8 {kind} that is not read")
        raise Unusable(f"its weights are {_KINDS.get(codes.dtype, codes.dtype)}, not NVFP4")
    if codes and scales and scales.dtype in ("U8", "F8_E8M0") and codes.size * producer.codes_each == 32 * scales.size:
        raise Unusable(_MXFP4)
    if scales and scales.dtype not in producer.scale_dtypes:
        raise Unusable(f"its scales are {scales.dtype}, not {producer.name}'s {producer.scale_dtypes[0]}")


def _find_arrangement(producer: Producer, codes: StoredTensor, scales: StoredTensor) -> tuple[Shape, Arrangement]:
    if len(codes.shape) not in (2, 3) or not codes.size:
        raise Unusable(f"its codes have shape {codes.shape}, which is neither a matrix nor a stack of them")
    *experts, rows, elements = codes.shape
    shape = *experts, rows, elements * producer.codes_each
    blocks = shape[-1] / BLOCK_COLUMNS

    if producer.blocked_width:
        if producer.has_blocked_shape(codes.shape, scales.shape):
            return shape, "blocked"
    elif scales is codes or scales.shape == (*experts, rows, blocks):
        return shape, "rows"
    elif producer is STATE_DICT and not experts and blocks.is_integer() and scales.shape == tiles_shape(*shape):
        return shape, "blocked"
    elif producer is MODELOPT and experts and scales.shape == (*experts, rows / BLOCK_BYTES, elements):
        return (*experts, elements, 2 * rows), "transposed"
    elif scales.shape[:-1] == shape[:-1] and 0 < scales.shape[-1] < blocks:
        raise Unusable(f"its group size is {shape[-1] / scales.shape[-1]:g}, not NVFP4's 16")
    wanted = "the blocked layout" if producer.blocked_width else "one unpadded scale for each 16 values"
    raise Unusable(f"its scales have shape {scales.shape}, which is not {wanted} of weights of shape {shape}")


def _require_dtype(tensor: StoredTensor, dtypes: tuple[str, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise Unusable(f"{tensor.name} is {tensor.dtype}, not {' or '.join(dtypes)}")


def _check_global_scale(producer: Producer, shape: Shape, scale: StoredTensor) -> None:
    _require_dtype(scale, WIDE_FLOATS)
    for_each_expert = [(shape[0], *[1] * axes) for axes in range(3)] if len(shape) == 3 else []
    for_each_row = [shape[:1]] if producer is STATE_DICT else []
    if scale.size != 1 and scale.shape not in for_each_expert + for_each_row:
        raise Unusable(f"its global scale has shape {scale.shape}, which does not say what rows each is for")


def check_bias(shape: Shape, bias: StoredTensor | None) -> None:
    if bias:
        _require_dtype(bias, tuple(FLOAT_DTYPES))
        if bias.shape != shape[:-1]:
            raise Unusable(f"its bias must have shape {shape[:-1]}, got {bias.shape}")
