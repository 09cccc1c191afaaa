"""The full path of one product, which a call takes when `repeats` has not seen it before."""

import functools
from typing import Any

from .. import _cpu
from .._arrays.libraries import OWN, Sources
from .._arrays.library import Library
from .._core.checks import refuse_overlap
from .._core.formats import FLOAT16, DType
from .._core.operands import ROLES, Operands, Views, addresses_of, layouts_of
from .._core.packed import Packed
from .._core.view import View
from .._plan.kernels import KERNELS
from .._plan.problem import Problem, describe
from .._plan.shapes import result_shape
from .._runtime.caches import memoize
from .._runtime.gemv import prepare
from .._runtime.launches import Bind, Enqueue
from .._runtime.transfer import allocate, copy_into, copy_packed, copy_to
from .dispatch import Dispatch
from .repeats import Repeat

_describe, _result_shape = memoize(1024)(describe), memoize(1024)(result_shape)


class Call:
    """Checks, plans and runs one product whose operands have been read as views.

    `constant_weights` promises that no kernel can be writing the weights. The launch may then start to read them before
    the previous kernel has ended.
    """

    __slots__ = ("_activation", "_constant_weights", "_kernel", "_operands", "_sources", "_stream")

    def __init__(
        self,
        operands: Views,
        sources: Sources,
        constant_weights: bool,
        stream: Any = None,
        kernel: str | None = None,
        activation: str | None = None,
    ) -> None:
        if kernel is not None and kernel not in tuple(KERNELS):
            raise ValueError(f"kernel must be one of {tuple(KERNELS)}, got {kernel!r}")
        if (stream is not None or kernel is not None) and operands.w.device is None:
            raise ValueError(f"stream and kernel are for weights on a GPU, got {stream=} and {kernel=} on the cpu")
        self._operands, self._sources, self._constant_weights = operands, sources, constant_weights
        self._stream, self._kernel, self._activation = stream, kernel, activation

    def fill_out(self) -> Repeat | None:
        """Runs a call that has `out`.

        Returns a `Repeat` that runs it again at the same addresses, or None if that takes more than a launch.
        """
        operands = self._operands
        assert operands.out is not None
        problem = _describe(layouts_of(operands), self._activation)
        out = operands.out
        # `residual` may be `out` itself, but no other input may overlap it.
        inputs = [
            operand
            for role, operand in zip(ROLES, operands[:-1], strict=False)
            if operand and not (role.like_result and out.is_same_as(operand))
        ]
        refuse_overlap(out, [view for operand in inputs for view in operand.views])
        dispatch = self._dispatch()
        launch = self._run(problem, operands, dispatch)
        return None if launch is None else dispatch.repeat(launch, out)

    def make_result(self, library: Library, dtype: DType | None) -> tuple[View, Repeat | None]:
        """Runs a call that has no `out`, into a new array of `library`.

        Returns the result's view, and a `Repeat` that runs the call again at any addresses, or None if that takes more
        than a launch.
        """
        x, layouts = self._operands.x, layouts_of(self._operands)
        shape = _result_shape(layouts)
        if dtype is None:
            dtype = FLOAT16 if isinstance(x, Packed) else x.dtype
        dispatch = self._dispatch()
        out = dispatch.empty(library, shape, dtype)
        problem = _describe(Operands._make((*layouts[:-1], out.layout)), self._activation)
        operands: Views = Operands._make((*self._operands[:-1], out))
        launch = self._run(problem, operands, dispatch)
        return out, None if launch is None else dispatch.repeat(self._prepare(problem), out, library)

    def _prepare(self, problem: Problem) -> Bind:
        return prepare(problem, self._kernel, self._constant_weights).bind

    def _dispatch(self) -> Dispatch:
        """Returns where to run. If x is on the host, the stream is left for the inner call on its uploaded copy."""
        device = self._operands.x.device
        return Dispatch(device, self._sources, None if device is None else self._stream)

    def _run(self, problem: Problem, operands: Views, dispatch: Dispatch) -> Enqueue | None:
        """Runs the product, and returns its launch. That is None if the batch is empty or x is on the host."""
        if problem.batch_size == 0:
            return None
        if problem.device is not None and operands.x.device is None:
            self._run_with_host_operands(operands, problem.device)
            return None
        on_cpu = functools.partial(_cpu.gemv, activation=problem.activation)
        return dispatch.run(on_cpu, lambda views: self._prepare(problem)(addresses_of(views)), operands)

    def _run_with_host_operands(self, operands: Views, device: int) -> None:
        """Uploads the operands that are on the host, runs the product on the GPU, and downloads the result."""

        def upload(operand: Packed | View | None) -> Packed | View | None:
            if operand is None or operand.device == device:
                return operand
            return copy_packed(operand, device) if isinstance(operand, Packed) else copy_to(operand, device)

        assert operands.out is not None
        result = allocate(operands.out.shape, operands.out.dtype, device)
        uploaded: Views = Operands._make((*map(upload, operands[:-1]), result))
        sources = [(library, array) for library, array in self._sources if library.read(array).device == device]
        sources.append((OWN, OWN.export(result)))
        Call(uploaded, sources, self._constant_weights, self._stream, self._kernel, self._activation).fill_out()
        copy_into(operands.out, result)  # this waits for the kernel, so the uploaded operands outlive it
