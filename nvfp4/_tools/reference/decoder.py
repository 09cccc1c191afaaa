"""Compares a whole model's results on the GPU with those on the CPU."""

import numpy as np

from ..._core.formats import NDArray
from ...llm import Model
from ...llm._workbench import Program, how_steps_run, share_reads, start_model, vocabulary_size

# A token's error is ‖error‖ / ‖logits‖. These bound its median and its 90th percentile over the tokens.
_MEDIAN_ERROR, _HIGH_ERROR = 0.02, 0.06


def decoder_mismatch(
    program: Program,
    tokens: int,
    is_resident: bool | None = None,
    drafts: int = 0,
    *,
    kv_bits: int = 16,
    shares_reads: bool = False,
) -> str | None:
    """Has the GPU answer a random prompt, to `tokens` ids in all, and compares its results with the CPU's.

    Returns a description of the difference, or None if it is within the bounds.
    """
    on_gpu = start_model(program, "cuda:0", tokens, is_resident=is_resident, drafts=drafts, kv_bits=kv_bits)
    if shares_reads:
        share_reads(on_gpu)
    ids, logprobs = sample_answer(on_gpu, tokens)
    wanted = start_model(program, "cpu", tokens, kv_bits=kv_bits).logits(ids)
    errors = np.linalg.norm(on_gpu.logits(ids) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    mismatch = _describe_excess("logits", errors) or logprob_mismatch(ids, logprobs, wanted)
    return mismatch and f"{mismatch}, by {how_steps_run(on_gpu)}"


def sample_answer(model: Model, tokens: int) -> tuple[list[int], list[float]]:
    """Samples an answer to a random prompt. Returns the `tokens` ids of both, and the answer's logprobs."""
    answer_tokens = min(30, tokens * 3 // 4)
    prompt = np.random.default_rng(0).integers(vocabulary_size(model), size=tokens - answer_tokens).tolist()
    answer = list(model.generate(prompt, max_tokens=answer_tokens, temperature=1, top_k=90, top_p=0.99, seed=0))
    return prompt + [token.id for token in answer], [token.logprob for token in answer]


def logprob_mismatch(ids: list[int], logprobs: list[float], logits: NDArray) -> str | None:
    """Compares the logprobs of an answer, which ends `ids`, with those from `logits`, which has a row for each id.

    Each error is divided by the RMS of its row, so that the bounds for logits apply. Returns None if it is within them.
    """
    rows = logits[-len(logprobs) - 1 : -1].astype(np.float64)
    wanted = rows[np.arange(len(rows)), ids[-len(rows) :]] - np.logaddexp.reduce(rows, axis=1)
    return _describe_excess("logprobs", np.abs(logprobs - wanted) / np.sqrt(np.mean(rows**2, axis=1)))


def _describe_excess(what: str, errors: NDArray) -> str | None:
    """Describes errors beyond the bounds. The largest has none, since rounding can make a router choose otherwise."""
    median, high = np.percentile(errors, (50, 90))
    if median <= _MEDIAN_ERROR and high <= _HIGH_ERROR:
        return None
    return f"{what} are off by {median:.3g} at the median, and by {high:.3g} at the 90th percentile"
