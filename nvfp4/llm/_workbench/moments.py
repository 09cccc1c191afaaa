"""Runs a checkpoint while it sums x·xᵀ over the inputs x of each quantised layer, in blocks of 16 columns."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..._checkpoint import load
from ..._checkpoint.folder import read_config
from ..._checkpoint.on_load import groups_to_quantise
from ..._core.formats import NDArray
from .._cpu.runner import CpuRunner
from .._families import build_program
from .._gpu.runner import GpuRunner
from .._model import Model
from .._program import AddMoments, Buffer, Linear, Operation, Program, touched_values
from .._weights import Checkpoint, Weight
from .models import start_model


class InputMoments(NamedTuple):
    """The moments of one input, which several layers may share. Each expert has its own, along the first axis.

    sums: `[experts or 1, blocks, 16, 16]`, the sum of x·xᵀ within each block of columns.
    counts: `[experts or 1]`, how many vectors each sum is over.
    by_layer: views of `sums`, by the checkpoint's names for the layers. Only a stack's view has the first axis.
    readers: how many of the decoder's weights multiply this input. A stack of experts counts as one.
    """

    sums: NDArray
    counts: NDArray
    by_layer: dict[str, NDArray]
    readers: int


class MomentRecorder:
    """Records the inputs of a 16-bit or FP8 model's layers: `start` it, run text through the model, then `read` it.

    The model runs as least squares quantises it, so its 16-bit weights are never all in memory. No weight is read
    before `start`. The constructor raises ValueError for a model that the decoder does not run.
    """

    def __init__(self, folder: Path, device: str) -> None:
        def open_checkpoint() -> Checkpoint:
            # Even FP8 layers that could run as they are get quantised, so that the moments have the names of the
            # layers that `nvfp4 quantize` writes.
            checkpoint = Checkpoint(folder, device, quantize=False)
            checkpoint.quantize(groups_to_quantise(load(folder)), device)
            return checkpoint

        self._device = device
        self._program, self._readers = _with_moments(build_program(read_config(folder), open_checkpoint))

    def weights_per_step(self, tokens: int) -> float:
        """Returns how many weights a step of that many tokens is expected to read, counted in values, not bytes."""
        return touched_values(self._program.operations, tokens)

    def start(self, max_context: int) -> Model:
        """Loads the model, with a context of at most `max_context`. Every token that it runs adds to the sums."""
        self._model = start_model(self._program, self._device, min(max_context, self._program.max_positions))
        return self._model

    def read(self) -> Iterator[InputMoments]:
        """Yields the moments of each input. Call it once, after the last answer; the caller may then change them."""
        runner = self._model._runner
        assert isinstance(runner, CpuRunner | GpuRunner)
        for op, weights in self._readers.items():
            recorded = runner.moments(op)
            sums, counts = recorded[:, :-1], recorded[:, -1, 0, 0]  # The count is the first value of an extra block.
            by_layer = {name: view for weight in weights for name, view in _by_layer(weight, sums).items()}
            yield InputMoments(sums, counts, by_layer, len(weights))


def _with_moments(program: Program) -> tuple[Program, dict[AddMoments, list[Weight]]]:
    """Puts an `AddMoments` before each packed layer. Returns that program, and the weights that each one is for.

    Consecutive layers with the same input share one. Any other operation may overwrite the input, so ends the sharing.
    """
    body: list[Operation] = []
    readers: dict[AddMoments, list[Weight]] = {}
    shared: dict[tuple[Buffer, Buffer | None], AddMoments] = {}  # The key is the input, and the experts' ids.
    for each in program.body:
        if not isinstance(each, Linear):
            shared.clear()
        elif each.w.is_packed:
            key = each.x, each.experts
            if key not in shared:
                matrices = each.w.shape[0] if each.experts else 1
                shared[key] = AddMoments(each.x, each.experts, matrices, len(readers))
                body.append(shared[key])
            readers.setdefault(shared[key], []).extend([each.w, each.up] if each.up else [each.w])
        body.append(each)
    return replace(program, body=body), readers


def _by_layer(weight: Weight, sums: NDArray) -> dict[str, NDArray]:
    """Returns the part of `sums` for each of the checkpoint's layers that the weight was made from."""
    if len(weight.shape) == 2:  # Layers that were fused into one matrix all have the same input.
        return dict.fromkeys(weight.sources, sums[0])
    if len(weight.sources) == len(sums):  # The checkpoint has a layer for each expert.
        return dict(zip(weight.sources, sums, strict=True))
    [stack] = weight.sources
    return {stack: sums}
