"""How long a configuration of `direct` takes, well enough to rank it against the others for one problem.

The unit is the time that an SM gives to one warp's step along K. To fit the weights again, on another chip or
after a change to the kernel, run `python -m tests.speed.fit_cost`. It times every candidate on random shapes,
and prints the weights whose choices lose least to the fastest. Today's weights come from an H100.
"""

from typing import NamedTuple

from ..._core.formats import ceil_div


class Weights(NamedTuple):
    start_up: float  # what a warp spends outside its loop, on addresses, the reduction and the epilogue
    crowding: float  # the share of a wave's spare places that the busiest SM fills beyond its even share
    latency: float  # the wait for memory in each step of a wave, which the other warps do not hide
    tail: float  # for each step of the last thread blocks, which run while the rest of the GPU is idle


ALONE = Weights(start_up=1, crowding=0.25, latency=0.5, tail=1)
# Thread blocks start during the launch before, which hides their start-up, but they land wherever there is room.
OVERLAPPED = Weights(start_up=0.25, crowding=1, latency=16, tail=8)


class Load(NamedTuple):
    """What a configuration gives each SM to do, if it is spread evenly."""

    ctas: int
    resident: int  # how many of them fit at once
    warps: int  # in each
    steps: int  # along K

    def cost(self, weights: Weights) -> float:
        """The busiest SM's time."""
        start_up, crowding, latency, tail = weights
        waves = ceil_div(self.ctas, self.resident)
        ctas = self.ctas + crowding * (waves * self.resident - self.ctas) / waves
        return ctas * self.warps * (self.steps + start_up) + latency * waves * (self.steps + 1) + tail * self.steps

    def is_resident_from_the_start(self) -> bool:
        """Whether the whole layer fits in registers, and so has arrived when the launch before it ends.

        That takes one step and one wave. The limits on warps and thread blocks are where this won on an H100.
        """
        return self.steps == 1 and 4 <= self.warps <= 6 and 2 <= self.ctas <= self.resident
