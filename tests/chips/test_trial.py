"""Only a finding about the resident kernel is kept as the verdict of its trial."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4.llm import Model
from nvfp4.llm._gpu import trial

from tests.helpers.answers import ids_of
from tests.helpers.models import Toy

CHIP, KERNEL = "RTX 5090", "resident_1_64"
AGREED = "one resident kernel, since in a trial the resident kernel agreed"


@pytest.fixture
def way(tmp_path):
    """Loads a model, which must then work, and says how it runs."""
    folder = Toy().save(tmp_path / "model")

    def load():
        model = Model(folder, device="cuda")
        assert ids_of(model.generate([1], max_tokens=2)) == [2, 3]
        return model._runner.way

    return load


def fault(gpu, _):
    gpu.fault = driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS


def test_a_verdict_is_kept(stand_in, way, caplog):
    stand_in(CHIP)
    caplog.set_level("INFO", "nvfp4")
    first = way()
    assert first.startswith(AGREED)
    assert way().startswith(f"{first} (delete ")
    assert [each.split()[0] for each in caplog.messages] == ["uploading", "holding", "uploading"]


@pytest.mark.parametrize("has_run", [False, True], ids=["by launches", "with the resident kernel"])
def test_a_trial_that_runs_out_of_memory_is_held_again(has_run, stand_in, way, monkeypatch):
    gpu = stand_in(CHIP)
    allocate = gpu.cuMemAlloc

    def allocate_until_then(nbytes):
        if gpu.launched[KERNEL if has_run else "sample"] and not refused:
            refused.append(nbytes)
            raise MemoryError
        return allocate(nbytes)

    refused = []
    monkeypatch.setattr(gpu, "cuMemAlloc", allocate_until_then)
    assert way() == "launches, since there was no memory for a trial of the resident kernel"
    assert way().startswith(AGREED)


def test_after_a_fault_the_error_says_that_a_second_run_will_work_and_it_does(stand_in, way):
    stand_in(CHIP).kernels[KERNEL] = fault
    with pytest.raises(nvfp4.CudaError, match=r"ILLEGAL_ADDRESS.*Run it again, and it will work"):
        way()
    stand_in(CHIP).kernels[KERNEL] = fault
    assert way().startswith("launches, since the resident kernel failed in a trial")


def test_where_no_verdict_can_be_kept_the_error_names_the_switch(stand_in, way, tmp_path):
    (tmp_path / "cache").write_text("a file, and so no folder")
    stand_in(CHIP).kernels[KERNEL] = fault
    with pytest.raises(nvfp4.CudaError, match="Run it again with NVFP4_LAUNCHES=1, and it will work"):
        way()


def test_a_load_waits_for_the_verdict_of_a_trial_that_is_under_way(stand_in, way, monkeypatch):
    """The lock is on a file, so a thread stands for another process here."""
    stand_in(CHIP)
    is_under_way, may_end = threading.Event(), threading.Event()
    keep = trial._keep

    def keep_and_pause(*arguments):
        result = keep(*arguments)
        is_under_way.set()
        assert may_end.wait(60)
        return result

    monkeypatch.setattr(trial, "_keep", keep_and_pause)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(way)
        assert is_under_way.wait(60)
        second = threads.submit(way)
        try:
            with pytest.raises(TimeoutError):
                second.result(timeout=0.5)
        finally:
            may_end.set()
        assert first.result().startswith(AGREED)
        assert second.result().startswith(f"{first.result()} (delete ")
