"""Turns the shapes and checkpoints that are given to `nvfp4 bench` and `nvfp4 tune` into workloads."""

import argparse
import re
from dataclasses import replace

from ..._checkpoint import load
from ..._core.host_memory import memory_limit
from ..._core.packed import check_shape
from ..benchmarks.workload import Workload

THREE_SHAPES = ("7168,16384,1", "4096,7168,8", "7168,2048,4")  # These are the shapes of GPU MODE's nvfp4_gemv task.


def workloads_of(arguments: argparse.Namespace) -> list[Workload]:
    """Returns the distinct workloads that the arguments ask for, and refuses any too large for the host's memory."""
    workloads = []
    for text in arguments.shapes or THREE_SHAPES:
        is_shape = re.fullmatch(r"[\d,x×]+", text) is not None
        found = [_parse_shape(text)] if is_shape else _checkpoint_shapes(text, arguments.producer)
        for workload in found:
            if arguments.experts and workload.batches > arguments.experts:
                raise ValueError(f"cannot choose L = {workload.batches} of {arguments.experts} experts")
            options = {"tokens": arguments.tokens, "gated": arguments.gated, "experts": arguments.experts or 0}
            if arguments.fp8:
                workload = replace(workload, format="fp8", x_type="bfloat16")
            if workload.format == "fp8" and arguments.dtype == "nvfp4":
                raise ValueError("FP8 weights take only dense activations, not --dtype nvfp4")
            workloads.append(replace(workload, x_type=arguments.dtype or workload.x_type, **options))
    for workload in workloads:
        if workload.host_bytes > (limit := memory_limit()):
            raise ValueError(
                f"{workload} needs about {workload.host_bytes / 1e9:,.1f} GB of the host's memory, "
                f"and the limit here is {limit / 1e9:,.1f} GB"
            )
    return list(dict.fromkeys(workloads))


def _parse_shape(text: str) -> Workload:
    sizes = re.split(r"[,x×]", text)
    if len(sizes) not in (2, 3) or not all(sizes):
        raise ValueError(f"a shape is M,K or M,K,L, got {text!r}")
    rows, columns = int(sizes[0]), int(sizes[1])
    batches = int(sizes[2]) if len(sizes) == 3 else 1
    if rows == 0 or batches == 0:
        raise ValueError(f"M and L must be positive, got {text!r}")
    check_shape((batches, rows, columns))
    return Workload(rows, columns, batches)


def _checkpoint_shapes(path: str, producer: str | None) -> list[Workload]:
    """Returns a workload for each quantised layer. A stack of experts gets the shape of one of its matrices."""
    layers = load(path, producer=producer)._summaries().values()
    if not layers:
        raise ValueError(f"{path} has no NVFP4 or FP8 layers; `nvfp4 inspect` says why")
    return [Workload(each.shape[-2], each.shape[-1], x_type="bfloat16", format=each.format.name) for each in layers]
