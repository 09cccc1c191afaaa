import numpy as np
import pytest

import nvfp4

from tests.helpers.memory import traced_memory
from tests.helpers.products import ones


@pytest.mark.parametrize(("rows", "columns", "vectors"), [(8192, 8192, 1), (2, 2**24, 1), (2048, 16384, 70)])
def test_the_cpu_path_needs_little_memory(rows, columns, vectors):
    w, x = ones((rows, columns)).tensor(), np.ones((vectors, columns), np.float32)
    with traced_memory() as traced:
        y = nvfp4.gemv(w, x)
    assert (y == columns).all()
    assert traced.peak < 32e6
