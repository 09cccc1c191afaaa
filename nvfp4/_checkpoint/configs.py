"""The configs that each format's readers expect."""

import json
import re
from typing import Any

from .._core.formats import BLOCK_COLUMNS
from .producers import MODELOPT, Producer
from .records import RECORD_KEYS, nested_configs, records_in
from .steps import recorded_steps

Json = dict[str, Any]

STORAGE_KEYS = *RECORD_KEYS, "transformers_weights"  # of a config: they describe the files, not the model

_FP4 = {"num_bits": 4, "type": "float", "group_size": BLOCK_COLUMNS, "dynamic": False}
_PACKED_FP4 = _FP4 | {"strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
_PACKED_FORMAT = "nvfp4-pack-quantized"


def without_records(config: Json | None) -> Json:
    """A copy that says nothing of how some other checkpoint was stored."""
    if not isinstance(config, dict | None):
        raise TypeError(f"config must be a dict, got {type(config).__name__}")
    plain: Json = json.loads(json.dumps(config or {}))
    for record in records_in(plain, "config"):
        for reason, _ in recorded_steps(record, []):
            raise ValueError(f"the config records a step that the saved one could not hold: {reason}")
    for holder in list(nested_configs(plain)):
        for key in STORAGE_KEYS:
            holder.pop(key, None)
    return plain


def config_files(producer: Producer, config: Json, layers: dict[str, bool], dense: list[str]) -> dict[str, Json]:
    """By file name. `layers` says whether each quantised one has an input scale, and `dense` names the others."""
    if "lm_head" not in layers and "lm_head" not in dense:  # a tied head has no tensor, but is a layer to its readers
        dense = [*dense, "lm_head"]
    kinds = sorted(set(layers.values()))
    targets = {
        calibrated: [name for name in layers if layers[name] == calibrated] if kinds[1:] else ["Linear"]
        for calibrated in kinds
    }
    if producer is MODELOPT:
        return _modelopt(config, layers, targets, dense)
    return _compressed_tensors(config, targets, dense)


def _modelopt(
    config: Json, layers: dict[str, bool], targets: dict[bool, list[str]], dense: list[str]
) -> dict[str, Json]:
    def settings(calibrated: bool) -> Json:
        return {"quant_algo": "NVFP4" if calibrated else "W4A16_NVFP4", "group_size": BLOCK_COLUMNS}

    common = settings(next(iter(targets)))
    if len(targets) > 1:
        each = {name: settings(calibrated) for name, calibrated in layers.items()}
        common = {"quant_algo": "MIXED_PRECISION", "quantized_layers": each}
    groups = {
        f"group_{at}": {"targets": names, "weights": _FP4, **({"input_activations": _FP4} if calibrated else {})}
        for at, (calibrated, names) in enumerate(targets.items())
    }
    producer = {"producer": {"name": "modelopt"}}  # by which readers know the format
    record = {"quant_method": "modelopt", **common, "config_groups": groups, "ignore": dense, **producer}
    return {
        "config.json": config | {"quantization_config": record},
        "hf_quant_config.json": producer
        | {"quantization": common | {"kv_cache_quant_algo": None, "exclude_modules": dense}},
    }


def _compressed_tensors(config: Json, targets: dict[bool, list[str]], dense: list[str]) -> dict[str, Json]:
    groups = {
        f"group_{at}": {
            "format": _PACKED_FORMAT,
            "targets": names,
            "weights": _PACKED_FP4,
            "input_activations": _PACKED_FP4 | {"dynamic": "local"} if calibrated else None,
        }
        for at, (calibrated, names) in enumerate(targets.items())
    }
    if "text_config" in config:  # transformers renames the outer modules of such a model as it loads it
        dense = [*dense, *(rf"re:(.*\.)?{re.escape(_without_outer_modules(name))}$" for name in dense)]
    # Engines ask for a dense stack by the names that its experts would have as layers.
    stacks = [name.removesuffix(".gate_up_proj") for name in dense if name.endswith("experts.gate_up_proj")]
    record = {
        "quant_method": "compressed-tensors",
        "format": _PACKED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*dense, *(rf"re:(.*\.)?{re.escape(_without_outer_modules(name))}\..*" for name in stacks)],
        "kv_cache_scheme": None,
    }
    return {"config.json": config | {"quantization_config": record}}


def _without_outer_modules(name: str) -> str:
    return re.sub(r"^((language_)?model\.)+", "", name)
