"""Estimates how long a configuration of `direct` takes, well enough to rank it against others for the same problem.

Times are in nanoseconds, and were fitted on an H100 and an H200. `python -m tests.benchmarks.fit_cost` fits them again.
A wave is as many thread blocks as fit on the GPU at once, and a place is an SM's room for one thread block.
"""

import math
from typing import NamedTuple


class Coefficients(NamedTuple):
    step: float  # the SM's time for one step of one warp
    start_up: float  # the SM's time for a warp's work outside its loop: addresses, the reduction and the epilogue
    crowding: float  # the fraction of a wave's empty places that the busiest SM fills beyond its even share
    latency: float  # the time from start to end of a step, in which a warp waits for memory and then multiplies
    ends: float  # the time at the start and end of each wave in which its places are empty
    memory: float  # the time to read the weights, as a multiple of that at memory's nominal speed
    narrow: float  # the fraction by which that time grows if a step reads only 128 adjacent bytes of each row
    tail: float  # the time for each step of the last thread blocks, which run while the rest of the GPU is idle
    head_start: float  # the fraction of the time that is saved if two launches fit on the GPU together
    # If there is one wave but no room for a second launch, the penalty for each warp's step that an SM's empty places
    # could have run.
    uneven: float


# The key is (whether the integer loop is used, whether the launch overlaps the previous one). With overlap, thread
# blocks start during the previous launch. That hides their start-up, but they land wherever there is room, and so less
# evenly.
COEFFICIENTS = {
    (False, False): Coefficients(62, 78, 0.28, 1000, 710, 1.07, 0.16, 160, 0.05, 2.3),
    (False, True): Coefficients(35, 110, 0.61, 1400, 980, 1.07, 0.12, 130, 0.1, 4.9),
    (True, False): Coefficients(64, 20, 0.61, 950, 820, 1.07, 0.9, 310, 0.03, 2.2),
    (True, True): Coefficients(22, 59, 2.3, 2200, 210, 1.07, 0.57, 190, 0.001, 0.01),
}


class Work(NamedTuple):
    """The work that a configuration gives each SM, if its thread blocks are spread evenly."""

    ctas: float  # thread blocks for each SM, on average
    resident: int  # thread blocks that fit on an SM at once
    warps: int  # warps in a thread block
    steps: int  # steps that each warp takes along K
    width: int  # adjacent bytes of a row that a thread block reads in one step, divided by 128
    read_time: float  # the time to read all the weights at memory's nominal speed

    @property
    def leaves_room(self) -> bool:
        """Whether as many thread blocks again would fit, so that the next launch can load weights during this one."""
        return 2 * math.ceil(self.ctas) <= self.resident

    def cost(self, coefficients: Coefficients) -> float:
        """Returns the estimated time of the busiest SM, in nanoseconds."""
        c = coefficients
        waves, most = math.ceil(self.ctas / self.resident), math.ceil(self.ctas)
        ctas = most + c.crowding * (waves * self.resident - most) / waves
        compute_time = ctas * self.warps * (self.steps * c.step + c.start_up)
        latency_time = max(1, self.ctas / self.resident) * (self.steps * c.latency + c.ends)
        memory_time = self.read_time * c.memory * (1 + c.narrow / self.width)
        # This is a soft maximum: the closer the three limits are, the more often each waits for another.
        time = float(sum(limit**4 for limit in (compute_time, latency_time, memory_time)) ** (1 / 4))
        if waves > 1:
            return time + c.tail * self.steps
        if self.leaves_room:
            return time * (1 - c.head_start)
        return time + c.uneven * (self.resident - self.ctas) * self.warps * self.steps
