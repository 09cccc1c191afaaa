"""Loads a checkpoint as a transformers model. transformers loads the dense tensors, and then our layers are put in."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._arrays.libraries import TORCH
from .._checkpoint.configs import STORAGE_KEYS
from .._checkpoint.dense import is_in_mtp_head, is_in_tower, is_read_directly
from .._checkpoint.folder import INDEX, find_file, read_index
from .._checkpoint.headers import WIDE_FLOATS
from .._checkpoint.layers import Layers, load
from .._checkpoint.names import KV_CACHE_SCALE, group_by_layer
from .._checkpoint.records import read_record_files
from .._checkpoint.source import ModelSource
from .._checkpoint.widen import Widened
from .._core.extras import import_extra
from .._core.formats import FP8, NDArray
from .._core.view import View
from .._runtime.transfer import copy_to
from ._experts import _Stack
from ._matching import Parts, match
from ._replacing import listed, refusal, replacement
from ._saving import UNPLACED, wrap_save_pretrained
from ._swap import modules_with_weights, warn_of_unused
from ._table import table_names, without_tables
from ._weight import HeldWeight

_HUB_OPTIONS = "subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download"
_CODE_OPTIONS = "trust_remote_code", "code_revision"
_LOADING_OPTIONS = "dtype", "torch_dtype", "attn_implementation", "experts_implementation", "generation_config"
_NOT_QUANTISED = "has no NVFP4 or FP8 layer; `nvfp4 quantize` makes NVFP4 from 16 bits"


def from_pretrained(path: str | os.PathLike[str], **options: Any) -> Any:
    """Loads a transformers model of the checkpoint's own class, keeping its NVFP4 and FP8 layers and experts quantised.

    path: a folder, or a name on the Hugging Face hub.
    options: as `AutoModelForCausalLM.from_pretrained` takes, and `producer` as `nvfp4.load` does. `device_map` must
        put the whole model on one device.
    """
    transformers = import_extra("transformers", "from_pretrained")
    from ._transformers import LoadWithout, Renamer
    from ._widening import with_square_stacks_in_rows

    device = _one_device(options.pop("device_map", None))
    wants_info = options.pop("output_loading_info", False)
    for name in {"quantization_config", "state_dict", "gguf_file", "variant", "tp_plan"} & options.keys():
        raise ValueError(f"nvfp4.torch.from_pretrained does not take {name}")
    source = ModelSource(os.fspath(path), **_take(options, _HUB_OPTIONS))
    producer = options.pop("producer", None)
    loading = _take(options, _LOADING_OPTIONS)
    if not source.has_weights:
        _check_small_files(transformers, source, producer, options)
    folder = source.fetch_weights()
    layers = load(folder, producer=producer)
    if not (layers or layers._to_widen):
        dense = {name for name, tensor in layers.tensors._stored.items() if tensor.dtype in WIDE_FLOATS}
        # The error shows only the first few reasons, so the layers that are merely dense go last.
        names = sorted(layers.skipped, key=lambda name: f"{name}.weight" in dense)
        reasons = [f"{name}: {layers.skipped[name]}" for name in names]
        raise ValueError(listed(f"{folder} {_NOT_QUANTISED}", reasons))
    given = options.keys() - _CODE_OPTIONS
    skeleton, options = _skeleton(transformers, folder, layers, options)
    # The config takes the options that replace or change it, so if all are left, it is the checkpoint's own.
    has_own_config = given <= options.keys()
    if loading.get("generation_config") is None and (folder / "generation_config.json").exists():
        loading["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)

    renamer = Renamer(skeleton, options.get("key_mapping"))
    if rotated := [f"{name}: {why}" for name, why in layers._rotated.items() if renamer.parameter(name) is not None]:
        raise ValueError(listed(f"{folder} has {len(rotated)} layer(s) that cannot be used:", rotated))
    held, widened, weights, unused = _plan_load(skeleton, layers, renamer)
    if any(skeleton.get_submodule(name) is skeleton.get_output_embeddings() for name in held):
        skeleton.config.tie_word_embeddings = skeleton.config.get_text_config().tie_word_embeddings = False
    aside = {name for name in (*unused, *layers.tensors) if _is_set_aside(name, layers, renamer)}
    tensors, left_out = _dense_tensors(layers, widened, aside)
    model, info = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=with_square_stacks_in_rows(tensors | weights, layers, renamer),
        quantization_config=LoadWithout(list(held)),
        output_loading_info=True,
        **loading,
        **options,
    )
    if missing := sorted(info["missing_keys"]):
        reasons = [f"{name}: {layers.skipped[name]}" for name in left_out]
        raise ValueError(listed(f"{folder} has nothing usable for {len(missing)} weight(s):", reasons or missing))
    _refuse_misshapen(model, skeleton, folder)
    unused = [name for name in (*unused, *left_out) if name not in aside]
    if unused and has_own_config:
        heading = f"{folder} has {len(unused)} layer(s) for which its config has no place; to drop them, pass config="
        raise ValueError(listed(heading, unused))

    with without_tables(model):
        model.to(device or model.device)
    for name, parts in held.items():
        model.set_submodule(name, replacement(name, model.get_submodule(name), parts, layers, model.device))
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    if unplaced := _state_of(aside, layers):
        wrap_save_pretrained(HeldWeight)  # If every layer was dequantised, none has installed the wrapper.
        setattr(model, UNPLACED, {renamer.tensor(name): tensor for name, tensor in unplaced.items()})
    warn_of_unused(unused)
    if notable := [f"{name}: {why}" for name, why in widened.items() if why]:
        warnings.warn(listed(f"{len(notable)} layer(s) were dequantised:", notable), stacklevel=2)
    return (model, info) if wants_info else model


def _check_small_files(transformers: Any, source: ModelSource, producer: str | None, options: dict[str, Any]) -> None:
    """Raises if the configs or the index already rule the model out, before its weights are downloaded."""
    source.refuse_unreadable_weights(producer)
    index = find_file(source.folder, INDEX)
    records = read_record_files(source.folder, forgiving=True)
    if index and not records and not any("scale" in name for name in read_index(index)):
        raise ValueError(f"{source.name} {_NOT_QUANTISED}")
    if not options.get("config"):
        source.require_config()
        _config(transformers, source.folder, dict(options))


def _refuse_misshapen(model: Any, skeleton: Any, folder: Path) -> None:
    """Checks the loaded shapes. With a quantiser, transformers 5.17 accepts any, such as a stack lacking an expert."""
    wanted = dict(skeleton.named_parameters(remove_duplicate=False))
    for name, got in model.named_parameters():
        if name in wanted and got.shape != wanted[name].shape:
            shapes = f"its config gives {tuple(wanted[name].shape)}, and its tensors {tuple(got.shape)}"
            raise ValueError(f"{folder} has a mismatch in the shape of {name}: {shapes}")


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _one_device(device_map: Any) -> torch.device | None:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) != 1 or "disk" in places:
        raise ValueError(f"device_map must put the whole model on the CPU or on one GPU, got {device_map}")
    return None if device_map is None else torch.device(places.pop())


def _config(transformers: Any, folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the model's config, and the options that the config did not consume."""
    trust = _take(options, _CODE_OPTIONS)
    config = options.pop("config", None) or folder
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = transformers.AutoConfig.from_pretrained(config, return_unused_kwargs=True, **trust, **options)
        options.pop("name_or_path", None)
    _forget_storage(config)
    return config, options


def _skeleton(transformers: Any, folder: Path, layers: Layers, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the model on the meta device, and the options that its config did not consume."""
    trust = {name: options[name] for name in _CODE_OPTIONS if name in options}
    config, options = _config(transformers, folder, options)
    own = _own_class(transformers, config, layers, bool(trust.get("trust_remote_code")))
    with torch.device("meta"):
        return own(config) if own else transformers.AutoModelForCausalLM.from_config(config, **trust), options


def _own_class(transformers: Any, config: Any, layers: Layers, trusts_code: bool) -> Any:
    """Returns the model's class in transformers, or None if AutoModelForCausalLM should choose it."""
    if trusts_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return None
    settings, names = config.to_dict(), (*layers, *layers.tensors)
    has_tower = any(is_in_tower(name, settings) for name in names)
    if "vision_config" in settings and not has_tower and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None  # Only its language model was exported.
    for name in config.architectures or ():
        if getattr(named := getattr(transformers, name, None), "config_class", None) is type(config):
            return named
    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) if has_tower else None


def _forget_storage(config: Any) -> None:
    for key in STORAGE_KEYS:
        vars(config).pop(key, None)
    for inner in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _forget_storage(inner)


class _LoadPlan(NamedTuple):
    held: dict[str, Parts]  # This maps each module that we replace to its parts in the checkpoint.
    widened: dict[str, str]  # This maps each layer that must be dequantised to the reason to warn of, or "".
    weights: dict[str, Any]  # These are the weights of `widened`, except any among the checkpoint's dense tensors.
    unused: list[str]


def _plan_load(model: Any, layers: Layers, renamer: Any) -> _LoadPlan:
    from ._widening import stacks_of, weights_of

    modules = modules_with_weights(model)
    readable = dict.fromkeys((*layers, *layers._to_widen))
    matches = match(modules, {name: renamer.layer(name) for name in (*layers, *layers.skipped)})
    held: dict[str, Parts] = {}
    reasons: dict[str, str] = {}  # why a stored layer's module cannot be replaced, or "" if that needs no warning
    stacks: dict[str, Any] = {}  # dense stacks that are joined from a layer for each expert, by parameter name
    stacked: set[str] = set()  # the layers that go into those stacks
    in_fp8 = {name for name, each in layers._summaries().items() if each.format is FP8}
    tables = table_names(model)
    for name, parts in matches.items():
        module, names = modules[name], list(parts.values())
        if name in tables and in_fp8.issuperset(names):
            held[name] = parts
            continue
        if "" in parts and renamer.is_rearranged(parts[""]):
            continue
        if not (reason := refusal(name, module, parts, layers)):
            held[name] = parts
            continue
        is_expected = isinstance(module, torch.nn.Embedding) or is_read_directly(name)
        reasons |= dict.fromkeys(names, "" if is_expected else reason)
        if (others := [each for each in names if each not in readable]) and len(others) < len(names):
            raise ValueError(f"only some of {name} can be loaded, and not {others[0]}: {layers.skipped[others[0]]}")
        if renamer.parameter(names[0]) is None and (joined := stacks_of(name, module, parts, layers)):
            stacks |= joined
            stacked.update(names)

    used = {stored for parts in held.values() for stored in parts.values()}
    widened = {}
    unused = []
    for name in (name for name in readable if name not in used):
        reason = reasons.get(name, layers.skipped.get(name, "transformers rearranges it as it loads"))
        if name in stacked or renamer.parameter(name) is not None:
            widened[name] = reason
        elif name in reasons:
            raise ValueError(f"{name} cannot be loaded: {reason}")
        else:
            unused.append(name)
    weights = weights_of((name for name in widened if name in layers and name not in stacked), layers, renamer)
    return _LoadPlan(held, widened, weights | stacks, unused)


def _is_set_aside(name: str, layers: Layers, renamer: Any) -> bool:
    """Returns whether a layer or tensor belongs to the model but is not run by transformers, as with an MTP head."""
    is_known = is_in_mtp_head(name, layers.config, only_declared=True) or renamer.is_ignored(name)
    return is_known and not (renamer.has_place(name) or renamer.has_place(f"{name}.weight"))


def _state_of(names: set[str], layers: Layers) -> dict[str, torch.Tensor]:
    """Returns a state dict of these layers and tensors on the host, in the form that `save_pretrained` writes."""
    state = {name: _copied(tensor.map()) for name, tensor in layers._dense_tensors().items() if name in names}
    for name in names & layers.keys():
        layer = layers[name]
        state |= _Stack(layer.weight, "cpu").state_dict(prefix=f"{name}.")
        if layer.bias is not None:
            state[f"{name}.bias"] = _copied(layer.bias)
    return state


def _dense_tensors(layers: Layers, widened: dict[str, str], aside: set[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the tensors for transformers to load, and the names of the layers that were left out of them.

    Those layers are quantised in some other way, which transformers would not notice.
    """
    from ._transformers import Deferred

    stored = {name: tensor for name, tensor in layers._dense_tensors("F32").items() if name not in aside}
    left_out = []
    for name, parts in group_by_layer(stored).items():
        if name in layers.skipped and ("weight" not in parts or parts["weight"].dtype not in WIDE_FLOATS):
            left_out.append(name)
            for tensor in parts.values():
                stored.pop(tensor.name, None)
    tensors: dict[str, Any] = {
        name: Deferred(tensor.read) if isinstance(tensor, Widened) else _copied(tensor.map())
        for name, tensor in stored.items()
        if not (tensor.is_fp8 or KV_CACHE_SCALE.search(name))  # transformers would cast FP8 without its scale.
    }
    biases = (layers._stored[name].bias for name in widened if name in layers)
    return tensors | {bias.name: _copied(bias.map()) for bias in biases if bias}, left_out


def _copied(array: NDArray) -> torch.Tensor:
    """Copies an array into a tensor, since a parameter must be writable and the file's memory map is not."""
    return TORCH.export(copy_to(View.of_numpy(array), None))
