"""Writes a batch as the kernels read it, in pinned memory."""

import array
import ctypes

import numpy as np

from ... import _driver
from ..._core.formats import INT32
from ..._core.sizes import ceil_div
from .._program import Program
from .._runner import Segment, Sequence
from .memory import Inputs, Memory
from .ngram_rows import RowWriter
from .params import (
    HISTORY_TOKENS,
    MAX_SEQUENCES,
    MAX_STEP_TOKENS,
    MAX_STOP_IDS,
    PAGE_TOKENS,
    BatchOutput,
    BatchToken,
    StepInputs,
)
from .penalties import PenaltyTables

_POINTER_BYTES = ctypes.sizeof(ctypes.c_uint64)
_PADDING = array.array("i", (0, -1, 0))  # This is a BatchToken at position -1, which the kernels skip.


class InputWriter:
    """After each write, `uploads` lists the copies that the GPU needs, each as a target, a source and a size."""

    def __init__(self, memory: Memory, program: Program) -> None:
        self._memory, vocabulary = memory, program.vocabulary
        self.tables = [RowWriter(each, memory) for each in program.ngram_rows]
        self._inputs = _driver.pinned(memory.device, Inputs)
        self.uploads: list[tuple[int, int, int]] = []
        self._masks = _driver.pinned(memory.device, ctypes.c_int32 * ceil_div(vocabulary, 32) * MAX_SEQUENCES)
        self._histories = _driver.pinned(memory.device, ctypes.c_int32 * HISTORY_TOKENS * max(memory.histories, 1))
        self._penalties = PenaltyTables(memory.scratch["penalties"], vocabulary)

    def write_batch(self, batch: list[Segment], drafts: int = 0) -> None:
        first_pages, table_uploads = self._write_page_table(batch)
        self._penalties.assign(
            [each.sequence for each in batch if each.samples and each.sequence.options.has_penalties]
        )
        step, nbytes = self._inputs.step, ctypes.sizeof(StepInputs)
        self._write_step(step, batch, first_pages, drafts)
        # The first group's share of the table follows the step in memory, so one copy takes both.
        (_, _, first_share_bytes), *others = table_uploads
        self.uploads = [(self._memory.step, ctypes.addressof(step), nbytes + first_share_bytes), *others]
        if drafts and self._memory.draft_source.needs_history:
            for at, segment in enumerate(batch):
                step.progress[at].history = self._write_history(at, segment.sequence.ids)
        if drafts and self._memory.draft_source.operations:
            self._write_step(self._inputs.draft_step, batch, first_pages, 0)
            for output in self._inputs.draft_step.outputs[: len(batch)]:
                output.top_logprobs = output.mask = 0
            self.uploads.append((self._memory.draft_step, ctypes.addressof(self._inputs.draft_step), nbytes))

    def write_masks(self, batch: list[Segment], tokens: "ctypes.Array[BatchToken]", drafts: int) -> None:
        """Writes a step's masks where its sampler will read them. `tokens` are that step's, with their drafts."""
        width, masks = drafts + 1, np.frombuffer(self._masks, INT32).reshape(MAX_SEQUENCES, -1)
        for number, sequence in enumerate(each.sequence for each in batch if each.samples):
            if sequence.masks:
                first = number * width
                masks[first : first + width] = sequence.masks([each.id for each in tokens[first + 1 : first + width]])

    def write_given(self, first_token: int, next_ids: list[int], top_logprobs: int) -> None:
        """Asks for the logprobs of these ids, after consecutive tokens of the same batch."""
        outputs = [
            BatchOutput(token=first_token + at, given_id=each, top_logprobs=top_logprobs)
            for at, each in enumerate(next_ids)
        ]
        _write_outputs(self._inputs.step, outputs)

    def _write_page_table(self, batch: list[Segment]) -> tuple[list[int], list[tuple[int, int, int]]]:
        """Returns the index at which each segment's pages start, and an upload for each group's share of the table."""
        memory, table, uploads = self._memory, self._inputs.page_table, []
        groups = len(memory.layout.groups)
        for group in range(groups):
            pointers, first_pages = list[int](), list[int]()
            for segment in batch:
                pointers += [page.pointer for page in segment.state]
                first_pages.append(len(pointers))
                pointers += [page.pointer if page else 0 for page in segment.pages[group::groups]]
            if len(pointers) > memory.table_entries:
                raise _driver.OutOfGpuMemory(
                    f"a step can see {memory.table_entries * PAGE_TOKENS:,} tokens, and this would see more"
                )
            start = group * memory.table_entries
            table[start : start + len(pointers)] = pointers
            source = ctypes.addressof(table) + start * _POINTER_BYTES
            uploads.append((memory.page_table_of(group), source, len(pointers) * _POINTER_BYTES))
        return first_pages, uploads

    def _write_step(self, step: StepInputs, batch: list[Segment], first_pages: list[int], drafts: int) -> None:
        tokens, outputs = array.array("i"), list[BatchOutput]()
        ctypes.memset(step.progress, 0, ctypes.sizeof(step.progress))
        for at, ((sequence, start, stop, _, samples, _), first_page) in enumerate(zip(batch, first_pages, strict=True)):
            first, count = len(tokens) // len(_PADDING), stop + drafts - start
            step.segments[at] = first, count
            own = array.array("i", (0, 0, first_page)) * count
            own[0::3] = array.array("i", sequence.ids[start:stop] + [0] * drafts)
            drafted = [each if each < sequence.limit else -1 for each in range(stop, stop + drafts)]
            own[1::3] = array.array("i", [*range(start, stop), *drafted])
            tokens += own
            if samples:
                step.progress[len(outputs) // (drafts + 1)].end = sequence.limit
                for token in range(first + count - 1 - drafts, first + count):
                    outputs.append(self._sampled(token, sequence, len(outputs)))
        tokens += _PADDING * (MAX_STEP_TOKENS - len(tokens) // len(_PADDING))
        memoryview(step.tokens).cast("B")[:] = tokens.tobytes()
        step.segment_count, step.width = len(batch), drafts + 1
        _write_outputs(step, outputs)

    def _write_history(self, number: int, ids: list[int]) -> int:
        """Writes a sequence's recent ids as a ring that is indexed by position, and returns its address on the GPU."""
        recent, history = np.array(ids[-HISTORY_TOKENS:], INT32), np.frombuffer(self._histories[number], INT32)
        history[: len(recent)] = np.roll(recent, len(ids) - len(recent))
        target = self._memory.scratch["histories"].pointer + number * history.nbytes
        self.uploads.append((target, history.ctypes.data, recent.nbytes))
        return target

    def _sampled(self, token: int, sequence: Sequence, row: int) -> BatchOutput:
        options = sequence.options
        stop_ids = [*options.stop_ids, *[-1] * MAX_STOP_IDS][:MAX_STOP_IDS]  # The host checks any further ones.
        return BatchOutput(
            token=token,
            given_id=-1,
            top_k=options.top_k,
            temperature=options.temperature,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            penalties=self._penalties.address(sequence) if options.has_penalties else 0,
            mask=ctypes.addressof(self._masks[row]) if sequence.masks else 0,
            seed=options.seed,
            top_logprobs=options.top_logprobs,
            stop_ids=tuple(stop_ids),
        )


def _write_outputs(step: StepInputs, outputs: list[BatchOutput]) -> None:
    step.outputs[:] = outputs + [BatchOutput(token=-1)] * (MAX_SEQUENCES - len(outputs))
