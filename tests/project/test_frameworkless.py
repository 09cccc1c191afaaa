"""The main job on real input, in a process that has imported no framework."""

import subprocess
import sys

from tests.helpers.programs import run_program

PROGRAM = """
import sys

import numpy as np

import nvfp4

folder, device = sys.argv[1:]
expected = np.load(f"{folder}/expected.npz")
layers = nvfp4.load(folder)
for name, layer in layers.items():
    w = nvfp4.Tensor(layer.weight.codes, layer.weight.scales, layer.weight.global_scale).to(device)
    bounds = 2**-16 * np.abs(expected[f"{name}.x_a4"]) @ np.abs(expected[f"{name}.dequant"]).T
    for x, wanted, bound in zip(expected[f"{name}.x"], expected[f"{name}.y_a4"], bounds, strict=True):
        y = np.full(len(wanted), np.nan, np.float32)
        nvfp4.gemv(w, nvfp4.quantize(x, global_scale=layer.input_scale), out=y)
        assert (np.abs(y - wanted) <= bound).all(), name
print(len(layers), sorted({"torch", "jax", "cupy"} & sys.modules.keys()))
"""


def test_modelopt_layers_give_the_producers_w4a4_results(fixtures, device):
    command = [sys.executable, "-c", PROGRAM, fixtures / "modelopt", device]
    assert subprocess.check_output(command, text=True) == "7 []\n"


def test_importing_the_package_imports_neither_a_framework_nor_safetensors():
    program = "import sys, nvfp4; print(sorted({'torch', 'jax', 'cupy', 'safetensors'} & sys.modules.keys()))"
    assert run_program(program) == "[]\n"


def test_the_torch_layer_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import nvfp4.torch"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("nvfp4.torch needs a further package: pip install torch\n")
