"""Reading an answer from asyncio, a prompt's own tokens as an answer, and the kinds of failure."""

import asyncio
import threading

import numpy as np
import pytest

import nvfp4
from nvfp4.llm._gpu.runner import GpuRunner

from tests.helpers.answers import ids_of, text_of
from tests.helpers.models import assert_close, random_ids
from tests.helpers.scripted import script, text_model
from tests.helpers.waiting import wait_until


async def read_all(answer):
    tokens = []
    while some := await answer.read():
        tokens += some
    return tokens


def test_tasks_read_what_iteration_gives(device, tmp_path):
    model = text_model(tmp_path, device=device)
    options = {"max_tokens": 70, "temperature": 1, "seed": 1, "stop_ids": ()}
    answer = model.generate("Hi", **options)
    assert asyncio.run(read_all(answer)) == list(model.generate("Hi", **options))
    assert (answer.finish_reason, answer.steps, asyncio.run(answer.read())) == ("length", 70, [])


def test_a_waiting_task_leaves_the_loop_free_and_sees_a_close(tmp_path):
    may_step = threading.Event()
    answer = script(text_model(tmp_path), lambda _: "Hi", lambda _: may_step.wait(30)).generate("Hi")

    async def close_it():
        reader = asyncio.create_task(answer.read())
        await asyncio.sleep(0)
        assert not reader.done()
        answer.close()
        return await reader

    assert (asyncio.run(close_it()), answer.finish_reason) == ([], "closed")
    may_step.set()


def test_the_tokens_before_an_error_are_read_first(tmp_path):
    def fail_at_the_fourth(batch):
        if len(batch[0].sequence.ids) == 4:
            raise nvfp4.CudaError("cuEventSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS")

    answer = script(text_model(tmp_path), lambda _: "abcdef", fail_at_the_fourth).generate("Hi")
    assert next(answer).text == "a"
    wait_until(lambda: answer._request.results.qsize() >= 3)
    assert [token.text for token in asyncio.run(answer.read())] == ["b", "c"]
    with pytest.raises(nvfp4.CudaError) as raised:
        asyncio.run(answer.read())
    assert not isinstance(raised.value, MemoryError)


def test_no_room_raises_a_memory_error_which_on_a_gpu_is_a_cuda_error_too(device, tmp_path):
    model = text_model(tmp_path, device=device)
    model._runner.room = lambda: 0
    with pytest.raises(MemoryError, match="does not fit") as raised:
        next(model.generate("Hi"))
    assert isinstance(raised.value, nvfp4.CudaError) == (device != "cpu")


@pytest.mark.parametrize(("length", "count"), [(1, 1), (2, 0), (130, 1), (600, 5)])
def test_an_echo_has_the_scores_and_the_likeliest_ids(length, count, device, tmp_path):
    model, ids = text_model(tmp_path, device=device), random_ids(length, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GpuRunner, "logits", None)  # bringing them to the host would stall every other answer
        first, *rest = tokens = list(model.echo(ids, top_logprobs=count))
    assert (ids_of(tokens), text_of(tokens)) == (ids, model.decode(ids))
    assert (np.isnan(first.logprob), first.top) == (True, [])
    np.testing.assert_array_equal(np.float32([token.logprob for token in rest]), model.score(ids))
    logits = model.logits(ids).astype(np.float64)
    for token, row in zip(rest, logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), strict=False):
        assert len(token.top) == count
        if count:
            best, logprobs = map(list, zip(*token.top, strict=True))
            assert_close(np.abs([row[best] - logprobs, np.sort(row)[: -count - 1 : -1] - logprobs]), device)
            assert dict(token.top).get(token.id, token.logprob) == token.logprob
