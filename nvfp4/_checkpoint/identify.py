"""Identifies which producer wrote a layer.

Several producers use the same tensor names for different layouts, and not every file says who wrote it.
"""

import re
from dataclasses import replace
from typing import Any

from .._core.blocked import SCALE_TILE_BLOCKS, SCALE_TILE_ROWS
from .._core.formats import BLOCK_BYTES, BLOCK_COLUMNS
from .folder import Contents
from .json_files import parse_json
from .names import Parts
from .producers import (
    ANY_FP8,
    BLOCKED_TORCHAO,
    COMFYUI,
    COMPRESSED_TENSORS,
    DEEPSEEK_FP8,
    GGUF,
    MLX,
    MODELOPT,
    QUARK,
    STATE_DICT,
    STATE_DICT_FP8,
    TORCHAO,
    TRANSFORMERS_FP8,
    Producer,
    Unusable,
)
from .records import Record
from .shard import StoredTensor

COMFY_MARKER = "comfy_quant"
_COMFY_HEADER = "_quantization_metadata"
_COMFY_HARMLESS = {"format", "full_precision_matrix_mult", "orig_dtype"}
_MOST_MARKER_BYTES = 1 << 16
_LAYOUT_SETTING = re.compile(r"swizzl|nibble|layout|shuffl|interleav", re.IGNORECASE)
_ASK_FOR_PRODUCER = (
    'say which with producer="modelopt" (plain scales), "modelopt-blocked" (a diffusion export with blocked scales) '
    'or "comfyui" (blocked scales and swapped nibbles)'
)


class Identifier:
    """Identifies the producer of each layer of one checkpoint.

    `given` is the user's `producer=`, which decides only where a layer's tensor names are ambiguous.
    """

    def __init__(self, contents: Contents, groups: dict[str, Parts], records: list[Record], given: Producer | None):
        self._metadata, self._records, self._given = contents.metadata, records, given
        self._named = next(filter(None, map(_named_by, records)), None)
        self._padded = next((name for name, parts in groups.items() if _has_padded_tiles(parts)), None)
        self._doubt = self._find_doubt(groups)
        listed = _parse_or_empty(self._metadata.get(_COMFY_HEADER, "")).get("layers")
        self._listed: dict[str, Any] = listed if isinstance(listed, dict) else {}
        # ModelOpt and SGLang also list layers in this way, but their headers always have "quantization_config" too.
        self._list_is_comfyuis = "quantization_config" not in self._metadata and not self._named
        is_compressed = any(record.settings.get("quant_method") == COMPRESSED_TENSORS.name for record in records)
        author = given or self._named or (COMPRESSED_TENSORS if is_compressed else ANY_FP8)
        self._usual_fp8 = replace(ANY_FP8, name=author.name)

    def _find_doubt(self, groups: dict[str, Parts]) -> str | None:
        """Returns a reason to doubt that ModelOpt's tensor names mean its plain layout here, or None."""
        for key in "quantization_config", _COMFY_HEADER:
            if key in self._metadata:
                return f"the header has {key}, as a diffusion export's does"
        for record in self._records:
            for key, value in record.at_any_depth:
                if _LAYOUT_SETTING.search(key) and value not in ("linear", "plain", "rows"):
                    return f"{record.source} sets {key}"
        if any(COMFY_MARKER in parts for parts in groups.values()):
            return "other layers of the file are ComfyUI's"
        if not self._named and any("diffusion_model." in name for name in groups):
            return "its name is a diffusion model's, and the file has no mark"
        return None

    def producer_of(self, name: str, parts: Parts) -> Producer:
        if any(tensor.shard.is_gguf for tensor in parts.values()):
            return GGUF
        if STATE_DICT.codes in parts and STATE_DICT.global_scale in parts:
            return STATE_DICT_FP8 if parts[STATE_DICT.codes].dtype == STATE_DICT_FP8.code_dtype else STATE_DICT
        if ANY_FP8.codes in parts and parts[ANY_FP8.codes].dtype == ANY_FP8.code_dtype:
            return self._fp8(name, parts)
        if any(part.startswith("_weight_") for part in parts):
            return self._torchao(name, parts)
        if COMPRESSED_TENSORS.codes in parts or COMPRESSED_TENSORS.global_scale in parts:
            return COMPRESSED_TENSORS
        if MLX.scales in parts and MLX.codes in parts and parts[MLX.codes].dtype == MLX.code_dtype:
            return self._mlx(name, parts)
        if not _has_modelopts_names(parts):
            return MODELOPT  # Checking the layer as ModelOpt's then reports what it is instead.
        return self._among_modelopts_names(name, parts)

    def _listing_of(self, name: str) -> dict[str, Any] | None:
        listed = self._listed.get(name) or self._listed.get(name.partition("diffusion_model.")[2])
        return (listed if isinstance(listed, dict) else {"format": listed}) if listed else None

    def _fp8(self, name: str, parts: Parts) -> Producer:
        for mark in self._listing_of(name), _read_mark(parts[COMFY_MARKER]) if COMFY_MARKER in parts else None:
            if mark is not None:
                _check_mark(mark, ("float8_e4m3fn", "fp8"), {"orig_shape": list(parts[ANY_FP8.codes].shape)})
        for producer in DEEPSEEK_FP8, TRANSFORMERS_FP8:
            if producer.global_scale in parts:
                return producer
        return self._usual_fp8

    def _among_modelopts_names(self, name: str, parts: Parts) -> Producer:
        given = self._given if self._given and self._given.global_scale == MODELOPT.global_scale else None
        if listed := self._listing_of(name):  # A run-time step that the header records is needed, whoever wrote it.
            _check_nvfp4_mark(listed, parts)
        if marker := parts.get(COMFY_MARKER):
            if given not in (None, COMFYUI):
                raise Unusable(f"its {COMFY_MARKER} marks it as ComfyUI's, but producer= says otherwise")
            _check_nvfp4_mark(_read_mark(marker), parts)
            return COMFYUI
        if listed and self._list_is_comfyuis and not given:
            return COMFYUI

        producer = given or (QUARK if QUARK.input_scale in parts else self._named)
        if self._padded and not (producer and producer.blocked_width):
            # This overrides `producer=`. An aligned layer's blocked scales have the same shape as plain ones, so one
            # padded layer is the only evidence that all are blocked.
            raise Unusable(
                f"the scales of {self._padded} are padded to whole tiles, as in a diffusion export, so "
                'all are blocked; say whose they are with producer="modelopt-blocked" or "comfyui"'
            )
        if self._doubt and not given:
            raise Unusable(f"its layout is in doubt, since {self._doubt}; {_ASK_FOR_PRODUCER}")
        if producer is None and COMFYUI.has_blocked_shape(parts[COMFYUI.codes].shape, parts[COMFYUI.scales].shape):
            raise Unusable(
                f"no config names its producer, and its shapes fit more than one layout; {_ASK_FOR_PRODUCER}"
            )
        return producer or MODELOPT

    def _mlx(self, name: str, parts: Parts) -> Producer:
        """Returns MLX if the layer is in MLX's nvfp4 mode. Other modes use the same names, and can be set per layer."""
        own = [record.settings.get(name) for record in self._records]
        settings = [each for each in own if isinstance(each, dict)] + [record.settings for record in self._records]
        mode = next((each["mode"] for each in settings if "mode" in each), None)
        if "biases" in parts or (mode not in (None, "nvfp4") and self._given is not MLX):
            raise Unusable(f"it is in MLX's {'affine' if 'biases' in parts else mode} mode, not NVFP4")
        if mode is None and self._metadata.get("format") != "mlx" and self._given is not MLX:
            raise Unusable('it has MLX\'s names, but no config gives its mode; if that is nvfp4, pass producer="mlx"')
        return MLX

    def _torchao(self, name: str, parts: Parts) -> Producer:
        """Chooses torchao's plain or blocked layout from the header, which also lists the required tensors."""
        codes = parts.get(TORCHAO.codes)
        if codes is None or codes.dtype != TORCHAO.code_dtype:
            return TORCHAO
        keys = f"{name}.weight", name
        texts = [header[key] for header in (codes.shard.metadata, self._metadata) for key in keys if key in header]
        entry = _parse_or_empty(texts[0]) if texts else {}
        if entry.get("_type", "NVFP4Tensor") != "NVFP4Tensor":
            raise Unusable(f"it is torchao's {entry['_type']}, not NVFP4")
        settings: Any = entry.get("_data")
        blocked = settings.get("is_swizzled_scales") if isinstance(settings, dict) else None
        if not isinstance(blocked, bool):
            raise Unusable("no header has torchao's is_swizzled_scales for it, so the layout of its scales is unknown")
        if settings.get("block_size", BLOCK_COLUMNS) != BLOCK_COLUMNS:
            raise Unusable(f"its group size is {settings['block_size']}, not NVFP4's 16")
        listed = entry.get("_tensor_data_names")
        needed = [f"_weight_{part}" for part in listed] if isinstance(listed, list) else []
        if f"{name}.bias" in self._metadata:
            needed.append("bias")
        require_parts(TORCHAO, parts, needed)
        return BLOCKED_TORCHAO if blocked else TORCHAO


def require_parts(producer: Producer, parts: Parts, needed: list[str]) -> None:
    if missing := [part for part in needed if part and part not in parts]:
        raise Unusable(
            f"as a {producer.name} layer it lacks {' and '.join(missing)}; it has {', '.join(sorted(parts))}"
        )


def _parse_or_empty(text: str | bytes) -> dict[str, Any]:
    """Parses a JSON object, or returns an empty dict, so that the caller reports the key it wanted as missing."""
    try:
        return parse_json(text, "")
    except ValueError:
        return {}


def _named_by(record: Record) -> Producer | None:
    method = str(record.settings.get("quant_method")).lower()
    if method == "quark":
        return QUARK
    by_modelopt = method.startswith("modelopt") or "quant_algo" in record.settings
    return MODELOPT if by_modelopt and record.source != "the header" else None


def _has_modelopts_names(parts: Parts) -> bool:
    codes, scales = parts.get(MODELOPT.codes), parts.get(MODELOPT.scales)
    marked = MODELOPT.global_scale in parts
    return bool(marked and codes and scales and codes.dtype == "U8" and scales.dtype in COMFYUI.scale_dtypes)


def _has_padded_tiles(parts: Parts) -> bool:
    if not _has_modelopts_names(parts) or len(parts[MODELOPT.scales].shape) != 2:
        return False
    codes, scales = parts[MODELOPT.codes], parts[MODELOPT.scales]
    rows, blocks = scales.shape
    return rows % SCALE_TILE_ROWS == 0 and blocks % SCALE_TILE_BLOCKS == 0 and scales.size * BLOCK_BYTES > codes.size


def _read_mark(marker: StoredTensor) -> dict[str, Any]:
    return _parse_or_empty(marker.map().tobytes() if marker.nbytes < _MOST_MARKER_BYTES else "")


def _check_nvfp4_mark(mark: dict[str, Any], parts: Parts) -> None:
    *rows, row_bytes = parts[COMFYUI.codes].shape or (0,)
    expected = {"group_size": BLOCK_COLUMNS, "block_size": BLOCK_COLUMNS, "orig_shape": [*rows, 2 * row_bytes]}
    _check_mark(mark, ("nvfp4",), expected)


def _check_mark(mark: dict[str, Any], formats: tuple[str, ...], expected: dict[str, Any]) -> None:
    if mark.get("format") not in formats:
        raise Unusable(f"its mark gives its format as {mark.get('format')}, not {formats[0]}")
    for key, value in mark.items():
        if value and key not in _COMFY_HARMLESS and value != expected.get(key):
            raise Unusable(f"its mark sets {key} to {value}, which is not applied")
