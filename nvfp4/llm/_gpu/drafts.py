"""The launches that make a step's drafts."""

from typing import assert_never

from ..._core.blocked import SCALE_TILE_ROWS
from ..._core.sizes import round_up
from ..._runtime.launches import Enqueue, in_turn
from .._drafts.lookup import PromptLookup
from .._drafts.mtp import MtpDrafts
from .._drafts.source import source_for
from .._program import Linear, Program
from .._runner import Drafts
from .attention import Context
from .calls.kernel_call import StepShape
from .launches import Launcher, in_order
from .memory import Memory

# Narrow drafts come from this share of the ids. In a small vocabulary, too many tokens of any text would lie beyond it.
_NARROW_SHARE, _FEWEST_NARROW_IDS = 1 / 4, 32768


def narrow_ids(program: Program) -> int:
    """Returns how many ids narrow drafts are chosen among, or 0 if the model has no use for them."""
    count = round_up(int(program.vocabulary * _NARROW_SHARE), SCALE_TILE_ROWS)
    return count if program.mtp and _FEWEST_NARROW_IDS <= count < program.vocabulary else 0


def draft_launches(program: Program, memory: Memory, sequences: int, drafts: Drafts, context: Context) -> Enqueue:
    """Returns the launches that write each sequence's drafts into the inputs of the step that follows them."""
    launcher = Launcher(StepShape(memory, sequences, is_decode=True, context=context, is_drafting=True))
    match source := source_for(program):
        case PromptLookup():
            return in_order([launcher.draft_from_text()])
        case MtpDrafts(head):
            *block, to_logits = head.draft
            assert isinstance(to_logits, Linear)
            ids = narrow_ids(program) if drafts.is_narrow else program.vocabulary
            passes = []
            for number in range(1, drafts.count + 1):
                choice = launcher.product(to_logits, ids), launcher.sample(program.logits, number, ids)
                passes.append(in_order([*launcher.of(head.start + block if number == 1 else block), *choice]))
            return in_turn(passes)
        case _:
            assert_never(source)
