"""Files written by the gguf package, against its own decoding."""

import sys

import numpy as np
import pytest

import nvfp4

gguf = pytest.importorskip("gguf")
NVFP4, Q8_0 = gguf.GGMLQuantizationType.NVFP4, gguf.GGMLQuantizationType.Q8_0


def records(rng, *leading):
    """Every byte occurs, but for the one scale that e4m3 cannot hold."""
    data = rng.integers(256, size=(*leading, 3, 36), dtype=np.uint8)
    data[..., :4] = rng.integers(255, size=data[..., :4].shape)
    data[..., 0, 0] = 0x7F
    return data.reshape(*leading, -1)


def write(path, tensors, fields=(), **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(fields).items():
        writer.add_string(key, value)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("split", [0, 1], ids=["one file", "a file for each tensor"])
def test_layers_stacks_and_the_rest(tmp_path, rng, split):
    matrix, stack, scales = records(rng, 40), records(rng, 2, 5), np.float32([0.5, 4])
    table, bias = gguf.quantize(rng.standard_normal((3, 32), np.float32), Q8_0), np.ones(40, np.float32)
    tensors = {"a.weight": (matrix, NVFP4), "a.bias": bias, "b_exps.weight": (stack, NVFP4), "b_exps.scale": scales}
    write(tmp_path / "m.gguf", tensors | {"embd.weight": (table, Q8_0), "norm.weight": bias}, split_max_tensors=split)
    layers = nvfp4.load(tmp_path)
    assert (list(layers), layers.skipped) == (["a", "b_exps"], {"embd": "its weights are Q8_0, not NVFP4"})
    np.testing.assert_array_equal(layers["a"].weight.dequantize(), gguf.dequantize(matrix, NVFP4))
    np.testing.assert_array_equal(layers["a"].bias, bias)
    wanted = gguf.dequantize(stack, NVFP4) * scales[:, None, None]
    np.testing.assert_array_equal(layers["b_exps"].weight.dequantize(), wanted)
    assert list(layers.tensors) == ["embd.weight", "norm.weight"]
    np.testing.assert_array_equal(layers.tensors["embd.weight"], gguf.dequantize(table, Q8_0))


def test_a_split_that_has_been_renamed_is_not_read_without_its_scale(tmp_path, rng):
    write(tmp_path / "m.gguf", {"a.weight": (records(rng, 4), NVFP4), "a.scale": np.float32([2])}, split_max_tensors=1)
    with pytest.raises(FileNotFoundError, match="one of 2 files"):
        nvfp4.load(min(tmp_path.iterdir()).rename(tmp_path / "first.gguf"))


def test_the_scale_that_e4m3_lacks(tmp_path, rng):
    data = records(rng, 4)
    data[2, 37] = 0xFF
    with pytest.raises(ValueError, match="row 2, block 5"):
        nvfp4.load(write(tmp_path / "m.gguf", {"a.weight": (data, NVFP4)}))["a"]


def test_a_recorded_rotation(tmp_path, rng):
    path = write(tmp_path / "m.gguf", {"a.weight": (records(rng, 4), NVFP4)}, {"quantize.hadamard": "32"})
    assert "rotation" in nvfp4.load(path).skipped["a"]


@pytest.mark.parametrize("length", [0, 6, 40, 100, -40])
def test_a_truncated_file(tmp_path, rng, length):
    path = write(tmp_path / "m.gguf", {"a.weight": (records(rng, 4), NVFP4)})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"m\.gguf is truncated"):
        nvfp4.load(path)


def test_without_the_package(tmp_path, rng, monkeypatch):
    path = write(tmp_path / "m.gguf", {"a.weight": (records(rng, 4), NVFP4)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install gguf"):
        nvfp4.load(path)
