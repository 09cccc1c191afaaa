"""The kernel for experts with a few tokens."""

import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import FORMATS
from nvfp4._plan.kernels import grouped
from nvfp4._tools.reference.cases import TYPES, Case
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import Backend, assert_all_right, assert_meets, put, random_x

pytestmark = pytest.mark.gpu
DEFAULT, ITS_TYPES = Backend("cuda", None), [each for each in TYPES if each[1] in grouped.X_TYPES]


def weights(rng, shape, format="nvfp4"):
    scale = Sample.unit_scale(shape[-1], FORMATS[format]) * (0.5 + rng.random((shape[0], 1), np.float32))
    return Sample.random(rng, shape, scale, FORMATS[format])


@pytest.mark.parametrize("types", ITS_TYPES, ids="-".join)
def test_random_cases(launched, types):
    rng = np.random.default_rng(TYPES.index(types))
    assert_all_right((Case.random(rng, "direct", *types).for_grouped() for _ in range(30)), "cuda")
    assert sum(launch.plan.cubin == "grouped" for launch in launched) >= 25


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize(("format", "x_type"), ITS_TYPES)
def test_every_thread_block_takes_several_items_of_experts_that_are_chosen_often_seldom_and_never(
    rng, launched, format, x_type, is_gated
):
    w, up = (weights(rng, (70, 1024, 320), format) for _ in range(2))
    ids = (70 * rng.random((60, 4)) ** 3).astype(np.int32) - 1
    x = random_x(rng, (60, 1 if is_gated else 4, 320), x_type)
    x *= (2.0 ** rng.integers(-10, 4, (60, 1, 1))).astype(x_type)
    DEFAULT.check(w, x, ids=ids, **{"up": up} if is_gated else {"factors": rng.random(ids.shape, np.float32)})
    [launch] = launched
    items = len(np.unique(ids)) * 1024 / launch.plan.fields["cta_rows"]
    assert (launch.plan.cubin, items > 2 * launch.plan.grid[0]) == ("grouped", True)


def test_an_id_beyond_the_experts_gives_nan_for_its_vector_alone(rng, launched):
    w, x, ids = weights(rng, (6, 64, 256)), random_x(rng, (5, 1, 256), "float16"), rng.integers(6, size=(5, 2))
    expected, out = expect_gemv(w, x, None, ids), put(np.zeros((5, 2, 64), np.float32), "cuda")
    ids[3, 1], expected.values[3, 1] = 2**40, np.nan
    nvfp4.gemv(w.tensor().to("cuda"), put(x, "cuda"), experts=put(ids, "cuda"), out=out)
    assert_meets(expected, out)
    assert [launch.plan.cubin for launch in launched] == ["grouped"]
