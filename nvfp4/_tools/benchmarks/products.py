"""`nvfp4 bench`: checks each product, then times it beside a plain read of the same bytes."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
from tqdm import tqdm

from ... import _driver
from ..._ops.gemv import gated_gemv, gemv
from ..._runtime.gemv import prepare
from ..reference.products import Sample
from .timing import Timer, Timing
from .workload import HostOperands, Uploaded, Workload

_LEGEND = {
    "chain": "each call in a CUDA graph of calls on cold weights",
    "overlapped": "the same, each call starting before the last has ended",
    "lone": "one call between two events, after dirtying L2",
    "cpu": "one call with numpy",
}


@dataclass(frozen=True)
class Row:
    """A workload's results, with a timing for each way of running it in `_LEGEND` that the device has."""

    workload: Workload
    kernel: str
    overlapped_kernel: str
    source: str  # This is "tuning" if `nvfp4 tune` chose either configuration, and otherwise "rules".
    timings: dict[str, Timing]


def run(workloads: list[Workload], kernel: str | None, *, as_json: bool) -> None:
    try:
        timer = Timer(_driver.get_device(0))
    except _driver.CudaError as error:
        if kernel is not None:
            raise
        print(f"No usable GPU, so this times the CPU path: {error}", file=sys.stderr)
        timer = None
    progress = tqdm(workloads, desc="checking and timing", unit="shape", leave=False)
    rows = [time_on_gpu(workload, timer, kernel) if timer else _time_on_cpu(workload) for workload in progress]

    name = timer.device.name if timer else "cpu"
    geomeans = {way: statistics.geometric_mean(row.timings[way].ratio for row in rows) for way in rows[0].timings}
    if as_json:
        results = [
            {
                **asdict(row.workload),
                "kernel": row.kernel,
                "overlapped_kernel": row.overlapped_kernel,
                "source": row.source,
                **{way: t.as_json() for way, t in row.timings.items()},
            }
            for row in rows
        ]
        print(json.dumps({"device": name, "results": results, "geomean_ratio": geomeans}, indent=1))
    else:
        _print_table(name, rows, geomeans)


def time_on_gpu(workload: Workload, timer: Timer, kernel: str | None = None) -> Row:
    uploaded = Uploaded(workload, timer)
    timings = {}
    for way, measure, overlap in (
        ("chain", timer.chain, False),
        ("overlapped", timer.chain, True),
        ("lone", timer.lone, False),
    ):
        product = measure(uploaded.calls(overlap=overlap, kernel=kernel))
        read = min(map(measure, uploaded.reads(overlap=overlap)))
        timings[way] = Timing(product, read, uploaded.operands.weight_bytes)
    alone, overlapped = (prepare(uploaded.problem, kernel, overlap) for overlap in (False, True))
    source = "tuning" if "tuning" in (alone.source, overlapped.source) else "rules"
    return Row(workload, alone.config.kernel, overlapped.config.kernel, source, timings)


def _time_on_cpu(workload: Workload) -> Row:
    operands = HostOperands(workload)
    out = operands.poison()
    x = operands.x.tensor() if isinstance(operands.x, Sample) else operands.x
    w, *up = (sample.tensor() for sample in operands.weights)

    def product() -> object:
        if up:
            return gated_gemv(w, up[0], x, experts=operands.ids, out=out)
        return gemv(w, x, experts=operands.ids, out=out)

    product()
    operands.check(out)
    same_bytes = np.resize(operands.weights[0].codes, operands.weight_bytes)
    timing = Timing(_microseconds(product), _microseconds(same_bytes.max), operands.weight_bytes)
    return Row(workload, "numpy", "numpy", "rules", {"cpu": timing})


def _microseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - start)


def _print_table(device_name: str, rows: list[Row], geomeans: dict[str, float]) -> None:
    width = max(len(str(row.workload)) for row in rows) + 7
    unit, rate, scale = ("ms", "MB/s", 1000) if device_name == "cpu" else ("µs", "GB/s", 1)
    x_types = " and ".join(sorted({row.workload.x_type for row in rows}))
    print(f"{device_name}: {rows[0].workload.tokens} token(s) of {x_types}; every result was checked against float64\n")
    print(f"{'':{width + 10}}", *(f"{way:>33}" for way in geomeans))
    print(
        f"{'M,K,L':<{width}}{'kernel':<10}", *(f"{unit:>11}{rate:>6}{'read ' + unit:>9}{'÷ read':>7}" for _ in geomeans)
    )
    for row in rows:
        cells = (
            f"{t.us / scale:>11.1f}{t.gb_per_s * scale:>6.0f}{t.read_us / scale:>9.1f}{t.ratio:>7.2f}"
            for t in row.timings.values()
        )
        kernels = "/".join(dict.fromkeys((row.kernel, row.overlapped_kernel)))
        print(f"{row.workload!s:<{width}}{kernels:<10}", *cells)
    print(f"{'geomean':<{width + 10}}", *(f"{ratio:>33.3f}" for ratio in geomeans.values()), end="\n\n")
    for way in geomeans:
        print(f"{way}: {_LEGEND[way]}")
    for row in rows:
        if row.source != "rules":
            print(f"{row.workload} is configured from the {row.source}; NVFP4_RULES_ONLY=1 shows the rules alone")
