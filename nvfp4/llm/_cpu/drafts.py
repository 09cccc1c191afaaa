"""Makes drafts with numpy, from each kind of source."""

import functools
from collections.abc import Callable
from typing import assert_never

from .._drafts.lookup import MatchFinder, PromptLookup
from .._drafts.mtp import MtpDrafts
from .._drafts.source import AnySource
from .._program import Buffer, MtpHead
from .._runner import Segment, Sequence
from .._sampling import choose
from .operations import Interpreter

# Given a sequence's last token and a count, it returns that many drafts, or None if its logits were not numbers.
Drafter = Callable[[Segment, int], list[int] | None]


def new_drafter(source: AnySource, interpreter: Interpreter, logits: Buffer) -> Drafter:
    """Returns a drafter for the steps of one sequence."""
    match source:
        case PromptLookup():
            finder = MatchFinder()
            return lambda segment, count: finder.drafts(segment.sequence.ids, count)
        case MtpDrafts(head):
            return functools.partial(_run_mtp_head, head, interpreter, logits)
        case _:
            assert_never(source)


def _run_mtp_head(
    head: MtpHead, interpreter: Interpreter, logits: Buffer, segment: Segment, count: int
) -> list[int] | None:
    sequence = segment.sequence
    guess = Sequence([*sequence.ids], sequence.options)
    for position in range(segment.start, segment.start + count):
        batch = [segment._replace(sequence=guess, start=position, stop=position + 1)]
        if position == segment.start:
            interpreter.forward(batch, head.start + head.draft)
        else:
            interpreter.forward(batch, head.draft, keeps_buffers=True)
        draft = choose(interpreter.buffers[logits][0, 0], sequence.options, guess.ids, sequence.prompt_tokens, None).id
        if draft < 0:
            return None
        guess.ids.append(draft)
    return guess.ids[len(sequence.ids) :]
