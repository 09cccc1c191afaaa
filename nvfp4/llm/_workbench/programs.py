"""Builds a program whose weights are in no file, and says how much work a step of a program is."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._core.formats import DType, Format, Shape
from .._families import build_program
from .._program import Linear, Program, touched_bytes
from .._weights import Checkpoint, Weight

_STACK = re.compile(r"switch_mlp|experts\.\D")
_MTP_STACK = re.compile(r"mtp\..*experts\.(gate_up|down)_proj")


class GeneratedCheckpoint(Checkpoint, ABC):
    """A checkpoint that generates each tensor that a model asks for. A subclass chooses the formats and the values.

    `taken` holds the weights that have been asked for, by name.
    """

    def __init__(self) -> None:
        self.taken: dict[str, Weight] = {}

    @abstractmethod
    def generate(self, name: str, shape: Shape) -> tuple[Format | DType, Any]:
        """Returns a tensor's format and its values: a packed tensor, or a numpy array. The name has no ".weight"."""

    def __contains__(self, name: str) -> bool:
        """Claims a tensor for each expert, as most producers store them, but stacks of experts in an MTP head."""
        return not _STACK.search(name) or bool(_MTP_STACK.fullmatch(name))

    def mtp_prefix(self) -> str:
        return "mtp"

    def take(self, name: str, shape: Shape) -> Weight:
        format, values = self.generate(name, shape)
        self.taken[name] = Weight(shape, format, lambda: values)
        return self.taken[name]

    def refuse_further_blocks(self, prefix: str, blocks: int, mtp_blocks: int) -> None:
        """Refuses nothing, since no block exists until it is asked for."""

    def refuse_leftovers(self, modules: Iterable[str]) -> None:
        """Refuses nothing, since no tensor exists until it is asked for."""


def generated_program(config: dict[str, Any], checkpoint: GeneratedCheckpoint, *, wants_mtp: bool = False) -> Program:
    """Builds the program for the contents of a config.json. `wants_mtp` adds an MTP head, if the family has one."""
    return build_program(config, lambda: checkpoint, wants_mtp=wants_mtp)


def bytes_per_token(program: Program) -> int:
    """Returns the bytes of linear layers' weights that decoding one token reads, with only its chosen experts."""
    return touched_bytes(program.body + program.head)


class LayerShape(NamedTuple):
    rows: int
    columns: int
    is_gated: bool  # A gated layer has two matrices of this shape.
    experts: int  # This is 0 in a layer without experts.
    matrices_per_token: int  # This is how many experts a token chooses, or 1 in a layer without experts.


def packed_layers(program: Program) -> list[LayerShape]:
    """Returns the shapes of the blocks' NVFP4 and FP8 layers, fused as the decoder runs them, and in that order."""
    return [
        LayerShape(
            rows=each.w.shape[-2],
            columns=each.w.shape[-1],
            is_gated=each.up is not None,
            experts=each.w.shape[0] if each.experts else 0,
            matrices_per_token=each.experts.width if each.experts else 1,
        )
        for each in program.body
        if isinstance(each, Linear) and each.w.is_packed
    ]
