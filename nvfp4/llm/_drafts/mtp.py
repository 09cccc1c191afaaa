"""Drafts from the model's multi-token prediction (MTP) head, which runs once for each draft."""

from dataclasses import dataclass

from .._program import MtpHead, Operation

_DECAY = 0.95  # Each step with drafts multiplies the weight of all earlier ones by this.
_FIRST_PAUSE, _LONGEST_PAUSE = 64, 512  # After this many steps without drafts, the head is tried again.
_TRIAL_STEPS, _STEPS_FOR_A_MISS = 8, 4  # A trial ends early if its steps' first drafts are wrong.
_ACCEPTED_IF_USEFUL = 8  # The head has proved useful when the decayed total of accepted drafts is above this.


@dataclass(frozen=True)
class MtpDrafts:
    head: MtpHead
    needs_history = False

    @property
    def operations(self) -> list[Operation]:
        return self.head.draft

    def new_acceptance(self) -> "MtpAcceptance":
        return MtpAcceptance()


class MtpAcceptance:
    """The share of recent drafts that were accepted, among those that the model got as far as checking.

    A step without drafts says nothing about the head, so a low estimate would stay low for ever. The head therefore
    has a trial of a few steps at the start, and again after each pause in drafting. Each pause is twice the last,
    until the head proves useful.
    """

    def __init__(self) -> None:
        self._accepted, self._checked = 1.4, 2.0  # The first estimate is 0.7, with the weight of two drafts.
        self._pause, self._steps_without_drafts = _FIRST_PAUSE, 0
        self._trial_steps_left = _TRIAL_STEPS

    @property
    def needs_evidence(self) -> bool:
        return self._trial_steps_left > 0

    def record(self, drafts: int, new_tokens: int) -> None:
        if drafts:
            # One new token is the model's own. The drafts after the first wrong one are not checked.
            self._accepted = _DECAY * self._accepted + new_tokens - 1
            self._checked = _DECAY * self._checked + min(new_tokens, drafts)
            self._steps_without_drafts = 0
            self._trial_steps_left -= 1 if new_tokens > 1 else _STEPS_FOR_A_MISS
            if self._accepted > _ACCEPTED_IF_USEFUL:
                self._pause = _FIRST_PAUSE
        else:
            self._steps_without_drafts += 1
            if self._steps_without_drafts >= self._pause:
                self._accepted, self._checked, self._trial_steps_left = 0.6, 1.0, _TRIAL_STEPS
                self._pause, self._steps_without_drafts = min(2 * self._pause, _LONGEST_PAUSE), 0

    def rate(self, ids: list[int]) -> float:
        return self._accepted / self._checked
