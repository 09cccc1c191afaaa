"""The structs of ptx/core/params.cuh, field for field."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint32, c_uint64

TYPE_NUMBERS = {name: at for at, name in enumerate(("float16", "bfloat16", "float32", "int32", "int64"))}
COPY_AXES = 8


class Batch(Structure):
    _fields_ = (("outer", c_uint32), ("inner", c_uint32))


class Strided(Structure):
    _fields_ = (("data", c_uint64), ("outer", c_int64), ("inner", c_int64), ("step", c_int64))


class Matrix(Structure):
    _fields_ = (("codes", Strided), ("scales", Strided), ("tile_step", c_int64))


class GlobalScale(Structure):
    _fields_ = (("rows", Strided), ("number", c_float))


class Gemv(Structure):
    __slots__ = ()  # so that setting a field that does not exist is an error
    _fields_ = (
        ("rows", c_int32),
        ("columns", c_int32),
        ("cta_rows", c_int32),
        ("gated", c_int32),
        ("origin", Batch),
        ("expert_count", c_int32),
        ("has_epilogue_arrays", c_int32),
        ("wide_codes", c_int32),
        ("group_rows", c_int32),
        ("group_rows_log2", c_int32),
        ("wide_x", c_int32),
        ("prefetch", c_int32),
        ("bands", c_int32),
        ("teams", c_int32),
        ("x_warps", c_int32),
        ("stages", c_int32),
        ("in_flight", c_int32),
        ("x_lead", c_int32),
        ("splits", c_int32),
        ("written_at_once", c_int32),
        ("split_tiles", c_int32),
        ("longer_splits", c_int32),
        ("vectors", c_int32),
        ("sizes", Batch),
        ("window", c_int32),
        ("tables_offset", c_int32),
        ("wide_scales", c_int32),
        ("wide_results", c_int32),
        ("team_warps", c_int32),
        ("row_stages", c_int32),
        ("parts", c_int32),
        ("w", Matrix * 2),
        ("x", Matrix),
        ("x_row", Batch),
        ("out_type", c_int32),
        ("bias_type", c_int32),
        ("experts_type", c_int32),
        ("expert_weights_type", c_int32),
        ("residual_type", c_int32),
        ("out", Strided),
        ("residual", Strided),
        ("w_scale", GlobalScale * 2),
        ("x_scale", GlobalScale),
        ("bias", Strided),
        ("experts", Strided),
        ("expert_weights", Strided),
    )

    def matrix(self, operand: str) -> tuple[Matrix, GlobalScale] | None:
        """The fields of an operand that may be a tensor. Any other has a `Strided` of its own name."""
        if operand in ("w", "up"):
            return self.w[operand == "up"], self.w_scale[operand == "up"]
        return (self.x, self.x_scale) if operand == "x" else None


class Convert(Structure):
    _fields_ = (
        ("rows", c_int32),
        ("blocks", c_int32),
        ("batches", Batch),
        ("dense_type", c_int32),
        ("dense_column_step", c_int64),
        ("dense", Strided),
        ("packed", Matrix),
        ("scale", GlobalScale),
    )


class Copy(Structure):
    _fields_ = (
        ("target", c_uint64),
        ("source", c_uint64),
        ("count", c_int64),
        ("piece_bytes", c_int32),
        ("axes", c_int32),
        ("shape", c_int64 * COPY_AXES),
        ("target_strides", c_int64 * COPY_AXES),
        ("source_strides", c_int64 * COPY_AXES),
    )
