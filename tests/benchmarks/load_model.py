"""Measures the time and the GPU memory that `nvfp4.llm.Model` takes to load a checkpoint from the page cache.

    python -m tests.benchmarks.load_model [NAME]

It writes a checkpoint of random weights into a temporary folder, and loads it in a new process.
"""

import sys
import tempfile

import nvfp4
from nvfp4._tools.random_models.configs import CONFIGS, model_name
from nvfp4._tools.random_models.model import RandomCheckpoint
from nvfp4.llm._workbench import generated_program

from tests.helpers.programs import run_program

LOAD = """
import time
start = time.perf_counter()
from nvfp4 import _driver
from nvfp4.llm import Model
gpu = _driver.get_device(0)
free, ready = _driver.free_bytes(gpu), time.perf_counter()
model = Model({folder!r}, context=32768)
loaded = time.perf_counter()
next(model.generate(range(600)))
answered, used = time.perf_counter(), free - _driver.free_bytes(gpu)
print(f"{{gpu.name}}: imports and the driver {{ready - start:.2f}} s, loading {{loaded - ready:.2f}} s, "
      f"the first prompt {{answered - loaded:.2f}} s; {{used / 1e9:.3f}} GB, "
      f"{{used / {needed}:.3f}} of the weights", flush=True)
answer = model.generate(range(32700))
next(answer)
print(f"with a full context of 32,768: {{(free - _driver.free_bytes(gpu)) / 1e9:.3f}} GB")
"""


def stored_name(name):
    """Returns a tensor's name in a file, given the decoder's name for it, which leaves out any ".weight" at the end."""
    is_parameter = name.endswith(
        ("bias", "A_log", ".D", "scale", "layer_scalar", "experts.gate_up_proj", "experts.down_proj")
    )
    return name if is_parameter else f"{name}.weight"


def write(name, folder):
    """Writes the model as ModelOpt does, with a scale for each layer's input. Returns the bytes of its weights."""
    config, tensors = CONFIGS[model_name(name)], {}
    checkpoint = RandomCheckpoint(config)
    generated_program(config, checkpoint, wants_mtp=True)
    for key, w in checkpoint.taken.items():
        if w.is_packed:
            tensors[key] = nvfp4.Linear(w.read(), input_scale=0.5)
        else:
            tensors[stored_name(key)] = w.read()
    nvfp4.save(folder, tensors, config=config)
    return sum(w.nbytes for w in checkpoint.taken.values())


def main(name="Llama-3.1-8B"):
    with tempfile.TemporaryDirectory() as folder:
        needed = write(name, folder)
        print(run_program(LOAD.format(folder=folder, needed=needed)), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
