"""Decides by a trial whether to use the resident kernel on a kind of chip where it is not known to work.

A trial compares its logits and time with those of separate launches, and the verdict is cached on disk. Only a finding
about the kernel is cached. If anything else spoils a trial, that load uses launches, and the next load tries again.
"""

import fcntl
import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._checkpoint.json_files import read_json
from ..._core.chips import Chip
from ..._core.formats import NDArray
from ..._driver import CudaError, Device, GpuFault, OutOfGpuMemory
from ..._runtime import tuned

# The H100 SXM and the H200 need no trial. A chip is identified by its target and its number of SMs.
_PROVEN = {("sm_90a", 132)}
# On those chips, launches are faster for a model with experts once a step has more tokens than this.
MOST_WITH_EXPERTS = 1
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.02, 0.3  # These bound the tolerance on the median of ‖error‖ / ‖logits‖.
_MOST_UNFINISHED = 2  # One trial can be killed by chance, but two in a row point to the kernel.
_LOCK_TIMEOUT_SECONDS = 120  # This is how long to wait for another process's trial.


class Verdict(NamedTuple):
    tokens: int  # This is the most tokens in a step for which the resident kernel is used. 0 means never.
    reason: str


class Outcome(NamedTuple):
    logits: NDArray  # Every attempt gives these for the same positions of the same text.
    seconds: float


# An attempt takes the number of tokens in a step, and whether to use the resident kernel.
Attempt = Callable[[int, bool], Outcome]


class _NoVerdict(Exception):
    """Says why a trial could tell nothing about the kernel."""


def is_proven(chip: Chip) -> bool:
    return (chip.target, chip.sm_count) in _PROVEN


def verdict(device: Device, shape: object, most: int, attempt: Attempt) -> Verdict:
    """Returns the cached verdict, or else runs a trial. Caching makes a seed give the same tokens in every run."""
    digest = hashlib.sha256(repr((tuned.made_for(device), shape)).encode()).hexdigest()
    path = tuned.cache_path(device).with_suffix(f".trial-{digest[:16]}.json")
    if kept := _kept(path, most):
        return kept
    logging.getLogger("nvfp4.loading").info("holding a trial of the resident kernel, once for this model and GPU")
    try:
        with _trial_lock(tuned.cache_path(device).with_suffix(".trial-lock")):
            return _kept(path, most) or _run_trial(path, most, attempt)
    except OutOfGpuMemory:
        return Verdict(0, "there was no memory for a trial of the resident kernel")
    except _NoVerdict as reason:
        return Verdict(0, str(reason))


@contextmanager
def _trial_lock(lock: Path) -> Iterator[None]:
    """Holds a file lock, since two trials at once would spoil each other's times. It is freed if the process dies."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    with ExitStack() as stack:
        with suppress(OSError):  # Where no file can be written, no verdict is cached either.
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("w"))
            while not _try_to_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise _NoVerdict("another process's trial of the resident kernel has not ended")
                time.sleep(0.05)
        yield


def _try_to_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _run_trial(path: Path, most: int, attempt: Attempt) -> Verdict:
    if (unfinished := _unfinished(path)) >= _MOST_UNFINISHED:
        found = Verdict(0, f"{unfinished} trials of the resident kernel in a row did not finish")
        _keep(path, found._asdict())
        return _kept(path, most) or found

    counts = sorted({1, 2, most})  # The kernel has a separate loop for a single token.
    by_launches = {tokens: attempt(tokens, False) for tokens in counts}
    limit = _tolerance(by_launches[counts[0]], by_launches[counts[-1]])
    _keep(path, {"unfinished": unfinished + 1})  # This stays if the kernel hangs and the process is killed.
    try:
        found = _judge({each: (attempt(each, True), by_launches[each]) for each in counts if each <= most}, limit)
    except BaseException as error:
        if not isinstance(error, CudaError) or isinstance(error, OutOfGpuMemory):
            with suppress(OSError):
                path.unlink()
            raise
        found = Verdict(0, f"the resident kernel failed in a trial: {error}")
        if isinstance(error, GpuFault):
            advice = "Run it again" if _keep(path, found._asdict()) else "Run it again with NVFP4_LAUNCHES=1"
            raise GpuFault(
                f"{found.reason}. This process cannot use the GPU any more. {advice}, and it will work, "
                "without that kernel"
            ) from error
    _keep(path, found._asdict())
    return found


def _tolerance(one: Outcome, other: Outcome) -> float:
    """Returns the tolerance for the resident kernel's logits, given two correct ways of computing the same logits.

    Rounding can tip a router's choice, and with hundreds of experts it does so for most tokens. How much that moves the
    logits depends on the model, so the tolerance is twice the 90th percentile of the difference between those two ways.
    """
    limit = 2 * float(np.percentile(_errors(one, other), 90))
    if not limit <= _MAX_TOLERANCE:  # This is also true of NaN.
        raise _NoVerdict(f"rounding alone moves this model's logits by {limit / 2:.3g}, so a trial can tell nothing")
    return max(limit, _MIN_TOLERANCE)


@np.errstate(all="ignore")
def _errors(ours: Outcome, theirs: Outcome) -> NDArray:
    return np.linalg.norm(ours.logits - theirs.logits, axis=1) / np.linalg.norm(theirs.logits, axis=1)


def _judge(outcomes: dict[int, tuple[Outcome, Outcome]], limit: float) -> Verdict:
    """Returns a verdict, given the outcomes of the resident kernel and of launches for rising numbers of tokens."""
    most, ratios = 0, {}
    for tokens, (ours, theirs) in outcomes.items():
        error = np.median(_errors(ours, theirs))
        if not error <= limit:  # Any NaN makes the median NaN.
            return Verdict(
                0, f"the resident kernel's logits were off by {error:.3g} in a trial, of {limit:.3g} allowed"
            )
        ratios[tokens] = ours.seconds / theirs.seconds
        if max(ratios.values()) < 1:
            most = tokens
    times = ", ".join(f"{ratio:.2f} for {tokens}" for tokens, ratio in ratios.items())
    return Verdict(most, f"in a trial the resident kernel agreed, and its share of the launches' time was {times}")


def _kept(path: Path, most: int) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        kept = Verdict(**read_json(path))
        if kept.tokens in range(most + 1):
            return Verdict(int(kept.tokens), f"{kept.reason} (delete {path} to try again)")
    return None


def _unfinished(path: Path) -> int:
    """Returns how many trials in a row were cut short because their process died."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return int(read_json(path)["unfinished"])
    return 0


def _keep(path: Path, record: dict[str, object]) -> bool:
    """Writes the record, and returns whether that succeeded. Where nothing can be written, every load runs a trial."""
    with suppress(OSError):
        tuned.write_whole(path, json.dumps(record))
        return True
    return False
