"""Times the configuration that the rules choose beside the fastest, on layers that no rule was fitted to.

    python -m tests.benchmarks.rules

Each call has one bfloat16 token, and overlaps the call before it.
"""

import argparse
import statistics

from nvfp4 import _driver
from nvfp4._plan.choose import candidates, choose
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Uploaded

from tests.benchmarks import real_layers

FINALISTS = 3


def measure(timer, workload):
    """Returns a plain read's time, the rules' configuration and its time, and the best configuration and its time."""
    uploaded, chip = Uploaded(workload, timer), chip_of(timer.device)
    rule = choose(uploaded.problem, chip, None, overlap=True).config
    calls = {each: uploaded.calls_with(each, overlap=True) for each in {rule, *candidates(uploaded.problem, chip)}}
    ranked = sorted(calls, key=lambda each: timer.chain(calls[each], laps=1, samples=1))
    times = {each: timer.chain(calls[each]) for each in {rule, *ranked[:FINALISTS]}}
    best = min(times, key=times.get)
    return min(map(timer.chain, uploaded.reads(overlap=True))), rule, times[rule], best, times[best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp8", action="store_true", help="FP8 weights, not NVFP4")
    format = "fp8" if parser.parse_args().fp8 else "nvfp4"
    timer, losses, over_read = Timer(_driver.get_device(0)), [], []
    print(f"{timer.device.name}; µs for the read, by the rules, and at best")
    for workload in real_layers.held_out(x_type="bfloat16", format=format):
        read, rule, by_rule, best, at_best = measure(timer, workload)
        losses.append(by_rule / at_best)
        over_read.append(by_rule / read)
        print(
            f"{workload!s:<24}{read:6.1f}{by_rule:7.1f} {rule.cubin:<11}{at_best:6.1f} {best.cubin:<11}{losses[-1]:.3f}"
        )
    print(f"{len(losses)} layers, ÷ the best: {statistics.mean(losses):.3f} on average, and {max(losses):.3f} at worst")
    print(f"÷ the read: {statistics.geometric_mean(over_read):.3f} as a geomean, and {max(over_read):.3f} at worst")


if __name__ == "__main__":
    main()
