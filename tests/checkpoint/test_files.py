"""How `load` finds, maps and refuses files."""

import gc
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint.shard import StoredTensor
from nvfp4._tools.reference.products import Sample

from tests.helpers.checkpoint_files import (
    INDEX,
    PRODUCERS,
    assert_holds,
    modelopt,
    save,
    save_index,
    save_shards,
    written_by,
)
from tests.helpers.memory import traced_memory
from tests.helpers.products import ones

W = ones((4, 32), global_scale=0.5)
LAYER = modelopt("proj", W)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 135216\n"


def naming(path, text):
    return f"{re.escape(path.name)}.*{text}"


@pytest.mark.parametrize("given", ["folder", "index", "shard", "folder without index", "shard without index"])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_layer_in_three_shards(tmp_path, rng, producer, given):
    w = Sample.random(rng, (130, 80), 0.5)
    files = save_shards(tmp_path, *written_by(producer, "proj", w))
    if given.endswith("without index"):
        (tmp_path / INDEX).unlink()
    path = {"folder": tmp_path, "index": tmp_path / INDEX, "shard": files[1]}[given.split()[0]]
    assert_holds(nvfp4.load(str(path))["proj"], w)


def test_one_shard_gives_its_own_layers_whole(tmp_path):
    files = {"a.safetensors": LAYER, "b.safetensors": {"proj.bias": np.ones(4, np.float32)} | modelopt("other", W)}
    for file, tensors in files.items():
        save(tmp_path / file, tensors)
    save_index(tmp_path, {name: file for file in files for name in files[file]})
    layers = nvfp4.load(tmp_path / "a.safetensors")
    assert (list(layers), layers["proj"].bias.tolist()) == (["proj"], [1] * 4)


def test_a_folder_without_an_index_is_all_of_its_files(tmp_path):
    save(tmp_path / "a.safetensors", modelopt("a", W))
    save(tmp_path / "b.safetensors", modelopt("b", W))
    (tmp_path / "._a.safetensors").write_bytes(b"\0\5\26\7")
    assert list(nvfp4.load(tmp_path)) == ["a", "b"]


def test_only_an_index_chooses_between_tensors_of_one_name(tmp_path):
    save(tmp_path / "a.safetensors", LAYER)
    save(tmp_path / "b.safetensors", modelopt("proj", ones(W.shape, global_scale=8)))
    with pytest.raises(ValueError, match=r"proj\.weight is in both .*a\.safetensors and .*b\.safetensors"):
        nvfp4.load(tmp_path)
    save_index(tmp_path, dict.fromkeys(LAYER, "b.safetensors") | {"proj.weight_scale_2": "a.safetensors"})
    assert_holds(nvfp4.load(tmp_path)["proj"], W)


def test_a_tensor_that_the_index_leaves_out_still_counts(tmp_path):
    save(tmp_path / "a.safetensors", LAYER | {"proj.pre_quant_scale": np.ones(32, np.float32)})
    save_index(tmp_path, dict.fromkeys(LAYER, "a.safetensors"))
    assert "pre_quant_scale" in nvfp4.load(tmp_path).skipped["proj"]


def test_several_indexes_need_a_choice(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match=r"pass one of a\.safetensors\.index\.json, b\."):
        nvfp4.load(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(tmp_path, indexed):
    files = save_shards(tmp_path, LAYER)
    files[2].unlink()
    if not indexed:
        (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=naming(files[2], "is missing")):
        nvfp4.load(tmp_path)


def test_a_tensor_missing_from_its_shard_is_named(tmp_path):
    files = save_shards(tmp_path, LAYER)
    save(files[1], {"other": np.float32(1)})
    with pytest.raises(ValueError, match=naming(files[1], r"lacks the tensor proj\.weight_scale,")):
        nvfp4.load(tmp_path)


def test_nothing_to_load(tmp_path):
    with pytest.raises(FileNotFoundError, match=naming(tmp_path, r"holds no \.safetensors file")):
        nvfp4.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint file or folder at .*absent"):
        nvfp4.load(tmp_path / "absent")


@pytest.mark.parametrize("length", [0, 5, 40, -1])
def test_a_truncated_file_is_named(tmp_path, length):
    file = save_shards(tmp_path, LAYER)[0]
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=naming(file, "is truncated")):
        nvfp4.load(tmp_path)


def test_a_header_that_disagrees_with_its_data_is_named(tmp_path):
    file = save(tmp_path / "model.safetensors", LAYER)
    file.write_bytes(file.read_bytes().replace(b"[4, 16]", b"[9, 16]"))
    with pytest.raises(ValueError, match=naming(file, "damaged")):
        nvfp4.load(file)


def test_a_file_cut_short_after_opening_is_not_read(tmp_path):
    file = save(tmp_path / "model.safetensors", LAYER)
    layers = nvfp4.load(file)
    os.truncate(file, 100)
    with pytest.raises(ValueError, match=naming(file, "has changed")):
        layers["proj"]


@pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", INDEX])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    save_shards(tmp_path, LAYER)
    (tmp_path / name).write_bytes(LFS_POINTER)
    with pytest.raises(ValueError, match=naming(tmp_path / name, "Git LFS pointer")):
        nvfp4.load(tmp_path)


OLD = ones(W.shape, global_scale=8)


@pytest.mark.parametrize("index", ["whole", "damaged", "gone"])
@pytest.mark.parametrize("name", ["model.safetensors", "MODEL.SAFETENSORS"])
def test_the_single_file_comes_before_older_shards(tmp_path, name, index):
    save_shards(tmp_path, modelopt("proj", OLD) | modelopt("other", OLD))
    save(tmp_path / name, LAYER)
    if index == "damaged":
        (tmp_path / INDEX).write_text("{")
    elif index == "gone":
        (tmp_path / INDEX).unlink()
    layers = nvfp4.load(tmp_path)
    assert list(layers) == ["proj"]
    assert_holds(layers["proj"], W)


def test_an_index_that_names_the_single_file_is_not_older(tmp_path):
    files = {"model.safetensors": LAYER, "draft.safetensors": modelopt("other", W)}
    save_index(tmp_path, {name: save(tmp_path / file, files[file]).name for file in files for name in files[file]})
    assert list(nvfp4.load(tmp_path)) == ["other", "proj"]


def test_the_file_that_the_config_names_comes_first(tmp_path):
    save(tmp_path / "model.safetensors", modelopt("proj", OLD))
    save(tmp_path / "newer.safetensors", LAYER)
    (tmp_path / "config.json").write_text('{"transformers_weights": "newer.safetensors"}')
    assert_holds(nvfp4.load(tmp_path)["proj"], W)


def test_leftovers_of_a_layer_that_the_index_puts_elsewhere_do_not_count(tmp_path):
    other, stale = modelopt("other", W), {"proj.bias": np.ones(4, np.float32), "proj.pre_quant_scale": np.float32(1)}
    save(tmp_path / "a.safetensors", LAYER)
    save(tmp_path / "b.safetensors", other | stale)
    save_index(tmp_path, dict.fromkeys(LAYER, "a.safetensors") | dict.fromkeys(other, "b.safetensors"))
    layers = nvfp4.load(tmp_path)
    assert (layers["proj"].bias, dict(layers.tensors)) == (None, {})


def test_work_grows_only_in_step_with_the_shards(tmp_path, monkeypatch):
    save_shards(tmp_path, {f"t{number}": np.float32(1) for number in range(100)}, count=100)
    (tmp_path / INDEX).unlink()
    names, with_name = [], Path.with_name
    monkeypatch.setattr(Path, "with_name", lambda path, name: names.append(name) or with_name(path, name))
    assert len(nvfp4.load(tmp_path).tensors) == 100
    assert 0 < len(names) < 200


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_a_vast_json_file_is_refused_unread(tmp_path, name):
    save_shards(tmp_path, LAYER)
    with (tmp_path / name).open("wb") as file:
        file.truncate(6 << 30)
    message = naming(tmp_path / name, "limit for a JSON file is 100,000,000")
    with traced_memory() as traced, pytest.raises(ValueError, match=message):
        nvfp4.load(tmp_path)
    assert traced.peak < 10e6


@pytest.mark.parametrize("folder", ["~nobody", "~no-such-user", "line\nbreak", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_folder_with_an_odd_name(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        nvfp4.load(f"{folder}/x")
    Path(folder).mkdir()
    save(Path(folder, "x"), LAYER)
    assert_holds(nvfp4.load(f"{folder}/x")["proj"], W)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt", "model.safetensors"])
def test_nothing_is_unpickled(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match=naming(tmp_path / name, "(pickle|not a safetensors file)")):
            nvfp4.load(path)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_index_saved_on_windows(tmp_path, encoding):
    save_shards(tmp_path, modelopt("größe", W))
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent=2, ensure_ascii=False)
    (tmp_path / INDEX).write_text(text, encoding=encoding, newline="\r\n")
    assert_holds(nvfp4.load(tmp_path)["größe"], W)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}'])
def test_a_malformed_index_is_named(tmp_path, text):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=re.escape(INDEX)):
        nvfp4.load(tmp_path)


@pytest.mark.parametrize("route", ["../", "sub/../../", "{}/", "..\\", "C:", "C:/", "link/", "\0"])
def test_no_index_leads_outside_its_folder(tmp_path, route):
    save(tmp_path / "outside.safetensors", LAYER)
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    (folder / "link").symlink_to(tmp_path)
    save_index(folder, dict.fromkeys(LAYER, route.format(tmp_path) + "outside.safetensors"))
    with pytest.raises(ValueError, match=naming(folder / INDEX, "inside its own folder")):
        nvfp4.load(folder)


def test_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    files = save_shards(snapshot, LAYER)
    for number, file in enumerate([*files, snapshot / INDEX]):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_holds(nvfp4.load(snapshot)["proj"], W)
    assert_holds(nvfp4.load(files[0])["proj"], W)


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    save_shards(tmp_path, LAYER)
    monkeypatch.chdir(tmp_path)
    layers = nvfp4.load(".")
    monkeypatch.chdir(tmp_path.parent)
    assert_holds(layers["proj"], W)


def test_taking_a_layer_maps_only_its_tensors(tmp_path, monkeypatch):
    mapped, map_tensor = [], StoredTensor.map
    monkeypatch.setattr(StoredTensor, "map", lambda tensor: mapped.append(tensor.name) or map_tensor(tensor))
    save_shards(tmp_path, LAYER | modelopt("other", W))
    assert_holds(nvfp4.load(tmp_path)["proj"], W)
    assert sorted(mapped) == sorted(LAYER)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_layer_is_a_read_only_map_of_its_file(tmp_path, producer):
    w = ones((4096, 8192))
    layers = nvfp4.load(save(tmp_path / "model.safetensors", *written_by(producer, "proj", w)), producer="modelopt")
    with traced_memory() as traced:
        weight = layers["proj"].weight
    assert traced.peak < w.scales.nbytes / 2
    assert (weight.codes.flags.writeable, weight.scales.flags.writeable) == (False, False)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs a list of open files")
def test_a_file_is_open_once_and_only_while_its_layers_are_held(tmp_path):
    save_shards(tmp_path, {name: value for n in range(50) for name, value in modelopt(f"p{n}", W).items()})
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    layers = nvfp4.load(tmp_path)
    held = list(layers.values())
    assert len(os.listdir("/dev/fd")) - before <= 3
    del held
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize(
    ("dtype", "nbytes"),
    [("F8_E8M0", 4), ("F4", 2), ("F6_E2M3", 3), ("C64", 32), ("F8_E4M3FNUZ", 4), ("F8_E5M2FNUZ", 4)],
)
def test_a_tensor_of_any_dtype_in_the_format_leaves_its_file_readable(tmp_path, dtype, nbytes):
    """These decide the lowest version of safetensors that will do."""
    header = json.dumps({"p.weight": {"dtype": dtype, "shape": [1, 4], "data_offsets": [0, nbytes]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(nbytes))
    assert dtype in nvfp4.load(tmp_path).skipped["p"]
