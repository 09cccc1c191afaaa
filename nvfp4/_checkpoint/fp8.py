"""Works out, from the headers and configs, which of an FP8 layer's weights each of its scales covers."""

from collections.abc import Iterable, Mapping

from .._core.formats import BLOCK_COLUMNS, Shape
from .._core.sizes import ceil_div
from .describe import Arrangement, StoredLayer, check_bias, refuse_extras, usable_input_scale
from .headers import WIDE_FLOATS
from .names import Parts, is_transposed_stack
from .producers import MODELOPT, STATE_DICT_FP8, Producer, Unusable
from .records import Record
from .shard import StoredTensor

_MODELOPT_BLOCK = 128, 128  # ModelOpt's FP8_PB_WO implies this block size, but its config does not state it.


def block_sizes(records: Iterable[Record]) -> set[Shape]:
    """Returns every size of scale block that the configs give, as (rows, columns)."""
    return {
        tuple(value)
        for record in records
        for key, value in record.at_any_depth
        if key in ("weight_block_size", "block_structure") and isinstance(value, list) and len(value) == 2
        if all(isinstance(size, int) and size > 0 for size in value)
    }


def describe_fp8(
    name: str, producer: Producer, parts: Parts, blocks: set[Shape], tensors: Mapping[str, StoredTensor]
) -> StoredLayer:
    codes, scale = parts[producer.codes], parts.get(producer.global_scale)
    if scale is None:
        raise Unusable(f"its weights are FP8 with no scale of a known name; it has {', '.join(sorted(parts))}")
    if scale.dtype in ("U8", "F8_E8M0") and codes.size == 32 * scale.size:
        raise Unusable("it is MXFP8 (blocks of 32 with power-of-two scales), which is not read")
    if scale.dtype not in WIDE_FLOATS:
        raise Unusable(f"its FP8 weights have scales in {scale.dtype}, not {' or '.join(WIDE_FLOATS)}")
    if len(codes.shape) not in (2, 3) or not codes.size:
        raise Unusable(f"its FP8 weights have shape {codes.shape}, which is neither a matrix nor a stack of them")
    refuse_extras(producer, parts)

    arrangement = _find_arrangement(producer, codes, scale, tensors)
    *experts, rows, columns = codes.shape
    shape = (*experts, columns, rows) if arrangement == "transposed" else codes.shape
    # A state dict of nvfp4.torch may have one scale for each row, which all experts of a stack share.
    is_broadcast = producer is STATE_DICT_FP8 and scale.shape in ((rows,), (1, rows))
    span = (1, columns) if is_broadcast else _find_span(codes.shape, scale.shape, arrangement, blocks)
    if arrangement != "unknown":
        check_bias(shape, parts.get("bias"))
    input_scale = usable_input_scale(parts.get(producer.input_scale))
    return StoredLayer(name, producer, shape, arrangement, codes, None, scale, input_scale, parts.get("bias"), span)


def reason_to_widen(layer: StoredLayer) -> str | None:
    """Returns why an FP8 layer cannot be an `FP8Tensor` and must be dequantised, or None for any other layer."""
    if layer.span is None:
        return None
    if layer.arrangement == "unknown":
        return "it is a stack of FP8 weights, and nothing shows whether it is stored transposed"
    if has_block_scales(layer):
        return "its FP8 weights have a scale for each block"
    if layer.shape[-1] % BLOCK_COLUMNS:
        return f"its FP8 weights have K = {layer.shape[-1]}, which is not a multiple of {BLOCK_COLUMNS}"
    return None


def has_block_scales(layer: StoredLayer) -> bool:
    """Returns whether an FP8 layer's scales are neither one for each matrix nor one for each row."""
    assert layer.span
    rows, columns = layer.span[::-1] if layer.arrangement == "transposed" else layer.span
    return columns < layer.shape[-1] or 1 < rows < layer.shape[-2]


def _find_arrangement(
    producer: Producer, codes: StoredTensor, scale: StoredTensor, tensors: Mapping[str, StoredTensor]
) -> Arrangement:
    """Returns whether FP8 codes are stored in rows or transposed, or "unknown".

    A module's weight is always in rows. A stack that is a bare parameter can be either, so all the evidence must agree.
    """
    if len(codes.shape) == 2 or codes.name.rpartition(".")[2] == producer.codes:
        return "rows"
    experts, rows, columns = codes.shape
    by_row: dict[Shape, bool] = {(experts, rows, 1): False, (experts, 1, columns): True}
    signs = {
        is_transposed_stack(codes, tensors),
        by_row.get(scale.shape) if scale.size > experts else None,
        True if producer.name == MODELOPT.name else None,
    } - {None}
    if len(signs) != 1:
        return "unknown"
    return "transposed" if signs.pop() else "rows"


def _find_span(codes: Shape, scale: Shape, arrangement: Arrangement, blocks: set[Shape]) -> Shape:
    """Returns how many stored rows and columns share a scale.

    A block size must come from the configs. Shapes alone cannot give it, since the last block of an axis may be short.
    """
    *experts, rows, columns = codes
    if set(scale) <= {1} or scale in [(*experts, *[1] * axes) for axes in range(3)]:
        return rows, columns
    if scale == (*experts, rows, 1) or (arrangement == "rows" and scale == (*experts, rows)):
        return 1, columns
    if arrangement == "transposed" and scale in ((*experts, 1, columns), (*experts, columns)):
        return rows, 1

    grid = scale
    if not experts and len(scale) == 4 and scale[1::2] == (1, 1):
        grid, blocks = scale[::2], blocks or {_MODELOPT_BLOCK}
    spans = {
        (min(height, rows), min(width, columns))
        for height, width in blocks
        if grid == (*experts, ceil_div(rows, height), ceil_div(columns, width))
    }
    if len(spans) != 1:
        raise Unusable(
            f"its FP8 weights of shape {codes} have scales of shape {scale}, which is neither one scale nor one for "
            f"each row, and fits {'more than one' if spans else 'no'} block size in the configs"
        )
    return spans.pop()
