"""Made by `make mirrors` from ptx/decoder/resident/table.cuh, where the comments are."""

import ctypes

from .params import AttentionParams, DeltaNetParams, RouterParams

WARPS = 16
THREADS = 32 * WARPS
BOX_TILES = 4
GROUPS = WARPS // BOX_TILES
BOX_ROWS = 16
MOST_CHOSEN = 16
MOST_EXPERTS = 1023
MOST_SHAPES = 14
MOST_SLOTS = 6
TILE_ROW_BYTES = 128
TILE_BYTES = BOX_ROWS * TILE_ROW_BYTES
SCALES_OFFSET = BOX_TILES * TILE_BYTES
SLOT_BYTES = SCALES_OFFSET * 9 // 8
STATIC_BYTES = 5 * 1024
CODING_NUMBERS = {"nvfp4": 0, "fp8": 1, "bfloat16": 2}
KIND_NUMBERS = {"plain": 0, "gated": 1, "residual": 2}
WORK_NUMBERS = {"product": 0, "attention": 1, "delta_net": 2}


class Divisor(ctypes.Structure):
    __slots__ = ()
    _fields_ = (("inverse", ctypes.c_uint32),)


class Term(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("values", ctypes.c_uint64),
        ("expert_step", ctypes.c_int32),
        ("row_step", ctypes.c_int32),
    )


class ProductParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("x_squares", ctypes.c_uint64),
        ("x_is_float16", ctypes.c_int32),
        ("out_is_float16", ctypes.c_int32),
        ("first_block", ctypes.c_int32),
        ("block_step", ctypes.c_int32),
        ("band_step", ctypes.c_int32),
        ("most_bands", ctypes.c_int32),
        ("bands", ctypes.c_int32),
        ("boxes", ctypes.c_int32),
        ("has_slots", ctypes.c_int32),
        ("is_summed", ctypes.c_int32),
        ("by_band_step", Divisor),
        ("by_bands", Divisor),
        ("by_boxes", Divisor),
        ("sides", ctypes.c_int32),
        ("rows", ctypes.c_int32),
        ("columns", ctypes.c_int32),
        ("coding", ctypes.c_int32),
        ("has_row_scales", ctypes.c_int32),
        ("scales", Term * 2),
        ("gain", Term),
        ("bias", Term),
        ("out", ctypes.c_uint64),
        ("out_squares", ctypes.c_uint64),
        ("gates", ctypes.c_uint64),
        ("shared_gate", ctypes.c_uint64),
        ("kind", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
        ("waits_long", ctypes.c_int32),
        ("maps", ctypes.c_int32),
        ("matrices", ctypes.c_int32 * 2),
        ("router", RouterParams),
    )


class Task(ctypes.Union):
    __slots__ = ()
    _fields_ = (
        ("product", ProductParams),
        ("attention", AttentionParams),
        ("delta_net", DeltaNetParams),
    )


class PhaseEntry(ctypes.Structure):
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
        ("unsplit_keys", ctypes.c_int32),
        ("slots", ctypes.c_int32),
        ("in_flight", ctypes.c_int32 * 2),
        ("patience", ctypes.c_uint32),
    )
