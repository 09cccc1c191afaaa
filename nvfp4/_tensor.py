"""Provides `nvfp4._tensor._rebuild`. Stored pickles of a `Tensor` refer to that name, so it can never move."""

from ._ops.tensor import rebuild as _rebuild

__all__ = ["_rebuild"]
