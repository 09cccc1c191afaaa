"""Made by `make mirrors` from ptx/decoder/params.cuh, where the comments are."""

import ctypes

from ..._runtime.params import Matrix, Strided

PAGE_TOKENS = 512
MAX_SEQUENCES = 64
MAX_TOP_LOGPROBS = 20
MAX_STOP_IDS = 16
MAX_STEP_SPANS = 4
MAX_STEP_TOKENS = MAX_STEP_SPANS * PAGE_TOKENS + MAX_SEQUENCES
MAX_QUEUED_STEPS = 16
FEW_TOKENS = 8
HISTORY_TOKENS = 32768
LONGEST_MATCH = 8
NOT_NUMBERS = -1
DRAFT_NOT_NUMBERS = -2
DECODE_WARPS = 8
FLASH_WARPS = 4
TALL_FLASH_WARPS = 8
ROPE_WARPS = 4
SAMPLER_WARPS = 32
TILE_HEADS = 8
DENSE_ROWS = 16
DENSE_COLUMNS = 128
ROUTE_BYTES = 16
ROUTE_TERMS_BYTES = 12
MOST_NORMS = 4
CHAIN_WARPS = 24
MIXER_COLUMNS = 128
MIXER_TILE = 128
MIXER_TILE_WARPS = 8
MIXER_SHARED_BYTES = 65536
ROW_PADDING = 32
INDEX_WARPS = 8
SELECT_WARPS = 32
STATE_SIZE = 128
STATE_WARPS = 16
SCAN_WARPS = 4
DELTA_TOKEN_BYTES = 16 * STATE_SIZE + 48
CHUNK_TOKENS = 16
CHUNK_PAIRS = CHUNK_TOKENS * CHUNK_TOKENS
SCAN_STAGES = 4
SOLVE_SHARED_BYTES = SCAN_WARPS * 2 * CHUNK_PAIRS * 4
SCAN_SHARED_BYTES = 4 * SCAN_STAGES * (CHUNK_TOKENS * (2 * STATE_SIZE + 16 * SCAN_WARPS + 2) + 2 * CHUNK_PAIRS)


class BatchToken(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("id", ctypes.c_int32),
        ("position", ctypes.c_int32),
        ("first_page", ctypes.c_int32),
    )


class BatchSegment(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("first_token", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
    )


class Penalty(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("offset", ctypes.c_float),
        ("seen", ctypes.c_int32),
    )


class BatchOutput(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("token", ctypes.c_int32),
        ("given_id", ctypes.c_int32),
        ("top_k", ctypes.c_int32),
        ("temperature", ctypes.c_float),
        ("top_p", ctypes.c_float),
        ("min_p", ctypes.c_float),
        ("repetition_penalty", ctypes.c_float),
        ("presence_penalty", ctypes.c_float),
        ("frequency_penalty", ctypes.c_float),
        ("penalties", ctypes.c_uint64),
        ("mask", ctypes.c_uint64),
        ("seed", ctypes.c_uint64),
        ("top_logprobs", ctypes.c_int32),
        ("stop_ids", ctypes.c_int32 * MAX_STOP_IDS),
    )


class Progress(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("history", ctypes.c_uint64),
        ("end", ctypes.c_int32),
        ("steps", ctypes.c_int32),
        ("kept_from", ctypes.c_int32),
        ("kept", ctypes.c_int32),
        ("has_bad_draft", ctypes.c_int32),
        ("arrivals", ctypes.c_uint32),
        ("chosen", ctypes.c_int32 * FEW_TOKENS),
    )


class StepInputs(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("segment_count", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("segments", BatchSegment * MAX_SEQUENCES),
        ("tokens", BatchToken * MAX_STEP_TOKENS),
        ("outputs", BatchOutput * MAX_SEQUENCES),
        ("progress", Progress * MAX_SEQUENCES),
    )


class EmbedParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("table", Matrix),
        ("global_scale", ctypes.c_float),
        ("out", ctypes.c_uint64),
        ("type", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
    )


class Norm(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("weight", ctypes.c_uint64),
        ("factor", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("out_type", ctypes.c_int32),
        ("adds", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
    )


class NormParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("gathered", ctypes.c_uint64),
        ("pitch", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("norms", Norm * MOST_NORMS),
    )


class StreamsParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("streams", ctypes.c_uint64),
        ("result", ctypes.c_uint64),
        ("shares", ctypes.c_uint64),
        ("count", ctypes.c_int32),
        ("width", ctypes.c_int32),
    )


class MixerParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("sum", StreamsParams),
        ("gathered", ctypes.c_uint64),
        ("gains", ctypes.c_uint64),
        ("down", ctypes.c_uint64),
        ("up", ctypes.c_uint64),
        ("terms", ctypes.c_uint64),
        ("normed", ctypes.c_uint64),
        ("hidden", ctypes.c_uint64),
        ("new_shares", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("out_type", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("down_rows", ctypes.c_int32),
        ("down_row_bytes", ctypes.c_int32),
        ("up_row_bytes", ctypes.c_int32),
        ("terms_pitch", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
    )


class NgramParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("page_table", ctypes.c_uint64),
        ("state_offset", ctypes.c_int64),
        ("streams", ctypes.c_uint64),
        ("keys_and_value", ctypes.c_uint64),
        ("match_gains", ctypes.c_uint64),
        ("norm", ctypes.c_uint64),
        ("convolution", ctypes.c_uint64),
        ("normed", ctypes.c_uint64),
        ("state_page", ctypes.c_int32),
        ("count", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("taps", ctypes.c_int32),
        ("dilation", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
    )


class SoftCapParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("count", ctypes.c_int32),
        ("cap", ctypes.c_float),
    )


class ShiftParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("page_table", ctypes.c_uint64),
        ("state_offset", ctypes.c_int64),
        ("x", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("state_page", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
    )


class ActivateAndMulParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("gate", ctypes.c_uint64),
        ("up", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("activation", ctypes.c_int32),
        ("count", ctypes.c_int32),
    )


class SigmoidGateParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("x", ctypes.c_uint64),
        ("gates", ctypes.c_uint64),
        ("width", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
        ("gates_pitch", ctypes.c_int32),
        ("is_shared", ctypes.c_int32),
    )


class RouterParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("logits", ctypes.c_uint64),
        ("ids", ctypes.c_uint64),
        ("topk_weights", ctypes.c_uint64),
        ("experts", ctypes.c_int32),
        ("logits_pitch", ctypes.c_int32),
        ("slots", ctypes.c_int32),
        ("slots_pitch", ctypes.c_int32),
        ("normalize", ctypes.c_int32),
        ("has_shared", ctypes.c_int32),
    )


class RouteParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("router", RouterParams),
        ("choice_bias", ctypes.c_uint64),
        ("scales", ctypes.c_uint64),
    )


class MomentsParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("x", ctypes.c_uint64),
        ("ids", ctypes.c_uint64),
        ("sums", ctypes.c_uint64),
        ("tokens", ctypes.c_int32),
        ("slots", ctypes.c_int32),
        ("slots_pitch", ctypes.c_int32),
        ("x_slots", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
    )


class DenseParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("w", Strided),
        ("x", Strided),
        ("out", Strided),
        ("experts", Strided),
        ("topk_weights", Strided),
        ("bias", ctypes.c_uint64),
        ("activation", ctypes.c_int32),
        ("out_type", ctypes.c_int32),
        ("rows", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
        ("summed_slots", ctypes.c_int32),
        ("adds", ctypes.c_int32),
    )


class AttentionParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("page_table", ctypes.c_uint64),
        ("cache_offset", ctypes.c_int64),
        ("qkv", ctypes.c_uint64),
        ("gates", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("query_norm", ctypes.c_uint64),
        ("key_norm", ctypes.c_uint64),
        ("key_offset", ctypes.c_uint64),
        ("frequencies", ctypes.c_uint64),
        ("queries", ctypes.c_uint64),
        ("parts", ctypes.c_uint64),
        ("counts", ctypes.c_uint64),
        ("group", ctypes.c_int32),
        ("heads", ctypes.c_int32),
        ("kv_heads", ctypes.c_int32),
        ("head_size", ctypes.c_int32),
        ("qkv_pitch", ctypes.c_int32),
        ("out_pitch", ctypes.c_int32),
        ("window", ctypes.c_int32),
        ("hides_first", ctypes.c_int32),
        ("keys_are_values", ctypes.c_int32),
        ("norms_values", ctypes.c_int32),
        ("most_splits", ctypes.c_int32),
        ("unsplit_keys", ctypes.c_int32),
        ("split_tiles", ctypes.c_int32),
        ("span_tokens", ctypes.c_int32),
        ("first_token", ctypes.c_int32),
        ("dense_positions", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
        ("rope_gain", ctypes.c_float),
        ("score_scale", ctypes.c_float),
    )


class Choice(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("chosen", ctypes.c_uint64),
        ("pitch", ctypes.c_int32),
        ("budget", ctypes.c_int32),
        ("group_positions", ctypes.c_int32),
        ("first_position", ctypes.c_int32),
    )


class SparseParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("attention", AttentionParams),
        ("choice", Choice),
    )


class IndexParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("page_table", ctypes.c_uint64),
        ("cache_offset", ctypes.c_int64),
        ("state_offset", ctypes.c_int64),
        ("qk", ctypes.c_uint64),
        ("query_norm", ctypes.c_uint64),
        ("key_norm", ctypes.c_uint64),
        ("frequencies", ctypes.c_uint64),
        ("queries", ctypes.c_uint64),
        ("scores", ctypes.c_uint64),
        ("choice", Choice),
        ("state_page", ctypes.c_int32),
        ("heads", ctypes.c_int32),
        ("head_size", ctypes.c_int32),
        ("qk_pitch", ctypes.c_int32),
        ("scores_pitch", ctypes.c_int32),
        ("first_token", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
        ("first_segment", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
        ("rope_gain", ctypes.c_float),
    )


class DeltaUpdate(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("key", ctypes.c_float * STATE_SIZE),
        ("deltas", ctypes.c_float * STATE_SIZE),
    )


class PendingUpdates(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("updates", DeltaUpdate * FEW_TOKENS),
        ("decays", ctypes.c_float * FEW_TOKENS),
        ("position", ctypes.c_int32),
        ("padding", ctypes.c_int32 * 23),
    )


class ChunkTerms(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("to_result", ctypes.c_float * CHUNK_PAIRS),
        ("to_update", ctypes.c_float * CHUNK_PAIRS),
        ("decays", ctypes.c_float * CHUNK_TOKENS),
        ("padding", ctypes.c_float * CHUNK_TOKENS),
    )


class DeltaNetParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("page_table", ctypes.c_uint64),
        ("state_offset", ctypes.c_int64),
        ("inputs", ctypes.c_uint64),
        ("convolution", ctypes.c_uint64),
        ("rates", ctypes.c_uint64),
        ("dt_bias", ctypes.c_uint64),
        ("norm", ctypes.c_uint64),
        ("convolution_bias", ctypes.c_uint64),
        ("skips", ctypes.c_uint64),
        ("mixed", ctypes.c_uint64),
        ("gates", ctypes.c_uint64),
        ("chunks", ctypes.c_uint64),
        ("out", ctypes.c_uint64),
        ("state_page", ctypes.c_int32),
        ("key_heads", ctypes.c_int32),
        ("value_heads", ctypes.c_int32),
        ("key_size", ctypes.c_int32),
        ("value_size", ctypes.c_int32),
        ("state_columns", ctypes.c_int32),
        ("taps", ctypes.c_int32),
        ("inputs_pitch", ctypes.c_int32),
        ("convolution_pitch", ctypes.c_int32),
        ("out_pitch", ctypes.c_int32),
        ("has_sigmoid_gate", ctypes.c_int32),
        ("epsilon", ctypes.c_float),
    )


class SampledToken(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("kept", ctypes.c_int32),
        ("id", ctypes.c_int32),
        ("logprob", ctypes.c_float),
        ("top_ids", ctypes.c_int32 * MAX_TOP_LOGPROBS),
        ("top_logprobs", ctypes.c_float * MAX_TOP_LOGPROBS),
    )


class SamplerParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("step", ctypes.c_uint64),
        ("other", ctypes.c_uint64),
        ("logits", ctypes.c_uint64),
        ("penalized", ctypes.c_uint64),
        ("results", ctypes.c_uint64),
        ("vocabulary", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
        ("draft", ctypes.c_int32),
    )


class FillParams(ctypes.Structure):
    __slots__ = ()
    _fields_ = (
        ("target", ctypes.c_uint64),
        ("count", ctypes.c_int32),
        ("word", ctypes.c_uint32),
    )
