"""Shows where the resident kernel's time goes, from the timestamps that it records.

    python -m tests.benchmarks.phases [NAME] [PROMPT_TOKENS] [SEQUENCES]

It prints the µs of each product, and of the wait for that product's x, as the median over SMs and then the mean over
the model's blocks. The wait includes the time that other SMs need to finish the previous product, and any attention,
DeltaNet or routing in between. A product that at most a third of the SMs work on counts as part of the wait too.
"""

import collections
import itertools
import statistics
import sys
import time

import numpy as np

import nvfp4
from nvfp4 import _driver
from nvfp4._tools.random_models.configs import CONFIGS, model_name
from nvfp4._tools.random_models.model import random_program
from nvfp4.llm._gpu.resident_plan import ProductPhase
from nvfp4.llm._workbench import start_model, vocabulary_size


def microseconds(model, length, sequences):
    """Returns the mean µs of a whole decode step, by the wall clock."""
    prompts = np.random.default_rng(0).integers(vocabulary_size(model), size=(sequences, length)).tolist()
    times = [time.perf_counter() for _ in zip(*(model.generate(each, max_tokens=66) for each in prompts), strict=True)]
    return 1e6 * (times[-1] - times[1]) / 64


def report(model, length, sequences):
    runner, gpu = model._runner, _driver.get_device(0)
    phases = runner._resident.plan.phases
    clocks = nvfp4.to_device(np.zeros((len(phases) + 1, gpu.sm_count, 4), np.int32), "cuda")
    runner._resident.params.clocks = clocks.__cuda_array_interface__["data"][0]
    runner._use(runner._resident_tokens)
    step = statistics.median(microseconds(model, length, sequences) for _ in range(3))

    # For each product, find when it had its x and when it had its sums, as medians over the SMs that work on it.
    marks, moments = clocks.numpy(), []
    for before, phase, own in zip(phases, phases[1:], marks[1:], strict=False):
        if not isinstance(phase, ProductPhase):
            continue
        started, had_x = own[:, 0], own[:, 1]
        took_part = (had_x != 0) & (had_x - started >= 0)
        busy = own[took_part, 1:3] - marks[0, 0, 0]
        if len(busy) > gpu.sm_count // 3:
            name = f"{'×'.join(map(str, phase.operation.w.shape))} {phase.operation.w.format.name}"
            name += "" if isinstance(before, ProductPhase) else f", after {type(before.operation).__name__}"
            moments += zip((f"x for {name}", name), np.median(busy, axis=0) / 1000, strict=True)
    spans = collections.defaultdict(list)
    for (_, before), (name, after) in itertools.pairwise(moments):
        spans[name].append(after - before)
    print(f"a step of {sequences} takes {step:.0f} µs, and the kernel {moments[-1][1]:.0f}")
    for name, lengths in spans.items():
        print(f"{name:>42} {statistics.mean(lengths):5.1f}")


def main(name="Llama-3.1-8B", length="128", sequences="1"):
    program = random_program(CONFIGS[model_name(name)])
    report(start_model(program, "cuda:0", int(length) + 66, is_resident=True), int(length), int(sequences))


if __name__ == "__main__":
    main(*sys.argv[1:])
