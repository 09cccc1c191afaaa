"""How long a configuration of the ring takes, well enough to rank it against the others for one problem.

The weights are in nanoseconds, from an H100. `python -m tests.benchmarks.fit_cost` fits them again.
"""

import math
from typing import NamedTuple

from ..._core.sizes import ceil_div


class Coefficients(NamedTuple):
    # For each stage.
    decode: float  # each 32 rows
    multiply: float  # each 32 rows with each 8 vectors
    convert: float  # each 8 vectors
    few_warps: float  # the share that all of those grow by, if an SM has a single consumer
    # For the whole call.
    memory: float  # the time that the weights take to arrive, over that at the nominal speed
    # For each wave of thread blocks.
    start: float
    finish: float  # each 32 rows with each 8 vectors, for each team
    cluster: float  # for each doubling of its size
    cluster_finish: float  # what `finish` grows by in a cluster


ALONE = Coefficients(120, 7.5, 32, 2, 1.32, 3700, 28, 240, 21)
OVERLAPPED = Coefficients(110, 6.8, 38, 1.9, 1.1, 3100, 26, 150, 13)


class Work(NamedTuple):
    """What a configuration gives the GPU to do."""

    ctas: int
    sms: int  # that they can be spread over
    resident: int  # how many fit on one of those
    read_time: float  # the time that all the weights take at memory's nominal speed
    tiles: int  # along K, in each thread block
    bands: int  # of 32 rows
    groups: int  # of 8 vectors, counting each term
    teams: int
    consumers: int
    splits: int

    def cost(self, coefficients: Coefficients) -> float:
        """The busiest SM's time."""
        c, rounds = coefficients, ceil_div(self.ctas, self.sms)
        work = self.bands * (c.decode + c.multiply * self.groups) + c.convert * self.groups
        stage = work * (1 + c.few_warps / (self.consumers * min(rounds, self.resident)))
        compute_time = rounds * self.tiles * stage
        memory_time = self.read_time * c.memory
        finish_each = c.finish + c.cluster_finish if self.splits > 1 else c.finish
        finish = self.bands * self.groups * self.teams * finish_each
        ends = c.start + finish + c.cluster * math.log2(self.splits)
        waves = ceil_div(rounds, self.resident)
        # The nearer the two times are, the more often each waits for the other.
        return float((compute_time**8 + memory_time**8) ** (1 / 8)) + waves * ends
