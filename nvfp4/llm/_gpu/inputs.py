"""Writes a batch as the kernels read it, in pinned memory."""

import array
import ctypes
import weakref

import numpy as np

from ... import _driver
from ..._core.formats import UINT8, ceil_div
from ..._core.view import View
from ..._runtime.transfer import allocate, copy_into
from .._runner import Segment, Sequence
from .._sampling import penalties
from .memory import TABLE_PAGES, Inputs, Memory
from .params import MAX_SEQUENCES, MAX_STOP_IDS, PAGE_TOKENS, BatchOutput, Penalty

_PADDING = array.array("i", (0, -1, 0))  # as a BatchToken


class InputWriter:
    def __init__(self, memory: Memory, vocabulary: int) -> None:
        self._device, self._vocabulary = memory.device, vocabulary
        self._inputs = _driver.pinned(memory.device, Inputs)
        self.address, self.nbytes = ctypes.addressof(self._inputs), 0
        self._masks = _driver.pinned(memory.device, ctypes.c_int32 * ceil_div(vocabulary, 32) * MAX_SEQUENCES)
        self._penalties = weakref.WeakKeyDictionary[Sequence, View]()  # which the sampler keeps up to date
        self._spare_penalties: list[View] = []

    def write_batch(self, batch: list[Segment]) -> None:
        step, tokens, pages, outputs = self._inputs.step, array.array("i"), list[int](), list[BatchOutput]()
        for at, segment in enumerate(batch):
            first, count = len(tokens) // len(_PADDING), segment.stop - segment.start
            step.segments[at] = first, count
            pages += [page.pointer for page in segment.state]
            own = array.array("i", (0, 0, len(pages))) * count
            own[0::3] = array.array("i", segment.sequence.ids[segment.start : segment.stop])
            own[1::3] = array.array("i", range(segment.start, segment.stop))
            tokens += own
            pages += [page.pointer for page in segment.pages]
            if segment.samples:
                outputs.append(self._sampled(first + count - 1, segment.sequence, len(outputs)))
        if len(pages) > TABLE_PAGES:
            raise _driver.OutOfGpuMemory(
                f"a step can see {TABLE_PAGES * PAGE_TOKENS:,} tokens, and this would see more"
            )
        tokens += _PADDING * (PAGE_TOKENS - len(tokens) // len(_PADDING))
        memoryview(step.tokens).cast("B")[:] = tokens.tobytes()
        step.segment_count, self._inputs.page_table[: len(pages)] = len(batch), pages
        self.nbytes = Inputs.page_table.offset + ctypes.sizeof(ctypes.c_uint64) * len(pages)
        self._write_outputs(outputs)

    def write_given(self, first_token: int, next_ids: list[int]) -> None:
        """Asks for the logprobs of these ids, after consecutive tokens of the same batch."""
        self._write_outputs([BatchOutput(token=first_token + at, given_id=each) for at, each in enumerate(next_ids)])

    def _write_outputs(self, outputs: list[BatchOutput]) -> None:
        self._inputs.step.outputs[:] = outputs + [BatchOutput(token=-1)] * (MAX_SEQUENCES - len(outputs))

    def _sampled(self, token: int, sequence: Sequence, number: int) -> BatchOutput:
        options = sequence.options
        if sequence.mask is not None:
            memoryview(self._masks[number]).cast("B")[:] = sequence.mask.tobytes()
        stop_ids = [*options.stop_ids, *[-1] * MAX_STOP_IDS][:MAX_STOP_IDS]  # any others stop it on the host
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
            penalties=self._penalties_of(sequence).pointer if options.has_penalties else 0,
            mask=0 if sequence.mask is None else ctypes.addressof(self._masks[number]),
            seed=options.seed,
            top_logprobs=options.top_logprobs,
            stop_ids=tuple(stop_ids),
        )

    def _penalties_of(self, sequence: Sequence) -> View:
        if sequence not in self._penalties:
            values = np.empty(self._vocabulary, np.dtype(Penalty))
            values["offset"], values["seen"] = penalties(
                sequence.options, sequence.ids, sequence.prompt_tokens, len(values)
            )
            spare = self._spare_penalties
            view = spare.pop() if spare else allocate((values.nbytes,), UINT8, self._device.ordinal)
            weakref.finalize(sequence, spare.append, view)  # freeing it would wait for the GPU
            copy_into(view, View.of_numpy(values.view(UINT8)))
            self._penalties[sequence] = view
        return self._penalties[sequence]
