"""Builds the config files that readers of the ModelOpt and compressed-tensors formats expect."""

import json
import re
from typing import Any

from .._core.formats import BLOCK_COLUMNS, FP8
from .producers import MODELOPT, Producer, Scheme
from .records import RECORD_KEYS, nested_configs, records_in
from .steps import recorded_steps

Json = dict[str, Any]

# These keys of a config describe how the files are stored, not the model.
STORAGE_KEYS = *RECORD_KEYS, "transformers_weights"

_FP4 = {"num_bits": 4, "type": "float", "group_size": BLOCK_COLUMNS, "dynamic": False}
_PACKED_FP4 = _FP4 | {"strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
_FP8 = {"num_bits": 8, "type": "float", "dynamic": False}
_EACH_TOKEN = {"dynamic": True, "strategy": "token"}


def without_records(config: Json | None) -> Json:
    """Returns a copy of a config without the keys that describe how its original checkpoint was stored."""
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


def config_files(producer: Producer, config: Json, layers: dict[str, Scheme], dense: list[str]) -> dict[str, Json]:
    """Returns each config file's JSON by file name. `layers` are the quantised layers, and `dense` names the others."""
    # A tied head has no tensor, but readers still treat it as a layer.
    if "lm_head" not in layers and "lm_head" not in dense:
        dense = [*dense, "lm_head"]
    schemes = sorted(set(layers.values()), key=lambda each: (each.format.name, each.has_input_scale, each.by_row))
    if len(schemes) == 1:
        targets = {schemes[0]: ["Linear"]}
    else:
        targets = {scheme: [name for name in layers if layers[name] == scheme] for scheme in schemes}
    if producer is MODELOPT:
        return _modelopt(config, layers, targets, dense)
    return _compressed_tensors(config, targets, dense)


def _modelopt(
    config: Json, layers: dict[str, Scheme], targets: dict[Scheme, list[str]], dense: list[str]
) -> dict[str, Json]:
    def settings(scheme: Scheme) -> Json:
        if scheme.format is FP8:
            return {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN" if scheme.by_row else "FP8"}
        return {"quant_algo": "NVFP4" if scheme.has_input_scale else "W4A16_NVFP4", "group_size": BLOCK_COLUMNS}

    def group(scheme: Scheme) -> Json:
        if scheme.by_row:
            return {"weights": _FP8 | {"strategy": "channel"}, "input_activations": _FP8 | _EACH_TOKEN}
        values = _FP8 if scheme.format is FP8 else _FP4
        return {"weights": values, **({"input_activations": values} if scheme.has_input_scale else {})}

    common = settings(next(iter(targets)))
    if len(targets) > 1:
        each = {name: settings(scheme) for name, scheme in layers.items()}
        common = {"quant_algo": "MIXED_PRECISION", "quantized_layers": each}
    groups = {f"group_{at}": {"targets": names, **group(scheme)} for at, (scheme, names) in enumerate(targets.items())}
    producer = {"producer": {"name": "modelopt"}}  # Readers recognise the format by this.
    record = {"quant_method": "modelopt", **common, "config_groups": groups, "ignore": dense, **producer}
    return {
        "config.json": config | {"quantization_config": record},
        "hf_quant_config.json": producer
        | {"quantization": common | {"kv_cache_quant_algo": None, "exclude_modules": dense}},
    }


def _compressed_tensors(config: Json, targets: dict[Scheme, list[str]], dense: list[str]) -> dict[str, Json]:
    def spellings(names: list[str]) -> list[str]:
        """Adds a pattern for each name, since transformers renames a multimodal model's outer modules as it loads."""
        if "text_config" not in config or names == ["Linear"]:
            return names
        return [*names, *(rf"re:(.*\.)?{re.escape(_without_outer_modules(name))}$" for name in names)]

    groups = {
        f"group_{at}": {"targets": spellings(names), **_compressed_group(scheme)}
        for at, (scheme, names) in enumerate(targets.items())
    }
    formats = {group["format"] for group in groups.values()}
    # Serving engines look up a dense stack by the names that its experts would have as separate layers.
    stacks = [name.removesuffix(".gate_up_proj") for name in dense if name.endswith("experts.gate_up_proj")]
    record = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [
            *spellings(dense),
            *(rf"re:(.*\.)?{re.escape(_without_outer_modules(each))}\..*" for each in stacks),
        ],
        "kv_cache_scheme": None,
    }
    return {"config.json": config | {"quantization_config": record}}


def _compressed_group(scheme: Scheme) -> Json:
    if scheme.format is FP8:
        fixed = _FP8 | {"strategy": "tensor", "symmetric": True}
        weights = fixed | {"strategy": "channel"} if scheme.by_row else fixed
        inputs = fixed if scheme.has_input_scale else fixed | _EACH_TOKEN
        return {"format": "float-quantized", "weights": weights, "input_activations": inputs}
    local = _PACKED_FP4 | {"dynamic": "local"} if scheme.has_input_scale else None
    return {"format": "nvfp4-pack-quantized", "weights": _PACKED_FP4, "input_activations": local}


def _without_outer_modules(name: str) -> str:
    return re.sub(r"^((language_)?model\.)+", "", name)
