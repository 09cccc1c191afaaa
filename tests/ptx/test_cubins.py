"""What can be known of every chip's machine code without the chip."""

import ctypes
import itertools
import re

import pytest

from cubin_build import mirror, toolchain
from nvfp4._core.chips import Chip, target_for, warps_per_sm
from nvfp4._core.formats import FORMATS, NVFP4
from nvfp4._plan.kernels import DESIGNS, direct, gemm, grouped, persistent, ring
from nvfp4._runtime import params
from nvfp4._tools.reference.cases import TYPES
from nvfp4.llm._gpu import params as decoder_params
from nvfp4.llm._gpu import resident_params
from nvfp4.llm._gpu.calls.kernel_call import BESIDE_PRODUCTS

from tests.helpers.parameters import parameters
from tests.helpers.problems import CHIPS, KB, problem
from tests.helpers.sass import (
    ALL_CUBINS,
    BLACKWELL,
    count,
    cubin_path,
    cuobjdump,
    loops,
    order_of,
    resources,
    sass,
    scoreboards,
)

WITH_RESIDENT = [target for target, name in ALL_CUBINS if name == "resident"]
GEMV_CUBINS = [(target, name) for target, name in ALL_CUBINS if name in DESIGNS]


def instructions_per_block(code):
    """In the loop for the fewest vectors. A lane feeds a tensor core half a block at a time."""
    inner = min((loop for loop in loops(code) if count(loop, "H.?MMA")), key=len)
    return len(inner) / (count(inner, "H.?MMA") / 2)


def test_every_target_is_chosen_for_some_chip():
    capabilities = (8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)
    assert {target_for(capability) for capability in capabilities} == set(toolchain.TARGETS)


def test_an_integrated_gpu_is_not_given_a_desktop_gpus_cubins():
    assert [target_for(capability) for capability in ((8, 7), (8, 8), (11, 0))] == ["sm_87", None, None]


@pytest.mark.parametrize(("target", "name"), ALL_CUBINS)
def test_the_compiler_that_each_cubin_records(target, name):
    older_will_do = target not in BLACKWELL and toolchain.missing_packages()
    version = toolchain.version_in(cubin_path(target, name).read_bytes())
    assert version >= ((13,) if older_will_do else (13, 2, 86)), "run make clean"


@pytest.mark.parametrize(("target", "name"), ALL_CUBINS)
def test_no_spills_or_local_memory(target, name):
    for symbol, used in resources(target, name).items():
        assert (used["STACK"], used["LOCAL"]) == (0, 0), symbol
        assert not count(sass(target, name)[symbol], r"\b(LDL|STL)\b"), symbol


@pytest.mark.parametrize(("target", "name"), ALL_CUBINS)
def test_memory_descriptors_are_legal(target, name):
    """A descriptor is an aligned pair of registers. ptxas has named an odd one, given cp.async with a cache hint."""
    for symbol, instructions in sass(target, name).items():
        assert not count(instructions, r"desc\[UR\d*[13579]\]"), symbol


@pytest.mark.parametrize(("target", "name"), GEMV_CUBINS)
def test_plans_know_every_kernel_and_its_registers(target, name):
    chip = Chip(target, 1, 0, 0)
    if name == "direct":
        known = {
            f"direct_{w}_{x}_{form}": direct.registers(FORMATS[w], x, form, chip)
            for w, x in TYPES
            for form in direct.FORMS
        }
        known |= {} if chip.is_blackwell else {"direct_integers": direct.registers(NVFP4, "nvfp4", "plain", chip)}
    elif name == "persistent":
        known = {f"persistent_{w}_{x}": persistent.registers(x) for w, x in TYPES}
    elif name == "grouped":
        symbols = (f"grouped_{w}_{x}_{form}" for w in FORMATS for x in grouped.X_TYPES for form in ("plain", "gated"))
        known = dict.fromkeys(symbols, grouped.REGISTERS)
    elif name == "gemm":
        known = dict.fromkeys(("gemm_nvfp4", "gemm_fp8"), 168)  # which is all that 12 warps can have
    else:
        known = {f"{name}_{width}_{w}_{x}": ring.registers(width, x, chip) for width in (16, 64) for w, x in TYPES}
    built = resources(target, name)
    assert built.keys() == known.keys()
    for symbol, used in built.items():
        assert used["REG"] <= known[symbol], symbol


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_directs_share_of_shared_memory_holds_the_thread_blocks_that_its_rules_count_on(chip):
    """The driver rounds a share up to the next size that an SM can be split at, and keeps 1 KB of each block."""
    assert {used["SHARED"] for used in resources(chip.target, "direct").values()} <= {0, KB}, "all of it is dynamic"
    for (format, x_type), columns in itertools.product(TYPES, (768, 2048, 4112)):
        call = problem(4096, columns, x_type=x_type, format=format)
        for config in direct.Direct.candidates(call, chip):
            plan = config.plan(call, chip)
            asked = plan.shared_percent * chip.shared_bytes / 100
            given = next(size * KB for size in (8, 16, 32, 64, 100) if size * KB >= asked)
            assert config.work(call, chip).resident * (plan.shared_bytes + KB) <= given <= 32 * KB, config


@pytest.mark.parametrize(("target", "name"), GEMV_CUBINS)
def test_the_instructions_that_were_meant(target, name):
    chip = Chip(target, 1, 0, 0)
    for symbol, instructions in sass(target, name).items():
        is_ring, is_staged = name in ("tma", "cp_async"), name in ("tma", "cp_async", "gemm")
        integer, by_warpgroups = symbol == "direct_integers", is_staged and chip.has_warpgroup_mma
        meant = {
            r"F2FP\.F16\.E2M1\.UNPACK": chip.is_blackwell and "fp8" not in symbol,
            r"F2FP\.F16\.E4M3\.UNPACK": target not in ("sm_80", "sm_87"),
            r"IDP\.4A": integer,
            r"HMMA\.16816\.F32": not integer and not by_warpgroups,
            r"HGMMA\.64x\d+x16\.F32": by_warpgroups,
            r"H.?MMA\.\w+\.F16": False,  # which would sum in half precision
            r"LDG\S*\.256": name in ("direct", "grouped") and chip.is_blackwell,
            r"UTMALDG": name in ("tma", "persistent", "gemm") and chip.has_tma,
            r"UBLKCP": name == "gemm" and chip.has_tma,
            r"USETMAXREG": name == "gemm" and chip.has_tma,
            r"LDGSTS": is_staged,
            r"LDSM": is_staged and not by_warpgroups,
            r"ACQBULK": chip.has_tma,
            r"PREEXIT": chip.has_tma,
            r"UCGABAR_WAIT": is_ring and chip.has_tma,
            r"(^| )(ATOM|RED)(?!S|UX|\S*\.CAS)": False,
            r"ATOMG?\.\S*CAS": name == "persistent",  # for an SM's fetch lock
            r"ATOMS.*(CAS|F32|F16)": False,  # barriers and counts of ids are integers
        }
        assert {pattern: count(instructions, pattern) > 0 for pattern in meant} == meant, symbol


@pytest.mark.parametrize("name", ["tma", "cp_async", "gemm"])
def test_ptxas_has_not_made_each_wgmma_wait_for_the_one_before(name):
    for symbol, code in sass("sm_90a", name).items():
        assert 8 * count(code, r"WARPGROUP\.DEPBAR") <= count(code, "HGMMA") > 0, symbol


@pytest.mark.parametrize("name", ["tma", "cp_async"])
def test_a_proxy_fence_stands_between_the_stores_of_x_and_the_tensor_cores_that_read_them(name):
    steps = {r"LDS\.": "l", r"STS\.128": "s", r"FENCE\.VIEW\.ASYNC": "f", r"SYNCS\.ARRIVE": "a"}
    for symbol, code in sass("sm_90a", name).items():
        order = order_of(steps, code)
        assert re.search("ssssfa", order), symbol
        assert not re.search("ssssa", order), symbol


@pytest.mark.parametrize("target", [target for target in toolchain.TARGETS if Chip(target, 1, 0, 0).has_tma])
def test_direct_asks_for_weights_before_it_waits_for_the_kernel_before(target):
    for symbol, code in sass(target, "direct").items():
        order = order_of({r"LDG\.E\.(NA|EF)": "l", "ACQBULK": "w"}, code)
        assert order.endswith("llww"), symbol  # the last wait is for a thread that skips the loop


@pytest.mark.parametrize("target", WITH_RESIDENT)
def test_the_resident_kernel_has_the_instructions_that_were_meant(target):
    chip = Chip(target, 1, 0, 0)
    for symbol, code in sass(target, "resident").items():
        meant = {
            r"F2FP\.F16\.E2M1\.UNPACK": chip.is_blackwell,
            r"H.?MMA\.\w+\.F16": False,
            r"LDG\.E\.128\.STRONG\.GPU": True,  # a hand-off, which a weak load could find stale for ever
            r"STG\.E\.STRONG\.GPU": True,
            r"MEMBAR\.\w+\.(GPU|SYS)|(^| )(ATOM|RED)(?!S|UX)": False,
            r"BPT\.TRAP": True,
            r"USETMAXREG\.TRY_ALLOC": True,
        }
        assert {pattern: count(code, pattern) > 0 for pattern in meant} == meant, symbol
        order = order_of({r"SYNCS\.PHASECHK": "w", r"FENCE\.VIEW\.ASYNC": "f", "UTMALDG": "c"}, code)
        assert 2 * order.count("wfcc") == order.count("c") > 0, symbol
        if symbol.startswith("resident_8"):
            assert count(code, r"LDSM\.16\.M88\.4") > 0, symbol


# By a symbol's start: the counts of loads from shared memory between the wait for a slot and its release.
# A resident kernel has a loop for each format, and NVFP4's loads its scales too.
LOADS_FROM_A_SLOT = {
    "resident_1_": {4, 6},
    "resident_8_": {2, 3},
    "persistent_fp8_": {4},
    "persistent_nvfp4_": {6},
}


@pytest.mark.parametrize(("target", "name"), [each for each in ALL_CUBINS if each[1] in ("resident", "persistent")])
def test_a_slot_is_freed_only_when_its_loads_have_landed(target, name):
    """Loads from shared memory land in order, so a wait for one is a wait for all before it.

    The search back from an arrival also ends at an unconditional jump. ptxas puts the code for diverged warps after the
    kernel's exit, in pieces that each end with one, and what comes before such a piece does not run before it.
    """
    for symbol, code in sass(target, name).items():
        boards, counts = scoreboards(target, name, symbol), set()
        bounds = [at for at, each in enumerate(code) if re.search(r"SYNCS\.PHASECHK|STS|^(BRA 0x|EXIT)", each)]
        for arrival in [at for at, each in enumerate(code) if re.search(r"SYNCS\.ARRIVE\S* RZ, \[R\d+", each)]:
            start = max(at for at in bounds if at < arrival)
            loads = [at for at in range(start, arrival) if re.match(r"LDS(M|\.\d| )", code[at])]
            frees_a_slot = "+0x8]" in code[arrival]  # that barrier follows the one which says that the slot is full
            assert bool(loads) == frees_a_slot, symbol
            if loads:
                assert any(boards[loads[-1]][0] in waits for _, waits in boards[loads[-1] + 1 : arrival + 1]), symbol
                counts.add(len(loads))
        [wanted] = [each for prefix, each in LOADS_FROM_A_SLOT.items() if symbol.startswith(prefix)]
        assert counts == wanted, symbol


@pytest.mark.parametrize("target", WITH_RESIDENT)
def test_the_resident_kernel_fits_beside_what_its_plans_ask_for(target):
    """All 640 threads start with the same registers."""
    for symbol, used in resources(target, "resident").items():
        assert used["REG"] == 96, symbol
        assert used["SHARED"] - KB <= resident_params.STATIC_BYTES, symbol


@pytest.mark.parametrize(
    ("target", "name"),
    [each for each in ALL_CUBINS if each[1] in ("tma", "persistent")] + [(each, "gemm") for each in WITH_RESIDENT],
)
def test_a_proxy_fence_stands_between_the_wait_for_a_free_stage_and_each_copy_into_it(target, name):
    steps = {r"SYNCS\.PHASECHK": "w", r"FENCE\.VIEW\.ASYNC": "f", "UTMALDG|UBLKCP": "c"}
    for symbol, code in sass(target, name).items():
        order = order_of(steps, code)
        assert len(re.findall("wfc+", order)) == len(re.findall("c+", order)) > 0, symbol


@pytest.mark.parametrize(("target", "name"), GEMV_CUBINS)
def test_sums_leave_the_tensor_core_before_they_lose_too_much(target, name):
    """Each MMA adds 16 columns, and one that adds to RZ starts a run. Before Hopper, they keep one bit fewer."""
    for symbol, code in sass(target, name).items():
        longest = 256 if Chip(target, 1, 0, 0).has_tma else 128
        assert 16 * count(code, "H.?MMA") <= longest * count(code, r"H.?MMA.*, RZ(, !UPT)?$"), symbol


@pytest.mark.parametrize("target", toolchain.TARGETS)
def test_flash_attention_runs_on_tensor_cores_from_shared_memory(target):
    kernels = {symbol: code for symbol, code in sass(target, "flash_attention").items() if symbol.startswith("flash")}
    assert len(kernels) == 12
    for symbol, code in kernels.items():
        if target == "sm_90a" and not symbol.endswith(("_256", "_512", "_8_512_tall")):
            patterns = r"HGMMA\.64x64x16\.F32 ", r"HGMMA\.64x\d+x16\.F32\.BF16"
            assert 4 * count(code, r"WARPGROUP\.DEPBAR") <= count(code, "HGMMA"), "each would wait for the one before"
            # What a thread has copied or stored must pass a proxy fence, and then a barrier, before wgmma reads it.
            order = order_of({r"FENCE\.VIEW\.ASYNC": "f", r"BAR\.SYNC": "b", "HGMMA": "m"}, code)
            assert len(re.findall("fbm+", order)) == len(re.findall("m+", order)), symbol
        else:
            patterns = r"HMMA\.16816\.F32 ", r"HMMA\.16816\.F32\.BF16", r"LDSM\.16\.MT88\.4"
        for pattern in *patterns, "LDGSTS":
            assert count(code, pattern), (symbol, pattern)


@pytest.mark.parametrize("target", toolchain.TARGETS)
def test_deltanets_scan_runs_on_tensor_cores_and_sums_its_state_outside_them(target):
    """Each of the 16 tiles of a chunk's update starts from zeros."""
    code = sass(target, "delta_prefill")["delta_scan"]
    assert count(code, r"HMMA\.1688\.F32\.TF32") == 102
    assert count(code, r"HMMA.*, RZ$") >= 16
    assert count(code, "FFMA") >= 64


@pytest.mark.parametrize("target", toolchain.TARGETS)
def test_the_launches_before_the_gemm_have_the_registers_for_their_warps(target):
    for symbol, used in resources(target, "gemm_inputs").items():
        assert warps_per_sm(used["REG"]) >= (gemm.SORT_WARPS if symbol == "gemm_sort" else gemm.MOST_CONVERT_WARPS)


def test_the_gemms_plans_have_its_sizes():
    ours = gemm.TILE_ROWS, gemm.STAGE_COLUMNS, gemm.MOST_VECTORS, gemm.MOST_STAGES, gemm.TABLES_BYTES
    names = "ROWS", "COLUMNS", "MOST_VECTORS", "MOST_STAGES", "TABLES_BYTES", "WARPS", "SORT_WARPS"
    assert [*ours, gemm.WARPS, gemm.SORT_WARPS] == [getattr(params, f"GEMM_{each}") for each in names]


@pytest.mark.parametrize("target", BLACKWELL)
def test_blackwell_quantizes_natively(target):
    assert count(sass(target, "convert")["quantize"], r"F2FP\.SATFINITE\.E2M1\.F32\.PACK") >= 8


@pytest.mark.parametrize(
    ("target", "name", "symbols", "budget"),
    [
        ("sm_100a", "direct", r"t_nvfp4_(nvfp4|\w+16)_(plain|gated)", 25),
        ("sm_100a", "tma", r"_16_nvfp4_(?!float32)", 27),
        ("sm_100a", "cp_async", r"_16_nvfp4_(?!float32)", 27),
        ("sm_100a", "persistent", r"t_nvfp4_(?!float32)", 23),
        ("sm_90a", "persistent", r"t_nvfp4_(?!float32)", 34),
        ("sm_90a", "direct", r"t_nvfp4_(nvfp4|\w+16)_(plain|gated)", 35),
    ],
)
def test_the_inner_loops_for_one_vector_keep_to_their_budgets(target, name, symbols, budget):
    """For aligned operands and x of 16 bits or fewer."""
    kernels = {symbol: code for symbol, code in sass(target, name).items() if re.search(symbols, symbol)}
    assert len(kernels) >= 3
    for symbol, code in kernels.items():
        assert instructions_per_block(code) <= budget, symbol


@pytest.mark.parametrize(("target", "name"), ALL_CUBINS)
def test_parameters_are_those_that_python_passes(target, name):
    _, *parts = re.split(r"^\.nv\.info\.(\w+)$", cuobjdump("-elf", cubin_path(target, name)), flags=re.MULTILINE)
    assert set(parts[::2]) == sass(target, name).keys()
    for symbol, text in zip(parts[::2], parts[1::2], strict=True):
        found = re.findall(r"Ordinal\s*: (0x\w+)\s+Offset\s*: 0x\w+\s+Size\s*: (0x\w+)", text)
        passed = [ctypes.sizeof(each) for each in parameters(name, symbol)]
        assert [int(size, 16) for _, size in sorted(found)] == passed, symbol


@pytest.mark.parametrize("module", mirror.MODULES)
def test_pythons_side_of_the_headers_is_up_to_date(module):
    assert (toolchain.ROOT / module).read_text() == mirror.text_of(module), "run make mirrors"


def test_the_compiler_confirms_every_field_and_constant(has_nvcc, tmp_path):
    lines = ['#include "decoder/resident/table.cuh"']
    shared = vars(params) | vars(decoder_params) | vars(resident_params)
    structs = [each for each in shared.values() if hasattr(each, "_fields_")]
    assert {params.Gemv, params.Gemm, decoder_params.AttentionParams, resident_params.PhaseEntry} < set(structs)
    lines += [f"static_assert({name} == {value});" for name, value in shared.items() if type(value) is int]
    for struct in structs:
        name = struct.__name__
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
        for field, kind in struct._fields_:
            lines.append(f"static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset});")
            lines.append(f"static_assert(sizeof({name}::{field}) == {ctypes.sizeof(kind)});")
    for enum in "Type", "Coding", "Kind", "Work":
        numbers = shared[f"{enum.upper()}_NUMBERS"]
        lines += [f"static_assert(int({enum}::{name}) == {number});" for name, number in numbers.items()]
    (tmp_path / "mirror.cu").write_text("\n".join(lines))
    toolchain.run_nvcc(tmp_path / "mirror.cu", tmp_path / "mirror.ptx", "sm_100a")  # which raises if any is false
    assert (tmp_path / "mirror.ptx").exists()


@pytest.mark.parametrize("target", toolchain.TARGETS)
@pytest.mark.parametrize("name", ["flash_attention", "delta_prefill", "mixers", "mixer_prefill", "sparse_attention"])
def test_prefills_kernels_fit_beside_the_shared_memory_that_they_are_allowed(target, name):
    for symbol, used in resources(target, name).items():
        assert used["SHARED"] - KB <= 99 * KB * (100 - BESIDE_PRODUCTS) // 100, symbol
