"""Compares a whole model's results on the GPU with those on the CPU."""

import numpy as np

from ..._core.formats import NDArray
from ...llm import Model
from ...llm._workbench import Program, how_steps_run, start_model, vocabulary_size

_MEDIAN_ERROR, _HIGH_ERROR = 0.02, 0.06  # of ‖error‖ / ‖logits‖ over tokens: the median and the 90th percentile


def decoder_mismatch(program: Program, tokens: int, is_resident: bool | None = None, drafts: int = 0) -> str | None:
    """Describes how the GPU differs from the CPU, if it does, over a prompt and what it generates to make `tokens`."""
    on_gpu = start_model(program, "cuda:0", tokens, is_resident=is_resident, drafts=drafts)
    ids, logprobs = sample_answer(on_gpu, tokens)
    wanted = start_model(program, "cpu", tokens).logits(ids)
    errors = np.linalg.norm(on_gpu.logits(ids) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    mismatch = _describe_excess("logits", errors) or logprob_mismatch(ids, logprobs, wanted)
    return mismatch and f"{mismatch}, by {how_steps_run(on_gpu)}"


def sample_answer(model: Model, tokens: int) -> tuple[list[int], list[float]]:
    """A random prompt with a drawn answer, and the logprobs of the answer."""
    answer_tokens = min(30, tokens * 3 // 4)
    prompt = np.random.default_rng(0).integers(vocabulary_size(model), size=tokens - answer_tokens).tolist()
    answer = list(model.generate(prompt, max_tokens=answer_tokens, temperature=1, top_k=90, top_p=0.99, seed=0))
    return prompt + [token.id for token in answer], [token.logprob for token in answer]


def logprob_mismatch(ids: list[int], logprobs: list[float], logits: NDArray) -> str | None:
    """Each error is counted in the RMS of its logits, as theirs is."""
    rows = logits[-len(logprobs) - 1 : -1].astype(np.float64)
    wanted = rows[np.arange(len(rows)), ids[-len(rows) :]] - np.logaddexp.reduce(rows, axis=1)
    return _describe_excess("logprobs", np.abs(logprobs - wanted) / np.sqrt(np.mean(rows**2, axis=1)))


def _describe_excess(what: str, errors: NDArray) -> str | None:
    """The worst is not bounded, since rounding can tip a router's choice."""
    median, high = np.percentile(errors, (50, 90))
    if median <= _MEDIAN_ERROR and high <= _HIGH_ERROR:
        return None
    return f"{what} are off by {median:.3g} at the median, and by {high:.3g} at the 90th percentile"
