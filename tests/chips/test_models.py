"""Full-size models load and run on a stand-in for every chip, which checks each launch against its cubin."""

import itertools
import re

import numpy as np
import pytest

from nvfp4 import _driver
from nvfp4._plan.choose import choose
from nvfp4._plan.kernels.gemm import Gemm
from nvfp4.llm import Model
from nvfp4.llm._gpu.calls.kernel_call import StepShape
from nvfp4.llm._gpu.launches import Launcher, in_order
from nvfp4.llm._gpu.workspace import SCORED_TOKENS, scores_pitch
from nvfp4.llm._program import Index

from tests.helpers.answers import ids_of
from tests.helpers.stand_in import CHIPS
from tests.helpers.stand_in.kernels import LOGPROB

MODELS = "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3.6-27B", "Qwen3.6-35B-A3B"


def assert_answers(model, lengths, count=4, **options):
    """The stand-in's sampler counts up, so an answer shows that each step had the right token in the right row."""
    prompts = [range(1000 * at, 1000 * at + length) for at, length in enumerate(lengths)]
    answers = [model.generate(prompt, max_tokens=count, **options) for prompt in prompts]
    assert list(map(ids_of, answers)) == [list(range(each.stop, each.stop + count)) for each in prompts]


def has_run(gpu, start):
    return any(name.startswith(start) for name in gpu.launched)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_step(name, chip, stand_in, sparse):
    gpu = stand_in(chip)
    model = Model(sparse(name), device="cuda", drafts=3)
    gpu.launched.clear()  # of any trial

    assert_answers(model, [1100])
    assert_answers(model, [3, 2600], count=9)
    assert_answers(model, [1, 3300], count=1)
    assert_answers(model, [1030, 7, 30], temperature=0.7, top_k=20, presence_penalty=1.5)
    assert_answers(model, [9, 7, 30])
    assert_answers(model, [2] * 40)
    masked = model.generate([5], max_tokens=3)
    mask = (np.arange(model._vocabulary // 32) == 2).astype(np.int32)
    masked._request.masks = lambda drafts: np.tile(mask, (1 + len(drafts), 1))
    assert ids_of(masked) == [64] * 3
    assert model.score(range(100)).tolist() == [LOGPROB] * 99

    is_hybrid = name.startswith("Qwen3.6")
    wanted = {
        "flash_attention": True,
        "flash_attention_16_256_tall": is_hybrid and CHIPS[chip].block_shared_bytes > 128 << 10,
        "gemm_nvfp4": True,
        "gemm_fp8": is_hybrid,
        "gemm_sort": "A3B" in name,
        "decode_attention_8": True,
        "resident": CHIPS[chip].is_hopper_or_later,
        "route": "A3B" in name,
        "delta_scan": is_hybrid,
        "delta_step_8": is_hybrid,
        "shift": is_hybrid,  # which only an MTP head has
        "draft_from_text": not is_hybrid,
    }
    assert {start: has_run(gpu, start) for start in wanted} == wanted


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("Gemma-4-31B", {"flash_attention_{}_512", "soft_cap"}),
        ("Gemma-4-26B-A4B", {"flash_attention_{}_512", "route", "dense_beside"}),
        ("Nemotron-3.5-Lightning", {"flash_attention_{}_128", "mamba_step_1", "mamba_step_8", "delta_scan", "shift"}),
        (
            "Qwen4-35B-A3B",
            {
                "sparse_attention_{}_256",
                "flash_attention_{}_256",
                "index_select",
                "mixer_up",
                "mixer_mix",
                "ngram_gate",
                "shift",
            },
        ),
    ],
)
def test_the_families_that_run_only_by_launches(name, kernels, kv_bits, chip, stand_in, sparse):
    gpu = stand_in(chip)
    model = Model(
        sparse(name, num_hidden_layers=6, hybrid_override_pattern="MEM*E"), device="cuda", drafts=3, kv_bits=kv_bits
    )
    for lengths in [2600], [1030, 7, 30], [2] * 40:
        assert_answers(model, lengths, count=9)
    assert [each for each in kernels if not has_run(gpu, each.format(kv_bits))] == []
    assert model._runner.way.startswith("launches")


@pytest.mark.parametrize("chip", ["H100", "RTX 5090", "RTX 4090"])
def test_a_shared_expert_is_a_branch_from_the_router_to_the_sum(chip, stand_in, sparse):
    gpu = stand_in(chip)
    assert_answers(Model(sparse("Qwen4-35B-A3B", num_hidden_layers=4), device="cuda", drafts=0), [5])
    router, total = "dense_8_bfloat16_bfloat16", "direct_nvfp4_bfloat16_weighted"
    for kernels in (
        (router, "route", "direct_nvfp4_bfloat16_gated", total),
        (router, "direct_fp8_bfloat16_gated", "sigmoid_gate", "direct_fp8_bfloat16_plain", total),
    ):
        assert set(itertools.pairwise(kernels)) <= gpu.edges


def test_a_branch_leaves_the_workspace_to_the_routed_experts(stand_in, sparse, monkeypatch):
    def with_the_gemm_tuned(problem, chip, kernel, overlap, tuned):
        return choose(problem, chip, kernel, overlap, next(iter(Gemm.candidates(problem, chip)), None))

    monkeypatch.setattr("nvfp4._runtime.gemv.choose", with_the_gemm_tuned)
    gpu = stand_in("H100")
    runner = Model(sparse("Qwen4-35B-A3B", num_hidden_layers=4), device="cuda", drafts=0)._runner
    gpu.edges.clear()
    launcher = Launcher(StepShape(runner._memory, 8, is_decode=True))
    _driver.KernelGraph(_driver.get_device(0), in_order(launcher.of(runner._program.body)))
    routed = "dense_8_bfloat16_bfloat16", "route", "gemm_sort"
    shared = "dense_8_bfloat16_bfloat16", "direct_fp8_bfloat16_gated", "sigmoid_gate", "direct_fp8_bfloat16_plain"
    assert {*itertools.pairwise(routed), *itertools.pairwise(shared)} <= gpu.edges


def test_an_index_has_room_for_a_context_beyond_the_models_own(stand_in, sparse):
    stand_in("H100")
    folder = sparse("Qwen4-35B-A3B", num_hidden_layers=4, max_position_embeddings=4096)
    runner = Model(folder, device="cuda", context=2_000_000)._runner
    indexes, memory = [each for each in runner._program.operations if isinstance(each, Index)], runner._memory
    end = memory.scratch["workspace"].pointer + memory.scratch["workspace"].nbytes
    assert [scores_pitch(each) >= 500_000 for each in indexes] == [True] * 3
    assert end - memory.workspace_of(indexes[0])["scores"] >= 4 * SCORED_TOKENS * 500_000
    with pytest.raises(ValueError, match="context must be at most 2,097,152"):
        Model(folder, device="cuda", context=3_000_000)


@pytest.mark.parametrize("chip", ["B200", "RTX 3090"])
def test_steps_without_graphs(chip, stand_in, sparse, monkeypatch):
    gpu = stand_in(chip)
    monkeypatch.setenv("NVFP4_NO_GRAPHS", "1")
    monkeypatch.setattr(gpu, "cuGraphCreate", lambda _: pytest.fail("a graph was made"))
    assert_answers(Model(sparse("Qwen3.6-35B-A3B", num_hidden_layers=4), device="cuda"), [600, 3])


@pytest.mark.parametrize("chip", ["RTX 4090", "Jetson Orin"])
def test_a_model_that_does_not_fit_is_refused_before_any_upload(chip, stand_in, sparse):
    gpu = stand_in(chip)
    gpu.memory.leave_free(16 * 10**9)
    with pytest.raises(ValueError, match=r"needs 2\d\.\d\d GB and cuda:0 has 16\.00 GB free"):
        Model(sparse("Qwen3.6-27B"), device="cuda")
    assert gpu.memory.least_free > 15.9e9


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Qwen3.6-27B"])
def test_an_8_bit_cache_takes_half_the_memory(name, chip, stand_in, sparse):
    gpu = stand_in(chip)
    model = Model(sparse(name, num_hidden_layers=8), device="cuda", drafts=3, kv_bits=8)
    assert_answers(model, [600, 7])
    assert_answers(model, [2] * 40)
    kernels = (each for each in gpu.launched if re.search("attention|resident|rope", each))
    attention = {each.removesuffix("_tall").rpartition("_")[0] for each in kernels}
    assert attention == {"rope_and_cache_8", "flash_attention_8"}
    layers = model._runner._program.attentions
    assert sum(each.cache.position_bytes for each in layers) < 0.52 * sum(2 * each.cache.values for each in layers)


@pytest.mark.parametrize("chip", ["H100", "RTX 5090", "A100"])
def test_drafts_share_a_read_only_after_a_long_context(chip, stand_in, sparse):
    gpu = stand_in(chip)
    model = Model(sparse("Qwen3.6-27B", num_hidden_layers=4), device="cuda", drafts=3)
    for length, is_shared in (500, False), (40_000, True):
        gpu.launched.clear()
        assert len(list(model.generate(np.arange(length) % 200, max_tokens=9))) == 9
        assert (has_run(gpu, "decode_attention") or has_run(gpu, "resident")) != is_shared
