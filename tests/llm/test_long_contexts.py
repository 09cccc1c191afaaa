"""The cache's options on real models: its budget, the host store, windows and 8 bits, and drafts that share a read."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from nvfp4._core import host_memory
from nvfp4.llm import Model
from nvfp4.llm._cpu.runner import CpuRunner
from nvfp4.llm._workbench import fix_draft_count, share_reads

from tests.helpers.answers import assert_no_page_is_held, errors_of, ids_of, limit_memory, logprob_errors
from tests.helpers.families import GEMMA4_MOE, NEMOTRON_H, QWEN4_MOE, saved
from tests.helpers.models import HYBRID, Toy, assert_close, random_ids, relative_errors

MIXED_WINDOWS = {"model_type": "qwen2", "num_hidden_layers": 3, "use_sliding_window": True, "max_window_layers": 1}
CONFIGS = {
    "attention": {},
    "window": {"model_type": "mistral", "sliding_window": 21},
    "some windows": MIXED_WINDOWS | {"sliding_window": 13},
    "state": HYBRID,
    "gemma": GEMMA4_MOE | {"sliding_window": 13},
    "mamba": NEMOTRON_H,
    "streams": QWEN4_MOE | {"indexer_compress_ratio": 3, "indexer_budget": 36},
}


@pytest.fixture(autouse=True)
def _small_pages_and_a_host_store_on_the_cpu(monkeypatch):
    monkeypatch.setattr(CpuRunner, "page_tokens", 8)
    monkeypatch.setattr(CpuRunner, "max_host_bytes", 1 << 30)


def toy(config):
    return Toy(max_position_embeddings=65536, **config)


@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.parametrize("kind", CONFIGS)
def test_any_conversations_in_any_budgets_agree_with_the_logits_and_leak_nothing(
    kind, kv_bits, decoder_device, tmp_path
):
    folder = saved(CONFIGS[kind], tmp_path)
    model, uncached = (Model(folder, device=decoder_device, kv_bits=kv_bits) for _ in range(2))
    cache, size, layout = model._engine.cache, model._runner.page_tokens, model._runner.layout
    uncached._engine.cache.budget = uncached._engine.cache.host.max_pages = 0
    limit_memory(model, layout.most_pages(7 * size) - layout.state_pages + 1)
    errors, options, restored = [], {"max_tokens": 5, "temperature": 1, "seed": 0}, []
    borrow = cache.host.borrow
    cache.host.borrow = lambda key: restored.append(key) or borrow(key)

    @settings(max_examples=4, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(seed=st.integers(0, 999), budget=st.sampled_from([0, 1, 4, 99]), host_pages=st.sampled_from([99, 2, 0]))
    def converse(seed, budget, host_pages):
        rng, cache.budget, cache.host.max_pages = np.random.default_rng(seed), budget, host_pages
        chats = [rng.integers(211, size=size + 3).tolist()] * 3
        for _ in range(3):
            chats = [chat + rng.integers(211, size=rng.integers(1, size + 2)).tolist() for chat in chats]
            answers = [list(each) for each in [model.generate(chat, **options) for chat in chats]]
            errors.extend(errors_of(uncached, chat, tokens) for chat, tokens in zip(chats, answers, strict=True))
            chats = [chat + ids_of(tokens) for chat, tokens in zip(chats, answers, strict=True)]
        assert list(model.generate(chats[0], **options)) == list(uncached.generate(chats[0], **options))
        assert_no_page_is_held(model)

    converse()
    assert restored
    # With 8 bits, the least difference in rounding can change a code, even on the CPU.
    assert_close(np.concatenate(errors), model.device if kv_bits == 16 else "cuda")


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_prefix_that_comes_back_from_the_host_gives_the_same_bits(kind, device, tmp_path):
    model = Model(saved(CONFIGS[kind], tmp_path), device=device, cache=0)
    size, options = model._runner.page_tokens, {"max_tokens": 6, "temperature": 1, "seed": 1, "top_logprobs": 3}
    prompt = random_ids(3 * size + 5)
    cold = model.generate(prompt, **options)
    wanted = list(cold)
    list(model.generate(random_ids(4 * size), max_tokens=1))  # This overwrites the device's pages.
    warm = model.generate(prompt, **options)
    assert (list(warm), cold.cached_tokens, warm.cached_tokens) == (wanted, 0, 3 * size)
    assert_no_page_is_held(model)
    assert model._engine.cache.kept == 0


def test_a_host_with_no_memory_to_spare_only_loses_cached_pages(device, tmp_path, monkeypatch):
    model = Model(toy(HYBRID).save(tmp_path), device=device, cache=0)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 0)
    prompt = random_ids(2 * model._runner.page_tokens + 1)
    wanted, again = list(model.generate(prompt, max_tokens=3)), model.generate(prompt, max_tokens=3)
    assert (list(again), again.cached_tokens) == (wanted, 0)


def test_the_budget_is_in_bytes_and_by_default_holds_a_whole_context(device, tmp_path):
    folder = toy(HYBRID).save(tmp_path)
    default = Model(folder, device=device)
    layout = default._runner.layout
    assert default._engine.cache.budget > layout.most_pages(default.context)
    model = Model(folder, device=device, cache=float(3 * layout.page_bytes + 1))
    list(model.generate(random_ids(9 * layout.page_tokens), max_tokens=1))
    assert_no_page_is_held(model)
    assert model._engine.cache.kept == 3


@pytest.mark.parametrize(
    "option",
    [
        *({"cache": each} for each in (-1, 1.5, "8GB", True, float("nan"), float("inf"))),
        *({"kv_bits": each} for each in (4, 32, 0, None, "8", 8.0, True)),
    ],
    ids=str,
)
def test_an_option_that_makes_no_sense_is_refused_before_anything_is_read(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Model("no/such-model", **option)


@pytest.mark.parametrize("kind", ["window", "some windows"])
def test_a_window_frees_what_has_left_it_and_the_logits_are_transformers(kind, decoder_device, tmp_path):
    weights = toy(CONFIGS[kind])
    model = Model(weights.save(tmp_path), device=decoder_device)
    size, layout = model._runner.page_tokens, model._runner.layout
    prompt = random_ids(9 * size - 4)
    limit_memory(model, layout.most_pages(10 * size))
    assert layout.most_pages(10 * size) < 10 * len(layout.groups) - 4
    tokens = list(model.generate(prompt, max_tokens=12, temperature=1, seed=0))
    wanted = weights.logits(prompt + ids_of(tokens))[len(prompt) - 1 : -1]
    assert_close(logprob_errors([token.logprob for token in tokens], ids_of(tokens), wanted), model.device)


# Eight bits

HEADS = [
    {"head_dim": 16},
    {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 3},
    {"head_dim": 80, "num_attention_heads": 10, "hidden_size": 80},
    {"head_dim": 128, "num_attention_heads": 8, "model_type": "mistral", "sliding_window": 700},
    {"head_dim": 256, "num_attention_heads": 11, "num_key_value_heads": 1, "hidden_size": 176},
    {"head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 1},
]


@pytest.mark.parametrize("config", HEADS, ids=lambda config: config["head_dim"])
def test_8_bits_lose_a_little_in_prefill_and_decode(config, device, tmp_path):
    weights, prompt = toy(config), random_ids(1010 if device == "cuda" else 60)
    model = Model(weights.save(tmp_path), device=device, kv_bits=8)
    tokens = list(model.generate(prompt, max_tokens=30, temperature=1, seed=0))
    ids = prompt + ids_of(tokens)
    wanted = weights.logits(ids)
    in_prefill = relative_errors(model.logits(ids), wanted)
    in_decode = logprob_errors([each.logprob for each in tokens], ids[-30:], wanted[-31:-1])
    # This model's attention is so sharp that exact arithmetic on the rounded cache is off by about 0.02.
    for median, high in np.percentile(in_prefill, (50, 90)), np.percentile(in_decode, (50, 90)):
        assert (1e-3 < median < 0.04, high < 0.09) == (True, True), (median, high)


def test_the_cpu_rotates_each_key_and_rounds_each_head_of_each_token_to_8_bits(tmp_path, monkeypatch):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    attend = llama.eager_attention_forward

    def rounded(rows):
        scales = rows.abs().amax(dim=-1, keepdim=True) / 127
        return (rows / scales).round() * scales

    def attend_to_rounded(module, queries, keys, values, *rest, **options):
        size = keys.shape[-1]
        signs = keys.new_tensor([[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)])
        return attend(module, queries, rounded(keys @ signs) @ signs / size, rounded(values), *rest, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", attend_to_rounded)
    weights, ids = toy({"head_dim": 32}), random_ids(40)
    errors = relative_errors(Model(weights.save(tmp_path), device="cpu", kv_bits=8).logits(ids), weights.logits(ids))
    assert (np.median(errors) < 1e-4, errors.max() < 0.01) == (True, True), errors


def test_a_nan_is_not_lost_in_8_bits(device, tmp_path):
    weights = toy({"num_hidden_layers": 1})
    weights.values["model.embed_tokens.weight"][7] = np.nan
    model = Model(weights.save(tmp_path), device=device, kv_bits=8)
    with pytest.raises(ValueError, match="NaN"):
        list(model.generate([7, 1, 2], max_tokens=1))
    assert len(list(model.generate([1, 2], max_tokens=2, logit_bias={7: -100}))) == 2


def test_a_key_or_a_value_of_zeros_stays_zeros_in_8_bits(device, tmp_path):
    weights = toy({"num_hidden_layers": 1})
    weights.values["model.embed_tokens.weight"][7] = 0
    got = Model(weights.save(tmp_path), device=device, kv_bits=8).logits(ids := [1, 7, 7, 2, 3])
    assert relative_errors(got, weights.logits(ids)).max() < 0.1


# Drafts that share a read


@pytest.mark.gpu
@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.parametrize("config", HEADS[1:], ids=lambda config: config["head_dim"])
def test_drafts_after_long_and_short_contexts_share_a_read(config, kv_bits, tmp_path):
    """A bias makes every token 5, so every draft is right, and each has a logprob that depends on its attention."""
    model = Model(toy(config).save(tmp_path), device="cuda", drafts=7, kv_bits=kv_bits)
    share_reads(model)
    errors = []
    for drafts, lengths in (7, [20_470]), (2, [1]), (3, [20_470, 1, 507, 2000, 60]), (1, [20_470, *range(1, 32)]):
        fix_draft_count(model, drafts)
        prompts = [random_ids(20_470)[:length] for length in lengths]
        answers = [model.generate(each, max_tokens=19 - at % 5, logit_bias={5: 100}) for at, each in enumerate(prompts)]
        tokens = list(map(list, answers))
        assert answers[0].steps < 15
        errors += [errors_of(model, *each) for each in zip(prompts, tokens, strict=True)]
    assert any(
        key[1].context.name == "SHARED" for key in model._runner._steps.kept if key[0] == "_decode" and key[2].count
    )
    assert_close(np.concatenate(errors), "cuda")
    assert max(map(max, errors)) < 0.15
