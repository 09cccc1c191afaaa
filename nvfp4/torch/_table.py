"""Defines an embedding that stays on the host because it is too large for a GPU, such as Qwen4's table of n-grams."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch

from .._core.formats import FLOAT32
from .._ops.tensor import FP8Tensor
from ._weight import HeldWeight


class _Table(HeldWeight):
    """Looks up rows of a copy of FP8 weights, which are given in shards of rows. Only those rows are dequantised."""

    __module__ = "nvfp4.torch"

    def __init__(self, shards: Sequence[Any], dtype: torch.dtype) -> None:
        super().__init__()
        scales = [np.asarray(shard.global_scale, FLOAT32) for shard in shards]
        if all(scale.ndim == 0 and scale == scales[0] for scale in scales):
            scale = scales[0]
        else:
            scale = np.concatenate(list(map(np.broadcast_to, scales, (shard.shape[:1] for shard in shards))))
        # The shards are copied into place, since joining them first would take twice the memory.
        shape = sum(shard.shape[0] for shard in shards), shards[0].shape[1]
        self._keep_copy(FP8Tensor(np.broadcast_to(shards[0].codes[:1], shape), scale), "cpu")
        np.concatenate([shard.codes for shard in shards], out=self.codes.numpy())
        self._dtype = dtype

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        codes = torch.nn.functional.embedding(ids, self.codes).view(torch.float8_e4m3fn)
        scale = self.global_scale[ids, None] if self.global_scale.ndim else self.global_scale
        return (codes.float() * scale).to(self._dtype)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.codes.shape)}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Implements `to`, `cuda`, `half` and the like. Results take the new dtype, but the table never moves."""
        self._dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        return self


def table_names(model: Any) -> list[str]:
    """Returns the names of the embeddings that transformers lets stay on the host. The model moves ids there itself."""
    endings = tuple(getattr(model, "_no_placement_params", None) or ())
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and f"{name}.weight".endswith(endings)
    ]


@contextmanager
def without_tables(model: Any) -> Iterator[None]:
    """Removes those embeddings for the duration of the block, so that moving the model leaves them where they are."""
    tables = {name: model.get_submodule(name) for name in table_names(model)}
    for name in tables:
        model.set_submodule(name, torch.nn.Identity())
    yield
    for name, table in tables.items():
        model.set_submodule(name, table)
