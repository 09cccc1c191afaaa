"""The kernel for hundreds or thousands of vectors. The other files here hold it to the contract with small ones."""

import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import FORMATS
from nvfp4._core.operands import Operands, addresses_of, layouts_of
from nvfp4._ops.gemv import read_operands
from nvfp4._plan.kernels.gemm import Gemm
from nvfp4._plan.problem import describe
from nvfp4._runtime.cubins import chip_of
from nvfp4._runtime.gemv import prepare_config
from nvfp4._tools.reference.cases import TYPES
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import Backend, assert_meets, poison, put, random_x

pytestmark = pytest.mark.gpu
DEFAULT = Backend("cuda", None)


def weights(rng, shape, format="nvfp4"):
    return Sample.random(rng, shape, Sample.unit_scale(shape[-1], FORMATS[format]), FORMATS[format])


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize(("format", "x_type"), TYPES)
def test_every_sm_takes_several_tiles_by_default(rng, launched, format, x_type, is_gated):
    w, up = (weights(rng, (2310, 960), format) for _ in range(2))
    extras = {"up": up} if is_gated else {"residual": rng.standard_normal((3333, 2310), np.float32)}
    DEFAULT.check(w, random_x(rng, (3333, 960), x_type), **extras)
    [launch] = launched
    tiles = launch.plan.scratch.fields["row_tiles"] * 3333 / launch.plan.fields["vectors"]
    assert (launch.plan.cubin, tiles > 2 * launch.plan.grid[0]) == ("gemm", True)


@pytest.mark.parametrize("experts", [3, 300, 2100])
def test_experts_that_are_chosen_often_seldom_and_never(rng, launched, experts):
    w, tokens = weights(rng, (experts, 130, 64)), 6 * experts + 700
    ids = (experts * rng.random((tokens, 4)) ** 3).astype(np.int32) - 1
    factors = rng.random(ids.shape, np.float32)
    DEFAULT.check(
        w,
        random_x(rng, (tokens, 1, 64), "bfloat16"),
        ids=ids,
        factors=factors,
        bias=rng.random((experts, 130), np.float32),
    )
    assert [launch.plan.cubin for launch in launched] == ["gemm"]


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_every_configuration_gives_the_same_bits(gpu, rng, format):
    w, x = weights(rng, (300, 1344), format), random_x(rng, (493, 1344), "bfloat16")
    tensor, on_gpu, results = w.tensor().to("cuda"), put(x, "cuda"), []

    def views(out):
        return read_operands(Operands(tensor, on_gpu, out=out))[0]

    problem = describe(layouts_of(views(poison(493, 300, device="cuda"))))
    configs = list(Gemm.candidates(problem, chip_of(gpu)))
    for config in configs + [Gemm(each.vectors, 2) for each in configs]:
        out = poison(493, 300, device="cuda")
        prepare_config(problem, config, overlap=False).bind(addresses_of(views(out)))(0)
        results.append(out.numpy())
    assert_meets(expect_gemv(w, x), results[0])
    assert len(configs) >= 6
    assert (np.array(results) == results[0]).all()


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_vectors_bits_do_not_depend_on_the_others(rng, has_ids):
    w, x = weights(rng, (5, 200, 1024)), random_x(rng, (900, 1, 1024), "float16")
    x *= (2.0 ** rng.integers(-12, 12, (900, 1, 1))).astype(np.float16)
    ids, forced = rng.integers(5, size=(900, 2)), Backend("cuda", "gemm")

    def results(part):
        if has_ids:
            return forced.check(w, x[part], ids=ids[part])
        return forced.check(Sample(w.codes[0], w.scales[0], w.global_scale), x[part])

    whole = results(slice(None))
    for part in slice(3, 4), slice(100, 141), slice(7, 900, 3):
        np.testing.assert_array_equal(results(part), whole[part])


def test_vectors_with_a_bias_each_are_left_to_the_ring(rng, launched):
    w, x, bias = weights(rng, (2310, 960)), random_x(rng, (3333, 960), "float16"), rng.random((3333, 2310), np.float32)
    DEFAULT.check(w, x, bias=bias)
    assert launched[0].plan.cubin in ("tma", "cp_async")
    with pytest.raises(ValueError, match="must share their weights, global scales and bias"):
        nvfp4.gemv(w.tensor().to("cuda"), x, bias=bias, kernel="gemm")
