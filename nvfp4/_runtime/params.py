"""Made by `make mirrors` from ptx/wrappers/types.cuh and ptx/core/params.cuh, where the comments are."""

import ctypes

BLOCK_COLUMNS = 16
BLOCK_BYTES = 8
TYPE_NUMBERS = {"float16": 0, "bfloat16": 1, "float32": 2, "int32": 3, "int64": 4}


class BatchIndex(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("outer", ctypes.c_uint32),
        ("inner", ctypes.c_uint32),
    )


class Strided(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("outer", ctypes.c_int64),
        ("inner", ctypes.c_int64),
        ("step", ctypes.c_int64),
    )


class Matrix(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("codes", Strided),
        ("scales", Strided),
        ("tile_step", ctypes.c_int64),
    )


class GlobalScale(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("rows", Strided),
        ("number", ctypes.c_float),
    )


ACTIVATION_NUMBERS = {"none": 0, "silu": 1, "gelu_tanh": 2, "relu2": 3}


class Gemv(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("rows", ctypes.c_int32),
        ("columns", ctypes.c_int32),
        ("cta_rows", ctypes.c_int32),
        ("gated", ctypes.c_int32),
        ("origin", BatchIndex),
        ("expert_count", ctypes.c_int32),
        ("has_epilogue_arrays", ctypes.c_int32),
        ("wide_codes", ctypes.c_int32),
        ("group_rows", ctypes.c_int32),
        ("group_rows_log2", ctypes.c_int32),
        ("wide_x", ctypes.c_int32),
        ("prefetch", ctypes.c_int32),
        ("bands", ctypes.c_int32),
        ("teams", ctypes.c_int32),
        ("x_warps", ctypes.c_int32),
        ("stages", ctypes.c_int32),
        ("in_flight", ctypes.c_int32),
        ("x_lead", ctypes.c_int32),
        ("splits", ctypes.c_int32),
        ("written_at_once", ctypes.c_int32),
        ("split_tiles", ctypes.c_int32),
        ("longer_splits", ctypes.c_int32),
        ("vectors", ctypes.c_int32),
        ("sizes", BatchIndex),
        ("window", ctypes.c_int32),
        ("tables_offset", ctypes.c_int32),
        ("wide_scales", ctypes.c_int32),
        ("wide_results", ctypes.c_int32),
        ("team_warps", ctypes.c_int32),
        ("row_stages", ctypes.c_int32),
        ("parts", ctypes.c_int32),
        ("w", Matrix * 2),
        ("x", Matrix),
        ("x_row", BatchIndex),
        ("activation", ctypes.c_int32),
        ("out_type", ctypes.c_int32),
        ("bias_type", ctypes.c_int32),
        ("experts_type", ctypes.c_int32),
        ("expert_weights_type", ctypes.c_int32),
        ("residual_type", ctypes.c_int32),
        ("out", Strided),
        ("residual", Strided),
        ("w_scale", GlobalScale * 2),
        ("x_scale", GlobalScale),
        ("bias", Strided),
        ("experts", Strided),
        ("expert_weights", Strided),
    )


GEMM_ROWS = 128
GEMM_COLUMNS = 128
GEMM_MOST_VECTORS = 160
GEMM_WARPS = 12
GEMM_MOST_STAGES = 8
GEMM_SORT_WARPS = 32
GEMM_TABLES_BYTES = 16 * GEMM_MOST_STAGES + 32 + 2 * (16 + 8 * GEMM_ROWS + 20 * GEMM_MOST_VECTORS)


class Seat(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("place", BatchIndex),
        ("unit", ctypes.c_float),
    )


class GemmPass(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("matrix", ctypes.c_int32),
        ("first_seat", ctypes.c_uint32),
        ("vectors", ctypes.c_uint32),
    )


class Gemm(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("seats", ctypes.c_uint64),
        ("seat_of", ctypes.c_uint64),
        ("passes", ctypes.c_uint64),
        ("pass_count", ctypes.c_uint64),
        ("outer_seats", ctypes.c_int32),
        ("groups", ctypes.c_int32),
        ("k_stages", ctypes.c_int32),
        ("terms", ctypes.c_int32),
        ("has_maps", ctypes.c_int32),
        ("row_tiles", ctypes.c_int32),
    )


class Convert(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("rows", ctypes.c_int32),
        ("blocks", ctypes.c_int32),
        ("batches", BatchIndex),
        ("dense_type", ctypes.c_int32),
        ("dense_column_step", ctypes.c_int64),
        ("dense", Strided),
        ("packed", Matrix),
        ("scale", GlobalScale),
        ("moments", ctypes.c_uint64),
    )


COPY_AXES = 8


class Copy(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("target", ctypes.c_uint64),
        ("source", ctypes.c_uint64),
        ("count", ctypes.c_int64),
        ("piece_bytes", ctypes.c_int32),
        ("axes", ctypes.c_int32),
        ("shape", ctypes.c_int64 * COPY_AXES),
        ("target_strides", ctypes.c_int64 * COPY_AXES),
        ("source_strides", ctypes.c_int64 * COPY_AXES),
    )
