"""Chooses, from the headers alone, which of a model's tensors to quantise and which of them share a global scale."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from .._core.formats import BLOCK_COLUMNS, Shape
from .dense import is_in_mtp_head, is_in_tower, is_read_directly
from .fused import fused_matrix, fused_set
from .headers import FLOAT_DTYPES, WIDE_FLOATS
from .names import is_transposed_stack, natural_order
from .records import records_in
from .shard import StoredTensor

QUANTISED_ALREADY = "the model is quantised already; start from its weights in float32, 16 bits or FP8"

_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_NEVER = re.compile(r"emb|norm|router|lm_head|shared_head|attention_bias|(^|\.)(gate|wg|shared_expert_gate)$")
_RECURRENT_GATES = ".in_proj_a", ".in_proj_b", ".in_proj_ba"
# These model types keep their layers as Conv1D, whose weights are transposed and which no reader of NVFP4 takes.
_TRANSPOSED_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


@dataclass(frozen=True)
class Job:
    """Describes a layer to quantise. `rows` are the tensor's rows, with all of its leading axes flattened.

    A transposed stack, which is stored as [E, K, M], stays one layer. Its `rows` are those of M to take in each matrix.
    """

    name: str
    tensor: StoredTensor
    rows: range
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        if self.transposed:
            experts, columns, _ = self.tensor.shape
            return experts, len(self.rows), columns
        return len(self.rows), self.tensor.shape[-1]


@dataclass
class Selection:
    groups: list[list[Job]] = field(default_factory=list)  # The layers of a group share a global scale.
    kept: list[StoredTensor] = field(default_factory=list)
    # This maps each reason for leaving layers unquantised to the names of those layers.
    left: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unmatched: list[str] = field(default_factory=list)  # These are the patterns of `skip` that matched nothing.

    @property
    def jobs(self) -> list[Job]:
        return [job for group in self.groups for job in group]


def select(tensors: dict[str, StoredTensor], config: dict[str, Any], skip: list[str]) -> Selection:
    """Chooses the layers to quantise. Only dense tensors can be chosen, and all the others are kept as they are."""
    named = {key: key.removesuffix(".weight") for key in sorted(tensors, key=natural_order)}
    jobs = {key: _jobs_of(tensors[key], tensors) for key in named if _is_a_blocks_layer(named[key], tensors[key])}
    reasons = {key: why for key in jobs if (why := _reason_to_leave(named[key], jobs[key], config, skip))}
    left_sets = {fused_set(named[key]) for key in reasons}

    selection, groups = Selection(), defaultdict(list)
    for key, name in named.items():
        if key not in jobs or fused_set(name) in left_sets:
            selection.kept.append(tensors[key])
            if key in jobs:
                selection.left[reasons.get(key, "serving engines fuse them with a layer that is left")].append(name)
            continue
        for job in jobs[key]:
            groups[fused_matrix(job.name)].append(job)
    selection.groups = list(groups.values())
    seen = [*named.values(), *(job.name for each in jobs.values() for job in each)]
    selection.unmatched = [pattern for pattern in skip if not any(fnmatchcase(name, pattern) for name in seen)]
    return selection


def stores_layers_transposed(config: dict[str, Any]) -> bool:
    return config.get("model_type") in _TRANSPOSED_MODELS


def is_quantised(tensors: dict[str, StoredTensor], config: dict[str, Any]) -> bool:
    return any(records_in(config, "")) or any(map(_holds_codes, tensors.values()))


def _holds_codes(tensor: StoredTensor) -> bool:
    is_weights = len(tensor.shape) > 1 and tensor.name.endswith(("weight", "packed", "qdata", "blocks"))
    return tensor.is_fp8 or (is_weights and tensor.dtype not in WIDE_FLOATS)


def _is_a_blocks_layer(name: str, tensor: StoredTensor) -> bool:
    is_matrix = len(tensor.shape) == 2 and tensor.name.endswith(".weight")
    is_stack = len(tensor.shape) == 3 and bool(re.search("expert|moe", name))
    block = _IN_A_BLOCK.search(name)
    in_a_block = block is not None and not _NEVER.search(name[block.end() :])
    return (is_matrix or is_stack) and in_a_block and tensor.dtype in FLOAT_DTYPES and tensor.size > 0


def _jobs_of(tensor: StoredTensor, tensors: dict[str, StoredTensor]) -> list[Job]:
    """Returns the jobs that quantise a tensor, or an empty list for a stack whose layout is not known."""
    name = tensor.name.removesuffix(".weight")
    if len(tensor.shape) == 2:
        return [Job(name, tensor, range(tensor.shape[0]))]
    module, _, leaf = name.rpartition(".")
    experts, rows, columns = tensor.shape
    is_transposed = is_transposed_stack(tensor, tensors)
    if is_transposed:
        return [Job(name, tensor, range(columns), transposed=True)]
    if is_transposed is None or f"{module}.gate_up_proj_bias" in tensors:
        return []
    leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    height = rows // len(leaves)
    layers = [f"{module}.{expert}.{part}" for expert in range(experts) for part in leaves]
    return [Job(layer, tensor, range(at * height, (at + 1) * height)) for at, layer in enumerate(layers)]


def _reason_to_leave(name: str, jobs: list[Job], config: dict[str, Any], skip: list[str]) -> str | None:
    if any(fnmatchcase(each, pattern) for each in (name, *(job.name for job in jobs)) for pattern in skip):
        return "--skip names them"
    if is_in_mtp_head(name, config):
        return "they are of the MTP head, which its readers take dense"
    if name.endswith(_RECURRENT_GATES):
        return "they are DeltaNet's small gates, whose errors would stay in its state"
    if "hyper_connection" in name:
        return "they mix the residual streams, and every block's input passes through them"
    if is_read_directly(name):
        return "the model's code needs their weights dense"
    if not jobs:
        return "they are stacks in a layout that is not known"
    if is_in_tower(name, config):
        return "they are for images or sound"
    if jobs[0].shape[-1] % BLOCK_COLUMNS:
        return f"K is not a multiple of {BLOCK_COLUMNS}"
    return None
