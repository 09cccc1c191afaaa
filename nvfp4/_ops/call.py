"""One product: checks its operands, and sends it to where the weights are."""

from typing import Any

from .. import _cpu
from .._arrays.libraries import JAX, OWN, Library, Sources
from .._arrays.ordering import choose_stream, run_ordered
from .._core.checks import refuse_overlap
from .._core.formats import FLOAT16, DType
from .._core.packed import Packed
from .._core.view import View
from .._plan.kernels import KERNELS
from .._plan.problem import Operands, describe, result_shape
from .._runtime.caches import memoize
from .._runtime.gemv import prepare
from .._runtime.transfer import allocate, copy_into, copy_packed, copy_to
from .repeats import Repeat

_describe, _result_shape = memoize(1024)(describe), memoize(1024)(result_shape)


class Call:
    """`settled` says that no kernel can be writing the weights, so they may be read before the previous one ends."""

    __slots__ = ("bias", "ids", "layouts", "settled", "sources", "weights", "x")

    def __init__(
        self,
        weights: list[Packed],
        x: Packed | View,
        bias: View | None,
        ids: View | None,
        sources: Sources,
        settled: bool,
    ) -> None:
        self.weights, self.x, self.bias, self.ids, self.sources, self.settled = weights, x, bias, ids, sources, settled
        self.layouts = Operands(
            tuple([w.layout for w in weights]), x.layout, bias.layout if bias else None, ids.layout if ids else None
        )

    def empty_result(self, library: Library, dtype: DType | None, stream: Any) -> View:
        shape, device = _result_shape(self.layouts), self.x.device
        if dtype is None:
            dtype = FLOAT16 if isinstance(self.x, Packed) else self.x.dtype
        return library.empty(shape, dtype, device, 0 if device is None else choose_stream(stream, self.sources, device))

    def run(self, out: View, stream: Any, kernel: str | None) -> Repeat | None:
        """Returns how to run it again on the same addresses, if a launch is all that it takes."""
        problem = _describe(self.layouts, out.layout)
        device = problem.device
        if kernel is not None and kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {tuple(KERNELS)}, got {kernel!r}")
        if device is None and (stream is not None or kernel is not None):
            raise ValueError(f"stream and kernel are for weights on a GPU, got {stream=} and {kernel=} on the cpu")
        refuse_overlap(out, self._inputs())

        if problem.outer * problem.inner == 0:
            return None
        if device is None:
            _cpu.gemv(self.weights, self.x, self.bias, self.ids, out)
        elif out.layout.device is None:
            self._run_with_host_operands(device, out, stream, kernel)
        else:
            launch = prepare(problem, kernel, self.settled).bind(self.weights, self.x, self.bias, self.ids, out)
            handle = choose_stream(stream, self.sources, device)
            run_ordered(launch, handle, self.sources, device, given=stream is not None)
            libraries = {library for library, _ in self.sources}
            if JAX not in libraries and (stream is not None or len(libraries) == 1):
                return Repeat(launch, libraries.pop() if stream is None else None, device)
        return None

    def _inputs(self) -> list[View]:
        views: list[View] = []
        for operand in *self.weights, self.x, self.bias, self.ids:
            if operand is not None:
                views += operand.views if isinstance(operand, Packed) else (operand,)
        return views

    def _run_with_host_operands(self, device: int, out: View, stream: Any, kernel: str | None) -> None:
        x = copy_packed(self.x, device) if isinstance(self.x, Packed) else copy_to(self.x, device)
        bias, ids = (
            view if not view or view.device == device else copy_to(view, device) for view in (self.bias, self.ids)
        )
        result = allocate(out.shape, out.dtype, device)
        on_gpu = [source for source in self.sources if source[0].read(source[1]).device == device]
        Call(self.weights, x, bias, ids, [*on_gpu, (OWN, OWN.export(result))], self.settled).run(result, stream, kernel)
        copy_into(out, result)  # which waits for the kernel, so the copies above outlive it
