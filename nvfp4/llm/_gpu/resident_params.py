"""Made by `make mirrors` from ptx/decoder/resident/table.cuh, where the comments are."""

import ctypes

from ..._runtime.params import GlobalScale
from .params import AttentionParams, RouterParams

WARPS = 16
THREADS = 32 * WARPS
BOX_TILES = 4
GROUPS = WARPS // BOX_TILES
BAND_ROWS = 16
MOST_CHOSEN = 32
MOST_SHAPES = 8
MOST_SLOTS = 6
TILE_BYTES = BAND_ROWS * 128
SCALES_OFFSET = BOX_TILES * TILE_BYTES
SLOT_BYTES = SCALES_OFFSET * 9 // 8
KIND_NUMBERS = {"plain": 0, "gated": 1, "residual": 2}
WORK_NUMBERS = {"product": 0, "scores": 1, "route": 2, "attend": 3}


class Layer(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("x_squares", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("out_squares", ctypes.c_uint64),
        ("bias", ctypes.c_uint64),
        ("gain", ctypes.c_uint64),
        ("dense", ctypes.c_uint64),
        ("scale", GlobalScale * 2),
        ("kind", ctypes.c_int32),
        ("dense_type", ctypes.c_int32),
        ("maps", ctypes.c_int32),
        ("matrices", ctypes.c_int32 * 2),
        ("rows", ctypes.c_int32),
        ("columns", ctypes.c_int32),
        ("has_experts", ctypes.c_int32),
        ("bands", ctypes.c_int32),
        ("bands_each", ctypes.c_int32),
        ("terms", ctypes.c_int32),
        ("tiles", ctypes.c_int32),
        ("boxes", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
    )


class Task(ctypes.Union):
    __slots__ = ()
    _fields_ = (
        ("layer", Layer),
        ("route", RouterParams),
        ("attend", AttentionParams),
    )


class Phase(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("task", Task),
        ("work", ctypes.c_int32),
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
        ("slots", ctypes.c_int32),
        ("in_flight", ctypes.c_int32 * 2),
        ("patience", ctypes.c_uint32),
    )
