"""Attention for any number of new tokens after any length of context."""

import numpy as np
import pytest

from nvfp4.llm import Model

from tests.helpers.models import Toy, assert_close, assert_runs_as, random_ids


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 3},
        {"head_dim": 80, "num_attention_heads": 10, "hidden_size": 80},
        {"head_dim": 128, "num_attention_heads": 8, "model_type": "mistral", "sliding_window": 700},
        {"head_dim": 256, "num_attention_heads": 11, "num_key_value_heads": 1, "hidden_size": 176},
        {"head_dim": 304, "num_attention_heads": 2, "model_type": "mistral", "sliding_window": 700},
        {"head_dim": 512, "num_attention_heads": 16, "num_key_value_heads": 1},
    ],
    ids=lambda config: config["head_dim"],
)
def test_batches_of_any_new_tokens_after_any_context(config, tmp_path):
    """Each prompt is a start of one text, so its first token's top logprobs are one row of that text's logits."""
    toy, ids = Toy(max_position_embeddings=4096, **config), random_ids(2700)
    logits, model = toy.logits(ids).astype(np.float64), Model(toy.save(tmp_path), device="cuda")
    logprobs, errors = logits - np.logaddexp.reduce(logits, axis=1)[:, None], []
    for lengths in (
        *([length] for length in (2700, 2562, 2577, 2561, 1024, 1535, 2, 63, 65, 129)),
        [2562, 3, 520, 1100, 2049, 1, 200],
        [2561, 1, 513, 1537],  # which are one token each
        [512 * (at % 6) + 1 + at % 2 * 5 for at in range(64)],
        [512 * (at % 6) + 1 for at in range(64)],
    ):
        answers = [model.generate(ids[:length], max_tokens=1, top_logprobs=20) for length in lengths]
        for length, [token] in zip(lengths, answers, strict=True):
            best, values = zip(*token.top, strict=True)
            errors.append(np.sqrt(np.mean((values - logprobs[length - 1, best]) ** 2)) / logits[length - 1].std())
    assert_close(np.array(errors), "cuda")
    assert max(errors) < 0.06


def test_a_large_bias_of_the_keys_loses_nothing(decoder_device, tmp_path, rng):
    """As in Qwen2, whose largest are in the pairs that RoPE rotates most slowly."""
    sizes = {"hidden_size": 1536, "num_attention_heads": 12, "head_dim": 128, "rope_theta": 1e6}
    toy = Toy(model_type="qwen2", **sizes)
    for name, values in toy.values.items():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            slowest = values.reshape(-1, 2, 64)[..., -4:]
            slowest[:] = rng.choice([-1, 1], slowest.shape) * (300 if "k_proj" in name else 50)
    assert_runs_as(Model(toy.save(tmp_path), device=decoder_device), toy.logits, random_ids(150), count=8)
