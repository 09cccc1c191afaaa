"""Makes transformers' `save_pretrained` mark the config of a model that has NVFP4 or FP8 layers.

transformers initialises a weight that it does not find at random, so without the mark it would open such a folder as a
random model. It offers no hook for saving, and a layer can be put into any part of a model at any time. So its method
is wrapped, and the wrapper leaves every other model alone.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

# This attribute of a model holds, by name, the tensors of its checkpoint that it does not run.
UNPLACED = "_nvfp4_unplaced"

# transformers refuses a quantization_config that has no "quant_method", but ignores one with an unknown method.
_RECORD = {"format": "nvfp4.torch", "open_with": "nvfp4.torch.from_pretrained"}


def wrap_save_pretrained(layer_type: type[torch.nn.Module]) -> None:
    """Wraps `PreTrainedModel.save_pretrained`, unless it is already wrapped or transformers has not been imported."""
    base = getattr(sys.modules.get("transformers"), "PreTrainedModel", None)
    if base is not None and not hasattr(base.save_pretrained, "marks_nvfp4"):
        base.save_pretrained = _marking(base.save_pretrained, layer_type)


def _marking(save: Callable[..., Any], layer_type: type[torch.nn.Module]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        unplaced = getattr(model, UNPLACED, {})
        is_quantised = any(isinstance(module, layer_type) for module in model.modules())
        if not (is_quantised or unplaced):
            return save(model, *args, **kwargs)
        # The config is marked only during the save, since a dense model may share it.
        settings = vars(model.config)
        before = {key: settings[key] for key in settings.keys() & {"quantization_config"}}
        if is_quantised:
            settings["quantization_config"] = dict(_RECORD)
        try:
            with model.register_state_dict_post_hook(lambda _, state, *__: state.update(unplaced)):
                return save(model, *args, **kwargs)
        finally:
            settings.pop("quantization_config", None)
            settings.update(before)

    vars(save_pretrained)["marks_nvfp4"] = True
    return save_pretrained
