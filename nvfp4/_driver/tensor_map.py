"""Encodes tensor maps, which tell TMA how to cut an array into tiles."""

import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver

from .._core.sizes import round_up
from .device import Device
from .status import address_of, failure

TENSOR_MAP_BYTES = 128
_ALIGNMENT = 64


@functools.cache
def _encoder() -> Any:
    """Returns the driver's cuTensorMapEncodeTiled, to be called through ctypes.

    The bindings' version encodes into an object that is not aligned as the driver requires.
    """
    prototype = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
    return prototype(address_of("cuTensorMapEncodeTiled"))


def encode_tensor_map(
    device: Device, pointer: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], small: bool
) -> bytes:
    """Returns an encoded tensor map whose elements are bytes, and which reads zeros out of bounds.

    If a row of the box is 64 or 128 bytes, it is swizzled at that width. `small` applies NVIDIA's workaround for small
    maps on Blackwell.
    """
    rank = len(shape)
    room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _ALIGNMENT)
    address = round_up(ctypes.addressof(room), _ALIGNMENT)
    swizzle = f"{box[0]}B" if box[0] in (64, 128) else "NONE"
    with device.current():
        status = _encoder()(
            address,
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8.value,
            rank,
            pointer,
            (c_uint64 * rank)(*shape),
            (c_uint64 * rank)(*strides),
            (c_uint32 * rank)(*box),
            (c_uint32 * rank)(*[1] * rank),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}").value,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B.value,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )
    if status:
        raise failure(driver.cuTensorMapEncodeTiled, driver.CUresult(status))
    # The driver may leave bit 85 set, which causes sporadic illegal accesses (see 595.71.05's known issues).
    if small:
        c_uint64.from_address(address + 8).value &= ~(1 << (85 - 64))
    return ctypes.string_at(address, TENSOR_MAP_BYTES)
