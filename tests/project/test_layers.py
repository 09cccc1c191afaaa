"""Imports go one way."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest

import nvfp4.llm
from nvfp4.llm import _workbench

from tests.helpers import ROOT

# Each may import those before it.
LAYERS = (
    "_core _driver _plan _cpu _runtime _arrays _ops _checkpoint _tensor gpumode llm _server torch __init__ _tools "
    "__main__"
)
ALLOWED = {name: set(LAYERS.split()[:at]) for at, name in enumerate(LAYERS.split())} | {
    "_plan": {"_core"},
    "_cpu": {"_core"},
}
KERNEL_LAYERS = ["wrappers", "core", "products", "decoder", "utilities"]
ONLY_IMPORTER = {"cuda": "_driver", "torch": "torch", "transformers": "torch", "jax": None, "cupy": None}


def imports(path):
    """In full, wherever in the file they are. `from a import b` counts as `a.b`."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(layer, name):
    top, second, *_ = *name.split("."), "__init__"
    if top == "nvfp4":
        return second != layer and second not in ALLOWED[layer]
    return ONLY_IMPORTER.get(top, layer) != layer


def test_each_layer_imports_only_those_below_it():
    found = {
        (path.relative_to(ROOT / "nvfp4").with_suffix("").parts, name)
        for path in (ROOT / "nvfp4").rglob("*.py")
        for name in imports(path)
    }
    assert {parts[0] for parts, _ in found} == ALLOWED.keys()
    assert [(parts, name) for parts, name in found if forbidden(parts[0], name)] == []


@pytest.mark.parametrize(
    ("layer", "name"),
    [("_arrays", "nvfp4._ops.gemv"), ("_plan", "nvfp4._driver"), ("_ops", "cuda.bindings"), ("_ops", "nvfp4")],
)
def test_an_import_against_the_layers_is_forbidden(layer, name):
    assert forbidden(layer, name)


def test_no_files_import_each_other_in_a_circle():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "nvfp4").rglob("*.py")
    }
    needs = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(path)} & files.keys() - {module}
        for module, path in files.items()
    }
    assert "nvfp4._arrays.copying" in needs["nvfp4._arrays.device_array"]
    graphlib.TopologicalSorter(needs).prepare()  # which raises for a circle


def test_the_server_uses_only_the_public_face_of_the_decoder():
    paths = (ROOT / "nvfp4" / "_server").rglob("*.py")
    names = {name for path in paths for name in imports(path) if "nvfp4.llm" in name}
    assert "nvfp4.llm.Model" in names
    assert names <= {f"nvfp4.llm.{each}" for each in nvfp4.llm.__all__}


def test_the_tools_import_only_the_public_face_of_the_decoder_and_its_workbench():
    paths = (ROOT / "nvfp4" / "_tools").rglob("*.py")
    names = {name for path in paths for name in imports(path) if "nvfp4.llm" in name}
    public = {f"nvfp4.llm.{each}" for each in nvfp4.llm.__all__}
    assert names - public == {f"nvfp4.llm._workbench.{each}" for each in _workbench.__all__}


def test_the_tools_touch_no_private_attribute_of_the_decoder():
    """The two that they may touch belong to a checkpoint's `Layers` and to a tensor."""
    private = {
        node.attr
        for path in (ROOT / "nvfp4" / "_tools").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match(r"_(?!_)", node.attr)
        and ast.unparse(node.value) not in ("self", "super()")
    }
    assert private == {"_summaries", "_packed"}


def test_the_only_private_module_outside_a_folder_is_the_one_that_pickles_name():
    assert {path.name for path in (ROOT / "nvfp4").glob("_*.py")} == {"__init__.py", "__main__.py", "_tensor.py"}


def test_kernel_sources_include_only_those_below_them():
    pairs = {
        (path.relative_to(ROOT / "ptx").parts[0], included)
        for path in (ROOT / "ptx").rglob("*.cu*")
        for included in re.findall(r'#include "([^/"]+)', path.read_text())
    }
    assert {own for own, _ in pairs} == set(KERNEL_LAYERS)
    assert [pair for pair in pairs if KERNEL_LAYERS.index(pair[1]) > KERNEL_LAYERS.index(pair[0])] == []


def test_no_test_file_is_imported():
    names = [name for path in (ROOT / "tests").rglob("*.py") for name in imports(path)]
    assert any(name.startswith("tests.helpers") for name in names)
    assert [name for name in names if re.search(r"(^|\.)(test_|conftest)", name)] == []
