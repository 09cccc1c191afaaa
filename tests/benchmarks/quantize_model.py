"""Measures the time and the memory that `nvfp4 quantize` takes by default, for a model of random bfloat16 weights.

python -m tests.benchmarks.quantize_model [NAME]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nvfp4._tools.random_models.configs import CONFIGS, model_name
from nvfp4._tools.random_models.model import RandomCheckpoint
from nvfp4.llm._workbench import generated_program

from tests.benchmarks.load_model import stored_name
from tests.helpers.checkpoint_files import save_shards


class Dense(RandomCheckpoint):
    def _packed_format(self, name):
        return None


def write(name, folder):
    config = CONFIGS[model_name(name)]
    checkpoint = Dense(config)
    generated_program(config, checkpoint)
    save_shards(folder, {stored_name(key): w.read() for key, w in checkpoint.taken.items()}, count=16)
    (folder / "config.json").write_text(json.dumps(config))


def measure(folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "nvfp4", "quantize", folder, folder / "nvfp4"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{time.perf_counter() - start:.0f} s, and {peak / 1e9:.1f} GB of the host's memory at the peak")


def main(name="Llama-3.1-8B"):
    with tempfile.TemporaryDirectory() as folder:
        write(name, Path(folder))
        measure(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
