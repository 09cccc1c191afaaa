"""The moments of every layer's inputs, for `nvfp4 quantize`.

They come from the model as least squares quantises it, so the 16-bit model is never in memory.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..._checkpoint import load
from ..._checkpoint.folder import read_config
from ..._checkpoint.on_load import groups_to_quantise
from ..._core.formats import BLOCK_COLUMNS, FLOAT32, NDArray
from ...llm import Model
from ...llm._families import build_program
from ...llm._program import AddMoments, Buffer, Linear, Operation, Program, touched_values
from ...llm._weights import Checkpoint, Weight
from .texts import WINDOW, sample, windows_of

_SEED = 1000  # `nvfp4 compare` samples with others
# A CPU widens the weights once for each step, so it takes many short samples at once. A GPU's pages are larger.
_ON_A_CPU, _ON_A_GPU = {"count": 64, "length": 64, "at_once": 64}, {"count": 32, "length": 256, "at_once": 8}
_MOST_WINDOWS, _MOST_VALUES_ON_A_CPU = 16, 4e9
_PRIOR_VECTORS = 4  # with no direction of their own, which keep an expert that few tokens reached near least squares


class Calibration(NamedTuple):
    moments: dict[str, NDArray]  # by layer, with a leading axis for a stack
    tokens: int
    unreached: int  # matrices of experts, whose moments are those of least squares


def calibrate(
    folder: Path, device: str, text: tuple[list[int], list[int]] | None, *, may_take_hours: bool
) -> Calibration:
    """`text` is the ids that start every text, and its own. A ValueError says why the model cannot be calibrated."""

    def open_checkpoint() -> Checkpoint:
        """Any FP8 model is quantised too, so that the moments have the names of the layers that will be written."""
        checkpoint = Checkpoint(folder, device, quantize=False)
        checkpoint.quantize(groups_to_quantise(load(folder)), device)
        return checkpoint

    program = build_program(read_config(folder), open_checkpoint)
    values = touched_values(program.operations, _ON_A_CPU["at_once"])
    if device == "cpu" and values > _MOST_VALUES_ON_A_CPU and not may_take_hours:
        raise ValueError("it would take hours on the CPU")
    program, readers = _with_moments(program)
    model = Model._of(program, device, min(WINDOW, program.max_positions))
    if text is None:
        sizes = _ON_A_CPU if device == "cpu" else _ON_A_GPU
        windows = sample(model, [], first_seed=_SEED, **sizes | {"length": min(sizes["length"], model.context)})
    else:
        windows = windows_of(*text, model.context - 1 - len(text[0]))
        windows = [windows[at] for at in np.unique(np.linspace(0, len(windows) - 1, _MOST_WINDOWS).astype(int))]
        for window in tqdm(windows, desc="calibrating", unit=" windows", leave=False):
            list(model.generate(window, max_tokens=1))

    moments, unreached = dict[str, NDArray](), 0
    for op, weights in readers.items():
        sums = model._runner.moments(op)
        counts, own = sums[:, -1, 0, 0], _with_prior(sums)
        for w in weights:
            unreached += int(np.count_nonzero(counts == 0))
            if len(w.shape) == 2:
                moments |= dict.fromkeys(w.sources, own[0])
            else:
                moments |= dict(zip(w.sources, own if len(w.sources) == len(own) else [own], strict=True))
    return Calibration(moments, sum(map(len, windows)), unreached)


def _with_moments(program: Program) -> tuple[Program, dict[AddMoments, list[Weight]]]:
    """Neighbouring layers that read the same x share their moments."""
    body: list[Operation] = []
    readers: dict[AddMoments, list[Weight]] = {}
    shared: dict[tuple[Buffer, Buffer | None], AddMoments] = {}  # by x, and by the experts' ids
    for each in program.body:
        if not isinstance(each, Linear):
            shared.clear()
        elif each.w.is_packed:
            if (key := (each.x, each.experts)) not in shared:
                shared[key] = AddMoments(*key, each.w.shape[0] if each.experts else 1, len(readers))
                body.append(shared[key])
            readers.setdefault(shared[key], []).extend(filter(None, (each.w, each.up)))
        body.append(each)
    return replace(program, body=body), readers


def _with_prior(sums: NDArray) -> NDArray:
    """In place, since a model with experts has gigabytes of them."""
    counts, moments = sums[:, -1, 0, 0], sums[:, :-1]
    if not np.isfinite(moments).all():
        raise ValueError("its activations overflow")
    squares = moments.trace(axis1=2, axis2=3) / BLOCK_COLUMNS / np.maximum(counts, 1)[:, None]
    diagonal = np.arange(BLOCK_COLUMNS)
    moments[..., diagonal, diagonal] += np.where(squares > 0, _PRIOR_VECTORS * squares, FLOAT32.type(1))[..., None]
    return moments
