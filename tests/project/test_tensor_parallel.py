"""Runs the manual's example of tensor parallelism in two processes."""

import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

from nvfp4._tools.reference.products import Sample, expect_gated, expect_gemv

from tests.helpers import ROOT
from tests.helpers.products import assert_meets

RANKS = 2
KEEP_RESULTS = """
import pickle, sys
with open(sys.argv[1], "wb") as file:
    pickle.dump({"weights": (gate, up, down), "x": x.numpy(), "h": h.numpy(), "y": y.numpy()}, file)
"""


def test_two_ranks_compute_the_whole_mlp(tmp_path):
    pytest.importorskip("torch.distributed")
    section = (ROOT / "docs" / "frameworks.md").read_text().partition("## Tensor parallelism")[2]
    script = tmp_path / "mlp.py"
    script.write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1] + KEEP_RESULTS)

    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "WORLD_SIZE": str(RANKS),
        "INIT_METHOD": (tmp_path / "store").as_uri(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    files = [tmp_path / f"{rank}.pickle" for rank in range(RANKS)]
    processes = [
        subprocess.Popen([sys.executable, script, file], env=environment | {"RANK": str(rank)})
        for rank, file in enumerate(files)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()

    results = [pickle.loads(file.read_bytes()) for file in files]
    gate, up, down = (Sample(w.codes, w.scales, w.global_scale) for w in results[0]["weights"])
    h = np.concatenate([result["h"] for result in results], axis=-1)
    assert_meets(expect_gated(gate, up, results[0]["x"]), h)
    for result in results:
        assert_meets(expect_gemv(down, h), result["y"])
