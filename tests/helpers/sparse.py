"""Full-size checkpoints as sparse files, which take no room on the disk, and a way to load them unread."""

import dataclasses
import functools
import json

import numpy as np

import nvfp4
from nvfp4 import _driver
from nvfp4._core.formats import FP8, NVFP4
from nvfp4._tools.random_models.configs import CONFIGS
from nvfp4._tools.random_models.model import RandomCheckpoint
from nvfp4.llm import _model
from nvfp4.llm._families import build_program
from nvfp4.llm._weights import Weight

from tests.benchmarks.load_model import stored_name, write_zeros
from tests.helpers.products import BFLOAT16

LARGE_BYTES = 1 << 18


def write_sparse(name, folder, **changes):
    """The model of that name as ModelOpt writes it, with its usual types and any MTP head. Every value is zero."""
    config = CONFIGS[name] | changes
    checkpoint = RandomCheckpoint(config)
    checkpoint._make = functools.cache(functools.partial(_format_only, checkpoint))
    build_program(config, lambda: checkpoint, wants_mtp=True)
    layouts = {key: each for layer, w in checkpoint.taken.items() for key, each in _stored(layer, w).items()}
    write_zeros(folder / "model.safetensors", layouts, checkpoint)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    return folder


def _format_only(checkpoint, name, shape):
    return (len(shape) > 1 and checkpoint._packed_format(name)) or BFLOAT16, None


def _stored(name, weight):
    *rows, columns = weight.shape
    if weight.format is NVFP4:
        codes, scales = ("U8", (*rows, columns // 2)), ("F8_E4M3", (*rows, columns // 16))
        return {f"{name}.weight": codes, f"{name}.weight_scale": scales, f"{name}.weight_scale_2": ("F32", ())}
    if weight.format is FP8:
        return {f"{name}.weight": ("F8_E4M3", weight.shape), f"{name}.weight_scale": ("F32", ())}
    return {stored_name(name): ("BF16", weight.shape)}


def skip_large_weights(monkeypatch, gpu):
    """Joining, checking and staging 20 GB of zeros would take a minute for each load, and other tests cover those.

    So a large weight is read as memory that is never touched, and only the target of its upload is checked. Each
    checkpoint's headers are read once for all chips.
    """
    upload = _driver.upload

    def upload_if_small(device, target, source, nbytes):
        if nbytes < LARGE_BYTES:
            upload(device, target, source, nbytes)
        else:
            gpu.memory.find(target, nbytes)

    monkeypatch.setattr(_driver, "upload", upload_if_small)
    monkeypatch.setattr(_model, "load_model", _load_untouched)


@functools.cache
def _load_untouched(*arguments, load_model=_model.load_model, **options):
    loaded = load_model(*arguments, **options)
    for weight in loaded.program.parts(Weight):
        if weight.nbytes >= LARGE_BYTES:
            object.__setattr__(weight, "read", functools.partial(_untouched, dataclasses.replace(weight, read=None)))
    return loaded


def _untouched(weight):
    """As in a published checkpoint, each expert and each part of a joined layer has a global scale of its own."""
    *rows, columns = weight.shape
    if not weight.is_packed:
        return np.empty(weight.shape, weight.format)
    scale = 1.0
    if len(weight.sources) > 1:
        scale = np.ones((rows[0], 1) if len(rows) > 1 else rows, np.float32)
    if weight.format is FP8:
        return nvfp4.FP8Tensor(np.empty(weight.shape, np.uint8), scale)
    return nvfp4.Tensor(np.empty((*rows, columns // 2), np.uint8), np.empty((*rows, columns // 16), np.uint8), scale)
