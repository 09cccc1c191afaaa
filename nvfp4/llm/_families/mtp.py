"""A head for multi-token prediction, as vLLM and SGLang wire Qwen3.5's and Nemotron-H's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..._core.formats import BFLOAT16
from .._cache.spec import RecurrentState
from .._program import MOST_DRAFTS, Attention, Buffer, Embed, Linear, MtpHead, Operation, Program, RmsNorm, Shift
from .._settings import Settings
from .._weights import UnusableMtpHead
from .blocks import Blocks, Half


class MtpLayout(NamedTuple):
    """How a family stores its head. These names follow the head's prefix."""

    embedding_norm: str
    state_norm: str
    joiner: str  # This layer takes the normed embedding and the normed hidden state side by side.
    last_norm: str
    blocks: int  # The head has this many blocks. The first must start with a norm and attention.
    check_settings: Callable[[Settings], None]


def with_usual_mtp_head(program: Program, blocks: Blocks, layout: MtpLayout, block: Half) -> Program:
    """Adds a head that joins the embedding and the hidden state in one layer, and then runs the family's blocks."""
    return with_mtp_head(program, blocks, lambda prefix: _usual_head(program, blocks, prefix, layout, block))


def with_mtp_head(program: Program, blocks: Blocks, build: Callable[[str], MtpHead]) -> Program:
    """Adds the head if it is wanted and there is one. Many exports leave it out, whatever their configs say.

    `build` is given the prefix of its tensors' names.
    """
    prefix = blocks.checkpoint.mtp_prefix() if blocks.wants_mtp else None
    if prefix is None:
        return program
    try:
        blocks.mtp_prefix = prefix
        head = build(prefix)
        blocks.checkpoint.refuse_leftovers([prefix])
    except ValueError as error:
        raise UnusableMtpHead(str(error)) from error
    return replace(program, mtp=head)


def shifted(x: Buffer, out: Buffer) -> Shift:
    # The state has room for a token, its drafts, and the token before them.
    return Shift(x, out, RecurrentState(((MOST_DRAFTS + 2, x.width),)))


def _usual_head(program: Program, blocks: Blocks, prefix: str, layout: MtpLayout, block: Half) -> MtpHead:
    layout.check_settings(blocks.config)
    embed, width = program.body[0], blocks.width
    final_norm, head = program.head
    assert isinstance(embed, Embed)
    assert isinstance(final_norm, RmsNorm)
    state, previous, embedding = (Buffer(name, width) for name in ("hidden state", "previous state", "embedding"))
    normed_embedding = Buffer("normed embedding", width, BFLOAT16)
    # The model's own residual stream must last until its head has run.
    blocks.residual = Buffer("drafted residual", width)

    fc = blocks.checkpoint.take(f"{prefix}.{layout.joiner}", (width, 2 * width))
    first_norm, queries, *rest = (op for at in range(layout.blocks) for op in block(blocks.count + at))
    inputs: list[Operation] = [
        embed._replace(out=embedding),
        blocks.norm(f"{prefix}.{layout.embedding_norm}")._replace(x=embedding, out=normed_embedding),
        blocks.norm(f"{prefix}.{layout.state_norm}")._replace(x=previous),
        Linear(fc.columns(0, width), normed_embedding, blocks.residual),
        Linear(fc.columns(width, 2 * width), blocks.normed, blocks.residual, adds=True),
        first_norm,
    ]
    # Each token is cached one position later than in vLLM, so position 0 is unused. RoPE sees only differences of
    # positions, so the results are the same.
    at, attend = next((at, each) for at, each in enumerate(rest) if isinstance(each, Attention))
    attend = attend._replace(hides_first=True)
    last_norm = blocks.norm(f"{prefix}.{layout.last_norm}")
    draft: list[Any] = [*inputs, queries, *rest[:at], attend, *rest[at + 1 :]]
    draft += [last_norm._replace(out=previous), last_norm, head]

    shift = shifted(state, previous)
    cache = [final_norm._replace(out=state, gathers=False), shift, *inputs, *rest[:at]]
    # The shift before the first draft also stores a row, which is meaningless. The step that follows overwrites it.
    return MtpHead([*cache, attend._replace(only_caches=True)], [shift], draft)
