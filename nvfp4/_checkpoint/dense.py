"""Recognises, by name, the layers in a model's blocks that must stay unquantised for other libraries to run it."""

import re
from typing import Any

# transformers multiplies by Mamba's `dt_proj.weight` itself, and rescales or clamps RWKV's and Gemma 3n's in place.
_READ_DIRECTLY = re.compile(
    r"(^|\.)(dt_proj|attention\.output|feed_forward\.value|(correction|prediction)_coefs|router\.classifier)$"
)
_TOWER = re.compile(r"vision|visual|audio|multi_?modal|mm_projector")
_NAMED_MTP = re.compile(r"(^|\.)(mtp|nextn)(_\w+)?\.")
MTP_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers"
_DECODER_BLOCK = re.compile(r"(?:(?:language_)?model\.)*layers\.(\d+)\.")


def is_read_directly(name: str) -> bool:
    """Returns whether the model's code uses this layer's `weight` directly, rather than calling the layer."""
    return bool(_READ_DIRECTLY.search(name))


def is_in_tower(name: str, config: dict[str, Any]) -> bool:
    """Returns whether a layer belongs to the model's vision or audio encoder (a "tower"), or to its projector."""
    return bool(_TOWER.search(name)) and any(map(_TOWER.search, config))


def is_in_mtp_head(name: str, config: dict[str, Any], *, only_declared: bool = False) -> bool:
    """Returns whether a layer belongs to a multi-token prediction (MTP) head.

    Such a head has a name of its own, or is a block numbered after the model's last. With `only_declared`, a numbered
    block counts only if the config declares MTP layers.
    """
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    count = text.get("num_hidden_layers")
    block = _DECODER_BLOCK.match(name)
    if block and isinstance(count, int) and int(block[1]) >= count:
        return not only_declared or any(text.get(key) for key in MTP_COUNTS)
    return bool(_NAMED_MTP.search(name))
