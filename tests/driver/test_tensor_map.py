import contextlib
import ctypes
from types import SimpleNamespace

import pytest

import nvfp4
from nvfp4._driver import encode_tensor_map, tensor_map

MAP = (128, 16), (128,), (128, 16)


@pytest.mark.parametrize("small", [False, True])
def test_maps_are_encoded_at_aligned_addresses_and_only_small_ones_lose_bit_85(small, monkeypatch):
    addresses, litter = [], []

    def encode(address, *_):
        addresses.append(address)
        litter.append(ctypes.create_string_buffer(192))  # so that the next map is somewhere else
        ctypes.memset(address, 0xFF, 128)
        return 0

    monkeypatch.setattr(tensor_map, "_encoder", lambda: encode)
    for _ in range(20):
        encoded = encode_tensor_map(SimpleNamespace(current=contextlib.nullcontext), 4096, *MAP, small)
        assert int.from_bytes(encoded, "little") == 2**1024 - 1 - small * 2**85
    assert {address % 64 for address in addresses} == {0}


@pytest.mark.gpu
def test_the_drivers_refusal_is_an_error(gpu, has_tma):
    with pytest.raises(nvfp4.CudaError, match="cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID_VALUE"):
        encode_tensor_map(gpu, 4097, *MAP, False)
