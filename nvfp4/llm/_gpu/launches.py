"""Turns a program's operations into kernel launches, for a step of some shape."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import assert_never

from ..._core.operands import Operands, Views, addresses_of, layouts_of
from ..._core.sizes import runs
from ..._core.view import View
from ..._plan.kernels.direct import Direct, shared_percent
from ..._plan.kernels.gemm import Gemm
from ..._plan.launch import Plan
from ..._plan.problem import describe
from ..._runtime import launches
from ..._runtime.caches import memoize
from ..._runtime.gemv import prepare
from ..._runtime.launches import Enqueue
from .._program import (
    ActivateAndMul,
    AddMoments,
    AddToStreams,
    Attention,
    Buffer,
    DeltaNet,
    Embed,
    Index,
    Linear,
    Mamba2,
    Mixer,
    NgramMemory,
    NgramRows,
    Operation,
    RmsNorm,
    Shift,
    SigmoidGate,
    SoftCap,
    TopK,
)
from .branches import Branches, with_branches
from .calls import attention, dense, recurrence, sparse, streams, tokens
from .calls.kernel_call import KernelCall, StepShape
from .params import MOST_NORMS

# Up to this many tokens, kernels leave most of a GPU idle, and a shared expert runs beside the routed ones.
_MOST_TOKENS_WITH_BRANCHES = 8
_describe = memoize(1024)(describe)

Launch = Callable[[bool], Enqueue]  # Its argument says whether it may overlap the launch before it.


def in_order(steps: Iterable[Launch], overlap: bool = False) -> Enqueue:
    """Chains launches so that each may overlap the one before. Without `overlap`, the first waits for earlier work."""
    return launches.in_turn([step(overlap or at > 0) for at, step in enumerate(steps)])


class Launcher:
    """`has_workspace` is false for a branch, since the launches beside it may be using the workspace."""

    def __init__(self, step: StepShape, *, has_workspace: bool = True) -> None:
        self._step, self._has_workspace = step, has_workspace

    def of(self, operations: list[Operation]) -> Iterator[Launch]:
        for part in with_branches(operations) if self._step.tokens <= _MOST_TOKENS_WITH_BRANCHES else [operations]:
            if isinstance(part, Branches):
                yield self._side_by_side(part)
            else:
                yield from self._in_turn(part)

    def product(self, linear: Linear, rows: int, *, may_run_beside: bool = False) -> Launch:
        """Returns the launch for a layer's first `rows` rows."""
        operands = self._operands(linear, rows)
        if linear.w.is_packed:
            return self._packed(operands, linear.activation)
        return self._bound(dense.product(linear, operands, self._step, may_run_beside=may_run_beside))

    def sample(self, logits: Buffer, draft: int = 0, ids: int | None = None) -> Launch:
        return self._bound(tokens.sample(logits, draft, ids or logits.width, self._step))

    def draft_from_text(self) -> Launch:
        return self._bound(tokens.draft_from_text(self._step))

    def fill(self, target: View, word: int) -> Launch:
        return self._bound(tokens.fill(target, word, self._step))

    def _side_by_side(self, branches: Branches) -> Launch:
        routed = list(self._in_turn(branches.routed))
        others = list(Launcher(self._step, has_workspace=False)._in_turn(branches.others))
        return lambda overlap: launches.side_by_side(in_order(routed, overlap), in_order(others, overlap))

    def _in_turn(self, operations: list[Operation]) -> Iterator[Launch]:
        """Yields the operations' launches. Some neighbours share one, or run beside each other."""
        before = None
        for shape, group in itertools.groupby(operations, _shape_of_norm):
            alike = list(group)
            if shape:
                norms, before = [each for each in alike if isinstance(each, RmsNorm)], None
                yield from (self._bound(tokens.norms(norms[each], self._step)) for each in runs(len(norms), MOST_NORMS))
                continue
            for op, after in itertools.pairwise([*alike, None]):
                assert op is not None
                if not (isinstance(after, Mixer) and _addition_in(after, op)):
                    yield from self._launches(op, before)
                before = op

    def _bound(self, call: KernelCall) -> Launch:
        device, chip = self._step.memory.device, self._step.chip
        percent, may_overlap = max(call.percent, shared_percent(chip)), call.may_overlap and chip.has_tma
        threads = 32 * call.warps, 1
        plan = Plan(call.cubin, call.symbol, call.grid, threads, shared_bytes=call.shared_bytes, shared_percent=percent)
        return lambda overlap: launches.bind(device, plan, call.p, overlap=overlap and may_overlap)

    def _launches(self, op: Operation, before: Operation | None) -> Iterable[Launch]:
        step = self._step
        calls: Iterable[KernelCall]
        match op:
            case Linear():
                return [self.product(op, op.w.shape[-2], may_run_beside=_can_run_beside(op, before))]
            case NgramRows():
                return []  # The host has filled its buffer.
            case Embed():
                calls = [tokens.embed(op, step)]
            case RmsNorm():
                calls = [tokens.norms([op], step)]
            case ActivateAndMul():
                calls = [tokens.activate_and_mul(op, step)]
            case SoftCap():
                calls = [tokens.soft_cap(op, step)]
            case SigmoidGate():
                calls = [tokens.sigmoid_gate(op, step)]
            case TopK():
                calls = [tokens.route(op, step)]
            case AddMoments():
                calls = [tokens.add_moments(op, step)]
            case Shift():
                calls = [tokens.shift(op, step)]
            case AddToStreams():
                calls = [streams.add(op, step)]
            case Mixer():
                calls = streams.mix(op, _addition_in(op, before), step)
            case NgramMemory():
                calls = streams.recall(op, step)
            case Index():
                calls = sparse.index(op, step)
            case Attention(only_caches=True):
                calls = [attention.write_cache(op, step)]
            case Attention():
                calls = (sparse if op.chosen else attention).attend(op, step)
            case DeltaNet() | Mamba2():
                calls = [recurrence.decode(op, step)] if step.is_decode else recurrence.prefill(op, step)
            case _:
                assert_never(op)
        return map(self._bound, calls)

    def _operands(self, linear: Linear, rows: int) -> Views:
        """Returns a layer's operands as views. The axes of its vectors are token, slot and column."""
        weights = self._step.memory.weights

        def view(buffer: Buffer) -> View:
            whole = self._step.memory.buffers[buffer][: self._step.tokens]
            if linear.groups == 1:
                return whole
            width, step = buffer.width // linear.groups, whole.dtype.itemsize
            return whole.restride((self._step.tokens, linear.groups, width), (whole.strides[0], width * step, step))

        out = view(linear.out)[..., linear.start : linear.start + rows]
        out = out[:, 0] if linear.topk_weights else out
        ids, topk_weights = (
            view(each)[:, 0, : each.width] if each else None for each in (linear.experts, linear.topk_weights)
        )
        return Operands(
            w=weights[linear.w] if rows == linear.w.shape[-2] else weights[linear.w][:rows],
            x=view(linear.x),
            up=weights[linear.up] if linear.up else None,
            bias=weights[linear.bias][:rows] if linear.bias else None,
            experts=ids,
            expert_weights=topk_weights,
            residual=out if linear.adds else None,
            out=out,
        )

    def _packed(self, operands: Views, activation: str | None) -> Launch:
        kernel = None
        if self._step.spans:  # Only the GEMM gives a token the same bits however many others there are.
            kernel = Gemm.kernel
        elif self._step.tokens == 1:  # Only `direct` asks for the same shared memory as its neighbours.
            kernel = Direct.kernel

        def bind(overlap: bool) -> Enqueue:
            problem = _describe(layouts_of(operands), activation)
            prepared = prepare(problem, kernel, overlap, True)
            if prepared.scratch_bytes and not self._has_workspace:  # Tuning can choose the GEMM even for a few tokens.
                prepared = prepare(problem, Direct.kernel, overlap, True)
            workspace = self._step.memory.scratch["workspace"]
            assert prepared.scratch_bytes <= workspace.nbytes
            return prepared.bind_with(addresses_of(operands), workspace.pointer)

        return bind


def _shape_of_norm(op: Operation) -> tuple[int, int] | None:
    """Consecutive norms of one shape share a launch, unless they gather tokens."""
    return (op.x.width, op.groups) if isinstance(op, RmsNorm) and not op.gathers else None


def _addition_in(mixer: Mixer, before: Operation | None) -> AddToStreams | None:
    """Returns the operation before a mixer, if the mixer's launches can do it too."""
    if isinstance(before, AddToStreams) and before.shares and before.out == mixer.x and not mixer.gathers:
        return before
    return None


def _can_run_beside(linear: Linear, before: Operation | None) -> bool:
    """Returns whether a dense layer need not wait for the operation before it.

    A product that has several vectors, or runs by `direct`, lets the next launch start only once its own x is ready.
    """
    if linear.w.is_packed or linear.experts or linear.adds or not isinstance(before, Linear):
        return False
    is_apart = before.out != linear.out or before.start + before.w.shape[-2] <= linear.start
    return before.w.is_packed and is_apart and before.out != linear.x and linear.out != before.x
