"""Holds all the code that uses the internals of transformers' loader. It is imported only when a model is loaded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._core.formats import NDArray

_METHOD = "nvfp4.torch"


class Renamer:
    """Predicts how transformers would rename and convert a layer of the checkpoint, if it were dense."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()
        self._ignored = list(model._keys_to_ignore_on_load_unexpected or ())

    def tensor(self, name: str) -> str:
        return self._rename(name, [])[0]

    def has_place(self, name: str) -> bool:
        return self._rename(name, self._converters)[0] in self._state

    def is_ignored(self, name: str) -> bool:
        """Returns whether transformers silently drops this tensor if the model has no place for it."""
        return any(re.search(pattern, self.tensor(name)) for pattern in self._ignored)

    def layer(self, name: str) -> str:
        return self.tensor(f"{name}.weight").removesuffix(".weight")

    def is_rearranged(self, name: str) -> bool:
        return self._rename(f"{name}.weight", self._converters)[1] is not None

    def transposes_by_shape(self, name: str) -> bool:
        """Returns whether transformers transposes this tensor only if its shape is wrong, so never if it is square."""
        pattern = self._rename(name, self._converters)[1]
        rules = [rule for rule in self._converters if pattern in rule.source_patterns]
        return any(getattr(operation, "check_dims", False) for rule in rules for operation in rule.operations)

    def parameter(self, name: str) -> torch.Tensor | None:
        keys = [self._rename(key, self._converters)[0] for key in (f"{name}.weight", name)]
        return next((self._state[key] for key in keys if key in self._state), None)

    def _rename(self, key: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        renamed = rename_source_key(key, self._renamings, converters, self._prefix, self._state)
        return (key, None) if key in self._state and renamed[0] not in self._state else renamed


@dataclass(frozen=True)
class Deferred:
    """Imitates a lazy safetensors slice. transformers casts each as it reads it, so few are in float32 at once."""

    read: Callable[[], NDArray]  # This returns a new float32 array.
    dtype = torch.bfloat16  # A model gets this dtype if its config and its other tensors give none.

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.from_numpy(self.read())[index].contiguous()


@register_quantization_config(_METHOD)
class LoadWithout(QuantizationConfigMixin):
    """Tells transformers to load everything except the parameters of these modules."""

    def __init__(self, modules: list[str]) -> None:
        self.quant_method, self.modules = _METHOD, modules


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """Turns those parameters into plain attributes, which are not loaded or initialised but can still be read."""
        for module in map(model.get_submodule, self.quantization_config.modules):
            vars(module).update(module._parameters)
            module._parameters.clear()

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves an ordinary model, which can be cast, moved, compiled and saved."""
        self.remove_quantization_config(model)
