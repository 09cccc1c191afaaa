"""Whether to use the resident kernel on a kind of chip where it has not been run: by a trial, whose verdict is kept."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._checkpoint.json_files import read_json
from ..._core.chips import Chip
from ..._core.formats import NDArray
from ..._driver import CudaError, Device
from ..._runtime import tuned
from .phases import ResidentPlan

_PROVEN = {("sm_90a", 132)}  # an H100 SXM and an H200, by target and number of SMs
_MOST_ERROR = 0.02  # at the median, since rounding can tip a router's choice


class Verdict(NamedTuple):
    is_resident: bool
    reason: str


class Outcome(NamedTuple):
    logits: NDArray  # after each of some prompts
    seconds: float


def is_proven(chip: Chip) -> bool:
    return (chip.target, chip.sm_count) in _PROVEN


def verdict(device: Device, plan: ResidentPlan, attempt: Callable[[bool], Outcome]) -> Verdict:
    """`attempt` runs the model, with the resident kernel or without. Keeping the verdict makes a seed repeat."""
    shape = tuned.made_for(device), plan.launch, [phase.numbers for phase in plan.phases]
    path = tuned.cache_path(device).with_suffix(f".trial-{hashlib.sha256(repr(shape).encode()).hexdigest()[:16]}.json")
    with suppress(OSError, ValueError, TypeError):
        kept = Verdict(**read_json(path))
        return Verdict(kept.is_resident is True, f"{kept.reason} (delete {path} to try again)")

    by_launches = attempt(False)
    _keep(path, Verdict(False, "a trial of the resident kernel did not finish"))  # in case it ends the process
    try:
        found = _judge(attempt(True), by_launches)
    except CudaError as error:
        found = Verdict(False, f"the resident kernel failed in a trial: {error}")
    except KeyboardInterrupt:
        with suppress(OSError):
            path.unlink()
        raise
    _keep(path, found)
    return found


def _judge(resident: Outcome, by_launches: Outcome) -> Verdict:
    errors = np.linalg.norm(resident.logits - by_launches.logits, axis=1) / np.linalg.norm(by_launches.logits, axis=1)
    error, ratio = np.median(errors), resident.seconds / by_launches.seconds
    if not error <= _MOST_ERROR:  # which any NaN makes NaN
        return Verdict(False, f"the resident kernel's logits were off by {error:.3g} in a trial")
    return Verdict(ratio < 1, f"in a trial the resident kernel agreed, and took {ratio:.2f} of the launches' time")


def _keep(path: Path, found: Verdict) -> None:
    """Where nothing can be written, every load has a trial."""
    with suppress(OSError):
        tuned.write_whole(path, json.dumps(found._asdict()))
