"""The time and the GPU memory that `nvfp4.llm.Model` takes to load a checkpoint from the page cache.

    python -m tests.benchmarks.load_model [NAME]

It writes a checkpoint of random weights into a temporary folder, and loads it in new processes.
"""

import sys
import tempfile

import nvfp4
from nvfp4._tools.random_model import CONFIGS, model_name, published_checkpoint
from nvfp4.llm._families import build_program

from tests.helpers.programs import run_program

LOAD = """
import time
start = time.perf_counter()
from nvfp4 import _driver
from nvfp4.llm import Model
gpu = _driver.get_device(0)
free, ready = _driver.free_bytes(gpu), time.perf_counter()
model = Model({folder!r})
loaded = time.perf_counter()
next(model.generate(range(600)))
answered, used = time.perf_counter(), free - _driver.free_bytes(gpu)
print(f"{{gpu.name}}: imports and the driver {{ready - start:.2f}} s, loading {{loaded - ready:.2f}} s, "
      f"the first prompt {{answered - loaded:.2f}} s; {{used / 1e9:.3f}} GB, "
      f"{{used / {needed}:.3f}} of the weights")
"""


def main(name="Llama-3.1-8B"):
    config = CONFIGS[model_name(name)]
    checkpoint = published_checkpoint(config)
    build_program(config, lambda: checkpoint)
    needed = sum(w.nbytes for w in checkpoint.taken.values())
    tensors = {
        key if key.endswith(("bias", "A_log")) else f"{key}.weight": w.read() for key, w in checkpoint.taken.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        nvfp4.save(folder, tensors, config=config)
        for _ in range(3):
            print(run_program(LOAD.format(folder=folder, needed=needed)), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
