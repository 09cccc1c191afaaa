"""How long a configuration of `direct` takes, well enough to rank it against the others for one problem.

Times are in nanoseconds, from an H100 and an H200. `python -m tests.benchmarks.fit_cost` fits them again.
"""

import math
from typing import NamedTuple


class Coefficients(NamedTuple):
    step: float  # what one warp's step takes of its SM
    start_up: float  # and what it spends outside its loop, on addresses, the reduction and the epilogue
    crowding: float  # the share of a wave's spare places that the busiest SM fills beyond its even share
    latency: float  # of each step, in which a warp waits for memory and then multiplies
    ends: float  # of each wave, in which its places stand empty
    memory: float  # the time that the weights take to arrive, over that at the nominal speed
    narrow: float  # the share that this grows by, if only 128 adjacent bytes of each row are read at a time
    tail: float  # for each step of the last thread blocks, which run while the rest of the GPU is idle
    head_start: float  # the share that is saved if two launches fit side by side
    uneven: float  # for each step that an SM's spare places could take, in a single wave that leaves no room for that


# By whether the loop is the integer one, and whether the launch overlaps. Thread blocks then start during the launch
# before, which hides their start-up, but they land wherever there is room.
COEFFICIENTS = {
    (False, False): Coefficients(62, 78, 0.28, 1000, 710, 1.07, 0.16, 160, 0.05, 2.3),
    (False, True): Coefficients(35, 110, 0.61, 1400, 980, 1.07, 0.12, 130, 0.1, 4.9),
    (True, False): Coefficients(64, 20, 0.61, 950, 820, 1.07, 0.9, 310, 0.03, 2.2),
    (True, True): Coefficients(22, 59, 2.3, 2200, 210, 1.07, 0.57, 190, 0.001, 0.01),
}


class Work(NamedTuple):
    """What a configuration gives each SM to do, if it is spread evenly."""

    ctas: float
    resident: int  # how many of them fit at once
    warps: int  # in each
    steps: int  # along K
    width: int  # of a thread block's step along a row, in units of 128 bytes
    read_time: float  # the time that all the weights take at memory's nominal speed

    @property
    def leaves_room(self) -> bool:
        """For as many thread blocks again, so that the next launch's weights arrive during this one."""
        return 2 * math.ceil(self.ctas) <= self.resident

    def cost(self, coefficients: Coefficients) -> float:
        """The busiest SM's time. The nearer its three limits are, the more often each waits for another."""
        c = coefficients
        waves, most = math.ceil(self.ctas / self.resident), math.ceil(self.ctas)
        ctas = most + c.crowding * (waves * self.resident - most) / waves
        compute_time = ctas * self.warps * (self.steps * c.step + c.start_up)
        latency_time = max(1, self.ctas / self.resident) * (self.steps * c.latency + c.ends)
        memory_time = self.read_time * c.memory * (1 + c.narrow / self.width)
        time = float(sum(limit**4 for limit in (compute_time, latency_time, memory_time)) ** (1 / 4))
        if waves > 1:
            return time + c.tail * self.steps
        if self.leaves_room:
            return time * (1 - c.head_start)
        return time + c.uneven * (self.resident - self.ctas) * self.warps * self.steps
