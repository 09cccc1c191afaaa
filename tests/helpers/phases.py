"""Compares the resident kernel with the launches after each of its phases, to show where they first differ."""

import numpy as np

from nvfp4._core.formats import FP8
from nvfp4._runtime.launches import in_turn
from nvfp4._runtime.transfer import download
from nvfp4.llm._gpu.calls.kernel_call import StepShape
from nvfp4.llm._gpu.launches import Launcher, in_order
from nvfp4.llm._gpu.resident_plan import ProductPhase
from nvfp4.llm._options import Options
from nvfp4.llm._program import Linear, RmsNorm, SigmoidGate, TopK
from nvfp4.llm._runner import Segment, Sequence


class Step:
    """One step, ready to run either way. `sizes` has a (prefilled tokens, new tokens) for each of its sequences."""

    def __init__(self, model, sizes):
        self.runner = runner = model._runner
        self.memory, self.resident, self.body = runner._memory, runner._resident, runner._program.body
        self.tokens, self.batch, rng = sum(count for _, count in sizes), [], np.random.default_rng(0)
        most = runner._resident_tokens
        runner._use(0)
        for length, count in sizes:
            sequence = Sequence(rng.integers(model._vocabulary, size=length + count).tolist(), Options())
            pages = [
                runner.new_page() for _ in range(0, length + count, runner.page_tokens) for _ in runner.layout.groups
            ]
            state = tuple(runner.new_page() for _ in range(runner.layout.state_pages))
            for start in range(0, length, runner.page_tokens):
                stop = min(start + runner.page_tokens, length)
                list(runner.run([Segment(sequence, start, stop, pages, False, state)]))
            self.batch.append(Segment(sequence, length, length + count, pages, False, state))
        runner._use(most)
        self._states = [(page, runner.new_page()) for each in self.batch for page in each.state]
        for page, copy in self._states:
            runner.copy_page(copy, page)

    def _run(self, enqueue):
        for page, copy in self._states:
            self.runner.copy_page(page, copy)
        with self.runner._current():
            self.runner._inputs.write_batch(self.batch)
            list(self.runner._queue.repeat([enqueue]))

    def _buffer(self, buffer):
        values = download(self.memory.buffers[buffer][: self.tokens])
        return values[..., : buffer.width].astype(np.float64)

    def by_launches(self, phase):
        """Returns the phase's result as [token, slot, column], with the factors that the kernel applies early."""
        operations = self.body[: phase.operations_done]
        with self.runner._current():
            self._run(in_order(Launcher(StepShape(self.memory, self.tokens)).of(operations)))
        if _adds_to_the_residual_stream(phase):
            return self._buffer(self.body[0].out)
        values = self._buffer(_result(phase, operations))[..., _columns(phase)]
        if isinstance(phase, ProductPhase) and phase.down:
            router = next(each for each in reversed(operations) if isinstance(each, TopK))
            values *= self._buffer(router.topk_weights)[:, 0, :, None]
            if phase.down.format is not FP8 and phase.down.is_packed:
                scales = np.broadcast_to(phase.down.read().global_scale, phase.down.shape[:2])[:, 0]
                values *= scales[self._buffer(router.experts)[:, 0, :, None].astype(int)]
        return values

    def by_the_kernel(self, phase):
        plan, resident = self.resident.plan, self.resident
        resident.params.phases = plan.phases.index(phase) + 1
        with self.runner._current():
            embed = in_order(Launcher(StepShape(self.memory, self.tokens)).of(self.body[:1]))
            self._run(in_turn([embed, resident.bind(self.tokens)]))
            sent = download(resident.handoffs(self.tokens))[plan.common_bytes :]
            resident.clear()
        resident.params.phases = len(plan.phases)
        if _adds_to_the_residual_stream(phase):
            return self._buffer(self.body[0].out)
        buffer = _result(phase, self.body[: phase.operations_done])
        values = sent.reshape(self.tokens, -1)[:, phase.out :].view(buffer.dtype)
        count = buffer.slots * len(range(buffer.width)[_columns(phase)])
        return values[:, :count].reshape(self.tokens, buffer.slots, -1).astype(np.float64)

    def errors(self):
        """Yields each phase, with each token's ‖error‖ / ‖result‖."""
        for phase in self.resident.plan.phases:
            ours, theirs = (way(phase).reshape(self.tokens, -1) for way in (self.by_the_kernel, self.by_launches))
            size = np.linalg.norm(theirs, axis=1) if theirs.shape[1] > 8 else 3  # a few logits may all be near zero
            yield phase, np.linalg.norm(ours - theirs, axis=1) / size


def _adds_to_the_residual_stream(phase):
    return isinstance(phase, ProductPhase) and phase.kind == "residual"


def _result(phase, operations):
    return next(each.out for each in reversed(operations) if not isinstance(each, TopK | SigmoidGate | RmsNorm))


def _columns(phase):
    linear = phase.operation
    return slice(linear.start, linear.start + linear.w.shape[-2]) if isinstance(linear, Linear) else slice(None)
