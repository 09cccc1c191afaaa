"""Checks that many concurrent answers with penalties fit on a small card, and that a whole context fits afterwards.

    python -m tests.benchmarks.small_card [NAME] [GIGABYTES] [KV_BITS]

It allocates all but GIGABYTES of the GPU's free memory, and so needs the GPU to itself. The model has random weights.
"""

import sys
import time

import numpy as np

from nvfp4 import _driver
from nvfp4._tools.random_models.configs import CONFIGS, model_name
from nvfp4._tools.random_models.model import random_program
from nvfp4.llm._workbench import start_model

ANSWERS, TOKENS = 256, 16


def main(name="Qwen3.6-27B", gigabytes="24", kv_bits="16"):
    gpu, rng, config = _driver.get_device(0), np.random.default_rng(0), CONFIGS[model_name(name)]
    _the_rest = _driver.Allocation(gpu, _driver.free_bytes(gpu) - int(float(gigabytes) * 1e9))
    model = start_model(
        random_program(config, wants_mtp=True), "cuda:0", context=None, drafts=None, kv_bits=int(kv_bits)
    )

    def report(what, start):
        print(f"{what} in {time.perf_counter() - start:.1f} s, with {_driver.free_bytes(gpu) / 1e6:,.0f} MB free")

    def prompt(length):
        return rng.integers(config["vocab_size"], size=length).tolist()

    print(f"{gpu.name}, held to {gigabytes} GB: {name} has a context of {model.context:,}")
    start, options = time.perf_counter(), {"max_tokens": TOKENS, "temperature": 0.7, "presence_penalty": 1.5}
    answers = [model.generate(prompt(rng.integers(1, 400)), seed=seed, **options) for seed in range(ANSWERS)]
    assert [len(list(answer)) for answer in answers] == [TOKENS] * ANSWERS
    report(f"{ANSWERS} answers with a presence penalty", start)

    start = time.perf_counter()
    assert len(list(model.generate(prompt(model.context - 1), seed=0, **options))) == 1
    report("a prompt of the whole context", start)


if __name__ == "__main__":
    main(*sys.argv[1:])
