"""`nvfp4 check`: compares the GPU's results with a reference on random cases, and prints a verdict for a report."""

import functools
import itertools
import platform
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata

import numpy as np
from tqdm import tqdm

from ... import _driver
from ..._arrays.device_array import to_device
from ..._core.chips import Chip
from ..._core.sizes import ceil_div
from ..._ops.quantize import quantize
from ..._plan.kernels import grouped, kernels_for
from ..._runtime.cubins import chip_of
from ...llm._workbench import sampler_mismatch
from ..random_models.configs import FAMILY_GROUPS, small_config
from ..random_models.model import DenseLayers, random_program
from ..reference.cases import TYPES, X_TYPES, Case
from ..reference.decoder import decoder_mismatch

_SHOWN_FAILURES = 5
_RESIDENT_GROUPS = "attention", "DeltaNet"

Trial = Callable[[], str | None]  # A trial returns a description of what was wrong, or None if it passed.


def run(cases_each: int) -> bool:
    """Runs `cases_each` products for each kernel and dtype, and then the other trials. Returns whether all passed."""
    gpu = _driver.get_device(0)
    chip = chip_of(gpu)
    print(f"nvfp4 {_version('nvfp4')}, cuda-bindings {_version('cuda-bindings')}, Python {platform.python_version()}")
    major, minor = gpu.capability
    print(f"{gpu.name}: compute capability {major}.{minor}, {gpu.sm_count} SMs, cubins for {chip.target}")
    print(f"driver for CUDA {gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}, {platform.platform()}")

    rng = np.random.default_rng(0)
    groups: dict[str, list[Trial]] = {
        name: [functools.partial(_gemv_trial, case) for case in cases]
        for name, cases in random_cases(rng, chip, cases_each).items()
    }
    groups["quantize and dequantize"] = [functools.partial(_conversion_trial, rng, x_type) for x_type in X_TYPES[1:]]
    decoder_cases = ceil_div(cases_each, 5)
    for is_resident, group in itertools.product((False, True), FAMILY_GROUPS):
        if not is_resident or (chip.has_tma and group in _RESIDENT_GROUPS):
            groups[f"decoder, {'resident' if is_resident else 'launches'}, {group}"] = [
                functools.partial(_decoder_trial, rng, number, is_resident, group) for number in range(decoder_cases)
            ]
    for name, kv_bits in ("decoder, drafts that share a read", 16), ("decoder, 8-bit cache", 8):
        groups[name] = [functools.partial(_flash_trial, rng, number, kv_bits) for number in range(decoder_cases)]
    groups["sampler"] = [functools.partial(_sampler_trial, rng, gpu) for _ in range(decoder_cases)]

    failures = []
    for name, trials in groups.items():
        try:
            wrong = [fault for trial in tqdm(trials, desc=name, leave=False, disable=None) if (fault := trial())]
        except _driver.CudaError as error:  # After a fault the CUDA context is unusable, so no other trial can run.
            print(f"verdict: FAILED in {name}: {error}")
            return False
        print(f"  {name:<38}{len(trials) - len(wrong):>4} of {len(trials)} right")
        failures += wrong
    for failure in failures[:_SHOWN_FAILURES]:
        print(failure)
    print(f"verdict: {'FAILED' if failures else 'PASSED'}")
    return not failures


def random_cases(rng: np.random.Generator, chip: Chip, count: int) -> dict[str, list[Case]]:
    """Returns `count` cases for each of the chip's kernels and each pair of types, by the group's printed name."""

    def draw(kernel: str | None, types: tuple[str, str]) -> list[Case]:
        *cases, last = (Case.random(rng, kernel, *types) for _ in range(count))
        # Few cases have both many vectors and a random configuration, so the last one is always given those.
        return [*cases, replace(last, vectors=70, form="bias", any_configuration=True) if kernel else last]

    groups: dict[str, list[Case]] = {}
    for types in TYPES:
        name = " · ".join(types)
        groups |= {f"{kernel or 'default'}, {name}": draw(kernel, types) for kernel in (*kernels_for(chip), None)}
        if chip.has_tma:
            groups[f"tma for one vector, {name}"] = [case.for_persistent() for case in draw("tma", types)]
        if types[1] in grouped.X_TYPES:
            groups[f"direct for experts, {name}"] = [case.for_grouped() for case in groups[f"direct, {name}"]]
    return groups


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _gemv_trial(case: Case) -> str | None:
    mismatch = case.mismatch("cuda:0")
    return mismatch and f"{case}: {mismatch}"


def _decoder_trial(rng: np.random.Generator, number: int, is_resident: bool, group: str) -> str | None:
    """Compares a small model on the GPU with the CPU. Even `number`s use drafts, and so steps of several tokens."""
    config = small_config(rng, number, group)
    drafts = 0 if number % 2 else int(rng.integers(1, 8))
    kinds: tuple[DenseLayers, ...] = (
        ("attention", "router", "attention") if is_resident else ("attention", "some", "all")
    )
    dense = kinds[number % 3]
    program = random_program(config, dense, wants_mtp=drafts > 0 and number % 8 < 6)
    mismatch = decoder_mismatch(program, int(rng.choice([40, 150, 530, 1090])), is_resident, drafts)
    return mismatch and f"{config}, with {dense} dense and {drafts} drafts: {mismatch}"


def _flash_trial(rng: np.random.Generator, number: int, kv_bits: int) -> str | None:
    """Compares a small model on the GPU with the CPU, in the cases where decode too runs by flash attention."""
    config = small_config(rng, number, ("attention", "DeltaNet", "Gemma 4", "Qwen4")[number % 4])
    drafts = 0 if kv_bits == 8 and number % 2 == 0 else int(rng.integers(1, 8))
    program = random_program(config, "attention", wants_mtp=drafts > 0)
    tokens = int(rng.choice([40, 150, 530, 1090]))
    mismatch = decoder_mismatch(program, tokens, False, drafts, kv_bits=kv_bits, shares_reads=True)
    return mismatch and f"{config}, with a cache of {kv_bits} bits and {drafts} drafts: {mismatch}"


def _sampler_trial(rng: np.random.Generator, gpu: _driver.Device) -> str | None:
    return sampler_mismatch(random_program(small_config(rng, 1)), gpu, rng)


def _conversion_trial(rng: np.random.Generator, dtype: str) -> str | None:
    """Compares quantising and dequantising with the CPU's: byte for byte, but for the search for scales."""
    blocks = rng.standard_normal((3, 37, 21, 16)) * np.exp(rng.uniform(-9, 2, (3, 37, 21, 1)))
    dense = blocks.reshape(3, 37, -1).astype(dtype)
    on_cpu, on_gpu = quantize(dense), quantize(to_device(dense, "cuda:0"))
    for name, got, wanted in (
        ("codes", on_gpu.codes, on_cpu.codes),
        ("scales", on_gpu.scales, on_cpu.scales),
        ("dequantised values", on_gpu.dequantize(dtype=dtype), on_cpu.dequantize(dtype=dtype)),
    ):
        if got.numpy().tobytes() != wanted.tobytes():
            return f"{dtype}: the GPU's {name} differ from the CPU's"
    x = rng.standard_normal((21, 16, 40)) * np.exp(rng.uniform(-3, 3, (21, 16, 1)))
    for name, moments in ("least squares", None), ("moments", x @ x.swapaxes(1, 2)):
        on_cpu, on_gpu = (quantize(each, search=True, moments=moments) for each in (dense, to_device(dense, "cuda:0")))
        is_same = (on_gpu.dequantize().numpy() == on_cpu.dequantize()).reshape(-1, 16).all(axis=1)
        if is_same.mean() < 0.99:  # Where two scales are almost equally good, rounding may pick either.
            return f"{dtype}: the GPU's search by {name} differs from the CPU's"
    return None
