"""Writes checkpoints as each producer does. A checkpoint is a dict from tensor names to numpy arrays."""

import json

import ml_dtypes
import numpy as np

from nvfp4._tools.reference.products import Sample

from tests.helpers.products import BFLOAT16

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
INDEX = "model.safetensors.index.json"
_DTYPES = {
    "uint8": "U8",
    "uint32": "U32",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "float32": "F32",
    BFLOAT16.name: "BF16",
    E4M3.name: "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def save(path, tensors, metadata=None):
    """Tensors follow each other with no padding, so most are misaligned."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, value in tensors.items():
        array = np.asarray(value)
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": _DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def save_shards(folder, tensors, metadata=None, count=3):
    """Deals tensors out in turn, so that every layer is spread over the files. Only the last has the metadata."""
    files = [folder / f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    places = {name: files[at % count] for at, name in enumerate(tensors)}
    for file in files:
        save(file, {name: tensors[name] for name in tensors if places[name] == file}, file == files[-1] and metadata)
    save_index(folder, {name: file.name for name, file in places.items()})
    return files


def save_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=2))


def named(prefix, **parts):
    return {prefix + part: value for part, value in parts.items()}


def modelopt(name, w, **extras):
    scales, scale = w.scales.view(E4M3), np.float32(w.global_scale)
    return named(f"{name}.", weight=w.codes, weight_scale=scales, weight_scale_2=scale, **extras)


def modelopt_stack(name, w, **extras):
    scales, scale = w.scales.view(E4M3).swapaxes(1, 2), np.float32(w.global_scale)
    return {name: w.codes.swapaxes(1, 2)} | named(f"{name}_", weight_scale=scales, weight_scale_2=scale, **extras)


def compressed_tensors(name, w, **extras):
    scales, divisor = w.scales.view(E4M3), np.float32([1 / w.global_scale])
    return named(f"{name}.", weight_packed=w.codes, weight_scale=scales, weight_global_scale=divisor, **extras)


def torchao(parameter, w, *, blocked=False, with_global_scale=True, **extras):
    """The tensors and the header's metadata. `parameter` is such as "proj.weight" or "experts.up_proj"."""
    *experts, _, blocks = w.scales.shape
    scales = w.scales
    if blocked:
        tall = Sample(w.codes.reshape(-1, 8 * blocks), scales.reshape(-1, blocks))
        scales = tall.blocked_scales().reshape(*experts, -1, 16 * -(-blocks // 4))
    parts = {"qdata": w.codes, "scale": scales.view(E4M3), **extras}
    if with_global_scale:
        scale = np.float32(w.global_scale)
        parts["per_tensor_scale"] = scale[..., None] if scale.ndim else scale
    settings = {"is_swizzled_scales": blocked, "block_size": 16}
    entry = {"_type": "NVFP4Tensor", "_data": settings, "_tensor_data_names": list(parts)}
    module, _, leaf = parameter.rpartition(".")
    return named(f"{module}._{leaf}_", **parts), {parameter: json.dumps(entry)}


def comfyui(name, w, mark=None):
    """With no `mark`, nothing but the layout tells it from ModelOpt's."""
    scales = w.blocked_scales().reshape(128 * -(-w.shape[0] // 128), -1)
    marks = {} if mark is None else {"comfy_quant": np.frombuffer(json.dumps(mark).encode(), np.uint8)}
    return modelopt(name, Sample(w.codes % 16 * 16 + w.codes // 16, scales, w.global_scale), **marks)


def mlx(name, w, **extras):
    return named(f"{name}.", weight=w.codes.view(np.uint32), scales=w.scales, **extras)


def fp8(name, values, kind, block=(128, 128)):
    """The tensors of an FP8 layer of about these values, and its exact values in float64.

    `kind` is "tensor", "row", or for blocks "block", "inv" or "4 axes".
    """
    rows, columns = values.shape
    height, width = {"tensor": values.shape, "row": (1, columns)}.get(kind, block)
    scales = np.empty((-(-rows // height), -(-columns // width)), BFLOAT16 if kind in ("row", "block") else np.float32)
    codes, exact = np.empty(values.shape, E4M3), np.empty(values.shape)
    for i, j in np.ndindex(scales.shape):
        at = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        part = values[at].astype(np.float64)
        scales[i, j] = np.abs(part).max() / (400 / (1 + (2 * i + j) % 5))  # so that neighbours are far apart
        codes[at] = part / float(scales[i, j])
        exact[at] = codes[at].astype(np.float64) * float(scales[i, j])
    stored = {"tensor": scales[0, 0], "4 axes": scales[:, None, :, None]}.get(kind, scales)
    return {f"{name}.weight": codes, f"{name}.weight_scale{'_inv' * (kind == 'inv')}": stored}, exact


def written_by(producer, name, w):
    """The tensors and the header's metadata."""
    if producer.startswith("torchao"):
        return torchao(f"{name}.weight", w, blocked=producer == "torchao-blocked")
    return {"modelopt": modelopt, "compressed-tensors": compressed_tensors}[producer](name, w), None


PRODUCERS = ("modelopt", "compressed-tensors", "torchao", "torchao-blocked")


def assert_holds(layer, w):
    assert layer.weight.shape == w.shape
    np.testing.assert_array_equal(layer.weight.dequantize(), w.values().astype(np.float32))
