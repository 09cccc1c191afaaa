"""Reads the weights' format from a checkpoint's configs, so that a model can be refused before it is downloaded.

Once the weights are there, the tensors decide. So a method that is not known here is never a reason to refuse.
"""

import re
from collections.abc import Iterator
from typing import Any

from .._core.formats import BLOCK_COLUMNS
from .records import Record
from .steps import recorded_steps

Json = dict[str, Any]

_OTHER_METHODS = {
    *("aqlm", "awq", "bitnet", "bitsandbytes", "eetq", "exl2", "exl3", "fp_quant", "gptq", "higgs", "hqq", "marlin"),
    *("mxfp4", "mxfp8", "quanto", "spqr", "vptq"),
}
_OPTIONAL_PART = re.compile(r"mtp|nextn|vision|visual|audio")
_OTHER_OF_MODELOPT = re.compile(r"INT\d|MX|W4A16_AWQ|W4A8|W8A8_SQ|.*_SVD")
_OTHER_OF_TORCHAO = re.compile(r"U?Int|Float8|FPX|MX", re.IGNORECASE)
_MX_BLOCK = 32


def recorded_formats(records: list[Record]) -> set[str]:
    """Returns the formats that the configs give the weights: "NVFP4", "FP8", or any other by its own name.

    Towers and MTP heads are left out.
    """
    return {format for record in records for format in _formats(record.settings)}


def reason_not_to_fetch(records: list[Record]) -> str | None:
    """Returns why `load` would skip the model's layers, or None if the configs show no reason."""
    for record in records:
        if others := sorted(recorded_formats([record]) - {"NVFP4", "FP8"}):
            return f"{record.source} gives its weights as {others[0]:.100}, and only NVFP4 and FP8 are read"
        for reason, _ in recorded_steps(record, []):
            return reason
    return None


def _formats(settings: Json) -> Iterator[str]:
    method = str(settings.get("quant_method")).lower()
    if method in _OTHER_METHODS:
        yield method
    elif method == "fp8":
        yield "FP8" if settings.get("fmt") != "e5m2" else "e5m2"
    elif "quant_algo" in settings:
        yield from _of_modelopt(settings)
    elif method == "compressed-tensors":
        for group in map(_part, _part(settings.get("config_groups")).values()):
            targets, weights = group.get("targets"), _part(group.get("weights"))
            if not (isinstance(targets, list) and all(_OPTIONAL_PART.search(str(each)) for each in targets)):
                yield from _of_type(f"{weights.get('type')}{weights.get('num_bits')}", weights.get("group_size"))
    elif method == "quark":
        stages = _part(settings.get("global_quant_config")).get("weight")
        # A second stage would describe the scales.
        first = _part(stages[0] if stages and isinstance(stages, list) else stages)
        yield from _of_type(str(first.get("dtype")), first.get("group_size"))
    elif method == "auto-round":
        yield from _of_type(f"{settings.get('data_type')}{settings.get('bits')}", settings.get("group_size"))
    elif method == "torchao":
        name = str(_part(_part(settings.get("quant_type")).get("default")).get("_type"))
        if _OTHER_OF_TORCHAO.match(name):
            yield name
    # MLX and AutoGPTQ give the bits and the group size, but no method.
    elif "quant_method" not in settings and {"bits", "group_size"} <= settings.keys():
        mode = settings.get("mode", f"int{settings['bits']}")
        yield "NVFP4" if mode == "nvfp4" else str(mode)


def _of_modelopt(settings: Json) -> Iterator[str]:
    layers = _part(settings.get("quantized_layers"))
    for each in settings, *(layer for name, layer in layers.items() if not _OPTIONAL_PART.search(name)):
        algorithm = str(_part(each).get("quant_algo"))
        if _OTHER_OF_MODELOPT.match(algorithm):
            yield algorithm
        else:
            yield from (format for format in ("NVFP4", "FP8") if format in algorithm)


def _of_type(name: str, group_size: Any) -> Iterator[str]:
    """Yields the format of a type such as "int4", "float8" or "nv_fp4", or nothing if it is not recognised."""
    if re.match(r"u?int\d|mx", name):
        yield name
    elif bits := re.match(r"(?:float|fp|nv_fp)([48])", name):
        if group_size == _MX_BLOCK:
            yield f"MXFP{bits[1]}"
        elif bits[1] == "8":
            yield "FP8"
        elif group_size == BLOCK_COLUMNS:
            yield "NVFP4"


def _part(value: Any) -> Json:
    """Returns a part of a config if it is a JSON object, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}
