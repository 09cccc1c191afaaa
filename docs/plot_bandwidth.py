"""Measures bandwidth against layer size on this GPU, and redraws bandwidth.svg.

pip install matplotlib
python docs/plot_bandwidth.py
"""

from pathlib import Path

import matplotlib.pyplot as plt

from nvfp4 import _driver
from nvfp4._tools.benchmarks.products import time_on_gpu
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Workload

SHAPES = (
    (1024, 2048),
    (2048, 2048),
    (2048, 4096),
    (4096, 4096),
    (8192, 4096),
    (8192, 8192),
    (16384, 8192),
    (32768, 8192),
)
LINES = (("W4A4, 1 token", "nvfp4", 1), ("bfloat16, 1 token", "bfloat16", 1), ("bfloat16, 16 tokens", "bfloat16", 16))


def main() -> None:
    timer = Timer(_driver.get_device(0))
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for at, (label, x_type, tokens) in enumerate(LINES):
        rows = [time_on_gpu(Workload(*shape, tokens=tokens, x_type=x_type), timer) for shape in SHAPES]
        for panel, way in zip(panels, ("chain", "overlapped"), strict=True):
            timings = [row.timings[way] for row in rows]
            sizes = [timing.nbytes / 1e6 for timing in timings]
            if at == 0:
                panel.plot(sizes, [timing.gb_per_s * timing.ratio for timing in timings], "k--", label="plain read")
            panel.plot(sizes, [timing.gb_per_s for timing in timings], marker="o", markersize=4, label=label)

    for panel, title in zip(panels, ("one call after another", "overlapped"), strict=True):
        panel.set(xscale="log", xlabel="weights in the layer, MB", title=title)
        panel.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="GB/s", ylim=(0, None))
    panels[1].legend(loc="lower right")
    figure.suptitle(timer.device.name)
    figure.savefig(Path(__file__).with_name("bandwidth.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
