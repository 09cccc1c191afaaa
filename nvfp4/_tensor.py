"""Pickles of a `Tensor` name `nvfp4._tensor._rebuild`, so it can never move."""

from ._ops.tensor import rebuild as _rebuild

__all__ = ["_rebuild"]
