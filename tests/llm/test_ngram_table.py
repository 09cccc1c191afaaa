"""Qwen4's table of n-grams: each way of storing it, what is refused, and that it is not read whole."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4.llm import Model, _ngrams
from nvfp4.llm._ngrams import MappedRows, TablePart

from tests.helpers.answers import errors_of, ids_of
from tests.helpers.models import assert_close, random_ids, relative_errors

TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"
NAMES = {"float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "uint8": "U8", "int64": "I64"}
FP8, SCALE = ml_dtypes.float8_e4m3fn, 2**-5


@pytest.fixture
def stored(fixtures, tmp_path):
    """Returns the fixture's table, and a function that saves that model with other tensors for it, in two files."""
    source = fixtures / "models" / "qwen4-moe"
    tensors = {name: each.read() for name, each in nvfp4.load(source)._all_tensors.items()}
    table = np.concatenate([tensors.pop(f"{TABLE}.shard_{at}.weight") for at in range(16)]).astype(np.float32)

    def save(name, own):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").symlink_to(source / "config.json")
        everything, index = [*(tensors | own).items()], {}
        for file, part in ("a.safetensors", everything[::2]), ("b.safetensors", everything[1::2]):
            ends = np.cumsum([values.nbytes for _, values in part]).tolist()
            header = {
                key: {
                    "dtype": NAMES[values.dtype.name],
                    "shape": values.shape,
                    "data_offsets": (end - values.nbytes, end),
                }
                for (key, values), end in zip(part, ends, strict=True)
            }
            text = json.dumps(header).encode()
            data = b"".join(values.tobytes() for _, values in part)
            (folder / file).write_bytes(len(text).to_bytes(8, "little") + text + data)
            index |= dict.fromkeys(header, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        return folder

    return table, save


def in_shards(values):
    """There are more than ten, so that their order is not that of their names, and they differ in length."""
    return {f"{TABLE}.shard_{at}.weight": each for at, each in enumerate(np.array_split(values, 13))}


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("scale_type", [np.float32, ml_dtypes.bfloat16])
def test_a_table_in_fp8_gives_what_its_values_give(stored, is_whole, scale_type, device):
    (table, save), ids = stored, random_ids(60, 101)
    codes = (table / SCALE).astype(FP8)
    own = {f"{TABLE}.weight": codes} if is_whole else in_shards(codes)
    folder = save("fp8", own | {f"{TABLE}.weight_scale": np.array([SCALE], scale_type)})
    dense = save("dense", {f"{TABLE}.weight": codes.astype(np.float32) * SCALE})
    other = save("other", in_shards(table[::-1].copy()))
    got, wanted, unlike = (Model(each, device=device).logits(ids) for each in (folder, dense, other))
    assert np.array_equal(got, wanted)
    assert np.median(relative_errors(unlike, wanted)) > 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: {}, f"lacks {TABLE}.weight"),
        (lambda table: in_shards(table[:-200]), "its heads need"),
        (lambda table: in_shards(table) | {f"{TABLE}.shard_20.weight": table}, "shard_20"),
        (lambda table: in_shards(table[:, :8].copy()), "rows of 16 values"),
        (lambda table: in_shards(table.astype(FP8)), "needs one number"),
        (lambda table: {f"{TABLE}.weight": table.astype(np.uint8)}, "got U8"),
        (lambda table: in_shards(table) | {f"{TABLE}.weight_scale": np.ones(1, np.float32)}, "weight_scale"),
        (lambda table: {TABLE.replace("ngram_embedding", "layer_multipliers"): np.ones(3, np.float32)}, "of I64"),
        (
            lambda table: {
                TABLE.replace("embedding.ngram_embedding", "embedding.ngram_heads_offsets"): np.full(16, -1)
            },
            "negative",
        ),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(stored, change, message):
    table, save = stored
    with pytest.raises(ValueError, match=re.escape(message)):
        Model(save("model", change(table)), device="cpu")


def test_only_the_rows_of_a_steps_tokens_are_read(fixtures, device, monkeypatch):
    counts, read = [], MappedRows.__call__
    monkeypatch.setattr(MappedRows, "__call__", lambda self, rows: counts.append(len(rows)) or read(self, rows))
    model = Model(fixtures / "models" / "qwen4-moe", device=device, drafts=0)
    assert counts == []
    assert len(list(model.generate(random_ids(1700, 90), max_tokens=3, stop_ids=()))) == 3
    assert sum(counts) == 16 * 1702


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_batch_with_masks_gets_its_own_rows(fixtures, drafts, device):
    model = Model(fixtures / "models" / "qwen4-moe", device=device, drafts=drafts)
    prompts, options = [random_ids(length, 101) for length in (1, 5, 9)], {"temperature": 1, "seed": 0, "stop_ids": ()}
    answers = [model.generate(each, max_tokens=20 + len(each), **options) for each in prompts]
    allowed = np.array([0, -1, 0, 0], np.int32)
    answers[1]._request.masks = lambda drafts: np.tile(allowed, (1 + len(drafts), 1))
    tokens = list(map(list, answers))
    assert_close(np.concatenate([errors_of(model, *each) for each in zip(prompts, tokens, strict=True)]), device)
    assert [32 <= each < 64 for each in ids_of(tokens[1])] == [True] * 25


def test_rows_that_come_from_the_disk_are_asked_for_together(tmp_path, monkeypatch):
    values, blocks, asked = np.arange(90_000, dtype=np.float32).reshape(-1, 300), [0, 0, 8, 8], []
    (tmp_path / "table").write_bytes(b"abc" + values.tobytes())
    monkeypatch.setattr(_ngrams, "_blocks_read", lambda: blocks.pop(0))
    table, rows = MappedRows([TablePart(tmp_path / "table", 3, 300)], values.dtype, 300), np.array([299, 0, 3])
    real = table._maps[0]
    table._maps = [type("Map", (), {"madvise": lambda _, *range: asked.append(range[1:]) or real.madvise(*range)})()]
    for count in 0, 3, 3:
        assert (table(rows).tolist(), len(asked)) == (values[rows].tolist(), count)
    assert [start + length for start, length in asked] == (3 + 1200 * (rows + 1)).tolist()
