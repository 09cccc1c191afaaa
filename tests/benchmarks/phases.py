"""Where the resident kernel's time goes, by its own clocks.

    python -m tests.benchmarks.phases [NAME] [PROMPT_TOKENS]

It gives the mean µs over blocks, on the median SM: for each product, and for the wait for its x. That wait includes
whatever other SMs still had to do of the product before, and any attention or routing in between.
"""

import collections
import itertools
import statistics
import sys
import time

import numpy as np

import nvfp4
from nvfp4 import _driver
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.random_model import CONFIGS, model_name, random_program
from nvfp4.llm import Model
from nvfp4.llm._gpu.phases import plan_resident


def microseconds(model, prompt):
    """For a whole token."""
    times = [time.perf_counter() for _ in model.generate(prompt, max_tokens=65)]
    return 1e6 * (times[-1] - times[0]) / 64


def report(model, step, length):
    runner, gpu = model._runner, _driver.get_device(0)
    phases, prompt = plan_resident(step, chip_of(gpu)).phases, range(length)
    clocks = nvfp4.to_device(np.zeros((len(phases) + 1, gpu.sm_count, 4), np.int32), "cuda")
    runner._resident.params.clocks = clocks.__cuda_array_interface__["data"][0]
    runner._use(runner._resident)
    token = statistics.median(microseconds(model, prompt) for _ in range(3))

    # Each moment of each phase, as the median over the SMs that have a part in it.
    marks, moments = clocks.numpy(), []
    for phase, own in zip(phases[1:], marks[1:], strict=False):
        if phase.work == "product":
            name, busy = "×".join(map(str, phase.operation.w.shape)), own[own[:, 1] != 0, 1:3] - marks[0, 0, 0]
            moments += zip((f"x for {name}", f"{name}"), np.median(busy, axis=0) / 1000, strict=True)
    spans = collections.defaultdict(list)
    for (_, before), (name, after) in itertools.pairwise(moments):
        spans[name].append(after - before)
    print(f"a token takes {token:.0f} µs, and the kernel {moments[-1][1]:.0f}")
    for name, lengths in spans.items():
        print(f"{name:>22} {statistics.mean(lengths):5.1f}")


def main(name="Llama-3.1-8B", length="128"):
    step = random_program(CONFIGS[model_name(name)])
    report(Model._of(step, "cuda:0", int(length) + 65, is_resident=True), step, int(length))


if __name__ == "__main__":
    main(*sys.argv[1:])
