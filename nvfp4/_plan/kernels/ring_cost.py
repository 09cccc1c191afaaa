"""Estimates how long a configuration of the ring takes, well enough to rank it against others for the same problem.

Times are in nanoseconds, and were fitted on an H100. `python -m tests.benchmarks.fit_cost` fits them again.
"""

import math
from typing import NamedTuple

from ..._core.sizes import ceil_div, round_up


class Coefficients(NamedTuple):
    # These are costs of each stage.
    decode: float  # the time to decode 32 rows of weights
    multiply: float  # the time to multiply 32 rows by 8 vectors
    convert: float  # the time to convert 8 vectors of x
    few_warps: float  # the fraction by which those three grow if an SM has only one consumer warp
    # This is a cost of the whole call.
    memory: float  # the time to read the weights, as a multiple of that at memory's nominal speed
    # These are costs of each wave, which is as many thread blocks as fit on the GPU at once.
    start: float
    finish: float  # the time to finish 32 rows for 8 vectors, for each team
    cluster: float  # the time added by each doubling of the cluster's size
    cluster_finish: float  # the time added to `finish` in a cluster


# ALONE is for a launch that starts after the previous kernel has ended, and OVERLAPPED for one that starts before.
ALONE = Coefficients(120, 7.5, 32, 2, 1.32, 3700, 28, 240, 21)
OVERLAPPED = Coefficients(110, 6.8, 38, 1.9, 1.1, 3100, 26, 150, 13)


class Work(NamedTuple):
    """The work that a configuration gives the GPU."""

    ctas: int  # thread blocks in all
    sms: int  # SMs that they can be spread over
    resident: int  # thread blocks that fit on an SM at once
    read_time: float  # the time to read all the weights at memory's nominal speed
    tiles: int  # tiles along K in each thread block
    bands: int  # bands of 32 rows in each thread block
    groups: int  # groups of 8 vectors in a pass; a float32 vector counts twice, for its two 16-bit terms
    teams: int
    consumers: int  # consumer warps in each thread block
    splits: int  # thread blocks in a cluster

    def cost_in_a_model(self) -> float:
        """Returns the estimated time of a launch that overlaps one of another shape.

        Its thread blocks get SMs as those come free, and the first to do so take as many as fit. How far that crowds
        them depends on the launch before, so this is halfway between an even spread and the worst case.
        """
        crowded = self._replace(ctas=round_up(self.ctas, self.sms * self.resident))
        return (self.cost(OVERLAPPED) + crowded.cost(OVERLAPPED)) / 2

    def cost(self, coefficients: Coefficients) -> float:
        """Returns the estimated time of the busiest SM, in nanoseconds."""
        c, rounds = coefficients, ceil_div(self.ctas, self.sms)
        work = self.bands * (c.decode + c.multiply * self.groups) + c.convert * self.groups
        stage = work * (1 + c.few_warps / (self.consumers * min(rounds, self.resident)))
        compute_time = rounds * self.tiles * stage
        memory_time = self.read_time * c.memory
        finish_each = c.finish + c.cluster_finish if self.splits > 1 else c.finish
        finish = self.bands * self.groups * self.teams * finish_each
        ends = c.start + finish + c.cluster * math.log2(self.splits)
        waves = ceil_div(rounds, self.resident)
        # This is a soft maximum: the closer the two times are, the more often each waits for the other.
        return float((compute_time**8 + memory_time**8) ** (1 / 8)) + waves * ends
