"""Runs another chip's code, and its plans, on Hopper.

The chip's own PTX is assembled for sm_90a, with each Blackwell-only instruction replaced by plain
ones that do what the PTX manual says it does. This tests the source and the plans. It does not test
that chip's assembler, the chip, or speed.

    pytest -m gpu --rehearse sm_100a
"""

import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from cubin_build import toolchain
from nvfp4._runtime import caches, cubins
from nvfp4.llm._gpu import memory as _memory

from tests.helpers import problems
from tests.helpers.sources import read_sources, write_sources

# Each target's compute capability, and the chip that stands for it.
CHIPS = {
    "sm_100a": ((10, 0), problems.CHIPS["B200"]),
    "sm_120f": ((12, 0), problems.CHIPS["RTX 5090"]),
    "sm_80": ((8, 0), problems.CHIPS["A100"]),
}

# Edits of the Blackwell wrappers, each of which must make a rehearsal fail, and the cubins that they reach.
SWAPS = {
    "decode": ("{byte0, byte1, byte2, byte3}, %4", "{byte1, byte0, byte2, byte3}, %4"),
    "load": ("{%0, %1, %2, %3, %4, %5, %6, %7}, [%8]", "{%4, %5, %6, %7, %0, %1, %2, %3}, [%8]"),
    "encode": ("byte, %2, %1", "byte, %1, %2"),
}
SWAPPED_CUBINS = ["direct", "convert"]


def _widen(match):
    """cvt.rn.f16x2.e2m1x2 d, a: the upper four bits of a go to the upper half of d, the lower to the lower."""
    d, a = match.groups()
    halves = "".join(
        f"""
        bfe.u32 exponent, bits, {4 * half + 1}, 2;
        bfe.u32 mantissa, bits, {4 * half}, 1;
        setp.eq.u32 subnormal, exponent, 0;
        @!subnormal add.u32 mantissa, mantissa, 2;
        max.u32 exponent, exponent, 1;
        shl.b32 mantissa, mantissa, exponent;
        cvt.rn.f32.u32 value{half}, mantissa;
        mul.f32 value{half}, value{half}, 0.25;
        bfe.u32 sign, bits, {4 * half + 3}, 1;
        bfi.b32 value{half}, sign, value{half}, 31, 1;"""
        for half in (0, 1)
    )
    return f"""{{
        .reg .b32 bits, exponent, mantissa, sign, value0, value1;
        .reg .pred subnormal;
        cvt.u32.u8 bits, {a}; {halves}
        cvt.rn.f16x2.f32 {d}, value1, value0;
    }}"""


def _narrow(match):
    """cvt.rn.satfinite.e2m1x2.f32 d, a, b: a goes to the upper four bits. Too large a value, or NaN, becomes 6."""
    d, a, b = match.groups()
    # Codes are evenly spaced within [0, 2), [2, 4) and [4, 6], and rounding to even does the rest.
    nibbles = "".join(
        f"""
        abs.f32 size, {source};
        min.f32 size, size, 6.0;
        mul.f32 position, size, 2.0;
        setp.ge.f32 above, size, 2.0;
        @above sub.f32 position, size, 2.0;
        selp.u32 base, 4, 0, above;
        setp.ge.f32 above, size, 4.0;
        @above fma.rn.f32 position, size, 0.5, -2.0;
        @above mov.u32 base, 6;
        cvt.rni.u32.f32 {code}, position;
        add.u32 {code}, {code}, base;
        mov.b32 sign, {source};
        shr.u32 sign, sign, 31;
        bfi.b32 {code}, sign, {code}, 3, 1;"""
        for source, code in ((a, "upper"), (b, "lower"))
    )
    return f"""{{
        .reg .b32 size, position, base, sign, upper, lower;
        .reg .pred above; {nibbles}
        bfi.b32 lower, upper, lower, 4, 4;
        cvt.u8.u32 {d}, lower;
    }}"""


def _split_load(match):
    """A 256-bit load is two of 128 bits, but faults unless it is aligned to 32 bytes."""
    registers, address = match[1].split(","), match[2]
    return f"""{{
        .reg .b64 excess;
        .reg .pred misaligned;
        and.b64 excess, {address}, 31;
        setp.ne.u64 misaligned, excess, 0;
        @misaligned trap;
        ld.global.v4.b32 {{{",".join(registers[:4])}}}, [{address}];
        ld.global.v4.b32 {{{",".join(registers[4:])}}}, [{address}+16];
    }}"""


def for_hopper(ptx):
    for pattern, replacement in (
        (r"\.target sm_\w+", ".target sm_90a"),
        (r"cvt\.rn\.f16x2\.e2m1x2 (\S+), (\S+);", _widen),
        (r"cvt\.rn\.satfinite\.e2m1x2\.f32 (\S+), (\S+), (\S+);", _narrow),
        (r"ld\.global\S*\.v8\.b32 \{(.*?)\}, \[(\S+)\];", _split_load),
    ):
        ptx = re.sub(pattern, replacement, ptx)
    return ptx


def newest_build(folder, version, target, names):
    """Each compiler has its own folder. A complete one from a newer compiler than ours was copied here to be used."""
    complete = [
        tuple(map(int, path.name.split(".")))
        for path in folder.glob("*.*.*")
        if all((path / target / f"{name}.cubin").exists() for name in names)
    ]
    return folder / toolchain.dotted(max([version, *complete]))


def build(target, edit=("", ""), names=None):
    """Returns a folder like nvfp4/_cubins. `edit` replaces some text in a copy of the sources."""
    texts = read_sources(edit)
    digest = hashlib.sha256(repr((texts, toolchain.FLAGS, Path(__file__).read_text())).encode()).hexdigest()
    names = names or [source.stem for source in toolchain.sources(target)]
    nvcc = toolchain.find_nvcc()
    root = newest_build(toolchain.ROOT / "build" / "rehearsal" / digest[:16], nvcc.version, target, names)

    def assemble(name):
        cubin = root / target / f"{name}.cubin"
        if cubin.exists():
            return
        scratch = root / f"{target}-{name}-{os.getpid()}"
        write_sources(texts, scratch)
        ptx = scratch / "kernel.ptx"
        toolchain.run_nvcc(next(scratch.rglob(f"{name}.cu")), ptx, target, scratch)
        ptx.write_text(for_hopper(ptx.read_text()))
        subprocess.run([nvcc.path, "--cubin", "-arch=sm_90a", ptx, "-o", scratch / cubin.name], check=True)
        cubin.parent.mkdir(exist_ok=True)
        (scratch / cubin.name).replace(cubin)
        shutil.rmtree(scratch)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(assemble, names))
    return root


def pose_as(monkeypatch, gpu, target, folder, **changes):
    """Makes the package take `gpu` for another chip, until `monkeypatch` is undone and the caches are reset."""
    capability, chip = CHIPS[target]
    chip = replace(chip, **changes)
    # A cooperative launch cannot have more thread blocks than there really are SMs.
    sms = min(gpu.sm_count, chip.sm_count)
    monkeypatch.setattr(_memory, "chip_of", lambda device: replace(cubins.chip_of(device), sm_count=sms))
    monkeypatch.setattr(gpu, "capability", capability)
    for name in "sm_count", "shared_bytes", "memory_speed":
        monkeypatch.setattr(gpu, name, getattr(chip, name))
    monkeypatch.setattr(cubins, "CUBINS", folder)
    caches.reset()


if __name__ == "__main__":
    for chip in CHIPS:
        print(build(chip) / chip)
    for swap in SWAPS.values():
        print(build("sm_100a", swap, SWAPPED_CUBINS))
