"""Decides from the headers alone how a layer is stored, or why it cannot be used."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from .._core.blocked import (
    SCALE_ROW_STEP,
    tiles_shape,
)
from .._core.formats import BLOCK_BYTES, BLOCK_COLUMNS, Shape
from .folder import parse_json
from .names import Parts
from .shard import FLOAT_DTYPES, StoredTensor


@dataclass(frozen=True)
class Producer:
    """What it calls a layer's parts."""

    name: str
    codes: str
    scales: str
    global_scale: str
    input_scale: str
    divides: bool = False  # by both global scales

    @property
    def parts(self) -> tuple[str, ...]:
        return self.codes, self.scales, self.global_scale, self.input_scale, "bias"


MODELOPT = Producer("ModelOpt", "weight", "weight_scale", "weight_scale_2", "input_scale")
COMPRESSED_TENSORS = Producer(
    "compressed-tensors", "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", divides=True
)
TORCHAO = Producer(
    "torchao", "_weight_qdata", "_weight_scale", "_weight_per_tensor_scale", "_weight_act_per_tensor_scale"
)

# These describe the KV cache, other formats' activations or calibration, and leave the product as it is.
_HARMLESS = re.compile(r"[qkv]_(scale|bias|zero_point)|(input|output)_scale|weight_shape|.*_quantizer\._\w*amax")
_KINDS = {"F16": "16-bit (F16)", "BF16": "16-bit (BF16)", "F8_E4M3": "FP8 (F8_E4M3)", "F8_E5M2": "FP8 (F8_E5M2)"}
_MXFP4 = "it is MXFP4 (blocks of 32 with power-of-two scales), not NVFP4"

Arrangement = Literal["rows", "blocked", "transposed"]


@dataclass(frozen=True)
class StoredLayer:
    name: str
    producer: Producer
    shape: Shape  # [M, K] or [E, M, K], in values
    arrangement: Arrangement
    codes: StoredTensor
    scales: StoredTensor
    global_scale: StoredTensor | None
    input_scale: StoredTensor | None
    bias: StoredTensor | None


class Unusable(Exception):
    """The reason to skip a layer. A damaged one raises ValueError instead."""


def describe(name: str, parts: Parts, metadata: dict[str, str]) -> StoredLayer:
    producer = _find_producer(parts)
    _require_nvfp4_dtypes(producer, parts)
    extras = [part for part in sorted(parts) if part not in producer.parts and not _HARMLESS.fullmatch(part)]
    if extras and producer.scales not in parts and producer.global_scale not in parts:
        raise Unusable(f"it is not NVFP4: it has {', '.join(sorted(parts))}")

    _require_parts(name, producer, parts, [producer.codes, producer.scales])
    blocked = producer is TORCHAO and _read_torchao_settings(name, parts, metadata)
    codes, scales = parts[producer.codes], parts[producer.scales]
    shape, arrangement = _find_arrangement(producer, codes, scales, blocked)
    if producer is not TORCHAO:
        _require_parts(name, producer, parts, [producer.global_scale])
    if extras:
        raise Unusable(_explain_extras(extras))

    global_scale, input_scale, bias = (
        parts.get(producer.global_scale),
        parts.get(producer.input_scale),
        parts.get("bias"),
    )
    _check_floats(name, shape, global_scale, input_scale, bias)
    if input_scale and input_scale.size != 1:  # experts share x, so a scale for each has no use
        input_scale = None
    return StoredLayer(name, producer, shape, arrangement, codes, scales, global_scale, input_scale, bias)


def _find_producer(parts: Parts) -> Producer:
    if any(part.startswith("_weight_") for part in parts):
        return TORCHAO
    if COMPRESSED_TENSORS.codes in parts or COMPRESSED_TENSORS.global_scale in parts:
        return COMPRESSED_TENSORS
    return MODELOPT


def _require_nvfp4_dtypes(producer: Producer, parts: Parts) -> None:
    if "blocks" in parts:
        raise Unusable(_MXFP4)
    codes, scales = parts.get(producer.codes) or parts.get("weight"), parts.get(producer.scales)
    if codes and codes.dtype != "U8":
        raise Unusable(f"its weights are {_KINDS.get(codes.dtype, codes.dtype)}, not NVFP4")
    if scales and scales.dtype != "F8_E4M3":
        if codes and scales.dtype in ("U8", "F8_E8M0") and codes.size == 16 * scales.size:
            raise Unusable(_MXFP4)
        raise Unusable(f"its scales are {scales.dtype}, not NVFP4's F8_E4M3")


def _require_parts(name: str, producer: Producer, parts: Parts, needed: list[str]) -> None:
    if missing := [part for part in needed if part not in parts]:
        path = next(iter(parts.values())).shard.path
        raise ValueError(
            f"{producer.name} layer {name} lacks {' and '.join(missing)}; it has only {', '.join(sorted(parts))} "
            f"(in {path})"
        )


def _read_torchao_settings(name: str, parts: Parts, metadata: dict[str, str]) -> bool:
    """Whether the scales are blocked. The header also tells an optional tensor from a lost one."""
    own = parts[TORCHAO.codes].shard.metadata
    texts = [header[key] for header in (own, metadata) for key in (f"{name}.weight", name) if key in header]
    entry = parse_json(texts[0], f"torchao's header entry for layer {name}") if texts else {}
    if entry.get("_type", "NVFP4Tensor") != "NVFP4Tensor":
        raise Unusable(f"it is torchao's {entry['_type']}, not NVFP4")
    settings: Any = entry.get("_data")
    blocked = settings.get("is_swizzled_scales") if isinstance(settings, dict) else None
    if not isinstance(blocked, bool):
        raise Unusable("no header has torchao's is_swizzled_scales for it, so the layout of its scales is unknown")
    if settings.get("block_size", BLOCK_COLUMNS) != BLOCK_COLUMNS:
        raise Unusable(f"its group size is {settings['block_size']}, not NVFP4's 16")

    listed = entry.get("_tensor_data_names")
    needed = [f"_weight_{part}" for part in listed] if isinstance(listed, list) else []
    _require_parts(name, TORCHAO, parts, needed + ["bias"] * (f"{name}.bias" in metadata))
    return blocked


def _find_arrangement(
    producer: Producer, codes: StoredTensor, scales: StoredTensor, blocked: bool
) -> tuple[Shape, Arrangement]:
    if len(codes.shape) not in (2, 3) or not codes.size:
        raise Unusable(f"its codes have shape {codes.shape}, which is neither a matrix nor a stack of them")
    *experts, rows, row_bytes = codes.shape
    shape, blocks = (*experts, rows, 2 * row_bytes), row_bytes / BLOCK_BYTES

    if blocked:
        # A stack is blocked as one tall matrix, and a tile is stored as 32 rows of 16 bytes.
        tiles = tiles_shape(math.prod(shape[:-1]), shape[-1])
        if blocks.is_integer() and scales.size == math.prod(tiles) and scales.shape[-1] == SCALE_ROW_STEP * tiles[1]:
            return shape, "blocked"
    elif scales.shape == (*experts, rows, blocks):
        return shape, "rows"
    elif producer is MODELOPT and experts and scales.shape == (*experts, rows / BLOCK_BYTES, row_bytes):
        return (*experts, row_bytes, 2 * rows), "transposed"
    elif scales.shape[:-1] == shape[:-1] and 0 < scales.shape[-1] < blocks:
        raise Unusable(f"its group size is {shape[-1] / scales.shape[-1]:g}, not NVFP4's 16")
    wanted = "the blocked layout" if blocked else "one unpadded scale for each 16 values"
    raise Unusable(f"its scales have shape {scales.shape}, which is not {wanted} of weights of shape {shape}")


def _explain_extras(extras: list[str]) -> str:
    need = "a low-rank branch" if any("lora" in part.lower() for part in extras) else "a further step"
    return f"it needs {need} that is not applied ({', '.join(extras)})"


def _check_floats(
    name: str,
    shape: Shape,
    global_scale: StoredTensor | None,
    input_scale: StoredTensor | None,
    bias: StoredTensor | None,
) -> None:
    for tensor in filter(None, (global_scale, input_scale, bias)):
        if tensor.dtype not in FLOAT_DTYPES:
            raise Unusable(f"{tensor.name} is {tensor.dtype}, not {' or '.join(FLOAT_DTYPES)}")
    for_each_expert = [(shape[0], *[1] * axes) for axes in range(3)] if len(shape) == 3 else []
    if global_scale and global_scale.size != 1 and global_scale.shape not in for_each_expert:
        raise Unusable(f"its global scale has shape {global_scale.shape}, which does not say what rows each is for")
    if bias and bias.shape != shape[:-1]:
        raise ValueError(f"the bias of layer {name} must have shape {shape[:-1]}, got {bias.shape}")
