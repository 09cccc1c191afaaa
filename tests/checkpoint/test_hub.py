"""A model's name on the hub, against a hub of our own that serves a folder."""

import json

import pytest

import nvfp4
from nvfp4._checkpoint.source import find_model
from nvfp4._tools.cli import main

from tests.helpers.checkpoint_files import INDEX, assert_holds, compressed_tensors, save
from tests.helpers.hub import GATED, NAME
from tests.helpers.products import ones

client = pytest.importorskip("huggingface_hub")

from huggingface_hub import errors  # noqa: E402

W = ones((4, 32))
ROTATION = json.dumps({"rotation_config": {"size": 32}})


def fill(folder, files):
    """A text is written as it is, and a list as the weights of those layers."""
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            (folder / name).write_text(value)
        else:
            save(folder / name, {key: part for layer in value for key, part in compressed_tensors(layer, W).items()})


def index(**files):
    return json.dumps(
        {"weight_map": {key: file for layer, file in files.items() for key in compressed_tensors(layer, W)}}
    )


SHARDS = {"first[1].safetensors": ["a"], "more/second.safetensors": ["b"]}
OF_SHARDS = index(a="first[1].safetensors", b="more/second.safetensors")
SPARE = {"consolidated.safetensors": ["c"]}
LAYOUTS = {  # the files that count, and some that must not be fetched
    "one file": ({"model.safetensors": ["a", "b"]}, SPARE),
    "an index": ({INDEX: OF_SHARDS, **SHARDS}, SPARE),
    "an index of another name": ({"other.safetensors.index.json": OF_SHARDS, **SHARDS}, SPARE),
    "an index that names the usual file": (
        {INDEX: index(a="model.safetensors", b="b.safetensors"), "model.safetensors": ["a"], "b.safetensors": ["b"]},
        SPARE,
    ),
    "named by the config": (
        {"config.json": '{"transformers_weights": "all.json"}', "all.json": OF_SHARDS, **SHARDS},
        SPARE,
    ),
    "no index": ({"a.safetensors": ["a"], "b.SafeTensors": ["b"]}, {"original/c.safetensors": ["c"]}),
}


@pytest.mark.parametrize("subfolder", ["", "inner"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_name_fetches_the_weights_that_its_folder_opens_and_no_others(hub, layout, subfolder):
    wanted, spare = LAYOUTS[layout]
    fill(hub.folder / subfolder, wanted | spare)
    folder = find_model(NAME, subfolder)
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} == wanted.keys()
    layers = nvfp4.load(folder)
    assert list(layers) == list(nvfp4.load(hub.folder / subfolder)) == ["a", "b"]
    assert_holds(layers["b"], W)


def test_a_tokenizer_is_fetched_in_any_form(hub):
    names = "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "additional_chat_templates/tools.jinja"
    fill(hub.folder, {"model.safetensors": ["a"]} | {name: name for name in names})
    folder = find_model(NAME)
    assert tuple((folder / name).read_text() for name in names) == names


@pytest.mark.parametrize("record", ["quantization_config.json", "quantize_config.json"])
def test_inspect_says_the_same_of_a_name_as_of_its_folder(hub, record, capsys):
    fill(hub.folder, {"model.safetensors": ["a"], record: ROTATION})
    printed = [(main(["inspect", source]), capsys.readouterr().out) for source in (NAME, str(hub.folder))]
    assert printed[0] == printed[1]
    assert f"{record} records a rotation" in printed[0][1]


def test_the_hubs_reason_is_kept_whole(hub):
    fill(hub.folder, {"model.safetensors": ["a"], "config.json": "{}"})
    hub.is_gated = True
    with pytest.raises(OSError, match=" ".join(GATED.split())):
        find_model(NAME)


@pytest.mark.skipif(not hasattr(errors, "IncompleteSnapshotError"), reason="needs a hub that lists its cache")
def test_offline_the_cache_may_lack_a_licence_but_not_a_record_or_weights(hub):
    unneeded = {"LICENSE": "", "vocab.json": "{}", "hf_quant_config.json": "{}"}
    fill(hub.folder, {INDEX: OF_SHARDS, **SHARDS, "quantization_config.json": "{}", **unneeded})
    for cached, lacking in ([INDEX], "quantization_config.json"), (["quant*", "first*"], "second"):
        client.snapshot_download(NAME, allow_patterns=cached)
        with pytest.raises(OSError, match=lacking):
            find_model(NAME, local_files_only=True)
    client.snapshot_download(NAME, allow_patterns="more/*")
    assert list(nvfp4.load(find_model(NAME, local_files_only=True))) == ["a", "b"]
