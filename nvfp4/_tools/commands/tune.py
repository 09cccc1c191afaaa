"""`nvfp4 tune`: times every configuration that gives the right answer, and keeps the fastest."""

import sys

from tqdm import tqdm

from ... import _driver
from ..._plan.choose import candidates, choose, key_of
from ..._plan.kernels import Config
from ..._runtime import tuned
from ..._runtime.cubins import chip_of
from ..benchmarks.errors import WrongResult
from ..benchmarks.timing import Timer
from ..benchmarks.workload import Uploaded, Workload

_FINALISTS = 4  # The first round is quick and so noisy, and this many of its fastest are timed again with care.


def run(workloads: list[Workload]) -> None:
    timer = Timer(_driver.get_device(0))
    for workload in workloads:
        uploaded = Uploaded(workload, timer)
        for overlap in (False, True) if chip_of(timer.device).has_tma else (False,):
            key = key_of(uploaded.problem, overlap)
            path = tuned.save(timer.device, {key: _fastest(uploaded, timer, overlap, key)})
    print(f"saved in {path}")


def _fastest(uploaded: Uploaded, timer: Timer, overlap: bool, label: str) -> Config:
    """Times the candidate configurations, prints the fastest under `label`, and returns it."""
    problem, chip = uploaded.problem, chip_of(timer.device)
    default = choose(problem, chip, None, overlap).config
    rough = {}
    # Launches with different shared memory carveouts cannot overlap. A chain of one shape would not show that cost,
    # so an overlapped launch must keep the default's carveout.
    share = default.plan(problem, chip).shared_percent
    others = [
        each for each in candidates(problem, chip) if not overlap or each.plan(problem, chip).shared_percent == share
    ]
    for config in tqdm(dict.fromkeys([default, *others]), desc=label, leave=False, disable=None):
        try:
            rough[config] = timer.chain(uploaded.calls_with(config, overlap=overlap), laps=1, samples=2)
        except WrongResult as error:
            print(f"{label}: please report that {config} is wrong: {error}", file=sys.stderr)
    if not rough:
        raise WrongResult(f"no configuration gave the right answer for {label}")

    finalists = {*sorted(rough, key=rough.__getitem__)[:_FINALISTS], default} & rough.keys()
    times = {config: timer.chain(uploaded.calls_with(config, overlap=overlap)) for config in finalists}
    best = min(times, key=times.__getitem__)
    gain = f" (the default takes {times[default]:.1f})" if default in times else ""
    print(f"{label}: {times[best]:.1f} µs{gain} with {best}")
    return best
