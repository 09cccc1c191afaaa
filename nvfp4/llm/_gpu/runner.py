"""Runs batches on a GPU. Each is a replay of a graph for its size, and decode steps are queued ahead of the host."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT32, NDArray
from ..._core.sizes import round_up, runs
from ..._runtime.launches import Enqueue, in_turn
from ..._runtime.switches import is_on, log
from ..._runtime.transfer import download
from .._options import Options
from .._program import AddMoments, Program
from .._runner import NO_DRAFTS, Drafts, Segment, Sequence, no_chore, one_step
from .._sampling import Choice
from . import trial
from .attention import Context
from .bfloat16_mixers import with_bfloat16_mixers
from .calls.kernel_call import StepShape
from .cheaper_mtp import with_cheaper_mtp
from .costs import Costs
from .drafts import draft_launches, narrow_ids
from .float16_norms import with_float16_norms
from .inputs import InputWriter
from .launches import Launch, Launcher, in_order
from .memory import Memory
from .params import FEW_TOKENS, MAX_QUEUED_STEPS, MAX_SEQUENCES, PAGE_TOKENS, SampledToken
from .phases import Unsuitable, plan_resident
from .resident import MISSING, ResidentKernel
from .spare import HostPage, PageMemory, Step, Steps
from .step_queue import Parts, StepQueue

_LONG_CONTEXT = 1024
# The answers that ride with whole spans are padded to a multiple of this, as the GEMM pads them.
_RIDERS_AT_A_TIME = 16
# The host goes on when this share of a step of whole spans is left. Any sooner, a new request would wait longer.
_UNWATCHED_SHARE = 1 / 6
_OPERATIONS_AFTER_ROWS = 0, 24, 140  # A decode step's later graphs start this many operations after its n-grams' rows.
_MOST_HOST_BYTES = 32 << 30
# A trial compares the logits at these positions. Most are far enough in for attention to have several splits.
_TRIAL_STOPS = 30, 60, 90, 120, 150, 180, 210, 240, *range(265, 512, 25)


class GpuRunner:
    """`is_resident` asks for the resident kernel or for launches, for steps of a few tokens. None lets it choose."""

    page_tokens, max_sequences = PAGE_TOKENS, MAX_SEQUENCES
    out_of_memory: type[Exception] = _driver.OutOfGpuMemory
    always_shares_reads = False  # A check sets this, to reach `Context.SHARED` with a short context.

    def __init__(
        self, program: Program, device: _driver.Device, drafts: int | None = 0, is_resident: bool | None = None
    ) -> None:
        program, loading_bytes = with_cheaper_mtp(program, f"cuda:{device.ordinal}")
        program = with_float16_norms(with_bfloat16_mixers(program))
        self._program, self._device = program, device
        self._cuts = _cuts_for_ngrams(program)
        self._memory = Memory(program, device, drafts, loading_bytes)
        self.layout, self.step_spans = self._memory.layout, self._memory.step_spans
        self.narrow_ids = narrow_ids(program)
        self._inputs = InputWriter(self._memory, program)
        self._resident, reason = self._make_resident(is_resident)
        self._resident_tokens = 0  # Steps of up to this many tokens run in the resident kernel.
        self._queue = StepQueue(self._memory, self._inputs, self._resident)
        self._steps = Steps(device, self._queue.stream)
        self._pages = PageMemory(device, self.layout.page_bytes)

        most, reason = self._choose(self._resident, is_resident) if self._resident else (0, reason)
        self._use(most)
        self.way = f"{'one resident kernel' if most else 'launches'}, since {reason}"
        if self._resident and 0 < most < FEW_TOKENS:
            why = "it has no room for them" if most == self._resident.most_tokens else "those are faster"
            self.way += f"; more than {most} at once run by launches, since {why}"
        self.max_host_bytes = 0 if device.is_integrated or is_on("NVFP4_NO_HOST_CACHE") else _MOST_HOST_BYTES
        log(f"a token on cuda:{device.ordinal} runs by {self.way}")

    def room(self) -> int:
        return self._pages.room()

    def new_page(self) -> _driver.Allocation:
        with self._current():
            return self._pages.new_page()

    def new_host_page(self) -> HostPage:
        with self._current():
            return HostPage(self._device, self.layout.page_bytes)

    def wait_until_idle(self) -> None:
        if self._queue.is_busy:
            with self._current():
                _driver.synchronize(self._device, self._queue.stream)
            self._queue.is_busy = False

    def copy_page(self, target: _driver.Allocation | HostPage, source: _driver.Allocation | HostPage) -> None:
        with self._current():
            self._queue.copy(target.pointer, source.pointer, self.layout.page_bytes)

    def run(
        self,
        batch: list[Segment],
        step_limit: Callable[[], int] = one_step,
        drafts: Drafts = NO_DRAFTS,
        chore: Callable[[], bool] = no_chore,
    ) -> Iterator[list[list[Choice]]]:
        width, counts = drafts.count + 1, [each.sequence.options.top_logprobs for each in batch if each.samples]
        with self._current():
            self._inputs.write_batch(batch, drafts.count)
            if all(each.samples and each.stop - each.start == 1 for each in batch):
                repeats = self._start_decode(batch, step_limit, drafts)
            else:
                repeats = self._start_prefill(batch, step_limit, chore)
            for step in repeats:
                results = self._memory.results[step % MAX_QUEUED_STEPS]
                yield [
                    [_choice(each, count) for each in results[at * width : at * width + results[at * width].kept]]
                    for at, count in enumerate(counts)
                ]

    def costs(self, positions: list[int], is_narrow: bool) -> list[float]:
        counts = range(min(MAX_SEQUENCES // len(positions), FEW_TOKENS))
        return self._costs.of(counts, positions, is_narrow)

    def moments(self, op: AddMoments) -> NDArray:
        self.wait_until_idle()
        return download(self._memory.moments[op])

    def logits(self, tokens: int) -> NDArray:
        logits, view = np.empty((tokens, self._program.vocabulary), FLOAT32), self._memory.buffers[self._program.logits]
        with self._current():
            for part in self._heads([0] * tokens):
                logits[part] = download(view[: len(logits[part])])[:, 0, : logits.shape[1]]
        return logits

    def score(self, next_ids: list[int], top_logprobs: int) -> list[Choice]:
        with self._current():
            results = self._memory.results[0]
            parts = self._heads(next_ids, top_logprobs)
            return [_choice(each, top_logprobs) for part in parts for each in results[: len(next_ids[part])]]

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes the device current, in a mode that does not disturb another thread's capture of a graph."""
        with self._device.current(), _driver.relaxed_capture():
            yield

    def _start_decode(self, batch: list[Segment], step_limit: Callable[[], int], drafts: Drafts) -> Iterator[int]:
        shape, has_masks = self._decode_shape(batch, drafts.count), any(each.sequence.masks for each in batch)
        if not (has_masks or self._cuts):
            return self._queue.repeat([self._step(self._decode, shape, drafts)], step_limit)
        pieces = [self._step(self._piece, shape, *each) for each in itertools.pairwise(self._cuts)]
        model, *after_rows = *pieces, self._step(self._logits, shape, not has_masks)
        parts = Parts(
            drafting=self._step(self._drafting, shape, drafts) if drafts.count else None,
            model=model,
            after_rows=after_rows,
            sampler=self._step(self._sampler, shape) if has_masks else None,
        )
        return self._queue.repeat_with_the_host(parts, step_limit, batch, drafts.count)

    def _start_prefill(
        self, batch: list[Segment], step_limit: Callable[[], int], chore: Callable[[], bool]
    ) -> Iterator[int]:
        tokens, outputs = sum(each.stop - each.start for each in batch), sum(each.samples for each in batch)
        spans = (batch[0].stop - batch[0].start) // PAGE_TOKENS
        self._inputs.uploads += [each.write_prefill(batch) for each in self._inputs.tables]
        if spans:
            riders = round_up(tokens - spans * PAGE_TOKENS, _RIDERS_AT_A_TIME)
            parts = [self._step(self._spans, spans, riders, is_end) for is_end in (False, True)]
        else:
            parts = [self._step(self._prefill, tokens if tokens <= self._resident_tokens else _padded(max(tokens, 16)))]
        if outputs:
            parts.append(self._step(self._head, _padded(outputs)))
        if any(each.sequence.masks for each in batch if each.samples):
            return self._queue.run_with_masks(parts, batch)
        # Nothing of such a step comes back to the host, which can therefore prepare the next one during its end.
        end = parts.pop() if spans and not outputs else None
        return self._queue.repeat(parts, step_limit, end, chore if spans else no_chore)

    def _heads(self, next_ids: list[int], top_logprobs: int = 0) -> Iterator[slice]:
        """Runs the head on the last step's tokens, in as many parts as it needs, and yields each once it has ended."""
        for part in runs(len(next_ids), MAX_SEQUENCES):
            self._inputs.write_given(part.start, next_ids[part], top_logprobs)
            list(self._queue.repeat([self._step(self._head, _padded(len(next_ids[part])))]))
            yield part

    def _step(self, build: Callable[..., Enqueue], *sizes: object) -> Step:
        return self._steps.get((build.__name__, *sizes), lambda: build(*sizes))

    def _decode_shape(self, batch: list[Segment], drafts: int) -> StepShape:
        """Returns the shape of a decode step: its tokens with their padding, and how its attention reads the cache."""
        # Unlike its position, the length of a sequence's pages is the same however often its repeats are interrupted.
        # So the choice of a kernel, and with it a lone answer's bits, do not depend on timing.
        lengths = [len(each.pages) // len(self.layout.groups) * PAGE_TOKENS for each in batch]
        sequences = min(_padded(len(batch)), MAX_SEQUENCES // (drafts + 1))
        if (drafts and self.always_shares_reads) or self._costs.is_sharing_faster(drafts, lengths):
            context = Context.SHARED
        elif len(batch) * (drafts + 1) <= self._resident_tokens:
            sequences, context = len(batch), Context.SHORT
        else:
            longest = max(min(each.stop + PAGE_TOKENS, each.sequence.limit) for each in batch)
            context = Context.LONG if len(batch) > 1 and longest > _LONG_CONTEXT else Context.SHORT
        return StepShape(self._memory, sequences * (drafts + 1), is_decode=True, context=context, drafts=drafts)

    def _prefill(self, tokens: int) -> Enqueue:
        return self._body(StepShape(self._memory, tokens), [])

    def _spans(self, spans: int, riders: int, is_end: bool) -> Enqueue:
        """Returns the launches of a step of whole spans: those of its end, or else all that come before."""
        operations = self._program.step
        cut = len(operations) - max(1, round(_UNWATCHED_SHARE * len(operations)))
        launcher = Launcher(StepShape(self._memory, spans * PAGE_TOKENS + riders, spans=spans))
        return in_order(launcher.of(operations[cut:] if is_end else operations[:cut]))

    def _head(self, outputs: int) -> Enqueue:
        launcher = Launcher(StepShape(self._memory, outputs))
        return in_order([*launcher.of(self._program.head), launcher.sample(self._program.logits)])

    def _decode(self, shape: StepShape, drafts: Drafts) -> Enqueue:
        """Returns a whole decode step. One that the host has work in runs as the next four parts instead."""
        step = self._logits(shape, samples=True)
        return in_turn([self._drafting(shape, drafts), step]) if drafts.count else step

    def _drafting(self, shape: StepShape, drafts: Drafts) -> Enqueue:
        return draft_launches(self._program, self._memory, shape.sequences, drafts, shape.context)

    def _piece(self, shape: StepShape, start: int, stop: int) -> Enqueue:
        return in_order(Launcher(shape).of(self._program.body[start:stop]))

    def _logits(self, shape: StepShape, samples: bool) -> Enqueue:
        launcher = Launcher(shape)
        head = [*launcher.of(self._program.head), *([launcher.sample(self._program.logits)] if samples else [])]
        if self._cuts:
            return in_order([*launcher.of(self._program.step[self._cuts[-1] :]), *head])
        return self._body(shape, head)

    def _sampler(self, shape: StepShape) -> Enqueue:
        return in_order([Launcher(shape).sample(self._program.logits)])

    def _body(self, shape: StepShape, after: list[Launch]) -> Enqueue:
        (embed, *_), resident, launcher = self._program.body, self._resident, Launcher(shape)
        after = [*launcher.of(self._program.step[len(self._program.body) :]), *after]
        if not resident or shape.tokens > self._resident_tokens or shape.context is Context.SHARED:
            return in_order([*launcher.of(self._program.body), *after])
        after.append(launcher.fill(resident.handoffs(shape.tokens), MISSING))
        return in_turn([in_order(launcher.of([embed])), resident.bind(shape.tokens), in_order(after)])

    def _use(self, resident_tokens: int) -> None:
        self._resident_tokens, self._costs = resident_tokens, Costs(self._program, resident_tokens)
        self._steps.kept.clear()
        one_token = StepShape(self._memory, 1, is_decode=True)
        with self._current():
            if self._cuts:
                self._step(self._logits, one_token, True)
            else:
                self._step(self._decode, one_token, NO_DRAFTS)

    def _make_resident(self, is_resident: bool | None) -> tuple[ResidentKernel | None, str]:
        """Returns the resident kernel, or else None and why the model runs by launches."""
        if is_resident is False or (is_resident is None and is_on("NVFP4_LAUNCHES")):
            return None, "NVFP4_LAUNCHES is set" if is_resident is None else "they were asked for"
        try:
            return ResidentKernel(self._program, self._memory, plan_resident(self._program, self._memory.chip)), ""
        except Unsuitable as reason:
            return None, str(reason)

    def _choose(self, resident: ResidentKernel, is_resident: bool | None) -> tuple[int, str]:
        """Returns the most tokens in a step that the resident kernel should run, and the reason."""
        plan = resident.plan
        if is_resident:
            return resident.most_tokens, "it was asked for"
        if trial.is_proven(self._memory.chip):
            most = trial.MOST_WITH_EXPERTS if any(phase.router for phase in plan.phases) else FEW_TOKENS
            return min(resident.most_tokens, most), "it suits the model and has been run on this kind of chip"
        shape = resident.launches, [phase.numbers for phase in plan.phases]
        return trial.verdict(self._device, shape, resident.most_tokens, self._attempt)

    def _attempt(self, tokens: int, is_resident: bool) -> trial.Outcome:
        """Runs one side of a trial.

        It prefills random ids in short steps, every second of which has `tokens` tokens and gives logits. Then it times
        a decode step of that many sequences.
        """
        self._use(tokens if is_resident else 0)
        ids = np.random.default_rng(0).integers(self._program.vocabulary, size=_TRIAL_STOPS[-1]).tolist()
        pages = [self.new_page() for _ in self.layout.groups]
        state = tuple(self.new_page() for _ in range(self.layout.state_pages))
        segment = functools.partial(Segment, Sequence(ids, Options()), pages=pages, state=state)
        logits, seconds = [], math.inf
        for start, stop in itertools.pairwise((0, *_TRIAL_STOPS)):
            list(self.run([segment(start, stop - tokens, samples=False)]))
            list(self.run([segment(stop - tokens, stop, samples=True)]))
            logits.append(self.last_logits())
        for _ in range(3):  # These sequences all share their pages, since only their time matters.
            batch = [segment(127, 128, samples=True)] * tokens
            times = [time.perf_counter() for _ in self.run(batch, lambda: 16)]
            seconds = min(seconds, times[-1] - times[0])
        return trial.Outcome(np.stack(logits), seconds)

    def last_logits(self) -> NDArray:
        """Returns the logits from which the last step chose its first token."""
        return download(self._memory.buffers[self._program.logits][0, 0])[: self._program.vocabulary]


def _cuts_for_ngrams(program: Program) -> list[int]:
    """Returns where each graph of a decode step starts, if the model needs the rows of n-grams from the host.

    The first graph ends before it needs them. The GPU then waits for the second, and a graph takes longer to start the
    more launches it has. So the next ones are short, and each runs while the host starts a longer one.
    """
    if not program.ngram_rows:
        return []
    first = program.body.index(program.ngram_rows[0])
    return [0, *(first + each for each in _OPERATIONS_AFTER_ROWS if first + each < len(program.body))]


def _choice(result: SampledToken, top_count: int) -> Choice:
    top = tuple(zip(result.top_ids[:top_count], result.top_logprobs, strict=False)) if top_count else ()
    return Choice(result.id, result.logprob, top)


def _padded(tokens: int) -> int:
    """Rounds a step up to one of a few sizes, since building a further graph takes longer than the padding does."""
    return 1 << (tokens - 1).bit_length() if tokens <= 32 else 48 if tokens <= 48 else round_up(tokens, 64)
