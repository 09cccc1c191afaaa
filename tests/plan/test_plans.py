"""Plans for every chip, without a GPU."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4._core.chips import warps_per_sm
from nvfp4._plan.choose import candidates, choose
from nvfp4._plan.kernels import KERNELS, direct, gemm, grouped, kernels_for, persistent, ring
from nvfp4._plan.slots import in_two_launches, needs_two_launches
from nvfp4._runtime import params
from nvfp4._tools.reference.cases import TYPES

from tests.helpers.problems import CHIPS, KB, problem
from tests.helpers.products import X_TYPES


def problem_of(types, **options):
    return problem(format=types[0], x_type=types[1], **options)


problems = st.builds(
    problem_of,
    rows=st.integers(1, 300) | st.integers(1, 200_000),
    columns=st.builds(lambda unit, count: unit * count, st.sampled_from([16, 32, 64, 256, 1024]), st.integers(1, 128)),
    matrices=st.integers(1, 9),
    vectors=st.just(1) | st.integers(1, 40) | st.integers(1, 300) | st.integers(1, 5000),
    types=st.sampled_from(TYPES),
    gated=st.booleans(),
    experts=st.sampled_from([False, False, True, "weighted"]),
    alignment=st.sampled_from([32, 16, 4, 1]),
    blocked=st.booleans(),
)
one_vector_problems = st.builds(
    problem_of,
    rows=st.integers(1, 300) | st.integers(1, 70_000),
    columns=st.integers(1, 128).map(lambda tiles: 256 * tiles),
    matrices=st.just(1) | st.integers(1, 9),
    types=st.sampled_from(TYPES),
    gated=st.booleans(),
)
few_token_experts = st.builds(
    problem_of,
    rows=st.integers(1, 500).map(lambda tiles: 8 * tiles),
    columns=st.integers(1, 70).map(lambda units: 64 * units),
    matrices=st.integers(2, 300),
    vectors=st.integers(1, 9),
    types=st.sampled_from([each for each in TYPES if each[1] in grouped.X_TYPES]),
    gated=st.booleans(),
    experts=st.sampled_from([True, "weighted"]),
)


def assert_tiles(starts, length, size):
    """Runs of `length` from each start, cut off at `size`, cover everything below it exactly once."""
    covered = np.add.outer(np.ravel(starts), np.arange(length)).ravel()
    assert (np.bincount(covered[covered < size], minlength=size) == 1).all()


def check_direct(plan, problem, chip):
    """Follows ptx/products/direct/, from what is passed to it alone."""
    fields, (k_threads, groups), form = plan.fields, plan.threads, plan.symbol.split("_")[-1]
    rows, step_columns = fields["group_rows"], 1024 if form == "integers" else 256
    starts = np.add.outer(
        np.arange(plan.grid[0]) * fields["cta_rows"], np.arange(1 if problem.weighted else groups) * rows
    )
    assert_tiles(starts, rows, problem.rows)
    assert k_threads % 32 == 0
    assert (k_threads // 32 - 1) * step_columns < problem.columns, "every warp needs some of K"
    assert rows <= 1 << fields["group_rows_log2"] <= (8 if problem.gated else 16)
    assert groups == 1 or problem.weighted or rows == 1 << fields["group_rows_log2"]
    assert fields["cta_rows"] <= k_threads * groups, "each result needs a thread"
    assert plan.grid[1:] == (1 if problem.weighted else problem.inner, problem.outer)
    assert (form == "weighted") == problem.weighted
    assert form != "weighted" or groups == problem.inner

    aligned = all(
        w.codes.alignment >= (32 if chip.is_blackwell else 16) and w.scale_alignment >= 4 for w in problem.weights
    )
    assert aligned or not fields["wide_codes"]
    if form != "general":
        assert (aligned, problem.blocked, problem.columns % 64, problem.gated) == (True, False, 0, form == "gated")
    if form == "integers":
        assert (problem.x_type, rows, problem.rows % 4, chip.is_blackwell) == ("nvfp4", 4, 0, False)
    return direct.registers(problem.format, problem.x_type, form, chip)


def check_ring(plan, problem, chip):
    """Follows ptx/products/ring/ likewise. tests/ptx/test_layouts.py checks its shared memory."""
    fields, width = plan.fields, int(plan.symbol.split("_")[-3])
    team = fields["bands"] * (2 if width == 16 else 1)
    assert plan.threads == (32 * (team * fields["teams"] + 1 + fields["x_warps"]), 1)
    assert team % 4 == 0 or not chip.has_warpgroup_mma, "a team is whole warpgroups"
    assert fields["cta_rows"] == 32 * fields["bands"] // len(problem.weights)
    assert 0 < fields["written_at_once"] * fields["cta_rows"] <= 4 * plan.threads[0]
    assert fields["vectors"] <= (width if problem.shared or problem.experts else 1)
    assert 0 < fields["in_flight"] <= fields["stages"] <= 16
    assert 0 <= fields["x_lead"] < fields["stages"], "or x would wait for a stage that waits for x"
    assert plan.cluster == fields["splits"] in ((1, 2, 4, 5, 8) if chip.has_tma and not problem.experts else (1,))
    assert fields["split_tiles"] * plan.cluster + fields["longer_splits"] == -(-problem.columns // 256)
    assert not problem.weighted
    if problem.experts:
        assert plan.grid[0] > 0
        assert plan.grid[1:] == (1, 1)
    else:
        assert plan.grid[0] % plan.cluster == 0
        assert_tiles(np.arange(plan.grid[0] // plan.cluster) * fields["cta_rows"], fields["cta_rows"], problem.rows)
        assert_tiles(np.arange(plan.grid[1]) * fields["vectors"], fields["vectors"], problem.inner)
        assert (plan.grid[1] - 1) * fields["vectors"] < problem.inner
        assert plan.grid[2] == problem.outer

    assert len(plan.tensor_maps) == (2 if plan.cubin == "tma" else 0)
    for tiles in plan.tensor_maps:
        assert tiles.box == (128, 16 * fields["bands"], 1, 1) <= (128, 256, 1, 1), (
            "half a stage, as wide as the swizzle"
        )
        assert tiles.shape[:2] == (problem.format.code_bytes(problem.columns), problem.rows), (
            "zeros must begin where the data ends"
        )
        assert tiles.strides[0] >= tiles.shape[0]
    return ring.registers(width, problem.x_type, chip)


def check_persistent(plan, problem, chip):
    """Follows ptx/products/persistent/ likewise. tests/ptx/test_layouts.py checks its shared memory."""
    fields, ctas = plan.fields, plan.grid[0]
    consumers, stages, teams = fields["team_warps"] * fields["teams"], fields["stages"], fields["teams"]
    assert (plan.grid, plan.threads) == ((chip.sm_count, 1, 1), (32 * consumers + 32, 1))
    assert problem.batch_size <= ctas
    assert problem.sharing_vectors == 1
    assert fields["bands"] == -(-problem.rows // 8) // ctas
    most_bands = -(-problem.rows // (8 * (ctas // problem.batch_size)))
    assert 8 * most_bands <= 32 * consumers, "each result needs a thread"
    row_bytes = problem.format.code_bytes(problem.columns)
    assert fields["row_stages"] == -(-row_bytes // (256 * fields["team_warps"]))
    assert fields["parts"] == min(consumers, fields["row_stages"] * fields["team_warps"])
    assert 0 < fields["in_flight"] <= stages
    if most_bands * len(problem.weights) * fields["row_stages"] > stages:
        assert stages % teams == 0 or fields["in_flight"] + teams <= stages, "or a team could mistake a stage's lap"
    assert 2 * (plan.shared_bytes + KB) == chip.shared_bytes
    assert 2 * (consumers + 1) <= warps_per_sm(persistent.registers(problem.x_type)), "room for the next launch"

    assert len(plan.tensor_maps) == (4 if problem.format.has_scales else 2)
    for tiles in plan.tensor_maps[:2]:
        assert (tiles.shape[0] * tiles.shape[2], tiles.shape[1]) == (row_bytes, problem.rows)
    for tiles in plan.tensor_maps[2:]:
        assert tiles.shape[:2] == (problem.columns // 16, problem.rows)
        assert tiles.box[0] not in (64, 128), "which would be swizzled"
    return persistent.registers(problem.x_type)


def check_gemm(plan, problem, chip):
    """Follows ptx/products/gemm/ likewise."""
    (nbytes, offsets, fields, before), vectors = plan.scratch, plan.fields["vectors"]
    assert (plan.grid[1:], plan.threads, vectors % 16) == ((1, 1), (32 * 12, 1), 0)
    assert 0 < plan.grid[0] <= chip.sm_count
    assert plan.fields["stages"] >= 2, "a consumer holds two at once"
    assert len(plan.tensor_maps) == (0 if not fields["has_maps"] else 4 if problem.format.has_scales else 2)
    for first, second in zip(plan.tensor_maps[::2], plan.tensor_maps[1::2], strict=True):
        assert first.shape[1] + second.shape[1] == len(problem.weights) * problem.rows, "zeros begin where the rows end"
        assert (first.offset, second.offset) == (0, 0 if problem.gated else first.strides[0] // 2)
    assert not problem.weighted
    assert problem.experts or problem.shared or problem.inner == 1
    rows_each = 64 if problem.gated else 128
    assert (fields["row_tiles"] - 1) * rows_each < problem.rows <= fields["row_tiles"] * rows_each
    assert fields["k_stages"] % 2 == 0
    assert 0 <= fields["k_stages"] // fields["terms"] * 128 - problem.columns < 256

    # At worst, every kind of id but one is chosen once.
    lone = min(problem.experts + 2, problem.batch_size) - 1
    counts = [1] * lone + [problem.batch_size - lone] if problem.experts else [problem.inner] * problem.outer
    seats, passes = (sum(-(-count // unit) for count in counts) for unit in (8, vectors))
    assert seats <= fields["groups"]
    assert problem.experts or fields["outer_seats"] * problem.outer == 8 * seats
    needed = {
        "x": fields["groups"] * fields["k_stages"] * 2048,
        "seats": 8 * seats * ctypes.sizeof(params.Seat),
        "seat_of": 4 * problem.batch_size,
        "passes": passes * ctypes.sizeof(params.GemmPass),
        "pass_count": 4,
    }
    assert (np.diff([*map(offsets.get, needed), nbytes]) >= list(needed.values())).all()
    if problem.x_terms == 1 and (problem.experts or problem.outer == 1):
        assert nbytes <= gemm.most_scratch_bytes(problem.batch_size, problem.columns, problem.experts)
    launches = [("gemm_sort", 1)] if problem.experts else []
    launches += [(f"gemm_convert_{problem.x_type}", problem.batch_size)]
    assert [(each.symbol, each.grid[0]) for each in before] == launches
    return 168


def check_grouped(plan, problem, chip):
    """Follows ptx/products/grouped.cu likewise."""
    fields, warps = plan.fields, plan.threads[0] // 32
    assert (plan.grid[1:], plan.threads[1], warps) == ((1, 1), 1, fields["teams"] * fields["team_warps"])
    assert 0 <= 256 * fields["team_warps"] - problem.columns < 256
    assert fields["cta_rows"] == fields["teams"] * (8 if problem.gated else 16)
    assert (problem.rows % fields["cta_rows"], problem.columns % 64, problem.weighted, problem.blocked) == (0,) * 4
    assert max(problem.batch_size, problem.experts + 2) < 2**16, "a pass holds each in 16 bits"
    sums, members, bins = 2 * 16 * 32 * warps, 4 * 8 * warps, problem.experts + 2
    assert plan.shared_bytes == sums + members + 4 * warps + 4 * bins + (4 + 2) * problem.batch_size
    assert 0 < plan.grid[0] * warps <= chip.sm_count * warps_per_sm(grouped.REGISTERS), "none waits for another's place"
    return grouped.REGISTERS


def check_plan(config, problem, chip):
    plan = config.plan(problem, chip)
    checks = {"direct": check_direct, "persistent": check_persistent, "gemm": check_gemm, "grouped": check_grouped}
    registers = checks.get(plan.cubin, check_ring)(plan, problem, chip)
    assert config.kernel in kernels_for(chip)
    if plan.cubin == "direct" or not (problem.experts or plan.cubin in ("persistent", "gemm")):
        assert (plan.grid[0] // plan.cluster - 1) * plan.fields["cta_rows"] < problem.rows, (
            "no thread block may be empty"
        )
    for tiles in plan.tensor_maps:  # the rules of cuTensorMapEncodeTiled
        assert problem.weights[0].codes.misalignment % 16 == 0
        assert len(tiles.shape) == len(tiles.box) == len(tiles.strides) + 1 <= 5
        assert all(1 <= size <= 2**32 for size in tiles.shape)
        assert all(0 < stride < 2**40 and stride % 16 == 0 for stride in tiles.strides)
        assert max(tiles.box) <= 256
        assert tiles.box[0] % 16 == 0
    threads = plan.threads[0] * plan.threads[1]
    assert threads % 32 == 0
    assert threads <= 1024
    assert -(-threads // 128) * 128 * -(-registers // 8) * 8 <= 64 * KB
    assert plan.shared_bytes <= chip.shared_bytes - KB


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@settings(max_examples=150)
@given(problems | one_vector_problems | few_token_experts, st.booleans())
def test_every_choice_covers_the_problem_once_and_fits_the_chip(chip, problem, overlap):
    for kernel in None, *kernels_for(chip):
        call = in_two_launches(problem).products if needs_two_launches(problem, chip, kernel) else problem
        if kernel is None or KERNELS[kernel].refusal(call, chip) is None:
            config = choose(call, chip, kernel, overlap).config
            assert kernel in (None, config.kernel)
            check_plan(config, call, chip)


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@settings(max_examples=20)
@given(problems | one_vector_problems | few_token_experts)
def test_every_candidate_for_tuning_covers_the_problem_once_and_fits_the_chip(chip, problem):
    for config in candidates(problem, chip):
        check_plan(config, problem, chip)


@pytest.mark.parametrize(
    ("chip", "options", "symbol"),
    [
        ("B200", {"x_type": "nvfp4"}, "direct_nvfp4_nvfp4_plain"),
        ("H100", {"x_type": "nvfp4"}, "direct_integers"),
        ("B200", {"vectors": 16}, "tma_16_nvfp4_bfloat16"),
        ("B200", {"vectors": 64, "format": "fp8"}, "tma_64_fp8_bfloat16"),
        ("A100", {"format": "fp8"}, "direct_fp8_bfloat16_plain"),
        ("H100", {"vectors": 2, "experts": True, "gated": True}, "direct_nvfp4_bfloat16_gated"),
        ("H100", {"vectors": 8, "experts": "weighted"}, "direct_nvfp4_bfloat16_weighted"),
        ("H100", {"matrices": 16, "vectors": 8, "experts": True}, "tma_16_nvfp4_bfloat16"),
        ("A100", {"matrices": 64, "vectors": 4, "experts": True, "gated": True}, "grouped_nvfp4_bfloat16_gated"),
        ("H100", {"matrices": 64, "vectors": 4, "experts": True, "x_type": "float32"}, "tma_16_nvfp4_float32"),
        ("H100", {"vectors": 8, "alignment": 4}, "cp_async_16_nvfp4_bfloat16"),
        ("H100", {"vectors": 8, "alignment": 1}, "direct_nvfp4_bfloat16_general"),
        ("B200", {"vectors": 2048}, "gemm_nvfp4"),
        ("H100", {"vectors": 128}, "tma_64"),
        ("RTX 4090", {"vectors": 512, "format": "fp8", "x_type": "float32"}, "gemm_fp8"),
        ("H100", {"matrices": 128, "vectors": 32, "experts": True, "gated": True}, "gemm_nvfp4"),
        ("H100", {"vectors": 2048, "alignment": 1}, "direct_nvfp4_bfloat16_general"),
        ("A100", {"vectors": 9, "x_type": "float32"}, "cp_async_16_nvfp4_float32"),
    ],
)
def test_the_default_kernel(chip, options, symbol):
    call = problem(4096, 4096, **options)
    assert choose(call, CHIPS[chip], None, False).config.plan(call, CHIPS[chip]).symbol.startswith(symbol)


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@pytest.mark.parametrize("x_type", X_TYPES)
def test_64_vectors_share_one_pass_over_a_large_layer(chip, x_type):
    """The exception is float32 with 100 KB of shared memory, which has no room for two stages of them."""
    call = problem(7168, 16384, vectors=64, x_type=x_type)
    plan = choose(call, chip, None, False).config.plan(call, chip)
    assert plan.grid[1] == (2 if x_type == "float32" and chip.shared_bytes == 100 * KB else 1)


def test_a_long_overlapped_pass_has_thread_blocks_that_cannot_crowd_onto_one_sm():
    call, chip = problem(4096, 14336, vectors=8), CHIPS["H100"]
    assert choose(call, chip, "tma", True).config.ctas_per_sm(call, chip) == 1


@pytest.mark.parametrize("shape", [(4096, 4096), (7168, 16384), (1024, 2048)])
def test_no_number_of_vectors_is_planned_worse_than_the_next_multiple_of_16(shape):
    def cost(vectors):
        call = problem(*shape, vectors=vectors)
        return choose(call, CHIPS["H100"], "tma", True).config.work(call, CHIPS["H100"]).cost_in_a_model()

    costs = {vectors: cost(vectors) for vectors in range(2, 257)}
    assert [vectors for vectors in costs if costs[vectors] > costs[vectors + -vectors % 16]] == []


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


@pytest.mark.parametrize(
    ("chip", "shape", "options", "overlap", "cubin"),
    [
        ("H100", (4096, 4096), {}, True, "persistent"),
        ("B200", (14336, 4096), {"gated": True}, True, "persistent"),
        ("H100", (4096, 4096), {}, False, "direct"),
        ("H100", (4096, 4304), {}, True, "direct"),
        ("H100", (4096, 4096), {"blocked": True}, True, "direct"),
        ("H100", (4096, 65536), {}, True, "direct"),
        ("H100", (151936, 2048), {}, True, "direct"),
        ("RTX 5090", (4096, 4096), {}, True, "direct"),
    ],
)
def test_the_default_for_one_vector(chip, shape, options, overlap, cubin):
    assert choose(problem(*shape, **options), CHIPS[chip], None, overlap).config.cubin == cubin


@pytest.mark.parametrize("chip", ["H100", "B200", "RTX 5090"])
def test_tma_has_a_design_for_one_vector_and_another_for_the_rest(chip):
    calls = problem(7168, 2048, 4, x_type="nvfp4"), problem(7168, 2048, vectors=2), problem(7168, 2064)
    assert [choose(call, CHIPS[chip], "tma", False).config.cubin for call in calls] == ["persistent", "tma", "tma"]
