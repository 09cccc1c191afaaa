"""Finds a table of n-grams among a checkpoint's tensors. It goes by the tensors, since configs do not describe it."""

import itertools
from collections.abc import Mapping

import numpy as np

from .._checkpoint.headers import DTYPES, FLOAT_DTYPES
from .._checkpoint.shard import StoredTensor
from ._ngrams import MappedRows, TablePart


def open_table(tensors: Mapping[str, StoredTensor], name: str, rows: int, width: int) -> tuple[MappedRows, list[str]]:
    """Returns a table that has at least `rows` rows, and the names of the tensors that it is made of.

    The table is whole or in numbered shards. In FP8 it has one scale, or else one for each shard.
    """
    numbered = (f"{name}.shard_{at}" for at in itertools.count())
    modules = list(itertools.takewhile(lambda each: f"{each}.weight" in tensors, numbered)) or [name]
    if (first := tensors.get(f"{modules[0]}.weight")) is None:
        raise ValueError(f"the checkpoint lacks {name}.weight, and has no {name}.shard_0.weight either")
    if first.dtype not in (*FLOAT_DTYPES, "F8_E4M3"):
        raise ValueError(f"{first.name} must be in 16 or 32 bits, or in FP8 as F8_E4M3, got {first.dtype}")
    parts, used = [], []
    for module in modules:
        values = tensors[f"{module}.weight"]
        if (values.dtype, values.shape[1:]) != (first.dtype, (width,)):
            wanted = f"{first.dtype} with rows of {width} values"
            raise ValueError(f"{values.name} must be {wanted}, got {values.dtype} of shape {values.shape}")
        values.shard.check_unchanged()
        part = TablePart(values.shard.path, values.offset, values.shape[0])
        used.append(values.name)
        if values.is_fp8:
            scale = tensors.get(f"{module}.weight_scale", tensors.get(f"{name}.weight_scale"))
            if scale is None or scale.size != 1 or scale.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{values.name} is in FP8, and so needs one number as {name}.weight_scale")
            part = part._replace(scale=float(scale.read().item()))
            if not np.isfinite(part.scale):
                raise ValueError(f"{scale.name} must be finite, got {part.scale}")
            used.append(scale.name)
        parts.append(part)
    if (total := sum(part.rows for part in parts)) < rows:
        raise ValueError(f"{name} has {total:,} rows up to {modules[-1]}, and its heads need {rows:,}")
    return MappedRows(parts, DTYPES[first.dtype], width), used
