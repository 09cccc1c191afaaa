"""Times each entry of the table of measured shapes beside what the rules choose.

    python -m tests.benchmarks.table_gains

An entry that wins by less than 2% does not belong in the table.
"""

import statistics

from nvfp4 import _driver
from nvfp4._plan.choose import choose_by_rule
from nvfp4._plan.table import MEASURED
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.timing import Timer
from nvfp4._tools.workload import Resident, Workload

from tests.helpers.problems import parse_key

ROUNDS = 5


def main():
    timer = Timer(_driver.get_device(0))
    chip = chip_of(timer.device)
    print(f"{timer.device.name}; µs by the rules, µs by the table, and the time saved")
    for key, entry in MEASURED.get((chip.target, chip.sm_count), {}).items():
        (rows, columns, matrices, vectors, x_type, gated, routed), overlap = parse_key(key)
        batches, tokens = (vectors, matrices) if routed else (matrices, vectors)
        resident = Resident(Workload(rows, columns, batches, tokens, x_type, gated, 2 * batches * routed), timer)
        rule = choose_by_rule(resident.problem, chip, None, overlap).config
        both = [resident.calls_with(config, overlap=overlap) for config in (rule, entry)]
        rounds = [[timer.chain(calls) for calls in both] for _ in range(ROUNDS)]
        by_rule, by_table = map(statistics.median, zip(*rounds, strict=True))
        print(f"{key:<53}{entry.kernel:<9}{by_rule:7.2f}{by_table:7.2f}{1 - by_table / by_rule:7.1%}", flush=True)


if __name__ == "__main__":
    main()
