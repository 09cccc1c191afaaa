"""Models with outliers like real ones': massive activations, large norm weights, large biases and peaked attention."""

from dataclasses import replace

import numpy as np
import pytest

from nvfp4._core.formats import BFLOAT16, FLOAT16
from nvfp4.llm import Model
from nvfp4.llm._cpu.operations import Interpreter
from nvfp4.llm._gpu.float16_norms import with_float16_norms
from nvfp4.llm._options import Options
from nvfp4.llm._program import RmsNorm
from nvfp4.llm._runner import Segment, Sequence

from tests.helpers.models import HYBRID, MixedToy, Toy, assert_close, random_ids

ALL_BUT_V = r"(q|k|o|gate|up|down)_proj\.weight"  # so that v's weights are an array, which a test can edit
TOYS = {
    "nvfp4": lambda **config: Toy(ALL_BUT_V, **config),
    "fp8": lambda **config: MixedToy({ALL_BUT_V: "row"}, **config),
    "bfloat16": lambda **config: Toy("nothing", **config),
    "float16": lambda **config: Toy("nothing", np.float16, **config),
    "float32": lambda **config: Toy("nothing", np.float32, **config),
}
RESIDENT_FORMATS = "nvfp4", "fp8", "bfloat16"
SINK, OUTLIER = 7, 11  # a token, and a channel
IDS = [SINK, *random_ids(199)]


@pytest.fixture(params=[pytest.param(way, marks=pytest.mark.gpu) for way in ("launches", "resident")])
def is_resident(request):
    if request.param == "resident":
        request.getfixturevalue("has_tma")
    return request.param == "resident"


def with_outliers(format):
    """One channel is large for every token, and massive for the first. It dominates queries and keys, and no other
    layer takes much notice of it.
    """
    toy = TOYS[format](model_type="qwen2", num_hidden_layers=4)
    for name, values in toy.values.items():
        if "norm" in name:
            values[OUTLIER] = 12 if "input_layernorm" in name else 0.01
        elif name.endswith("v_proj.weight"):
            values[:, OUTLIER] = 0
        elif name.endswith("k_proj.bias"):
            values[15] = 200
    table = toy.values["model.embed_tokens.weight"]
    table *= 4
    table[:, OUTLIER] = 8
    table[SINK, [3, OUTLIER]] = 8000, -30000
    return toy


def with_scaled_norms(factor):
    """The first norm is multiplied by a power of two, and the layers that read its result are divided by that."""
    toy = Toy()
    toy.values["model.layers.0.input_layernorm.weight"] *= factor
    for name in (f"model.layers.0.self_attn.{each}_proj.weight" for each in "qkv"):
        toy.values[name] = replace(toy.values[name], global_scale=toy.values[name].global_scale / factor)
    return toy


def program_of(folder):
    return Model(folder, device="cpu", quantize=False)._runner._program


def errors_of(logits, wanted):
    return np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def logits_in_steps(model, ids, count):
    """Runs `count` tokens in each step. A step of one token samples, which makes it a step of decode."""
    runner, sequence, logits = model._runner, Sequence(list(ids), Options()), []
    pages = [runner.new_page() for _ in range(0, len(ids), runner.page_tokens)]
    for start in range(0, len(ids), count):
        stop = min(start + count, len(ids))
        list(runner.run([Segment(sequence, start, stop, pages, count == 1)]))
        logits.append(runner.logits(stop - start))
    return np.concatenate(logits)


def assert_close_in_prefill_and_decode(folder, ids, wanted, is_resident):
    model = Model._of(program_of(folder), "cuda", len(ids) + 1, is_resident=is_resident)
    assert model._runner._resident_tokens == (8 if is_resident else 0), model._runner.way
    for count in 512, 8, 1:
        assert_close(errors_of(logits_in_steps(model, ids, count), wanted), "cuda")


def test_a_qwen2_with_outliers(fixtures, is_resident):
    folder = fixtures / "models" / "qwen2-outliers"
    expected = np.load(folder / "logits.npz")
    assert_close_in_prefill_and_decode(folder, expected["tokens"].tolist(), expected["logits"], is_resident)


@pytest.mark.parametrize("format", RESIDENT_FORMATS)
def test_a_channel_that_dominates_queries_and_keys(format, is_resident, tmp_path):
    toy = with_outliers(format)
    assert_close_in_prefill_and_decode(toy.save(tmp_path), IDS, toy.logits(IDS), is_resident)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["float16", "float32"])
def test_such_a_channel_with_weights_that_only_launches_take(format, tmp_path):
    toy = with_outliers(format)
    assert_close_in_prefill_and_decode(toy.save(tmp_path), IDS, toy.logits(IDS), is_resident=False)


@pytest.mark.parametrize("format", RESIDENT_FORMATS)
def test_a_wide_residual_stream_whose_bands_differ_in_size(format, is_resident, tmp_path, rng):
    """The resident kernel scales each 16 values of a norm's result apart, and takes this many in several chunks."""
    toy, ids = TOYS[format](hidden_size=6416, num_hidden_layers=1), random_ids(21)
    table = toy.values["model.embed_tokens.weight"]
    table *= np.exp2(rng.integers(-2, 3, (len(table), 401))).repeat(16, axis=1).astype(table.dtype)
    assert_close_in_prefill_and_decode(toy.save(tmp_path), ids, toy.logits(ids), is_resident)


@pytest.mark.parametrize("factor", [2.0**-24, 2.0**20])
def test_a_norm_whose_results_are_outside_the_range_of_float16(factor, is_resident, tmp_path):
    toy, ids = with_scaled_norms(factor), random_ids(21)
    assert_close_in_prefill_and_decode(toy.save(tmp_path), ids, toy.logits(ids), is_resident)


@pytest.mark.parametrize(("exponent", "dtype"), [(-15, BFLOAT16), (-13, FLOAT16), (11, FLOAT16), (13, BFLOAT16)])
def test_attentions_input_is_float16_if_it_fits(exponent, dtype, tmp_path):
    program = with_float16_norms(program_of(with_scaled_norms(2.0**exponent).save(tmp_path)))
    assert [each.out.dtype for each in program.body if isinstance(each, RmsNorm)] == [
        dtype,
        BFLOAT16,
        FLOAT16,
        BFLOAT16,
    ]


def test_recurrences_input_is_float16_too(tmp_path):
    program = with_float16_norms(program_of(Toy(**HYBRID).save(tmp_path)))
    assert [each.out.dtype for each in program.body if isinstance(each, RmsNorm)] == [FLOAT16, BFLOAT16] * 2


def test_the_types_of_a_gpus_buffers_keep_enough_bits(tmp_path, monkeypatch):
    """The CPU runs the GPU's program, and rounds each result to the type that its buffer has on a GPU."""
    program = program_of(with_outliers("nvfp4").save(tmp_path))
    wanted, apply_all = Model._of(program, "cpu", len(IDS)).logits(IDS), Interpreter._apply_all

    def apply_and_round(self, operations, buffers, gathered):
        for each in operations:
            apply_all(self, [each], buffers, gathered)
            buffers[each.out][:] = buffers[each.out].astype(each.out.dtype)

    monkeypatch.setattr(Interpreter, "_apply_all", apply_and_round)
    in_bfloat16, in_float16 = (
        np.median(errors_of(Model._of(each, "cpu", len(IDS)).logits(IDS), wanted))
        for each in (program, with_float16_norms(program))
    )
    assert in_float16 < 0.01
    assert in_bfloat16 > 0.025, "this model no longer shows the difference"
