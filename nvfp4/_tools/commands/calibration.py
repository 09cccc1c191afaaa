"""Measures the second moments of every layer's inputs, by which `nvfp4 quantize` chooses scales."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..._core.formats import BLOCK_COLUMNS, FLOAT32, NDArray
from ...llm._workbench import InputMoments, MomentRecorder
from .texts import WINDOW, sample, windows_of

_SEED = 1000  # `nvfp4 compare` samples with other seeds, so it does not judge a model on its calibration text.
# A CPU widens the weights once for each step, so it takes many short samples at once. A GPU's pages are larger.
_ON_A_CPU, _ON_A_GPU = {"count": 64, "length": 64, "at_once": 64}, {"count": 32, "length": 256, "at_once": 8}
_MOST_WINDOWS = 16  # A longer text is calibrated on this many windows, evenly spaced.
_MOST_VALUES_ON_A_CPU = 4e9  # A model that reads more weights than this in a step would take hours.
_PRIOR_VECTORS = 4


class Calibration(NamedTuple):
    """The result of `calibrate`.

    moments: `[blocks, 16, 16]` for each layer, by name. A stack of experts has a further first axis.
    tokens: how many tokens the model was run on.
    unreached: how many matrices belong to experts that no token chose. Their moments amount to least squares.
    """

    moments: dict[str, NDArray]
    tokens: int
    unreached: int


def calibrate(
    folder: Path, device: str, text: tuple[list[int], list[int]] | None, *, may_take_hours: bool
) -> Calibration:
    """Runs the model on `text`, which is as `TextFile.ids` returns it, or with None on text that the model samples.

    Raises ValueError with the reason if the model cannot be calibrated.
    """
    recorder = MomentRecorder(folder, device)
    is_slow = device == "cpu" and recorder.weights_per_step(_ON_A_CPU["at_once"]) > _MOST_VALUES_ON_A_CPU
    if is_slow and not may_take_hours:
        raise ValueError("it would take hours on the CPU")
    model = recorder.start(WINDOW)
    if text is None:
        sizes = _ON_A_CPU if device == "cpu" else _ON_A_GPU
        length = min(sizes["length"], model.context)
        windows = sample(model, [], count=sizes["count"], length=length, first_seed=_SEED, at_once=sizes["at_once"])
    else:
        start, ids = text
        windows = windows_of(start, ids, model.context - 1 - len(start))
        chosen = np.unique(np.linspace(0, len(windows) - 1, _MOST_WINDOWS).astype(int))
        windows = [windows[at] for at in chosen]
        for window in tqdm(windows, desc="calibrating", unit=" windows", leave=False):
            list(model.generate(window, max_tokens=1))

    moments, unreached = dict[str, NDArray](), 0
    for each in recorder.read():
        _add_prior(each)
        moments |= each.by_layer
        unreached += each.readers * int(np.count_nonzero(each.counts == 0))
    return Calibration(moments, sum(map(len, windows)), unreached)


def _add_prior(moments: InputMoments) -> None:
    """Adds the moments of a few vectors of average size and no preferred direction, or the identity to a zero block.

    That keeps an expert that few tokens chose close to least squares. It works in place, since a model with experts has
    gigabytes of moments.
    """
    sums = moments.sums
    if not np.isfinite(sums).all():
        raise ValueError("its activations overflow")
    mean_squares = sums.trace(axis1=2, axis2=3) / BLOCK_COLUMNS / np.maximum(moments.counts, 1)[:, None]
    prior = np.where(mean_squares > 0, _PRIOR_VECTORS * mean_squares, FLOAT32.type(1))
    diagonal = np.arange(BLOCK_COLUMNS)
    sums[..., diagonal, diagonal] += prior[..., None]
