"""The parameters that Python passes to each kernel, as ctypes types."""

import ctypes

from nvfp4._runtime import params
from nvfp4.llm._gpu import params as decoder_params
from nvfp4.llm._gpu import resident_params

TENSOR_MAP = ctypes.c_char * 128

# By the kernel's symbol, or else by its cubin.
PARAMETERS = {
    "direct": [params.Gemv],
    "grouped": [params.Gemv],
    "cp_async": [params.Gemv],
    "gemm": [params.Gemv, params.Gemm, TENSOR_MAP * 4],
    "gemm_inputs": [params.Gemv, params.Gemm],
    "sum_slots": [params.Gemv],
    "tma": [params.Gemv, TENSOR_MAP * 2],
    "persistent_nvfp4": [params.Gemv, TENSOR_MAP * 4],
    "persistent_fp8": [params.Gemv, TENSOR_MAP * 2],
    "convert": [params.Convert],
    "copy": [params.Copy],
    "read": [ctypes.c_uint64, ctypes.c_int64, ctypes.c_uint64],
    "attention": [decoder_params.AttentionParams],
    "flash_attention": [decoder_params.AttentionParams],
    "resident": [resident_params.ResidentParams, TENSOR_MAP * (2 * resident_params.MOST_SHAPES)],
    "dense": [decoder_params.DenseParams],
    "sample": [decoder_params.SamplerParams],
    "embed": [decoder_params.EmbedParams],
    **{f"rms_norm_{count}": [decoder_params.NormParams] for count in (1, 2, 4)},
    "activate_and_mul": [decoder_params.ActivateAndMulParams],
    "soft_cap": [decoder_params.SoftCapParams],
    "sigmoid_gate": [decoder_params.SigmoidGateParams],
    "delta_net": [decoder_params.DeltaNetParams],
    "delta_prefill": [decoder_params.DeltaNetParams],
    "draft_from_text": [ctypes.c_uint64],
    "shift": [decoder_params.ShiftParams],
    "add_moments": [decoder_params.MomentsParams],
    "mixers": [decoder_params.MixerParams],
    "mixer_prefill": [decoder_params.MixerParams],
    "add_to_streams": [decoder_params.StreamsParams],
    "ngrams": [decoder_params.NgramParams],
    "index": [decoder_params.IndexParams],
    "sparse_attention": [decoder_params.SparseParams],
    "route": [decoder_params.RouteParams],
    "fill": [decoder_params.FillParams],
}


def parameters(cubin, symbol):
    if cubin == "persistent":
        return PARAMETERS[symbol.rpartition("_")[0]]
    return PARAMETERS[symbol if symbol in PARAMETERS else cubin]
