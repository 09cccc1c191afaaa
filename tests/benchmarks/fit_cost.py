"""Fits the coefficients of the cost models in nvfp4/_plan/kernels/ to this GPU.

    python -m tests.benchmarks.fit_cost

It times every configuration on the layers of real_layers.FITTED. A set of coefficients chooses one configuration for
each layer, and its loss is the geometric mean of that configuration's time divided by the fastest one's. Coefficients
are fitted on half of the shapes and judged on the other half: adopt new ones only if they do better there.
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
    """Returns each real layer three times: with one bfloat16 token, one NVFP4 token, and many bfloat16 tokens."""
    many = [replace(each, tokens=int(rng.choice([8, 16, 32, 64]))) for each in real_layers.fitted(x_type="bfloat16")]
    return real_layers.fitted(x_type="bfloat16") + real_layers.fitted(x_type="nvfp4") + many


def time_candidates(uploaded, timer, overlap):
    """Returns the name and values of the coefficients that rank the candidates, then each one's work and time."""
    problem, chip = uploaded.problem, chip_of(timer.device)
    rule = choose(problem, chip, "direct" if problem.batch_size == 1 else None, overlap).config
    configs = [config for config in rule.candidates(problem, chip) if not getattr(config, "prefetch", False)]
    timed = [
        (each.work(problem, chip), timer.chain(uploaded.calls_with(each, overlap=overlap), laps=1)) for each in configs
    ]
    if isinstance(rule, Direct):
        name = f"direct_cost.COEFFICIENTS[{rule.integers}, {overlap}]"
        return (name, direct_cost.COEFFICIENTS[rule.integers, overlap]), timed
    name = "OVERLAPPED" if overlap else "ALONE"
    return (f"ring_cost.{name}", getattr(ring_cost, name)), timed


def loss(coefficients, shapes):
    slowdowns = []
    for timed in shapes:
        _, chosen_time = min(timed, key=lambda pair: pair[0].cost(coefficients))
        slowdowns.append(chosen_time / min(time for _, time in timed))
    return statistics.geometric_mean(slowdowns)


def fit(coefficients, shapes, rng):
    """Fits the coefficients by random search: it scales a few at a time, and keeps any change that lowers the loss."""
    least = loss(coefficients, shapes)
    for _ in range(TRIALS):
        log_factors, is_changed = rng.normal(0, 0.4, len(coefficients)), rng.random(len(coefficients)) < 0.3
        factors = np.where(is_changed, np.exp(log_factors), 1)
        trial = coefficients._make(float(f"{value:.2g}") for value in coefficients * factors)
        if (trial_loss := loss(trial, shapes)) < least:
            coefficients, least = trial, trial_loss
    return coefficients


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
        for label, coefficients in ("now", now), ("fitted", fit(now, shapes[:half], rng) if half else now):
            print(f"{label:>8}: loss {loss(coefficients, shapes[half:]):.3f} with {coefficients}")


if __name__ == "__main__":
    main()
