"""Starts a `Model` from a program, and reads or sets what a `Model` does not make public."""

from .._gpu.runner import GpuRunner
from .._model import Model
from .._program import MOST_DRAFTS, Program

DRAFT_COUNTS = range(1, MOST_DRAFTS + 1)  # A step with drafts may have any of these numbers of them.


def start_model(
    program: Program,
    device: str,
    context: int | None,
    *,
    is_resident: bool | None = None,
    drafts: int | None = 0,
    kv_bits: int = 16,
) -> Model:
    """Returns a model that runs the program. It has no tokenizer, so it takes and gives only token ids.

    On a GPU, `is_resident` asks for the resident kernel or for separate launches, as far as the model and the chip
    allow; None leaves the choice to the decoder. The other arguments are as for `Model`.
    """
    return Model._of(program, device, context, is_resident=is_resident, drafts=drafts, kv_bits=kv_bits)


def vocabulary_size(model: Model) -> int:
    """Returns how many ids the model has logits for, which may be more than its tokenizer knows."""
    return model._vocabulary


def how_steps_run(model: Model) -> str:
    """Returns a phrase that says how a step of a few tokens runs and why, such as "launches, since ..."."""
    return model._runner.way


def share_reads(model: Model) -> None:
    """Makes drafts on a GPU share their sequence's read of the KV cache, as they do after a long context."""
    assert isinstance(model._runner, GpuRunner)
    model._runner.always_shares_reads = True


def fix_draft_count(model: Model, count: int | None) -> None:
    """Makes later answers draft `count` tokens in every step, or choose if None. The model must allow drafts."""
    model._drafting = model._drafting._replace(fixed=count)
