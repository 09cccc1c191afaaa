"""Made by `make mirrors` from ptx/decoder/resident/table.cuh, where the comments are."""

import ctypes

from ..._runtime.params import GlobalScale
from .params import AttentionParams, DeltaNetParams, RouterParams

WARPS = 16
THREADS = 32 * WARPS
BOX_TILES = 4
GROUPS = WARPS // BOX_TILES
BAND_ROWS = 16
MOST_CHOSEN = 16
MOST_EXPERTS = 1023
MOST_SHAPES = 14
MOST_SLOTS = 6
TILE_ROW_BYTES = 128
TILE_BYTES = BAND_ROWS * TILE_ROW_BYTES
SCALES_OFFSET = BOX_TILES * TILE_BYTES
SLOT_BYTES = SCALES_OFFSET * 9 // 8
STATIC_BYTES = 5 * 1024
CODING_NUMBERS = {"nvfp4": 0, "fp8": 1, "bfloat16": 2}
KIND_NUMBERS = {"plain": 0, "gated": 1, "residual": 2}
WORK_NUMBERS = {"product": 0, "attend": 1, "recur": 2}


class Layer(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("x_squares", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("out_squares", ctypes.c_uint64),
        ("gates", ctypes.c_uint64),
        ("shared_gate", ctypes.c_uint64),
        ("bias", ctypes.c_uint64),
        ("gain", ctypes.c_uint64),
        ("scale", GlobalScale * 2),
        ("down_scale", GlobalScale),
        ("router", RouterParams),
        ("kind", ctypes.c_int32),
        ("coding", ctypes.c_int32),
        ("maps", ctypes.c_int32),
        ("matrices", ctypes.c_int32 * 2),
        ("rows", ctypes.c_int32),
        ("columns", ctypes.c_int32),
        ("sides", ctypes.c_int32),
        ("has_experts", ctypes.c_int32),
        ("bands", ctypes.c_int32),
        ("boxes", ctypes.c_int32),
        ("first_block", ctypes.c_int32),
        ("bands_each", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
    )


class Task(ctypes.Union):
    __slots__ = ()
    _fields_ = (
        ("layer", Layer),
        ("attend", AttentionParams),
        ("recur", DeltaNetParams),
    )


class Phase(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("task", Task),
        ("work", ctypes.c_int32),
        ("number", ctypes.c_int32),
    )


class ResidentParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("table", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
        ("page_table", ctypes.c_uint64),
        ("residual", ctypes.c_uint64),
        ("failure", ctypes.c_uint64),
        ("clocks", ctypes.c_uint64),
        ("phases", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
        ("residual_pitch", ctypes.c_int32),
        ("handoff_pitch", ctypes.c_int32),
        ("splits", ctypes.c_int32),
        ("slots", ctypes.c_int32),
        ("in_flight", ctypes.c_int32 * 2),
        ("patience", ctypes.c_uint32),
    )
