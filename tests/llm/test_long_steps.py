"""Steps of several whole spans, and the answers that ride with them."""

import numpy as np
import pytest

from nvfp4.llm import Model
from nvfp4.llm._cpu.runner import CpuRunner

from tests.helpers.answers import errors_of, watch
from tests.helpers.families import GEMMA4_MOE, NEMOTRON_H, QWEN4_MOE, saved
from tests.helpers.models import HYBRID, HYBRID_MOE, MOE, MixedToy, Toy, assert_close, random_ids

WIDE_HEADS = {"head_dim": 256, "num_attention_heads": 6, "num_key_value_heads": 2}
TOYS = {
    "attention": lambda **more: Toy(head_dim=128, **more),
    "window": lambda **more: Toy(model_type="mistral", sliding_window=5000, **more),
    "experts": lambda **more: Toy(**MOE | more),
    "16-bit weights": lambda **more: Toy("nothing", **HYBRID_MOE | more),
    "hybrid": lambda **more: Toy(**HYBRID | WIDE_HEADS | more),
    "FP8 and experts": lambda **more: MixedToy({r"attn\..*proj(_qkv|_z)?\.": "row"}, r"experts\.", **HYBRID_MOE | more),
}
TWINS = {
    "gemma": GEMMA4_MOE | {"global_head_dim": 512},
    "mamba": NEMOTRON_H,
    "streams": QWEN4_MOE,
    "streams, with a budget that ends within a step": QWEN4_MOE | {"indexer_budget": 1200},
}


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(CpuRunner, "page_tokens", 8)


@pytest.mark.parametrize(
    ("kind", "kv_bits"), [*((kind, 16) for kind in (*TOYS, *TWINS)), ("hybrid", 8), ("attention", 8), ("gemma", 8)]
)
def test_a_spans_bits_do_not_depend_on_its_step(kind, kv_bits, device, tmp_path):
    """On a GPU the prompt is long enough for attention to split its keys, in two ways."""
    folder = TOYS[kind](max_position_embeddings=16384).save(tmp_path) if kind in TOYS else saved(TWINS[kind], tmp_path)
    models = [Model(folder, device=device, kv_bits=kv_bits, drafts=0) for _ in range(3)]
    at_once, one_by_one, with_riders = models
    size, most = at_once._runner.page_tokens, at_once._runner.step_spans
    one_by_one._runner.step_spans, prompt = 1, random_ids(19 * size)
    batches = [watch(model) for model in models]

    short_prompts = [random_ids(length) for length in (3, 2 * size + 1, *range(4, 20))]
    riders = [with_riders.generate(each, max_tokens=200, temperature=1, seed=0, stop_ids=()) for each in short_prompts]
    ridden = [[next(each)] for each in riders]
    for model in models:
        list(model.generate(prompt, max_tokens=1))
    for tokens, rider in zip(ridden, riders, strict=True):
        tokens += [next(rider) for _ in range(19)]
        rider.close()
    assert most == (1 if device == "cpu" else 4)
    assert ([most * size] in batches[0], batches[1]) == (True, [[size]] * 19)
    assert [size, *[1] * len(riders)] in batches[2]

    answers = [model.generate([*prompt, 1, 2], max_tokens=4, temperature=1, seed=1, top_logprobs=5) for model in models]
    first, *others = map(list, answers)
    assert (others, {each.cached_tokens for each in answers}) == ([first] * 2, {len(prompt)})
    errors = [errors_of(at_once, *each) for each in zip(short_prompts, ridden, strict=True)]
    assert_close(np.concatenate(errors), device if kv_bits == 16 else "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{"head_dim": 64}, {"head_dim": 128}, WIDE_HEADS], ids=lambda each: each["head_dim"])
def test_long_steps_with_split_keys_give_transformers_logprobs(config, tmp_path):
    toy, ids = Toy(max_position_embeddings=16384, **config), random_ids(17 * 512)
    logits, model = toy.logits(ids).astype(np.float64), Model(toy.save(tmp_path), device="cuda")
    logprobs, errors, batches = logits - np.logaddexp.reduce(logits, axis=1)[:, None], [], watch(model)
    for spans in 3, 7, 11, 13, 17:
        [token] = model.generate(ids[: 512 * spans], max_tokens=1, top_logprobs=20)
        (best, values), at = zip(*token.top, strict=True), 512 * spans - 1
        errors.append(np.sqrt(np.mean((values - logprobs[at, best]) ** 2)) / logits[at].std())
    assert batches == [[1536], [2048], [2048], [1024], [2048]]
    assert_close(np.array(errors), "cuda")
