"""Fits the weights of nvfp4/_plan/kernels/direct_cost.py to this GPU.

    python -m tests.speed.fit_cost

Times every configuration of `direct` on random shapes, none of them a benchmark's. The loss of a set of weights is
the geometric mean of its choice's time over the fastest. Weights are fitted on half of the shapes and judged on the
other half: take new ones only if they do better there.
"""

import argparse
import itertools
import statistics

import numpy as np
from tqdm import tqdm

from nvfp4 import _driver
from nvfp4._plan.kernels import Direct
from nvfp4._plan.kernels.direct_cost import ALONE, OVERLAPPED, Weights
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.timing import Timer
from nvfp4._tools.workload import Resident, Workload

STEPS = 0, 0.25, 0.5, 1, 2, 4, 8, 16, 32
GRID = [Weights(*values) for values in itertools.product(STEPS[:6], STEPS[:4], STEPS, STEPS)]


def random_workload(rng):
    """From 2 to 70 MB."""
    rows, columns = (256 * round(2 ** rng.uniform(3, 5.45)) for _ in range(2))
    return Workload(rows, columns, x_type=str(rng.choice(["bfloat16", "nvfp4"])))


def time_candidates(resident, timer, overlap):
    """Each one's load and time. The cost model does not rank the tall variant."""
    chip = chip_of(timer.device)
    return [
        (config.load(resident.problem, chip), timer.chain(resident.calls_with(config, overlap=overlap), laps=1))
        for config in Direct.candidates(resident.problem, chip)
        if config.variant != "tall"
    ]


def loss(weights, shapes):
    return statistics.geometric_mean(
        min(timed, key=lambda pair: pair[0].cost(weights))[1] / min(time for _, time in timed) for timed in shapes
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=int, default=60)
    timer, rng = Timer(_driver.get_device(0)), np.random.default_rng(0)
    timed = {False: [], True: []} if chip_of(timer.device).has_tma else {False: []}
    for _ in tqdm(range(parser.parse_args().shapes), leave=False, disable=None):
        resident = Resident(random_workload(rng), timer)
        for overlap, shapes in timed.items():
            shapes.append(time_candidates(resident, timer, overlap))
    for overlap, shapes in timed.items():
        fitted = min(GRID, key=lambda weights, shapes=shapes: loss(weights, shapes[::2]))
        print("OVERLAPPED" if overlap else "ALONE")
        for name, weights in ("now", OVERLAPPED if overlap else ALONE), ("fitted", fitted):
            print(f"{name:>8}: loss {loss(weights, shapes[1::2]):.3f} with {weights}")


if __name__ == "__main__":
    main()
