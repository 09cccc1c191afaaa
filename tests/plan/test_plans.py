"""Plans for every chip, without a GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4._plan.choose import candidates, choose, key_of
from nvfp4._plan.kernels import KERNELS, direct, kernels_for, ring
from nvfp4._plan.table import MEASURED

from tests.helpers.problems import CHIPS, KB, parse_key, problem
from tests.helpers.products import X_TYPES

problems = st.builds(
    problem,
    rows=st.integers(1, 300) | st.integers(1, 200_000),
    columns=st.builds(lambda unit, count: unit * count, st.sampled_from([16, 32, 64, 256, 1024]), st.integers(1, 128)),
    matrices=st.integers(1, 9),
    vectors=st.just(1) | st.integers(1, 40),
    x_type=st.sampled_from(X_TYPES),
    gated=st.booleans(),
    experts=st.booleans(),
    alignment=st.sampled_from([32, 16, 4, 1]),
    blocked=st.booleans(),
)


def assert_tiles(starts, length, size):
    """Runs of `length` from each start, cut off at `size`, cover everything below it exactly once."""
    covered = np.add.outer(np.ravel(starts), np.arange(length)).ravel()
    assert (np.bincount(covered[covered < size], minlength=size) == 1).all()


def check_direct(plan, problem, chip):
    """Follows ptx/products/direct/direct.cu, from what is passed to it alone."""
    instance = direct.instances(chip)[plan.symbol]
    blocks, (k_threads, groups) = int(plan.symbol.split("_")[1]) // 64, plan.threads
    rows_each = instance.rows // len(problem.weights)
    assert ("_gated" in plan.symbol) == problem.gated
    assert_tiles(
        np.add.outer(np.arange(plan.grid[0]) * plan.fields["cta_rows"], np.arange(groups) * rows_each),
        rows_each,
        problem.rows,
    )
    slabs = np.arange(0, problem.columns // 16, k_threads * blocks)
    assert_tiles(np.add.outer(slabs, np.arange(k_threads) * blocks), blocks, problem.columns // 16)

    assert problem.columns // 16 % blocks == 0, "a load must not cross the end of a row"
    assert blocks == 1 or all(w.codes.alignment >= 8 * blocks and w.scale_alignment >= blocks for w in problem.weights)
    assert k_threads in (8, 16) or k_threads % 32 == 0
    assert -(-k_threads // 32) * groups <= 32, "the partial sums must fit their array"
    assert plan.fields["cta_rows"] <= k_threads * groups, "each result needs a thread"
    if "_plain" in plan.symbol:
        assert not problem.blocked
        assert problem.rows >= plan.fields["cta_rows"]
    return instance.registers


def check_ring(plan, problem, chip):
    """Follows ptx/products/ring/ring.cuh likewise. tests/ptx/test_ring_layout.py checks its shared memory."""
    fields = plan.fields
    k_warps, m_warps, width = 1 << fields["k_warps_log2"], 1 << fields["m_warps_log2"], int(plan.symbol.split("_")[-2])
    bands = -(-fields["cta_rows"] // (16 * m_warps))
    assert plan.threads == (32 * (k_warps * m_warps + 2), 1)
    assert_tiles(
        np.add.outer(np.arange(plan.grid[0]) * fields["cta_rows"], np.arange(bands * m_warps) * 16), 16, problem.rows
    )
    assert_tiles(
        np.add.outer(np.arange(0, problem.columns // 16, 16 * k_warps), np.arange(k_warps) * 16),
        16,
        problem.columns // 16,
    )
    assert fields["vectors"] <= (width if problem.shared else 1)
    assert k_warps <= 8

    assert len(plan.tensor_maps) == (2 if plan.cubin == "tma" else 0)
    for tiles in plan.tensor_maps:  # the rules of cuTensorMapEncodeTiled
        assert problem.weights[0].codes.misalignment % 16 == 0
        assert len(tiles.shape) == len(tiles.box) == len(tiles.strides) + 1 <= 5
        assert all(1 <= size <= 2**32 for size in tiles.shape)
        assert all(0 < stride < 2**40 and stride % 16 == 0 for stride in tiles.strides)
        assert tiles.box == (128, 16, 1, 1), "one tile, as wide as the swizzle"
        assert tiles.shape[:2] == (problem.columns // 2, problem.rows), "zeros must begin where the data ends"
        assert tiles.strides[0] >= tiles.shape[0]
    return ring.registers(width, problem.x_type)


def check_plan(config, problem, chip):
    plan = config.plan(problem, chip)
    registers = (check_direct if plan.cubin == "direct" else check_ring)(plan, problem, chip)
    assert plan.cubin in kernels_for(chip)
    assert (plan.grid[0] - 1) * plan.fields["cta_rows"] < problem.rows, "no thread block may be empty"
    assert_tiles(np.arange(plan.grid[1]) * plan.fields["vectors"], plan.fields["vectors"], problem.inner)
    assert (plan.grid[1] - 1) * plan.fields["vectors"] < problem.inner
    assert plan.grid[2] == problem.outer
    threads = plan.threads[0] * plan.threads[1]
    assert threads % 32 == 0
    assert threads <= 1024
    assert -(-threads // 128) * 128 * -(-registers // 8) * 8 <= 64 * KB
    assert plan.shared_bytes <= chip.shared_bytes - KB


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@settings(max_examples=150)
@given(problems, st.booleans())
def test_every_choice_covers_the_problem_once_and_fits_the_chip(chip, problem, overlap):
    for kernel in None, *kernels_for(chip):
        if kernel is None or KERNELS[kernel].refusal(problem, chip) is None:
            config = choose(problem, chip, kernel, overlap).config
            assert kernel in (None, config.kernel)
            check_plan(config, problem, chip)


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@settings(max_examples=10)
@given(problems)
def test_so_does_everything_that_tuning_tries(chip, problem):
    for config in candidates(problem, chip):
        check_plan(config, problem, chip)


@pytest.mark.parametrize(
    ("chip", "options", "symbol"),
    [
        ("B200", {"x_type": "nvfp4"}, "direct_256_nvfp4_plain"),
        ("B200", {"vectors": 16}, "tma_16_bfloat16"),
        ("H100", {"vectors": 2, "experts": True, "gated": True}, "direct_128_bfloat16_gated_plain"),
        ("H100", {"vectors": 8, "alignment": 4}, "cp_async_8_bfloat16"),
        ("H100", {"vectors": 8, "alignment": 1}, "direct_64_bfloat16"),
        ("A100", {"vectors": 9, "x_type": "float32"}, "cp_async_16_float32"),
    ],
)
def test_the_default_kernel(chip, options, symbol):
    call = problem(4096, 4096, **options)
    assert choose(call, CHIPS[chip], None, False).config.plan(call, CHIPS[chip]).symbol.startswith(symbol)


@pytest.mark.parametrize("chip", ["B200", "RTX 5090", "H100"])
@pytest.mark.parametrize(
    ("rows", "matrices", "small"), [(1, 1, True), (1024, 1, True), (1025, 1, False), (600, 2, False)]
)
def test_maps_that_span_under_128_kb_get_blackwells_workaround(chip, rows, matrices, small):
    call = problem(rows, 224, matrices, vectors=2)  # rows of 112 bytes, 128 apart
    plan = choose(call, CHIPS[chip], "tma", False).config.plan(call, CHIPS[chip])
    assert [tiles.small for tiles in plan.tensor_maps] == [small and chip != "H100"] * 2


def test_tma_is_refused_by_name_on_ampere():
    with pytest.raises(ValueError, match=r"'tma' cannot serve this call: it needs sm_90 or later"):
        choose(problem(64, 256), CHIPS["A100"], "tma", False)


def test_every_entry_of_the_table_is_reached():
    chip = CHIPS["H100"]
    for key, configs in MEASURED[chip.target, chip.sm_count].items():
        arguments, overlap = parse_key(key)
        call = problem(*arguments)
        assert key_of(call, overlap) == key
        assert choose(call, chip, None, overlap) == (configs[0], "table")
        for config in configs:
            assert choose(call, chip, config.kernel, overlap) == (config, "table")
