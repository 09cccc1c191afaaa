"""Builds CUDA graphs node by node.

Stream capture is avoided here because, while it lasts, no other thread may wait for the whole GPU.
"""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from .device import Device
from .status import call
from .streams import release_with

# Before version 13 of the bindings, the function that takes an edge's type has the suffix _v2.
_add_edges = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)


class KernelGraph:
    """An executable graph of the launches that `enqueue` makes, in order but for those `side_by_side`.

    `enqueue` is given this graph in place of a stream, and may do nothing with it but launch kernels.
    """

    def __init__(self, device: Device, enqueue: Callable[[Any], object]) -> None:
        self._last, self.nodes = None, 0
        self._branch_end = None  # the last node of a branch that the next launch must also wait for
        with device.current():
            self._graph = call(driver.cuGraphCreate, 0)
            try:
                enqueue(self)
                executable = call(driver.cuGraphInstantiate, self._graph, 0)
            finally:
                call(driver.cuGraphDestroy, self._graph)
        self.handle = int(executable)
        release_with(self, device, driver.cuGraphExecDestroy, executable)

    def add(self, kernel: Any, config: Any, arguments: int) -> None:
        """Appends a launch, given as it would be to cuLaunchKernelEx. The values of the arguments are copied."""
        params = driver.CUDA_KERNEL_NODE_PARAMS()
        params.func, params.kernelParams = kernel, arguments
        for name in "gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes":
            setattr(params, name, getattr(config, name))
        node = call(driver.cuGraphAddKernelNode, self._graph, None, 0, params)
        edge = driver.CUgraphEdgeData()
        for attribute in config.attrs if config.numAttrs else ():
            if attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
                edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            else:
                value = driver.CUkernelNodeAttrValue(attribute.value.getPtr())
                call(driver.cuGraphKernelNodeSetAttribute, node, driver.CUkernelNodeAttrID(int(attribute.id)), value)
        if self._last is not None:
            call(_add_edges, self._graph, [self._last], [node], [edge], 1)
        if self._branch_end is not None:
            call(_add_edges, self._graph, [self._branch_end], [node], [driver.CUgraphEdgeData()], 1)
        self._last, self._branch_end = node, None
        self.nodes += 1

    def side_by_side(self, main: Callable[[Any], object], branch: Callable[[Any], object]) -> None:
        """Appends two runs of launches that may run at the same time. The next launch may overlap only `main`."""
        start = self._last
        main(self)
        main_end, self._last = self._last, start
        branch(self)
        self._last, self._branch_end = main_end, self._last
