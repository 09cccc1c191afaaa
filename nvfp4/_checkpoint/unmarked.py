"""Reasons to skip a layer whose own tensors look like any other's."""

import re

from .._core.blocked import (
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
)
from .._core.formats import BLOCK_BYTES
from .folder import Contents, read_json
from .names import Parts
from .producers import COMPRESSED_TENSORS, MODELOPT, StoredLayer

_MAYBE_BLOCKED = (
    "it is from a ModelOpt diffusion export, which can pad and block scales without recording it; "
    "export again without padding_strategy, enable_swizzle_layout and the other single-file options"
)


def find_unmarked(contents: Contents, groups: dict[str, Parts], layers: dict[str, StoredLayer]) -> dict[str, str]:
    """Layer name -> reason."""
    reasons = _find_transformed(contents, [name for name in layers if layers[name].producer is COMPRESSED_TENSORS])
    if _is_rewritten(contents) or any(map(_has_padded_tiles, groups.values())):
        reasons |= {name: _MAYBE_BLOCKED for name in layers if layers[name].producer is MODELOPT}
    return reasons


def _is_rewritten(contents: Contents) -> bool:
    """The step of ModelOpt's that pads and blocks is the only one that writes these header keys."""
    return "quantization_config" in contents.metadata or "_quantization_metadata" in contents.metadata


def _has_padded_tiles(parts: Parts) -> bool:
    """One layer that shows blocking gives away the rest, whose blocked scales have the shape of plain ones."""
    codes, scales = parts.get(MODELOPT.codes), parts.get(MODELOPT.scales)
    if not (codes and scales and (codes.dtype, scales.dtype) == ("U8", "F8_E4M3") and len(scales.shape) == 2):
        return False
    rows, blocks = scales.shape
    return rows % SCALE_TILE_ROWS == 0 and blocks % SCALE_TILE_BLOCKS == 0 and scales.size * BLOCK_BYTES > codes.size


def _find_transformed(contents: Contents, names: list[str]) -> dict[str, str]:
    """compressed-tensors can save a rotation that layers share under only one of them, so only its config tells."""
    path = contents.folder / "config.json"
    if not names or not path.is_file():
        return {}
    config = read_json(path)
    try:
        transforms = (config.get("quantization_config") or {}).get("transform_config") or {}
        return {
            name: f"it needs the transform {group} of {path.name} on its {use['location']}, which is not applied"
            for group, scheme in (transforms.get("config_groups") or {}).items()
            for use in scheme["apply"]
            if use["location"] in ("input", "output")  # the rest are folded into weights, or act on attention
            for name in names
            if _selects(use["targets"], name) and not _selects(use.get("ignore") or [], name)
        }
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{path} has a malformed quantization_config.transform_config ({error!r})") from None


def _selects(patterns: str | list[str], name: str) -> bool:
    """A pattern is a layer's name, a regular expression or a module's class."""
    return any(
        re.match(pattern[3:], name) if pattern.startswith("re:") else pattern == name or pattern.endswith("Linear")
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
    )
