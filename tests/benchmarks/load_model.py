"""Measures the time and the GPU memory that `nvfp4.llm.Model` takes to load a checkpoint from the page cache.

    python -m tests.benchmarks.load_model [NAME] [CONTEXT]

It writes a checkpoint of random weights into a temporary folder, and loads it in a new process. Any table of
n-grams has its full size, but is a sparse file, since loading does not read it.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

import nvfp4
from nvfp4._tools.random_models.configs import CONFIGS, model_name
from nvfp4._tools.random_models.model import RandomCheckpoint
from nvfp4.llm._workbench import generated_program

from tests.helpers.programs import run_program

_ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4, "I64": 8}
_TABLE_SHARDS = 128
LOAD = """
import time
start = time.perf_counter()
from nvfp4 import _driver
from nvfp4.llm import Model
gpu = _driver.get_device(0)
free, ready = _driver.free_bytes(gpu), time.perf_counter()
model = Model({folder!r}, context={context})
loaded = time.perf_counter()
next(model.generate(range(600)))
answered, used = time.perf_counter(), free - _driver.free_bytes(gpu)
print(f"{{gpu.name}}: imports and the driver {{ready - start:.2f}} s, loading {{loaded - ready:.2f}} s, "
      f"the first prompt {{answered - loaded:.2f}} s; {{used / 1e9:.3f}} GB, "
      f"{{used / {needed}:.3f}} of the weights", flush=True)
answer = model.generate([at % 30000 for at in range({context} - 68)])
next(answer)
print(f"with a full context of {context:,}: {{(free - _driver.free_bytes(gpu)) / 1e9:.3f}} GB")
"""


def stored_name(name):
    """Returns a tensor's name in a file, given the decoder's name for it, which leaves out any ".weight" at the end."""
    is_parameter = name.endswith(
        ("bias", "A_log", ".D", "scale", "layer_scalar", "experts.gate_up_proj", "experts.down_proj")
    )
    return name if is_parameter else f"{name}.weight"


def write_zeros(path, layouts, checkpoint):
    """Writes a sparse file of tensors with these dtypes and shapes, and of any tables. Returns their names."""
    layouts = {name: ("I64", each.shape) for name, each in checkpoint.integers_taken.items()} | layouts
    for name, (rows, width) in checkpoint.table_shapes.items():
        shape = math.ceil(rows / _TABLE_SHARDS), width
        layouts |= {f"{name}.shard_{at}.weight": ("BF16", shape) for at in range(_TABLE_SHARDS)}
    header, end = {}, 0
    for name, (dtype, shape) in layouts.items():
        start, end = end, end + math.prod(shape) * _ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
        file.writelines(each.tobytes() for each in checkpoint.integers_taken.values())
    return list(header)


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
    if checkpoint.table_shapes:
        index = json.loads((path := Path(folder, "model.safetensors.index.json")).read_text())
        names = write_zeros(Path(folder, "table.safetensors"), {}, checkpoint)
        index["weight_map"] |= dict.fromkeys(names, "table.safetensors")
        path.write_text(json.dumps(index))
    return sum(w.nbytes for w in checkpoint.taken.values())


def main(name="Llama-3.1-8B", context="32768"):
    with tempfile.TemporaryDirectory() as folder:
        needed = write(name, folder)
        print(run_program(LOAD.format(folder=folder, needed=needed, context=int(context))), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
