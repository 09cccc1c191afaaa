"""A step's operations as launches, for some number of tokens."""

import ctypes
from collections.abc import Callable, Iterable, Iterator

from ..._core.formats import ceil_div
from ..._core.operands import Operands, Views, addresses_of, layouts_of
from ..._core.packed import Packed
from ..._core.view import View
from ..._plan.kernels.direct import Direct, shared_percent
from ..._plan.launch import Plan
from ..._plan.problem import describe
from ..._runtime import launches
from ..._runtime.caches import memoize
from ..._runtime.gemv import prepare
from ..._runtime.launches import Enqueue
from ..._runtime.params import TYPE_NUMBERS, Matrix, Strided
from .._architecture import Architecture
from .._program import Attend, Buffer, Embed, Gate, Norm, Operation, Product, Route
from .._weights import Weight
from . import params
from .memory import Memory, pitch_of

_PROMPT_WARPS, _TOKEN_WARPS = 4, 8  # as in ptx/decoder/attention.cu
_DENSE_ROWS, _DENSE_COLUMNS = 16, 128  # of a warp's step in ptx/decoder/dense.cu
_SAMPLE_WARPS = 32
_UNSPLIT_KEYS = 384  # joining splits takes about as long as that many
_describe = memoize(1024)(describe)

_Launch = Callable[[bool], Enqueue]  # given whether it may overlap the launch before


class Launcher:
    """`instead` has buffers to use in place of the model's own."""

    def __init__(
        self, model: Architecture, memory: Memory, tokens: int, instead: dict[Buffer, View] | None = None
    ) -> None:
        self._model, self._memory, self._tokens, self._chip = model, memory, tokens, memory.chip
        self._buffers = {buffer: view[:tokens] for buffer, view in (memory.buffers | (instead or {})).items()}

    def run(self, operations: Iterable[Operation]) -> Enqueue:
        """The first of them waits for whatever came before to end."""
        steps = (step for operation in operations for step in self._bind(operation))
        return launches.in_turn([step(at > 0) for at, step in enumerate(steps)])

    def sample(self, logits: Buffer) -> Enqueue:
        memory = self._memory
        p = params.Sample(memory.state.pointer, self._at(logits), ctypes.addressof(memory.choices), logits.width)
        return self._launch("sample", "sample", (1, 1, 1), _SAMPLE_WARPS, p)(True)

    def _at(self, part: Buffer | Weight | None) -> int:
        if part is None:
            return 0
        return (self._buffers[part] if isinstance(part, Buffer) else self._memory.weights[part]).pointer

    def _launch(
        self, cubin: str, symbol: str, grid: tuple[int, int, int], warps: int, p: ctypes.Structure, shared: int = 0
    ) -> _Launch:
        # With another share of shared memory than the products around it, an SM would drain before and after.
        percent = max(shared_percent(self._chip), ceil_div(100 * shared, self._chip.shared_bytes_each(1)))
        plan = Plan(cubin, symbol, grid, (32 * warps, 1), shared_bytes=shared, shared_percent=percent)
        return lambda overlap: launches.bind(self._memory.device, plan, p, overlap=overlap and self._chip.has_tma)

    def _bind(self, operation: Operation) -> Iterator[_Launch]:
        at, each_token, pitch = self._at, (self._tokens, 1, 1), pitch_of(self._model.width)
        row_warps = min(ceil_div(pitch, 256), 16)
        p: ctypes.Structure
        match operation:
            case Embed(table, out):
                rows = _rows(self._memory.weights[table])
                p = params.Embed(
                    self._memory.state.pointer, *rows, at(out), TYPE_NUMBERS.get(table.format.name, 0), pitch
                )
                yield self._launch("tokens", "embed", each_token, row_warps, p)
            case Norm(x, gain, out):
                p = params.Norm(at(x), at(gain), at(out), x.width, pitch, self._model.epsilon)
                yield self._launch("tokens", "rms_norm", each_token, row_warps, p)
            case Gate(gate, up, out):
                p = params.Gate(at(gate), at(up), at(out), count := self._tokens * out.slots * pitch_of(out.width))
                yield self._launch("tokens", "gate", (ceil_div(count, 256), 1, 1), 8, p)
            case Route(scores, ids, shares, normalize):
                sizes = scores.width, pitch_of(scores.width), ids.width, pitch_of(ids.width)
                p, warps = params.Route(at(scores), at(ids), at(shares), *sizes, normalize), ceil_div(scores.width, 32)
                yield self._launch("tokens", "route", each_token, warps, p, shared=32 * warps * 8)
            case Product():
                yield self._packed(operation) if operation.w.is_packed else self._dense(operation)
            case Attend():
                yield from self._attend(operation)

    def _operands(self, product: Product) -> Views:
        """Vectors are [token, slot, column]."""
        weights, rows = self._memory.weights, product.w.shape[-2]
        out = self._buffers[product.out][..., product.start : product.start + rows]
        out = out[:, 0] if product.shares else out
        ids, shares = (
            self._buffers[each][:, 0, : each.width] if each else None for each in (product.experts, product.shares)
        )
        return Operands(
            w=weights[product.w],
            x=self._buffers[product.x],
            up=weights[product.up] if product.up else None,
            bias=weights[product.bias][:rows] if product.bias else None,
            experts=ids,
            expert_weights=shares,
            residual=out if product.adds else None,
            out=out,
        )

    def _packed(self, product: Product) -> _Launch:
        # Only `direct` has the share of shared memory of the kernels around it.
        operands, kernel = self._operands(product), Direct.kernel if self._tokens == 1 else None
        return lambda overlap: prepare(_describe(layouts_of(operands)), kernel, overlap).bind(addresses_of(operands))

    def _dense(self, product: Product) -> _Launch:
        _, x, _, _, ids, shares, _, out = self._operands(product)
        w: View = self._memory.weights[product.w]
        *_, rows, pitch = w.shape
        slots = product.experts.width if product.experts else 1
        assert isinstance(x, View)
        assert out is not None
        p = params.Dense(
            Strided(w.pointer, w.strides[0], 0, w.strides[-2]),
            *map(_by_token_and_slot, (x, out[:, None] if shares else out, ids, shares)),
            *(self._at(product.bias), rows, pitch, self._tokens, slots if shares else 1, product.adds),
        )
        vectors = 8 if ids or self._tokens <= 8 else 32
        grid = ceil_div(self._tokens, 1 if ids else vectors), ceil_div(rows, _DENSE_ROWS), 1 if shares else slots
        is_small = vectors == 8 and grid[0] * grid[1] * grid[2] < 2 * self._chip.sm_count
        warps = min(ceil_div(pitch, _DENSE_COLUMNS), 16 if is_small else 4)
        return self._launch("dense", f"dense_{vectors}_{w.dtype}", grid, warps, p, warps * vectors * _DENSE_ROWS * 4)

    def _attend(self, attend: Attend) -> Iterator[_Launch]:
        model, tokens, sizes = self._model, self._tokens, self._memory.attention
        p = attend_params(model, self._memory, attend, tokens, _UNSPLIT_KEYS)
        if tokens == 1:
            grid, scratch = (sizes.teams * sizes.most_splits, 1, 1), sizes.scratch_bytes(_TOKEN_WARPS)
            yield self._launch("attention", f"attend_token_{sizes.size}", grid, _TOKEN_WARPS, p, scratch)
            return
        grid = tokens, ceil_div(model.heads + 2 * model.kv_heads, _PROMPT_WARPS), 1
        yield self._launch("attention", f"cache_prompt_{sizes.size}", grid, _PROMPT_WARPS, p)
        grid = model.kv_heads, ceil_div(tokens * sizes.group, 16 * _PROMPT_WARPS), 1
        yield self._launch("attention", f"attend_prompt_{sizes.size}", grid, _PROMPT_WARPS, p)


def attend_params(model: Architecture, memory: Memory, attend: Attend, tokens: int, unsplit_keys: int) -> params.Attend:
    keys, values = (memory.cache[attend.block, kind] for kind in range(2))
    return params.Attend(
        *(
            view.pointer
            for view in (memory.state, memory.buffers[attend.qkv], keys, values, memory.buffers[attend.out])
        ),
        *(memory.weights[gain].pointer if gain else 0 for gain in (attend.query_gain, attend.key_gain)),
        *(view.pointer for view in (memory.turns, memory.queries, memory.parts, memory.arrivals)),
        *(model.heads, model.kv_heads, model.head_size, keys.shape[1], attend.window, tokens),
        *(memory.attention.most_splits, unsplit_keys, model.epsilon, model.rope.gain),
    )


def _rows(table: Packed | View) -> tuple[Matrix, float]:
    """With its global scale, of which a checkpoint has one for each matrix."""
    scale = table.global_scale if isinstance(table, Packed) else 1.0
    assert isinstance(scale, float)
    return Matrix(*(Strided(view.pointer, step=view.strides[0]) for view in table.views)), scale


def _by_token_and_slot(view: View | None) -> Strided:
    if view is None:
        return Strided()
    return Strided(view.pointer, view.strides[0], view.strides[1] if view.shape[1] > 1 else 0, view.dtype.itemsize)
