"""Every kernel waits for the kernel before it, since a launch that overlaps may start while that one still runs.

Until its wait, a thread may not write to global memory, and may read only what no kernel of the step writes. Nor may it
exit: the next kernel waits for this one alone, and takes all earlier ones to have ended with it. The wait costs nothing
in a launch that does not overlap, so every kernel is held to this, however it is launched today.
"""

import ctypes
import re

import pytest

from cubin_build import toolchain
from nvfp4._core.chips import Chip
from nvfp4._runtime import params
from nvfp4.llm._gpu import params as decoder_params

from tests.helpers import paths
from tests.helpers.parameters import parameters
from tests.helpers.sass import ALL_CUBINS, BLACKWELL, disassemble, sass
from tests.helpers.sources import read_sources, write_sources

WAIT = "ACQBULK"  # griddepcontrol.wait
GLOBAL_READ = r"(LD|LDG|LDGSTS)\b"
GLOBAL_WRITE = r"(ST|STG|ATOM|ATOMG|RED|REDG|UTMASTG|UTMAREDG|UBLKCP|UBLKRED)\b"

# The pointers that a kernel may read through before its wait, in each struct of parameters. They lead to weights, to
# the step's inputs, or to what earlier steps cached.
EARLY_READS = {
    params.Gemv: {"w"},
    decoder_params.AttentionParams: {"step", "page_table", "query_norm", "key_norm", "key_offset", "frequencies"},
    decoder_params.DeltaNetParams: {
        "step",
        "page_table",
        "convolution",
        "rates",
        "dt_bias",
        "norm",
        "convolution_bias",
        "skips",
    },
    # The last two are read only where `experts` is not null, and a first test of that has then led to a wait.
    decoder_params.DenseParams: {"w", "experts", "topk_weights"},
    decoder_params.EmbedParams: {"step", "table"},
    decoder_params.IndexParams: {"step"},
    decoder_params.MixerParams: {"gains", "down", "up"},
    decoder_params.NgramParams: {"step"},
    decoder_params.SparseParams: {"step"},
    decoder_params.NormParams: {"gathered", "weight", "factor"},
    decoder_params.RouteParams: {"step", "choice_bias", "scales"},
    decoder_params.SamplerParams: {"step"},
    decoder_params.ShiftParams: {"step"},
}
NESTED = decoder_params.AttentionParams, decoder_params.Norm, decoder_params.RouterParams


def indices(code, pattern):
    matches = re.compile(rf"(@\S+ )?{pattern}").match
    return [at for at, instruction in enumerate(code) if matches(instruction)]


def pointers(kind, start, name=None):
    """Yields the offset of each pointer in a ctypes type that lies at `start`, and the name of the field that has it.

    The fields of a struct in NESTED count as those of the struct around it.
    """
    if kind is ctypes.c_uint64:
        yield start, name
    elif issubclass(kind, ctypes.Array):
        for at in range(kind._length_):
            yield from pointers(kind._type_, start + at * ctypes.sizeof(kind._type_), name)
    elif issubclass(kind, ctypes.Structure):
        for own, field in kind._fields_:
            yield from pointers(field, start + getattr(kind, own).offset, own if not name or kind in NESTED else name)


def fields_read(target, struct, code, early):
    """Returns the names of the fields of `struct` whose pointers the `early` instructions load through."""
    start = 0x380 if target in BLACKWELL else 0x210  # of the parameters, in constant bank 0
    used = paths.constants_in_addresses(code, early, early.intersection(indices(code, GLOBAL_READ)))
    return {name for offset, name in pointers(struct, start) if name and offset in used}


def faults(target, cubin, symbol, code):
    """Returns what some path through the kernel does before it has waited, and should not."""
    stops = {at for at, instruction in enumerate(code) if instruction == WAIT}
    if not stops:
        return {"never waits"}
    if cubin == "attention":
        # Only the warps that prepare a head wait, and the others meet them at the second barrier.
        first_barrier = indices(code, r"BAR\.SYNC")[0]
        stops |= set(indices(code, r"BAR\.SYNC")) - {first_barrier}
    early = paths.reached_before(code, stops)
    writes, exits = (early.intersection(indices(code, pattern)) for pattern in (GLOBAL_WRITE, "EXIT"))
    struct = parameters(cubin, symbol)[0]
    reads = fields_read(target, struct, code, early) - EARLY_READS.get(struct, set())

    if cubin == "attention" and len(exits) == 1:
        exits = set()  # Thread blocks with no work give up their SM at once, but for the first of the grid.
    if cubin == "persistent":
        # The producer warp, which is the last to elect a thread, never waits. It writes only its SM's fetch lock.
        producer = max(early.intersection(indices(code, "ELECT")))
        consumers = paths.reached_before(code, stops | {producer})
        locks = set(indices(code, r"(ATOMG\.E\.CAS|STG\.E\.STRONG\.GPU)")) - consumers
        writes, exits = writes - locks, exits & consumers
    if cubin == "grouped":
        # It fetches weights and their global scales by the ids that it finds, and reads those again after the wait.
        reads -= {"experts", "w_scale"}
    if symbol.endswith("_weighted"):
        reads -= {"experts"}  # It prefetches by the ids that it finds, which is only a hint.
    if symbol.startswith("dense_beside"):
        return set()  # It needs nothing from the kernel before, and one of its thread blocks waits at the end.
    if symbol == "fill":
        writes = set()  # It is meant to run beside the kernel before, which does not use its target.
    found = {"writes": writes, "exits": exits}
    return {name for name, each in found.items() if each} | {f"reads {name}" for name in reads}


@pytest.mark.parametrize(("target", "cubin"), [each for each in ALL_CUBINS if Chip(each[0], 1, 0, 0).has_tma])
def test_every_kernel_waits_before_it_reads_results_writes_or_exits(target, cubin):
    found = {symbol: faults(target, cubin, symbol, code) for symbol, code in sass(target, cubin).items()}
    assert found
    assert {symbol: each for symbol, each in found.items() if each} == {}


ACTIVATE_AND_MUL = """  griddepcontrol_wait();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.count) p.out[i] = activated_gate(p.activation, p.gate[i]) * p.up[i];
"""
INDEX = "const int i = blockIdx.x * blockDim.x + threadIdx.x;"


@pytest.mark.parametrize("target", ["sm_90a", "sm_120f"])
@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("p.out[i] = p.up[i];", "never waits"),
        ("if (i >= p.count) return; griddepcontrol_wait(); p.out[i] = p.up[i];", "exits"),
        ("p.out[i] = 0; griddepcontrol_wait();", "writes"),
        ("const float up = __ldcv(p.up + i); griddepcontrol_wait(); p.out[i] = up * p.gate[i];", "reads up"),
    ],
    ids=["no wait", "exit", "write", "read"],
)
def test_each_kind_of_fault_would_be_caught(has_nvcc, tmp_path, target, body, fault):
    if target in BLACKWELL and toolchain.missing_packages():
        pytest.skip("needs a sound nvcc")
    write_sources(read_sources((ACTIVATE_AND_MUL, INDEX + body)), tmp_path)
    toolchain.run_nvcc(tmp_path / "decoder/tokens.cu", tmp_path / "tokens.cubin", target, tmp_path)
    code = disassemble(tmp_path / "tokens.cubin")["activate_and_mul"]
    assert faults(target, "tokens", "activate_and_mul", code) == {fault}
