"""Lists how each producer stores a layer. A new one needs an entry here, and a way to recognise it in identify.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._core.blocked import tiles_shape
from .._core.formats import BLOCK_BYTES, BLOCK_COLUMNS, FP8, NVFP4, UINT8, Format, NDArray, Shape


@dataclass(frozen=True)
class Producer:
    name: str
    # These are the producer's names for a layer's parts. A name is empty if it never stores that part.
    codes: str
    scales: str
    global_scale: str
    input_scale: str
    needs_global_scale: bool = True
    divides: bool = False  # If set, values are divided by the global scale and the input scale, not multiplied.
    code_dtype: str = "U8"
    codes_each: int = 2  # This is the number of codes in one element of `code_dtype`.
    scale_dtypes: tuple[str, ...] = ("F8_E4M3",)
    # For blocked scales, this is the length of their last axis for each column of tiles. It is 0 for plain scales.
    blocked_width: int = 0
    # This converts stored codes to our layout, and also returns the scales if they are stored among the codes.
    unpack: Callable[[NDArray], tuple[NDArray, NDArray | None]] | None = None
    format: Format = NVFP4

    @property
    def parts(self) -> tuple[str, ...]:
        return self.codes, self.scales, self.global_scale, self.input_scale, "bias"

    def has_blocked_shape(self, codes: Shape, scales: Shape) -> bool:
        """Returns whether `scales` is a possible shape of its blocked scales. A stack is blocked as one tall matrix."""
        if len(codes) < 2 or not scales or (columns := codes[-1] * self.codes_each) % BLOCK_COLUMNS:
            return False
        tiles = tiles_shape(math.prod(codes[:-1]), columns)
        return math.prod(scales) == math.prod(tiles) and scales[-1] == self.blocked_width * tiles[1]


@dataclass(frozen=True)
class Scheme:
    """Describes how a layer is quantised, as far as a config records it."""

    format: Format
    has_input_scale: bool
    by_row: bool = False  # This is set for FP8 with a scale for each row.

    def __str__(self) -> str:
        if self.format is NVFP4:
            return "NVFP4"
        scales = "a scale for each row" if self.by_row else "one scale"
        return f"FP8 with {scales} and {'an' if self.has_input_scale else 'no'} input scale"


class Unusable(Exception):
    """Says why a layer must be skipped."""


def _swap_nibbles(codes: NDArray) -> tuple[NDArray, None]:
    swapped = codes << 4
    swapped |= codes >> 4
    return swapped, None


def _split_records(rows: NDArray) -> tuple[NDArray, NDArray]:
    """Splits GGUF's records into our codes and scales.

    A record has 36 bytes for 64 columns: four scales, then four blocks in which byte j has columns j and j + 8.
    """
    records = rows.reshape(*rows.shape[:-1], -1, 36)
    stored = records[..., 4:].reshape(*records.shape[:-1], 4, BLOCK_BYTES)
    even, odd = stored[..., ::2], stored[..., 1::2]
    codes = np.empty(stored.shape, UINT8)
    codes[..., :4], codes[..., 4:] = even & 0x0F | odd << 4, even >> 4 | odd & 0xF0
    return codes.reshape(*rows.shape[:-1], -1), _GGUF_SCALES[records[..., :4]].reshape(*rows.shape[:-1], -1)


# This maps GGUF's scales to e4m3. They have no sign, and 0x7F means zero. 0xFF means 480, which e4m3 lacks, so it stays
# NaN and is refused.
_GGUF_SCALES = np.array([*range(0x7F), 0, *range(0x7F), 0xFF], UINT8)

MODELOPT = Producer("ModelOpt", "weight", "weight_scale", "weight_scale_2", "input_scale")
BLOCKED_MODELOPT = replace(MODELOPT, name="ModelOpt-blocked", blocked_width=4)
QUARK = replace(MODELOPT, name="Quark", input_scale="input_scale_2")
COMFYUI = replace(BLOCKED_MODELOPT, name="ComfyUI", scale_dtypes=("F8_E4M3", "U8"), unpack=_swap_nibbles)
COMPRESSED_TENSORS = Producer(
    "compressed-tensors", "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", divides=True
)
TORCHAO = Producer(
    "torchao",
    codes="_weight_qdata",
    scales="_weight_scale",
    global_scale="_weight_per_tensor_scale",
    input_scale="_weight_act_per_tensor_scale",
    needs_global_scale=False,
)
BLOCKED_TORCHAO = replace(TORCHAO, blocked_width=16)
MLX = Producer(
    "MLX", "weight", "scales", "", "", needs_global_scale=False, code_dtype="U32", codes_each=8, scale_dtypes=("U8",)
)
GGUF = Producer(
    "GGUF",
    "weight",
    "",
    "scale",
    "input_scale",
    needs_global_scale=False,
    code_dtype="NVFP4",
    codes_each=1,
    unpack=_split_records,
)
STATE_DICT = Producer("nvfp4.torch", "codes", "scales", "global_scale", "", scale_dtypes=("U8", "F8_E4M3"))

# Most producers of FP8 use the same names, and only a config tells them apart. Every scale is a multiplier, even one
# whose name ends in "inv".
ANY_FP8 = Producer("unknown producer", "weight", "", "weight_scale", "input_scale", code_dtype="F8_E4M3", format=FP8)
DEEPSEEK_FP8 = replace(ANY_FP8, name="DeepSeek", global_scale="weight_scale_inv")
# transformers uses this name for the scales of a stack of experts.
TRANSFORMERS_FP8 = replace(ANY_FP8, name="transformers", global_scale="scale_inv")
STATE_DICT_FP8 = replace(ANY_FP8, name=STATE_DICT.name, codes="codes", global_scale="global_scale", input_scale="")

# The keys are the values that `producer=` accepts.
PRODUCERS = {
    producer.name.lower(): producer
    for producer in (MODELOPT, BLOCKED_MODELOPT, COMPRESSED_TENSORS, TORCHAO, QUARK, MLX, COMFYUI, GGUF)
}


def producer_named(name: str | None) -> Producer | None:
    if name is None:
        return None
    if str(name).lower() not in PRODUCERS:
        raise ValueError(f"producer must be one of {', '.join(PRODUCERS)}, got {name!r}")
    return PRODUCERS[name.lower()]
