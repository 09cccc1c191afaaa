"""The stand-in's checks can fail: each call here breaks one rule."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4
from cubin_build import toolchain
from nvfp4 import _driver
from nvfp4._runtime import params
from nvfp4._runtime.cubins import CUBINS, chip_of
from nvfp4._runtime.launches import in_turn, side_by_side
from nvfp4.llm._gpu.params import FillParams
from nvfp4.llm._gpu.resident_params import MOST_SHAPES, ResidentParams

from tests.helpers import ROOT
from tests.helpers.stand_in import CHIPS, Violation, standing_in
from tests.helpers.stand_in.cubins import read_cubin

KIB = 1024
RESIDENT = {
    "cubin": "resident",
    "symbol": "resident_1_128",
    "arguments": [ResidentParams(), ctypes.create_string_buffer(2 * MOST_SHAPES * 128)],
    "threads": (640, 1),
    "cooperative": True,
}


def launch(way, *, cubin="tokens", symbol="fill", target=None, arguments=None, opt_in=0, **options):
    """By default a right one. In a graph, it is the second node."""
    gpu = _driver.get_device(0)
    kernel = _driver.load_kernel(gpu, CUBINS / (target or chip_of(gpu).target) / f"{cubin}.cubin", symbol, opt_in)
    options = {"grid": (4, 1, 1), "threads": (512, 1)} | options
    prepared = _driver.Launch(gpu, kernel, arguments=arguments or [FillParams()], **options)
    if way == "stream":
        return prepared.enqueue(_driver.LEGACY_STREAM)
    return _driver.KernelGraph(gpu, lambda graph: [prepared.enqueue(graph) for _ in range(2)])


def assert_breaks(chip, rule, function):
    """The error reaches the caller, and fails the block even though it is caught."""
    with pytest.raises(AssertionError, match=rule), standing_in(chip), pytest.raises((Violation, nvfp4.CudaError)):
        function()


@pytest.mark.parametrize("way", ["stream", "graph"])
@pytest.mark.parametrize(
    ("chip", "right", "wrong", "rule"),
    [
        ("H100", {}, {"symbol": "fil"}, "has no fil"),
        ("RTX 4090", {"target": "sm_80"}, {"target": "sm_90a"}, "sm_90a does not run on"),
        ("Jetson Orin", {}, {"target": "sm_80"}, "sm_80 does not run on"),
        ("H100", {}, {"arguments": [params.Copy()]}, r"takes parameters of \[16\]"),
        ("H100", {}, {"arguments": [FillParams()] * 2}, r"takes parameters of \[16\]"),
        ("H100", {}, {"grid": (0, 1, 1)}, "has a grid of"),
        ("H100", {"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}, "has a grid of"),
        ("H100", RESIDENT, {"threads": (672, 1)}, "beyond its launch bounds"),
        ("H100", {"opt_in": 60 * KIB, "shared_bytes": 60 * KIB}, {"opt_in": 59 * KIB}, "may have 60416"),
        ("RTX 3090", {"opt_in": 99 * KIB}, {"opt_in": 99 * KIB + 1}, "opts in to"),
        ("H100", RESIDENT | {"opt_in": 222 * KIB}, {"opt_in": 227 * KIB}, "opts in to"),
        ("H100", RESIDENT | {"grid": (132, 1, 1)}, {"grid": (133, 1, 1)}, "133 thread blocks to run at once"),
        ("H100", {"cluster": 2, "overlap": True}, {"cluster": 3}, "has clusters of"),
        ("H100", {"cluster": 8, "grid": (16, 1, 1)}, {"cluster": 16}, "has clusters of"),
        ("A100", {}, {"cluster": 2}, "which this chip lacks"),
        ("A100", {}, {"overlap": True}, "which this chip cannot"),
    ],
)
def test_a_bad_launch(chip, right, wrong, rule, way):
    with standing_in(chip):
        launch(way, **right)
    assert_breaks(chip, rule, lambda: launch(way, **right | wrong))


def test_too_many_threads_for_their_registers(monkeypatch):
    """The compiler keeps every kernel with launch bounds from this, so one is made to lose its bounds."""
    kernels = read_cubin(str(CUBINS / "sm_90a" / "resident.cubin")).kernels
    monkeypatch.setitem(kernels, "resident_1_128", kernels["resident_1_128"]._replace(most_threads=1024))
    assert_breaks("H100", "too few registers", lambda: launch("stream", **RESIDENT | {"threads": (1024, 1)}))


def new_memory(nbytes=4096):
    return _driver.Allocation(_driver.get_device(0), nbytes)


def test_a_pointer_outside_live_memory():
    def past_the_end():
        memory = new_memory()
        launch("stream", arguments=[FillParams(memory.pointer + 4096)])

    def freed_under_a_graph():
        memory, queue = new_memory(), _driver.WorkQueue(gpu := _driver.get_device(0), 1)
        graph = launch("graph", arguments=[FillParams(memory.pointer)])
        with gpu.current():
            queue.replay(graph)
            del memory
            queue.replay(graph)

    assert_breaks("H100", "past the end", past_the_end)
    assert_breaks("H100", "has been freed", lambda: launch("graph", arguments=[FillParams(new_memory().pointer)]))
    assert_breaks("H100", "a graph uses memory that has been freed", freed_under_a_graph)
    assert_breaks("H100", "has been freed", lambda: nvfp4.to_device(np.uint64([0, new_memory().pointer])))


def test_a_bad_copy(tmp_path):
    def copy(source):
        gpu, memory = _driver.get_device(0), new_memory()
        _driver.enqueue_upload(gpu, memory.pointer, source.ctypes.data, source.nbytes, _driver.LEGACY_STREAM, source)

    assert_breaks("H100", "past the end", lambda: copy(np.zeros(4097, np.uint8)))
    assert_breaks("H100", "mapped file", lambda: copy(np.memmap(tmp_path / "file", mode="w+", shape=16)))


@pytest.mark.parametrize(
    ("chip", "wrong", "rule"),
    [
        ("RTX 4090", {}, "no tensor maps"),
        ("H100", {"offset": 8, "shape": (128, 16)}, "not aligned"),
        ("H100", {"strides": (120,)}, "has strides"),
        ("H100", {"box": (24, 16)}, "has a box"),
        ("H100", {"box": (128, 257)}, "has a box"),
        ("H100", {"shape": (128, 33)}, "past the end"),
    ],
)
def test_a_bad_tensor_map(chip, wrong, rule):
    def encode(offset=0, shape=(128, 32), strides=(128,), box=(128, 16)):
        memory = new_memory()
        _driver.encode_tensor_map(_driver.get_device(0), memory.pointer + offset, shape, strides, box, False)

    with standing_in("H100"):
        encode()
    assert_breaks(chip, rule, lambda: encode(**wrong))


def test_a_branch_that_no_launch_waits_for():
    def build(launches_after):
        gpu = _driver.get_device(0)
        kernel = _driver.load_kernel(gpu, CUBINS / "sm_90a" / "tokens.cubin", "fill", 0)
        add = _driver.Launch(gpu, kernel, (4, 1, 1), (512, 1), [FillParams()]).enqueue
        _driver.KernelGraph(gpu, in_turn([add, side_by_side(add, add), *[add] * launches_after]))

    with standing_in("H100"):
        build(launches_after=1)
    assert_breaks("H100", "do not lead from its first to its last", lambda: build(launches_after=0))


def test_a_call_with_no_context_or_that_the_stand_in_lacks():
    assert_breaks("H100", "no context", lambda: driver.cuMemAlloc(1))
    assert_breaks("H100", "has no cuMemAllocManaged", lambda: driver.cuMemAllocManaged(1, 1))


@pytest.mark.parametrize(("target", "name"), [("sm_80", "tokens"), ("sm_90a", "resident"), ("sm_90a", "sample")])
def test_cubins_are_read_as_cuobjdump_reads_them(target, name):
    if not (tool := toolchain.packaged_tool("cuobjdump")):
        pytest.skip("needs cuobjdump")
    path, reserved = CUBINS / target / f"{name}.cubin", 0 if target == "sm_80" else KIB
    usage = subprocess.run([tool, "-res-usage", path], check=True, capture_output=True, text=True).stdout
    found = re.findall(r"Function (\w+):\s+REG:(\d+) .*SHARED:(\d+)", usage)
    wanted = {symbol: (int(registers), max(int(shared) - reserved, 0)) for symbol, registers, shared in found}
    kernels = read_cubin(str(path)).kernels
    assert {symbol: (each.registers, each.static_shared_bytes) for symbol, each in kernels.items()} == wanted != {}


def test_every_capability_in_the_manual_has_a_stand_in():
    cells = re.findall(r"^\|[^|]+\| ([\d., ]+) \| `sm_", (ROOT / "docs" / "chips.md").read_text(), re.M)
    assert set(", ".join(cells).split(", ")) == {"{}.{}".format(*chip.capability) for chip in CHIPS.values()}
