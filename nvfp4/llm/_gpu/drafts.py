"""The launches around a step with drafts: those that make the drafts, and those that roll back the wrong ones."""

from typing import assert_never

import numpy as np

from ..._core.blocked import SCALE_TILE_ROWS
from ..._core.formats import UINT8
from ..._core.sizes import round_up
from ..._runtime.launches import Enqueue
from ..._runtime.transfer import upload
from .._cache.spec import Rollback
from .._drafts.lookup import PromptLookup
from .._drafts.mtp import MtpDrafts
from .._drafts.source import source_for
from .._program import Linear, Program
from .._runner import Drafts
from .arguments import delta_net_params
from .attention import Context
from .launches import Launcher, in_order
from .memory import Memory

# Narrow drafts come from this share of the ids. In a small vocabulary, too many tokens of any text would lie beyond it.
_NARROW_SHARE, _FEWEST_NARROW_IDS = 1 / 4, 32768


def narrow_ids(program: Program) -> int:
    """Returns how many ids narrow drafts are chosen among, or 0 if the model has no use for them."""
    count = round_up(int(program.vocabulary * _NARROW_SHARE), SCALE_TILE_ROWS)
    return count if program.mtp and _FEWEST_NARROW_IDS <= count < program.vocabulary else 0


class Speculation:
    def __init__(self, program: Program, memory: Memory) -> None:
        self._program, self._memory, self._source = program, memory, source_for(program)
        committed = [op for state, op in program.states.items() if state.rollback is Rollback.COMMIT]
        assert committed == program.delta_nets, "only DeltaNet has a kernel that commits"
        table = b"".join(bytes(delta_net_params(each, memory)) for each in program.delta_nets)
        self._delta_net_table = upload(np.frombuffer(table or bytes(1), UINT8), memory.device.ordinal)

    def draft(self, sequences: int, drafts: Drafts, context: Context) -> list[Enqueue]:
        """Returns the launches that write each sequence's drafts into the inputs of the step that follows them."""
        launcher = Launcher(self._memory, sequences, is_decode=True, context=context, is_drafting=True)
        match self._source:
            case PromptLookup():
                return [in_order([launcher.draft_from_text()])]
            case MtpDrafts(head):
                *block, to_logits = head.draft
                assert isinstance(to_logits, Linear)
                ids, passes = narrow_ids(self._program) if drafts.is_narrow else self._program.vocabulary, []
                for number in range(1, drafts.count + 1):
                    choice = launcher.product(to_logits, ids), launcher.sample(self._program.logits, number, ids)
                    passes.append(in_order([*launcher.of(head.start + block if number == 1 else block), *choice]))
                return passes
            case _:
                assert_never(self._source)

    def commit(self, launcher: Launcher) -> list[Enqueue]:
        """Returns the launches that follow the step, and apply the tokens that it kept to the recurrent states."""
        layers = self._program.delta_nets
        return [in_order([launcher.commit(layers, self._delta_net_table)])] if layers else []
