"""No failure on the engine's thread leaves a consumer waiting."""

import threading
from concurrent.futures import Future

import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4._driver.status import failure
from nvfp4.llm import Model

from tests.helpers.answers import assert_no_page_is_held
from tests.helpers.models import Toy


class Panic(BaseException):
    """Like the PanicException of a library written in Rust, it is no Exception."""


@pytest.fixture
def model(tmp_path):
    return Model(Toy(num_hidden_layers=1).save(tmp_path), device="cpu")


def raising(error):
    def function(*_):
        raise error

    return function


def error_of(function, *arguments):
    """Calls it on a thread of its own, so that a hang fails the test and does not stop the run."""
    outcome = Future()

    def call():
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome.exception(timeout=20)


def test_a_panic_in_the_tokenizer_fails_only_its_answer(model):
    wanted = list(model.generate([1, 2], max_tokens=3))
    failing, other = (model.generate([1, 2], max_tokens=3) for _ in range(2))
    failing._request._writer.write = raising(panic := Panic("bad bytes"))
    error = error_of(list, failing)
    assert (type(error), error.__cause__) == (RuntimeError, panic), "a reader catches Exception, and no more"
    assert [token.id for token in other] == [token.id for token in wanted]
    assert model._engine.failure is None


@pytest.mark.parametrize("method", ["run", "new_page", "score"])
def test_a_panic_in_the_runner_leaves_the_model_usable(method, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model._runner, method, raising(Panic("once")))
        assert isinstance(error_of(model.score, [1, 2, 3]).__cause__, Panic)
    assert len(model.score([1, 2, 3])) == 2
    assert model._engine.failure is None
    assert_no_page_is_held(model)


@pytest.mark.parametrize("cause", [Panic("lost"), MemoryError()], ids=["panic", "exception"])
def test_if_the_thread_cannot_go_on_every_open_and_later_request_fails(cause, model):
    model._engine.cache.release = raising(cause)
    endless, unread, short = (model.generate([1, 2], max_tokens=count) for count in (2000, 2000, 1))
    assert error_of(list, short) is None
    errors = [error_of(list, each) for each in (endless, unread)]
    errors += [error_of(list, model.generate([3])), error_of(model.logits, [3])]
    assert [(type(each), each.__cause__) for each in errors] == [(RuntimeError, cause)] * 4
    assert model._engine.failure is cause


@pytest.mark.parametrize("method", ["run", "new_page"])
@pytest.mark.parametrize(
    ("status", "is_lasting"),
    [("ILLEGAL_ADDRESS", True), ("LAUNCH_FAILED", True), ("OUT_OF_MEMORY", False), ("INVALID_VALUE", False)],
)
def test_only_a_fault_that_lasts_stops_the_model(method, status, is_lasting, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver, "cuGetErrorString", lambda _: (0, b"trouble"))
        error = failure(driver.cuGraphLaunch, getattr(driver.CUresult, f"CUDA_ERROR_{status}"))
        patch.setattr(model._runner, method, raising(error))
        assert isinstance(error_of(list, model.generate([1], max_tokens=2)), nvfp4.CudaError)
    assert isinstance(error_of(list, model.generate([1], max_tokens=2)), nvfp4.CudaError) == is_lasting
    assert model._engine.failure is (error if is_lasting else None)
