"""The driver's functions that the package calls, with the arguments and results that cuda.bindings gives them.

All work is done as soon as it is enqueued, so nothing here can show a race between streams.
"""

import collections
import ctypes
import itertools
import threading
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver

from tests.helpers.stand_in import launches
from tests.helpers.stand_in.allocations import Memory, is_in_a_mapped_file
from tests.helpers.stand_in.cubins import read_cubin
from tests.helpers.stand_in.kernels import KERNELS
from tests.helpers.stand_in.rules import Violation, require

Status, Attribute = driver.CUresult, driver.CUlaunchAttributeID

_KERNEL_SECONDS = 5e-6
_CONTEXT, _LEGACY_STREAM = 0xC0, 1
_MOST_SEARCHED_BYTES = 1 << 16  # Tables of pointers are short, and a larger upload is of weights.
_COPY = c_void_p, c_void_p, c_size_t, c_void_p
_ARRAYS = [POINTER(c_uint64)] * 2 + [POINTER(c_uint32)] * 2
# The functions that the package calls by their addresses.
_PROTOTYPES = {
    "cuMemcpyHtoDAsync": _COPY,
    "cuMemcpyAsync": _COPY,
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint32, c_void_p, *_ARRAYS, *[c_int] * 4),
}
_NEED_NO_CONTEXT = "cuInit", "cuDriver", "cuDevice", "cuCtx", "cuGet", "cuThread", "cuLibrary"


class Refusal(Exception):
    """A status that a correct program may be given."""


@dataclass
class Event:
    seconds: float = 0


@dataclass
class Graph:
    nodes: list[launches.Launch] = field(default_factory=list)
    edges: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Executable:
    nodes: list[launches.Launch]
    allocations: set


class StandIn:
    """`launched` counts the runs of each kernel, and `kernels` says what some of them do. A test may add to it.

    Copies of more than `most_copied_bytes` are checked and not carried out. Once `fault` is a status, every call fails.
    """

    def __init__(self, chip, *, hides_frees=False, most_copied_bytes=2**62, graph_node_bytes=3000):
        self.chip, self.memory, self.kernels = chip, Memory(chip, hides_frees), dict(KERNELS)
        self.launched, self.violations, self.arguments = collections.Counter(), [], {}
        self.edges = set()  # of all graphs, by their kernels' names
        self.fault, self._most_copied_bytes = None, most_copied_bytes
        self._node_bytes, self._unused_nodes = graph_node_bytes, 0
        self.seconds = self._gpu_seconds = 0.0  # The host's clock moves only when it waits for the GPU.
        self._objects, self._handles, self._functions, self._callbacks = {}, itertools.count(0x1000, 16), {}, {}
        self._contexts, self._lock = collections.defaultdict(list), threading.RLock()

    def function(self, name):
        """The method of that name, with a status before its results."""

        def call(*arguments):
            with self._lock:
                try:
                    require(hasattr(self, name), "the stand-in has no {}", name)
                    if not name.startswith(_NEED_NO_CONTEXT):
                        require(self._contexts[threading.get_ident()], "{} is called with no context", name)
                        if self.fault:
                            return (self.fault, None, None) if name == "cuMemGetInfo" else (self.fault, None)
                    result = getattr(self, name)(*arguments)
                except Violation as violation:
                    self.violations.append(str(violation))
                    raise
                except MemoryError:
                    return Status.CUDA_ERROR_OUT_OF_MEMORY, None
                except Refusal as refusal:
                    return refusal.args[0], None
            return Status.CUDA_SUCCESS, *(result if isinstance(result, tuple) else [result])

        call.__name__ = name
        return call

    def available_on_the_host(self):
        """The package leaves a sixteenth of an integrated GPU's memory to the system, which is not in `memory`."""
        return (self.memory.reported + self.chip.memory_bytes // 16) // 1024 * 1024

    def _new(self, value):
        self._objects[handle := next(self._handles)] = value
        return handle

    def _get(self, handle):
        require(int(handle) in self._objects, "{:#x} is no live handle", int(handle))
        return self._objects[int(handle)]

    def _destroy(self, handle):
        self._get(handle)
        del self._objects[int(handle)]

    def _check_stream(self, stream):
        require(int(stream) == _LEGACY_STREAM or self._get(stream) == "stream", "{:#x} is no stream", int(stream))

    # The device and its context

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self):
        return 13000

    def cuGetErrorString(self, status):
        return status.name.encode()

    def cuGetProcAddress(self, name, version, flags):
        function = self.function(name := name.decode())

        def call(*arguments):
            try:
                return int(function(*arguments)[0])
            except Exception as error:  # ctypes would print it and go on.
                if not isinstance(error, Violation):
                    self.violations.append(repr(error))
                return int(Status.CUDA_ERROR_INVALID_VALUE)

        callback = self._callbacks.setdefault(name, ctypes.CFUNCTYPE(c_int, *_PROTOTYPES[name])(call))
        return ctypes.cast(callback, c_void_p).value, 0

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, ordinal):
        return ordinal

    def cuDeviceGetName(self, length, device):
        return self.chip.name.encode().ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        chip = self.chip
        return {
            "COMPUTE_CAPABILITY_MAJOR": chip.capability[0],
            "COMPUTE_CAPABILITY_MINOR": chip.capability[1],
            "MULTIPROCESSOR_COUNT": chip.sm_count,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": chip.sm_shared_bytes,
            "L2_CACHE_SIZE": chip.l2_bytes,
            "INTEGRATED": chip.is_integrated,
            "MEMORY_POOLS_SUPPORTED": True,
            "MEMORY_CLOCK_RATE": chip.memory_kilohertz,
            "GLOBAL_MEMORY_BUS_WIDTH": chip.bus_bits,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return _CONTEXT

    def cuCtxPushCurrent(self, context):
        require(context == _CONTEXT, "{} is not the primary context", context)
        self._contexts[threading.get_ident()].append(context)

    def cuCtxPopCurrent(self):
        return self._contexts[threading.get_ident()].pop()

    def cuCtxGetCurrent(self):
        return _CONTEXT if self._contexts[threading.get_ident()] else 0

    def cuCtxGetDevice(self):
        return 0

    def cuCtxSynchronize(self):
        pass

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return mode

    # Streams and events

    def cuStreamCreate(self, flags):
        return self._new("stream")

    def cuStreamIsCapturing(self, stream):
        return 0

    def cuStreamSynchronize(self, stream):
        self._check_stream(stream)
        self.seconds = self._gpu_seconds

    def cuStreamWaitEvent(self, stream, event, flags):
        self._check_stream(stream)
        self._get(event)

    def cuEventCreate(self, flags):
        return self._new(Event())

    def cuEventRecord(self, event, stream):
        self._check_stream(stream)
        self._get(event).seconds = self._gpu_seconds

    def cuEventQuery(self, event):
        if self._get(event).seconds > self.seconds:
            raise Refusal(Status.CUDA_ERROR_NOT_READY)

    def cuEventSynchronize(self, event):
        self.seconds = max(self.seconds, self._get(event).seconds)

    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = _destroy

    # Memory

    def cuMemGetInfo(self):
        return self.memory.reported, self.chip.memory_bytes

    def cuMemAlloc(self, nbytes):
        return self.memory.allocate(nbytes)

    def cuMemFree(self, address):
        self.memory.release(address)

    def cuMemHostAlloc(self, nbytes, flags):
        return self.memory.pin(nbytes)

    def cuMemFreeHost(self, address):
        self.memory.unpin(address)

    def cuMemPoolCreate(self, properties):
        return self._new("pool")

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self._get(pool)

    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        return self.memory.allocate(nbytes)

    def cuMemFreeAsync(self, address, stream):
        self.memory.release(address)

    def cuPointerGetAttributes(self, count, attributes, address):
        return [int(driver.CUmemorytype.CU_MEMORYTYPE_HOST) if self.memory.is_pinned(address) else 0]

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        is_safe = self.memory.is_pinned(source, nbytes) or not is_in_a_mapped_file(source)
        require(is_safe, "{} bytes are uploaded straight from a mapped file", nbytes)
        values = _host_bytes(source, nbytes)
        if nbytes <= _MOST_SEARCHED_BYTES:
            self.memory.pointed_to(values.tobytes())
        self._copy(self.memory.bytes_at(target, nbytes), values, stream)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._copy(_host_bytes(target, nbytes), self.memory.bytes_at(source, nbytes), stream)

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        def bytes_at(address):
            return (
                _host_bytes(address, nbytes)
                if self.memory.is_pinned(address, nbytes)
                else self.memory.bytes_at(address, nbytes)
            )

        self._copy(bytes_at(target), bytes_at(source), stream)

    def cuMemsetD32Async(self, target, word, count, stream):
        require(target % 4 == 0, "words are set at {:#x}, which is not aligned", target)
        self._copy(self.memory.bytes_at(target, 4 * count).view(np.uint32), word, stream)

    def _copy(self, target, source, stream):
        self._check_stream(stream)
        if target.nbytes <= self._most_copied_bytes:
            target[:] = source

    # Kernels

    def cuLibraryLoadFromFile(self, path, *options):
        cubin = read_cubin(path.decode())
        require(cubin.runs_on(self.chip.capability), "{} does not run on {}", cubin.target, self.chip.name)
        return self._new(cubin)

    def cuLibraryGetKernel(self, library, name):
        kernels = self._get(library).kernels
        require(name.decode() in kernels, "its cubin has no {}", name.decode())
        return (kernels[name.decode()],)

    def cuKernelGetFunction(self, kernel):
        if kernel.name not in self._functions:
            self.memory.allocate(kernel.code_bytes)
            self._functions[kernel.name] = self._new(launches.Function(kernel))
        return self._functions[kernel.name]

    def cuFuncSetAttribute(self, handle, attribute, value):
        function = self._get(handle)
        if attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES":
            launches.check_opt_in(self.chip, function.kernel, value)
            function.opted_in_bytes = value
        else:
            is_a_carveout = attribute.name == "CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT"
            require(is_a_carveout and -1 <= value <= 100, "{} is set to {}", attribute.name, value)

    def cuTensorMapEncodeTiled(self, target, kind, rank, pointer, shape, strides, box, steps, interleave, swizzle, *_):
        require(target % 64 == 0, "a tensor map is encoded at {:#x}, which is not aligned", target)
        is_known = (kind, interleave, steps[:rank]) == (0, 0, [1] * rank)
        require(is_known, "the stand-in knows only plain tensor maps of bytes")
        launches.check_tensor_map(
            self.chip, self.memory, pointer, shape[:rank], strides[: rank - 1], box[:rank], swizzle
        )
        c_uint64.from_address(target).value = pointer  # Each launch that takes the map then checks the pointer.

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        self._check_stream(config.hStream)
        launch = self._launch_of(config, function, arguments)
        for attribute in config.attrs if config.numAttrs else ():
            _set_attribute(launch, attribute.id, attribute.value)
        self._run(self._checked([launch]))

    def _launch_of(self, config, function, arguments):
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        values = list(map(bytes, self.arguments[arguments]))
        return launches.Launch(self._get(function), grid, block, config.sharedMemBytes, values)

    def _checked(self, nodes):
        allocations = set()
        for launch in nodes:
            launches.check_launch(self.chip, launch)
            for argument in launch.arguments:
                allocations.update(self.memory.pointed_to(argument))
        return Executable(nodes, allocations)

    def _run(self, executable):
        require(all(each.is_live for each in executable.allocations), "a graph uses memory that has been freed")
        names = [launch.function.kernel.name for launch in executable.nodes]
        self.launched.update(names)
        self._gpu_seconds += _KERNEL_SECONDS * len(names)
        for name, launch in zip(names, executable.nodes, strict=True):
            if name in self.kernels:
                self.kernels[name](self, launch)

    # Graphs

    def cuGraphCreate(self, flags):
        return self._new(Graph())

    def cuGraphAddKernelNode(self, graph, dependencies, count, params):
        nodes = self._get(graph).nodes
        nodes.append(self._launch_of(params, params.func, int(params.kernelParams)))
        return ((nodes[-1], len(nodes) - 1),)

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        _set_attribute(node[0], attribute, value)

    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        for (_, source), (launch, target), edge in zip(sources, targets, edges, strict=True):
            self._get(graph).edges.append((source, target))
            launch.is_programmatic |= (
                int(edge.type) == driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            )

    def cuGraphInstantiate(self, handle, flags):
        graph = self._get(handle)
        sources, targets = ({edge[end] for edge in graph.edges} for end in (0, 1))
        is_joined = (sources, targets) == (set(range(len(graph.nodes) - 1)), set(range(1, len(graph.nodes))))
        require(
            is_joined and all(a < b for a, b in graph.edges), "a graph's nodes do not lead from its first to its last"
        )
        names = [each.function.kernel.name for each in graph.nodes]
        self.edges |= {(names[source], names[target]) for source, target in graph.edges}
        executable = self._checked(graph.nodes)
        # As on an H100, the memory of a destroyed graph stays with the driver, which uses it for later ones.
        reused = min(self._unused_nodes, len(graph.nodes))
        self.memory.take(self._node_bytes * (len(graph.nodes) - reused))
        self._unused_nodes -= reused
        return self._new(executable)

    def cuGraphExecDestroy(self, handle):
        self._unused_nodes += len(self._get(handle).nodes)
        self._destroy(handle)

    def cuGraphLaunch(self, handle, stream):
        self._check_stream(stream)
        self._run(self._get(handle))


def _set_attribute(launch, attribute, value):
    if int(attribute) == Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        launch.cluster = value.clusterDim.x, value.clusterDim.y, value.clusterDim.z
    elif int(attribute) == Attribute.CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        launch.is_cooperative = bool(value.cooperative)
    else:
        is_known = int(attribute) == Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        require(is_known, "the stand-in does not know the launch attribute {}", attribute)
        launch.is_programmatic = bool(value.programmaticStreamSerializationAllowed)


def _host_bytes(address, nbytes):
    return np.ctypeslib.as_array(ctypes.cast(address, POINTER(ctypes.c_uint8)), (nbytes,))
