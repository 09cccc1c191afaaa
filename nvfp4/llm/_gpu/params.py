"""The structs of ptx/decoder/params.cuh and ptx/decoder/resident/table.cuh, field for field."""

from ctypes import Structure, Union, c_float, c_int32, c_uint32, c_uint64
from typing import Any

from ..._runtime.params import GlobalScale, Matrix, Strided

CHUNK_TOKENS = 512
_POINTER = c_uint64


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class State(Structure):
    _fields_ = _fields(
        (c_int32, "position top_k"), (c_float, "temperature top_p"), (c_uint64, "seed"), (c_int32 * CHUNK_TOKENS, "ids")
    )


class Embed(Structure):
    _fields_ = _fields(
        (_POINTER, "state"), (Matrix, "table"), (c_float, "global_scale"), (_POINTER, "out"), (c_int32, "type pitch")
    )


class Norm(Structure):
    _fields_ = _fields((_POINTER, "x gain out"), (c_int32, "width pitch"), (c_float, "epsilon"))


class Gate(Structure):
    _fields_ = _fields((_POINTER, "gate up out"), (c_int32, "count"))


class Route(Structure):
    _fields_ = _fields((_POINTER, "scores ids shares"), (c_int32, "experts scores_pitch slots slots_pitch normalize"))


class Dense(Structure):
    _fields_ = _fields(
        (Strided, "w x out experts shares"), (_POINTER, "bias"), (c_int32, "rows pitch tokens summed_slots adds")
    )


class Attend(Structure):
    _fields_ = _fields(
        (_POINTER, "state qkv keys values out query_gain key_gain turns queries parts arrivals"),
        (c_int32, "heads kv_heads head_size capacity window tokens most_splits unsplit_keys"),
        (c_float, "epsilon rope_gain"),
    )


class Choice(Structure):
    _fields_ = _fields((c_int32, "id"), (c_float, "logprob"))


class Sample(Structure):
    _fields_ = _fields((_POINTER, "state logits choices"), (c_int32, "vocabulary"))


KINDS = ("plain", "gated", "residual")
WORKS = ("product", "scores", "route", "attend")


class Layer(Structure):
    _fields_ = _fields(
        (_POINTER, "x x_squares out out_squares bias gain dense"),
        (GlobalScale * 2, "scale"),
        (c_int32, "kind dense_type maps"),
        (c_int32 * 2, "matrices"),
        (c_int32, "rows columns has_experts bands bands_each terms tiles boxes"),
        (c_float, "epsilon"),
    )


class Task(Union):
    _fields_ = _fields((Layer, "layer"), (Route, "route"), (Attend, "attend"))


class Phase(Structure):
    _fields_ = _fields((Task, "task"), (c_int32, "work"))


class Resident(Structure):
    _fields_ = _fields(
        (_POINTER, "table state residual failure clocks"),
        (c_int32, "phases slots"),
        (c_int32 * 2, "in_flight"),
        (c_uint32, "patience"),
    )
