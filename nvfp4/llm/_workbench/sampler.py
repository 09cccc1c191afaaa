"""Compares the GPU's sampler with the CPU's, on the same logits."""

import numpy as np

from ... import _driver
from ..._core.sizes import ceil_div
from .._gpu.runner import GpuRunner
from .._options import Options
from .._program import Program
from .._runner import Segment, Sequence
from .._sampling import choose

_TOKENS = 90  # They fit in one page. Half count as the prompt and half as the answer, which penalties treat apart.


def sampler_mismatch(program: Program, gpu: _driver.Device, rng: np.random.Generator) -> str | None:
    """Samples one token on the GPU, after random ids, with penalties, random filters and a random mask.

    Returns how the token or its logprobs differ from the CPU's choice from the GPU's logits, or None if they agree.
    """
    runner = GpuRunner(program, gpu, is_resident=False)
    ids = rng.integers(program.vocabulary, size=_TOKENS).tolist()
    options = Options(
        temperature=float(rng.choice([0, 0.7, 1.5])),
        top_k=int(rng.choice([0, 30])),
        top_p=float(rng.choice([1, 0.8])),
        seed=int(rng.integers(2**63)),
        repetition_penalty=1.5,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        top_logprobs=5,
    )
    sequence = Sequence(ids, options)
    sequence.prompt_tokens = len(ids) // 2
    words = rng.integers(-(2**31), 2**31, (2, ceil_div(program.vocabulary, 32)), np.int32)
    mask = words[0] & words[1]  # This allows about a quarter of the ids.
    sequence.masks = lambda _: mask[None]
    pages = [runner.new_page() for _ in runner.layout.groups]
    [[[got]]] = runner.run([Segment(sequence, 0, len(ids), pages, samples=True)])
    wanted = choose(runner.last_logits(), options, ids, sequence.prompt_tokens, mask)
    is_right = np.allclose([got[:2], *got.top], [wanted[:2], *wanted.top], rtol=0, atol=1e-3)
    return None if is_right else f"with {options}, the sampler gave {got} instead of {wanted}"
