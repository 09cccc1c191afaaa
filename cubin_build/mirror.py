"""Writes the Python side of what kernels and Python share: the constants, enums and structs of a few headers.

It reads only the plain forms that those headers use. A test has the compiler confirm every size and offset.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from .toolchain import PTX, ROOT

# This maps each generated module to its headers, and to the line that imports the previous module's structs.
MODULES = {
    "nvfp4/_runtime/params.py": (("wrappers/types.cuh", "core/params.cuh"), ""),
    "nvfp4/llm/_gpu/params.py": (("decoder/params.cuh",), "from ..._runtime.params import Matrix, Strided"),
    "nvfp4/llm/_gpu/resident_params.py": (
        ("decoder/resident/table.cuh",),
        "from .params import AttentionParams, DeltaNetParams, RouterParams",
    ),
}
_SCALARS = {"int": "c_int32", "u32": "c_uint32", "i64": "c_int64", "u64": "c_uint64", "float": "c_float"}
_ENUMS = "Type", "Activation", "Coding", "Kind", "Work"
_DECLARATION = re.compile(
    r"^constexpr int (?P<constants>.*?);"
    r"|^enum class (?P<enum>\w+) : int \{(?P<values>.*?)\};"
    r"|^(?P<kind>struct|union) (?P<name>\w+) \{(?P<body>.*?)^\};",
    re.MULTILINE | re.DOTALL,
)


def _fields(body: str) -> Iterator[str]:
    """Yields a ctypes field for each data member of a struct. Data members must come before any functions."""
    for member in body.partition("DEVICE")[0].split(";")[:-1]:
        base, declarators = re.split(r"(?=[ *])", re.sub(r"\bconst\b", "", member).strip(), maxsplit=1)
        for stars, name, length in re.findall(r"([* ]*)(\w+)(?:\[(\w+)\])?", declarators):
            kind = "c_uint64" if "*" in stars else "c_int32" if base in _ENUMS else _SCALARS.get(base, base)
            element = f"ctypes.{kind}" if kind.startswith("c_") else kind
            field_type = f"{element} * {length}" if length else element
            yield f'("{name}", {field_type}),'


def _translated(header: Path) -> Iterator[str]:
    for found in _DECLARATION.finditer(re.sub(r"//.*", "", header.read_text())):
        if found["constants"]:
            yield from (" ".join(each.split()).replace("/", "//") for each in found["constants"].split(","))
        elif found["enum"]:
            numbers = ", ".join(f'"{name}": {at}' for at, name in enumerate(re.findall(r"\w+", found["values"])))
            yield f"{found['enum'].upper()}_NUMBERS = {{{numbers}}}"
        else:
            base = "Structure" if found["kind"] == "struct" else "Union"
            first, *rest = _fields(found["body"])
            fields = "".join(f"\n        {field}" for field in (first, *rest)) + "\n    " if rest else first
            # Empty __slots__ makes it an error to set a field that does not exist.
            yield f"\n\nclass {found['name']}(ctypes.{base}):\n    __slots__ = ()\n    _fields_ = ({fields})\n\n"


def text_of(module: str) -> str:
    headers, imports = MODULES[module]
    names = " and ".join(f"ptx/{header}" for header in headers)
    lines = [f'"""Made by `make mirrors` from {names}, where the comments are."""\n', "import ctypes\n", f"{imports}\n"]
    lines += [line for header in headers for line in _translated(PTX / header)]
    text = re.sub(r"\n{3,}", "\n\n\n", "\n".join(lines))
    return text.replace("ctypes\n\n\n", "ctypes\n\n").rstrip() + "\n"


def write_all() -> None:
    for module in MODULES:
        (ROOT / module).write_text(text_of(module))
