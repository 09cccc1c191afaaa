import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import nvfp4
from cubin_build import toolchain
from nvfp4 import _driver
from nvfp4._checkpoint.source import find_model
from nvfp4._plan.kernels import DESIGNS, KERNELS, kernels_for
from nvfp4._runtime import caches
from nvfp4._runtime.cubins import chip_of
from nvfp4._runtime.launches import Prepared
from nvfp4._tools.cli import main
from nvfp4.llm._gpu import trial as _trial

from tests.helpers import once, rehearsal
from tests.helpers.models import SMOL
from tests.helpers.products import Backend

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FIXTURES = Path(os.environ.get("NVFP4_FIXTURES", Path(__file__).parents[2] / "shared" / "fixtures"))
GPU = pytest.mark.gpu


def pytest_addoption(parser):
    parser.addoption("--require-fixtures", action="store_true", help="fail, not skip, without the producers' files")
    parser.addoption("--installs", action="store_true", help="also install the wheel, the sdist and the git URL")
    parser.addoption("--rehearse", choices=rehearsal.CHIPS, help="run this chip's code and plans on a Hopper GPU")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """With a GPU, all tests run in one process, since the leak tests need it to themselves."""
    try:
        _driver.get_device(0)
    except nvfp4.CudaError:
        return len(os.sched_getaffinity(0))
    return 0


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Each worker has a core, so further threads of numpy's or torch's would only compete with other workers."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_report_header(config):
    if target := config.getoption("--rehearse"):
        return f"rehearsing {target} as compiled by nvcc {rehearsal.build(target).name}"


@pytest.fixture(scope="session", autouse=True)
def _surroundings(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVFP4_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))  # not the user's tuning
        own, is_worker = tmp_path_factory.getbasetemp(), hasattr(request.config, "workerinput")
        patch.setattr(once, "folder", own.parent if is_worker else own)
        if target := request.config.getoption("--rehearse"):
            gpu = _driver.get_device(0)
            assert gpu.capability == (9, 0), "a rehearsal needs a Hopper GPU"
            rehearsal.pose_as(patch, gpu, target, rehearsal.build(target))
        yield


@pytest.fixture(scope="session")
def gpu():
    try:
        return _driver.get_device(0)
    except nvfp4.CudaError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(autouse=True)
def _gpu_where_marked(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("gpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=GPU) for name in ("default", *KERNELS))])
def backend(request):
    """The CPU path, the GPU's own choice, and each kernel by force."""
    return Backend.named(request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Of the calls that the other kernels take, the GEMM refuses only those whose vectors have nothing to share."""
    try:
        return (yield)
    except ValueError as error:
        if "backend" in getattr(item, "fixturenames", ()) and "'gemm' cannot serve this call: the vectors along" in str(
            error
        ):
            pytest.skip(str(error))
        raise


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=GPU) for name in ("launches", "resident"))])
def decoder_device(request, monkeypatch):
    """The CPU, and a GPU with each way of running a token, as far as that suits the model."""
    monkeypatch.setenv("NVFP4_LAUNCHES", "1" if request.param == "launches" else "0")
    monkeypatch.setattr(_trial, "is_proven", lambda chip: True)
    monkeypatch.setattr(_trial, "MOST_WITH_EXPERTS", 8)
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def rng():
    return np.random.default_rng(4)


@pytest.fixture(scope="session")
def fixtures(request):
    """Checkpoints written by ModelOpt, llm-compressor, torchao and llama.cpp. They are not part of this repository."""
    if not FIXTURES.is_dir():
        stop = pytest.fail if request.config.getoption("--require-fixtures") else pytest.skip
        stop("needs the producers' checkpoints; set NVFP4_FIXTURES to their folder")
    return FIXTURES


@pytest.fixture(scope="session")
def smollm_on_the_hub():
    """Its name, once it has been fetched."""
    try:
        find_model(SMOL)
    except (OSError, ImportError) as error:
        pytest.skip(str(error))
    return SMOL


@pytest.fixture(scope="session")
def smollm(request):
    """The folder of a quantised copy. NVFP4_SMOLLM may name one, for a machine that cannot reach the hub."""
    if copy := os.environ.get("NVFP4_SMOLLM"):
        return Path(copy)
    source = request.getfixturevalue("smollm_on_the_hub")

    def quantize(folder):
        assert main(["quantize", source, str(folder), "--method", "least-squares"]) == 0

    return once.made_once("smollm", quantize)


@pytest.fixture
def kernels(gpu):
    return kernels_for(chip_of(gpu))


@pytest.fixture
def has_tma(kernels):
    if "tma" not in kernels:
        pytest.skip("this chip has no TMA")


@pytest.fixture
def has_nvcc():
    if toolchain.find_nvcc() is None:
        pytest.skip("needs nvcc 13")


@pytest.fixture
def launched(monkeypatch):
    """The prepared launch of each product that runs, in order."""
    products, launch = [], Prepared.launch

    def record(self, *arguments):
        if self.plan.cubin in DESIGNS:
            products.append(self)
        launch(self, *arguments)

    caches.reset()  # of calls that are bound to the unwatched method
    monkeypatch.setattr(Prepared, "launch", record)
    yield products
    caches.reset()
