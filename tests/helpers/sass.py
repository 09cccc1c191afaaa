"""Reads the machine code of the cubins. Each is disassembled once in a test run."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cubin_build import toolchain
from nvfp4._core.chips import Chip
from nvfp4._runtime.cubins import CUBINS

from tests.helpers.once import made_once

ALL_CUBINS = [(target, source.stem) for target in toolchain.TARGETS for source in toolchain.sources(target)]
BLACKWELL = [target for target in toolchain.TARGETS if Chip(target, 1, 0, 0).is_blackwell]


def cubin_path(target, name):
    path = CUBINS / target / f"{name}.cubin"
    if target in BLACKWELL and not path.exists() and toolchain.missing_packages():
        pytest.skip("left out of the build, for want of a sound nvcc")
    return path


@functools.cache
def _tools():
    return [toolchain.packaged_tool(tool) or shutil.which(tool) for tool in ("cuobjdump", "nvdisasm")]


@functools.cache
def cuobjdump(option, cubin):
    tools = _tools()
    if not all(tools):
        pytest.skip("needs cuobjdump and nvdisasm")
    environment = {**os.environ, "PATH": str(Path(tools[1]).parent)}

    def dump(path):
        path.write_bytes(subprocess.check_output([tools[0], option, cubin], env=environment))

    return made_once(hashlib.sha256(cubin.read_bytes()).hexdigest() + option, dump).read_text()


@functools.cache
def disassemble(cubin):
    """Each kernel's instructions. The one at address a has index a / 16."""
    _, *parts = re.split(r"Function : (\w+)", cuobjdump("-sass", cubin))
    return {
        symbol: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text)
        for symbol, text in zip(parts[::2], parts[1::2], strict=True)
    }


def sass(target, name):
    return disassemble(cubin_path(target, name))


def scoreboards(target, name, symbol):
    """For each instruction: the scoreboard that its result is counted on, and the set of those that it waits for."""
    text = cuobjdump("-sass", cubin_path(target, name)).split(f"Function : {symbol}\n")[1].split("Function :")[0]
    upper_words = [int(word, 16) for word in re.findall(r"/\* (0x[0-9a-f]{16}) \*/", text)[1::2]]
    return [(word >> 46 & 7, {at for at in range(6) if word >> 52 + at & 1}) for word in upper_words]


def resources(target, name):
    usage = re.findall(r"Function (\w+):\n(.*)", cuobjdump("-res-usage", cubin_path(target, name)))
    assert {symbol for symbol, _ in usage} == sass(target, name).keys() != set()
    return {symbol: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)} for symbol, line in usage}


def count(instructions, pattern):
    return len(list(filter(re.compile(pattern).search, instructions)))


def order_of(steps, code):
    """A letter for each instruction that matches one of `steps`."""
    searches = [(re.compile(mark).search, step) for mark, step in steps.items()]
    return "".join(step for instruction in code for search, step in searches if search(instruction))


def loops(code):
    branches = [(at, re.search(r"BRA\b.*0x([0-9a-f]+)", instruction)) for at, instruction in enumerate(code)]
    return [code[int(branch[1], 16) // 16 : at + 1] for at, branch in branches if branch]
