"""Divides the rows of a product among the SMs of the resident kernel.

Rows are given out in bands of 16, and an SM computes every column of its bands, so no sums cross between SMs. The
kernel has one thread block on each SM, and "SM n" here means thread block n. With 4 SMs:

    band                           0  1  2  3  4  5
    SM, by `consecutive`           0  0  1  1  2  2     SM 3 is idle
    SM, by `beside` that layer     3                    for a small layer of one band
    SM, by `round_robin`           0  1  2  3  0  1
"""

from dataclasses import dataclass

from ..._core.sizes import ceil_div
from .resident_params import BOX_ROWS, THREADS


@dataclass(frozen=True)
class BandDivision:
    """Says which bands each SM computes.

    SM n starts at band (n - first_sm) · sm_step. It takes bands that are `band_step` apart, until it has `most_each`
    or there are no more. The SMs before `first_sm` take none.
    """

    count: int  # The number of bands in the layer's matrix, or in one expert's.
    most_each: int
    first_sm: int
    sm_step: int
    band_step: int


def consecutive(rows: int, sms: int) -> BandDivision:
    """Gives each SM an equal run of bands, starting with SM 0. This is the usual division.

    The length of a run is rounded up, so the last SMs may be idle.
    """
    bands = ceil_div(rows, BOX_ROWS)
    return _runs(bands, ceil_div(bands, sms), first_sm=0)


def beside(neighbour: BandDivision, neighbour_band_cost: int, rows: int, band_cost: int, sms: int) -> BandDivision:
    """Divides a layer that reads the same x as the layer before it, its neighbour.

    It need not wait for the neighbour, so SMs that the neighbour leaves idle can start on it at once. It goes to those
    alone if that gives an SM no more bands than usual, or no more work than an SM has in the neighbour. Otherwise its
    runs have the usual length, and go to the last SMs, so that any idle ones are among them.

    The two costs are the work of one band in each layer, in boxes of weights.
    """
    bands = ceil_div(rows, BOX_ROWS)
    usual_run = ceil_div(bands, sms)
    first_idle = neighbour.first_sm + ceil_div(neighbour.count, neighbour.most_each)
    if first_idle < sms:
        run = ceil_div(bands, sms - first_idle)
        if run == usual_run or run * band_cost <= neighbour.most_each * neighbour_band_cost:
            return _runs(bands, run, first_sm=first_idle)
    return _runs(bands, usual_run, first_sm=sms - ceil_div(bands, usual_run))


def round_robin(rows: int, sms: int) -> BandDivision:
    """Divides a layer that has a result for each chosen expert. `rows` are those of one expert.

    The bands of the chosen experts are numbered end to end. How many experts the tokens choose is known only as the
    kernel runs, so the bands go to the SMs in turn, which is even for any number. Each row needs a thread to finish
    it, so an SM takes at most THREADS / 16 bands.
    """
    return BandDivision(ceil_div(rows, BOX_ROWS), most_each=THREADS // BOX_ROWS, first_sm=0, sm_step=1, band_step=sms)


def _runs(bands: int, run: int, first_sm: int) -> BandDivision:
    return BandDivision(bands, most_each=run, first_sm=first_sm, sm_step=run, band_step=1)
