"""`nvfp4 quantize`: writes a 16-bit or FP8 model as an NVFP4 checkpoint."""

import math
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ... import _driver
from ..._checkpoint.configs import without_records
from ..._checkpoint.encode import Loss, encode, shared_scale
from ..._checkpoint.folder import absolute, read_config, read_headers
from ..._checkpoint.fp8_source import widened_model
from ..._checkpoint.methods import recorded_formats
from ..._checkpoint.producers import MODELOPT
from ..._checkpoint.records import read_record_files
from ..._checkpoint.selection import QUANTISED_ALREADY, Selection, is_quantised, select, stores_layers_transposed
from ..._checkpoint.shard import StoredTensor
from ..._checkpoint.source import ModelSource, companions
from ..._checkpoint.staging import refuse_occupied
from ..._checkpoint.widen import Widened
from ..._checkpoint.writer import FORMATS, Writer, writing
from ..._core.formats import NVFP4, NDArray
from ..._runtime.cubins import find_kernel
from ...llm._workbench import check_runnable, read_tokenizer
from ..terminal import printable
from .calibration import calibrate
from .texts import TextFile

METHODS = "moments", "least-squares", "modelopt"
_NAMES_SHOWN = 3


def run(source: str, target: str, format: str, skip: list[str], method: str | None, text_path: str | None) -> None:
    """With no `method`, it chooses scales by the moments, or by least squares if the model cannot be calibrated."""
    refuse_occupied(absolute(target))  # This comes first, so that nothing is downloaded in vain.
    if text_path is not None and method not in (None, "moments"):
        raise ValueError(f"--text is for the moments, and --method {method} has no use for it")
    text = None if text_path is None else TextFile(text_path)
    if text:
        method = "moments"
    model = ModelSource(source)
    _check_small_files(model, method)
    ids = text.ids(read_tokenizer(model.folder), source) if text else None
    folder = model.fetch_weights()
    contents, config = read_headers(folder), read_config(folder)
    tensors = contents.tensors
    if any(tensor.is_fp8 for tensor in tensors.values()):
        tensors, config = widened_model(contents), without_records(config)
    selection = _select(tensors, config, skip, format)
    for pattern in selection.unmatched:
        print(f"--skip {printable(pattern)} matches nothing in this model", file=sys.stderr)
    device = "cuda:0" if _has_gpu() else "cpu"
    with writing(target, format, config) as writer:
        moments, how = _moments(folder, selection, device, method, ids, text_path)
        for name, path in companions(folder).items():
            writer.add_file(name, path)
        total = sum(tensor.nbytes for tensor in tensors.values())
        with tqdm(total=total, desc="quantising", unit="B", unit_scale=True, leave=False) as progress:
            errors = _write(selection, writer, device, method != "modelopt", moments, progress)

    where = "CPU" if device == "cpu" else "GPU"
    print(f"quantised {len(errors)} layers on the {where}, into {printable(target)} as {format}")
    print(f"scales: {printable(how)}")
    for reason, names in selection.left.items():
        print(f"left {len(names)} as they are, since {reason}: {_first_few(names)}")
    if widened := [tensor.layer.name for tensor in selection.kept if isinstance(tensor, Widened)]:
        print(f"wrote {len(widened)} FP8 layers that were left in bfloat16: {_first_few(widened)}")
    print(f"size: {contents.nbytes / 1e6:,.1f} MB before, {writer.nbytes / 1e6:,.1f} MB after")
    worst = max(errors, key=errors.__getitem__)
    print(f"worst relative error: {errors[worst]:.4f}, in {printable(worst)}")


def _check_small_files(model: ModelSource, method: str | None) -> None:
    """Refuses what the configs rule out, before the weights are downloaded."""
    if stores_layers_transposed(config := read_config(model.folder)):
        raise ValueError(f"a {config['model_type']} model stores its layers transposed, which neither format can hold")
    if not model.has_weights and recorded_formats(read_record_files(model.folder, forgiving=False)) - {"FP8"}:
        raise ValueError(QUANTISED_ALREADY)
    model.refuse_unreadable_weights()
    if method == "moments":
        try:
            check_runnable(config)
        except ValueError as error:
            raise ValueError(f"the model cannot be calibrated, since {error}") from error


def _select(tensors: dict[str, StoredTensor], config: dict[str, Any], skip: list[str], format: str) -> Selection:
    if is_quantised(tensors, config):
        raise ValueError(QUANTISED_ALREADY)
    selection = select(tensors, config, skip)
    if not selection.groups:
        summary = "".join(f"; {len(names)} left since {reason}" for reason, names in selection.left.items())
        raise ValueError(f"the model has no layer to quantise{summary}")
    for job in selection.jobs:
        if job.transposed and FORMATS[format] is not MODELOPT:
            raise ValueError(f"{job.name} is a transposed stack, which only --format modelopt can hold")
    return selection


def _moments(
    folder: Path,
    selection: Selection,
    device: str,
    method: str | None,
    ids: tuple[list[int], list[int]] | None,
    text_path: str | None,
) -> tuple[dict[str, NDArray], str]:
    """Returns the moments of the layers that have any, and the summary's words for how the scales are chosen."""
    if method in ("modelopt", "least-squares"):
        return {}, "by ModelOpt's recipe" if method == "modelopt" else "by least squares"
    try:
        moments, tokens, unreached = calibrate(folder, device, ids, may_take_hours=method is not None)
    except (ValueError, MemoryError, _driver.OutOfGpuMemory) as error:
        if method:
            raise ValueError(f"the model cannot be calibrated, since {error}") from error
        print(f"The model cannot be calibrated, so this takes least squares: {printable(str(error))}", file=sys.stderr)
        return {}, f"by least squares. The model cannot be calibrated, since {error}"
    origin = "that the model sampled" if ids is None else f"of {text_path}"
    rest = f", and by least squares in {unreached:,} matrices of experts that those did not reach" if unreached else ""
    if not_run := [job.name for job in selection.jobs if job.name not in moments]:
        rest += (
            f", and by least squares in {len(not_run):,} layers that the decoder does not run: {_first_few(not_run)}"
        )
    return moments, f"by the moments of {tokens:,} tokens {origin}{rest}"


def _first_few(names: list[str]) -> str:
    shown = ", ".join(map(printable, names[:_NAMES_SHOWN]))
    return f"{shown}, ..." if len(names) > _NAMES_SHOWN else shown


def _has_gpu() -> bool:
    try:
        find_kernel(_driver.get_device(0), "convert", "quantize")
    except _driver.CudaError as error:
        print(f"No usable GPU, so this runs on the CPU: {error}", file=sys.stderr)
        return False
    return True


def _write(
    selection: Selection, writer: Writer, device: str, search: bool, moments: dict[str, NDArray], progress: "tqdm[Any]"
) -> dict[str, float]:
    """Quantises and writes the selected layers, copies the other tensors, and returns each layer's relative error."""
    errors = {}
    for group in selection.groups:
        global_scale = shared_scale(group, search=search)
        for job in group:
            values = math.prod(job.shape)
            writer.make_room(NVFP4.nbytes(values))
            loss = Loss()
            layer = encode(job, global_scale, device, search=search, moments=moments.get(job.name), loss=loss)
            writer.add_layer(job.name, layer)
            errors[job.name] = loss.relative
            progress.update(values * job.tensor.nbytes // job.tensor.size)
    for tensor in selection.kept:
        # An FP8 layer that is left is written as bfloat16, since engines load only some kinds of FP8 beside NVFP4.
        dense = Widened.of(tensor.layer, "BF16") if isinstance(tensor, Widened) else tensor
        writer.make_room(tensor.nbytes if dense is tensor else 2 * tensor.size)
        writer.add_arrays({tensor.name: dense.read()})
        progress.update(tensor.nbytes)
    return errors
