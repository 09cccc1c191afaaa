"""Reads from a cubin, which is an ELF file, what the driver holds a launch to."""

import functools
import re
import struct
from pathlib import Path
from typing import NamedTuple

# The attributes of .nv.info sections, which cuobjdump prints as EIATTR_*.
_MAX_THREADS, _PARAMETER, _LARGE_PARAMETER, _REGISTERS = 0x05, 0x17, 0x45, 0x2F
_HAS_LENGTH = 4  # the format of an attribute whose value follows it
_RESERVED_SHARED_BYTES = 1024


class Kernel(NamedTuple):
    name: str
    registers: int
    most_threads: int
    static_shared_bytes: int
    parameter_sizes: list[int]
    code_bytes: int


class Cubin(NamedTuple):
    target: str
    kernels: dict[str, Kernel]

    def runs_on(self, capability):
        """sm_90a runs on that capability alone, and sm_80 or sm_120f on later minors too, but not on Tegra's."""
        number = divmod(int(self.target.removeprefix("sm_").rstrip("af")), 10)
        if self.target.endswith("a") or capability == (8, 7):
            return capability == number
        return capability[0] == number[0] and capability >= number


@functools.cache
def read_cubin(path):
    data = Path(path).read_bytes()
    sections = _sections(data)
    target = re.search(rb"-arch (sm_\w+)", sections[".note.nv.tkinfo"][0])[1].decode()
    symbols = [_text_at(sections[".strtab"][0], at) for (at,) in struct.iter_unpack("<I20x", sections[".symtab"][0])]
    counts = (struct.unpack("<II", value) for kind, value in _attributes(sections[".nv.info"][0]) if kind == _REGISTERS)
    kernels = {}
    for symbol, registers in counts:
        name, most_threads, sizes = symbols[symbol], 1024, {}
        for kind, value in _attributes(sections[f".nv.info.{name}"][0]):
            if kind == _MAX_THREADS:
                x, y, z = struct.unpack("<III", value)
                most_threads = x * y * z
            elif kind in (_PARAMETER, _LARGE_PARAMETER):
                ordinal, word = struct.unpack("<4xH2xI", value)
                sizes[ordinal] = word >> 18 if kind == _PARAMETER else word & 0xFFFF
        _, shared = sections.get(f".nv.shared.{name}", (b"", 0))
        if not target.startswith("sm_8"):  # From Hopper on, the section includes the driver's own part.
            shared = max(shared - _RESERVED_SHARED_BYTES, 0)
        in_order = [sizes[ordinal] for ordinal in sorted(sizes)]
        kernels[name] = Kernel(name, registers, most_threads, shared, in_order, sections[f".text.{name}"][1])
    return Cubin(target, kernels)


def _sections(data):
    """Maps each name to the section's bytes and its size. One of shared memory has a size, and no bytes of its own."""
    table, entry_bytes, count, of_names = struct.unpack_from("<40xQ10xHHH", data)
    headers = [struct.unpack_from("<I20xQQ", data, table + at * entry_bytes) for at in range(count)]
    names = headers[of_names][1]
    return {_text_at(data, names + name): (data[start : start + size], size) for name, start, size in headers}


def _text_at(data, start):
    return data[start : data.index(b"\0", start)].decode()


def _attributes(section):
    at = 0
    while at < len(section):
        format, kind, length = struct.unpack_from("<BBH", section, at)
        length = length if format == _HAS_LENGTH else 0
        yield kind, section[at + 4 : at + 4 + length]
        at += 4 + length
