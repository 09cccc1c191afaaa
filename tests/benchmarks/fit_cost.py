"""Fits the weights of the cost models in nvfp4/_plan/kernels/ to this GPU.

    python -m tests.benchmarks.fit_cost

Times every configuration on the layers of real_layers.FITTED. The loss of a set of weights is the geometric
mean of its choice's time over the fastest. Weights are fitted on half of the shapes and judged on the other half: take
new ones only if they do better there.
"""

import argparse
import collections
import statistics
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from nvfp4 import _driver
from nvfp4._plan.choose import choose
from nvfp4._plan.kernels import Direct, direct_cost, ring_cost
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Uploaded

from tests.benchmarks import real_layers

TRIALS = 2000


def workloads(rng):
    """Each real layer with one token of either type, and with many."""
    many = [replace(each, tokens=int(rng.choice([8, 16, 32, 64]))) for each in real_layers.fitted(x_type="bfloat16")]
    return real_layers.fitted(x_type="bfloat16") + real_layers.fitted(x_type="nvfp4") + many


def time_candidates(uploaded, timer, overlap):
    """The name of the weights that rank them and those weights, then each one's load and time."""
    problem, chip = uploaded.problem, chip_of(timer.device)
    rule = choose(problem, chip, "direct" if problem.places == 1 else None, overlap).config
    configs = [config for config in rule.candidates(problem, chip) if not getattr(config, "prefetch", False)]
    timed = [
        (each.load(problem, chip), timer.chain(uploaded.calls_with(each, overlap=overlap), laps=1)) for each in configs
    ]
    if isinstance(rule, Direct):
        return (f"direct_cost.WEIGHTS[{rule.integers}, {overlap}]", direct_cost.WEIGHTS[rule.integers, overlap]), timed
    name = "OVERLAPPED" if overlap else "ALONE"
    return (f"ring_cost.{name}", getattr(ring_cost, name)), timed


def loss(weights, shapes):
    return statistics.geometric_mean(
        min(timed, key=lambda pair: pair[0].cost(weights))[1] / min(time for _, time in timed) for timed in shapes
    )


def fit(weights, shapes, rng):
    """Changes a few at a time at random, and keeps what helps."""
    least = loss(weights, shapes)
    for _ in range(TRIALS):
        factors = np.exp(rng.normal(0, 0.4, len(weights)) * (rng.random(len(weights)) < 0.3))
        trial = weights._make(float(f"{value:.2g}") for value in weights * factors)
        if (trial_loss := loss(trial, shapes)) < least:
            weights, least = trial, trial_loss
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    timer, rng, models = Timer(_driver.get_device(0)), np.random.default_rng(0), collections.defaultdict(list)
    for workload in tqdm(workloads(rng), leave=False, disable=None):
        uploaded = Uploaded(workload, timer)
        for overlap in (False, True) if chip_of(timer.device).has_tma else (False,):
            model, timed = time_candidates(uploaded, timer, overlap)
            models[model].append(timed)
    for (name, now), shapes in models.items():
        print(name)
        rng.shuffle(shapes)
        half = len(shapes) // 2
        for label, weights in ("now", now), ("fitted", fit(now, shapes[:half], rng) if half else now):
            print(f"{label:>8}: loss {loss(weights, shapes[half:]):.3f} with {weights}")


if __name__ == "__main__":
    main()
