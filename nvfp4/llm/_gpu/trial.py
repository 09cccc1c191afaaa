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

_PROVEN = {("sm_90a", 132)}  # an H100 SXM and an H200, by target and number of SMs
MOST_WITH_EXPERTS = 1  # tokens on those chips, where launches are faster for more
_MOST_ERROR = 0.02  # at the median, since rounding can tip a router's choice


class Verdict(NamedTuple):
    tokens: int  # the most that the resident kernel takes, which may be none
    reason: str


class Outcome(NamedTuple):
    logits: NDArray  # after each of some prompts
    seconds: float


def is_proven(chip: Chip) -> bool:
    return (chip.target, chip.sm_count) in _PROVEN


def verdict(device: Device, shape: object, most: int, attempt: Callable[[int, bool], Outcome]) -> Verdict:
    """`attempt` runs some tokens, with the resident kernel or without. Keeping the verdict makes a seed repeat."""
    digest = hashlib.sha256(repr((tuned.made_for(device), shape)).encode()).hexdigest()
    path = tuned.cache_path(device).with_suffix(f".trial-{digest[:16]}.json")
    with suppress(OSError, ValueError, TypeError):
        kept = Verdict(**read_json(path))
        return Verdict(range(most + 1).index(kept.tokens), f"{kept.reason} (delete {path} to try again)")

    counts = sorted({1, min(2, most), most})  # one token has a loop of its own
    by_launches = [attempt(tokens, False) for tokens in counts]
    _keep(path, Verdict(0, "a trial of the resident kernel did not finish"))  # in case it ends the process
    try:
        found = _judge(
            {tokens: (attempt(tokens, True), other) for tokens, other in zip(counts, by_launches, strict=True)}
        )
    except CudaError as error:
        found = Verdict(0, f"the resident kernel failed in a trial: {error}")
    except KeyboardInterrupt:
        with suppress(OSError):
            path.unlink()
        raise
    _keep(path, found)
    return found


def _judge(outcomes: dict[int, tuple[Outcome, Outcome]]) -> Verdict:
    """Given the resident kernel's and the launches', for rising counts of tokens."""
    most, ratios = 0, {}
    for tokens, (ours, theirs) in outcomes.items():
        error = np.median(np.linalg.norm(ours.logits - theirs.logits, axis=1) / np.linalg.norm(theirs.logits, axis=1))
        if not error <= _MOST_ERROR:  # which any NaN makes NaN
            return Verdict(0, f"the resident kernel's logits were off by {error:.3g} in a trial")
        ratios[tokens] = ours.seconds / theirs.seconds
        most = tokens if max(ratios.values()) < 1 else most
    times = ", ".join(f"{ratio:.2f} for {tokens}" for tokens, ratio in ratios.items())
    return Verdict(most, f"in a trial the resident kernel agreed, and its share of the launches' time was {times}")


def _keep(path: Path, found: Verdict) -> None:
    """Where nothing can be written, every load has a trial."""
    with suppress(OSError):
        tuned.write_whole(path, json.dumps(found._asdict()))
