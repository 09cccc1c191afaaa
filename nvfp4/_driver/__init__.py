"""The CUDA driver, with every status checked. Nothing outside this package imports cuda.bindings."""

from .device import Device, current_ordinal, get_device, has_gpu
from .free_memory import footprint, free_bytes
from .holding import hold_until
from .in_use import in_use
from .kernel_graph import KernelGraph
from .launch import Launch, load_kernel
from .memory import Allocation, download, enqueue_upload, fill_words, is_pinned, pinned
from .scratch import scratch
from .staging import KEPT_STAGING_BYTES, upload
from .status import CudaError, GpuFault, OutOfGpuMemory
from .streams import LEGACY_STREAM, Event, Graph, Stream, is_capturing, relaxed_capture, synchronize
from .tensor_map import TENSOR_MAP_BYTES, encode_tensor_map
from .work_queue import WorkQueue

__all__ = [
    "KEPT_STAGING_BYTES",
    "LEGACY_STREAM",
    "TENSOR_MAP_BYTES",
    "Allocation",
    "CudaError",
    "Device",
    "Event",
    "GpuFault",
    "Graph",
    "KernelGraph",
    "Launch",
    "OutOfGpuMemory",
    "Stream",
    "WorkQueue",
    "current_ordinal",
    "download",
    "encode_tensor_map",
    "enqueue_upload",
    "fill_words",
    "footprint",
    "free_bytes",
    "get_device",
    "has_gpu",
    "hold_until",
    "in_use",
    "is_capturing",
    "is_pinned",
    "load_kernel",
    "pinned",
    "relaxed_capture",
    "scratch",
    "synchronize",
    "upload",
]
