"""Products at the ends of their ranges: of K, of scales, of float16 and of addresses."""

import numpy as np
import pytest

import nvfp4
from nvfp4._arrays.libraries import OWN
from nvfp4._core.view import View
from nvfp4._runtime.transfer import allocate, copy_into, parse_device
from nvfp4._tools.reference.products import Sample

from tests.helpers.products import ones, product


def ones_vector(shape, x_type="float32"):
    return ones(shape) if x_type == "nvfp4" else np.ones(shape, x_type)


@pytest.mark.parametrize("x_type", ["float32", "nvfp4"])
def test_the_end_of_k_counts(backend, x_type):
    for columns in range(16, 4353, 16):
        assert backend.check(ones((4, columns)), ones_vector((columns,), x_type)).tolist() == [columns] * 4


@pytest.mark.parametrize("x_type", ["float32", "nvfp4"])
def test_the_sum_stops_at_k(backend, x_type):
    w = ones((2, 4, 1280))
    w.codes[1] = 0x77
    assert backend.check(w, ones_vector((2, 1280), x_type)).tolist() == [[1280] * 4, [7680] * 4]


@pytest.mark.parametrize(("value", "answer"), [(1, 168), (32, 5376)])
def test_float16_does_not_overflow_before_the_global_scale(backend, value, answer):
    w = ones((1, 64), 0x77, 0x7E, 2**-10)
    assert backend.check(w, np.full(64, value, np.float16), dtype=np.float16).tolist() == [answer]


@pytest.mark.parametrize("x_type", ["float32", "nvfp4"])
def test_small_scales_are_not_flushed(backend, x_type):
    w = Sample(ones((127, 16)).codes, np.arange(127, dtype=np.uint8)[:, None])
    assert backend.check(w, ones_vector((16,), x_type))[[0, 1, 7, 8, 126]].tolist() == [0, 0.03125, 0.21875, 0.25, 7168]


@pytest.mark.parametrize("x_type", ["float32", "nvfp4"])
def test_padding_is_not_read(backend, x_type):
    w = ones((3, 48))
    assert np.count_nonzero(w.blocked_scales() == 0x7F) == 503
    assert backend.check(w, ones_vector((48,), x_type), layout="blocked", x_layout="blocked").tolist() == [48] * 3


def test_addresses_beyond_32_bits(backend):
    """A GPU reads all 4 GiB. The CPU would take minutes, so there only every 4096th row is used."""
    rows, columns = 2**19 + 1, 16384
    device, step = parse_device(backend.device), 4096 if backend.device == "cpu" else 1

    def filled(length, byte, last_byte):
        view = allocate((rows, length), np.dtype(np.uint8), device)[::step]
        for part, value in (view[:-1], byte), (view[-1:], last_byte):
            row = View.of_numpy(np.full(length, value, np.uint8))
            copy_into(part[0], row)
            copy_into(part[1:], part[0].broadcast_to("row", part[1:].shape))
        return OWN.export(view)

    w = nvfp4.Tensor(filled(columns // 2, 0x22, 0x77), filled(columns // 16, 0x38, 0x40))
    result = product(backend, w, np.ones(columns, np.float16))
    assert (result[:-1] == columns).all()
    assert result[-1] == 12 * columns
