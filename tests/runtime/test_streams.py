"""Streams, graphs, and the hazards of overlapping one launch with the next."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4._plan.kernels import KERNELS
from nvfp4._runtime.copy import strided_copy
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.reference.products import RANDOM_RMS, Sample, expect_gemv

from tests.helpers.products import assert_meets, ones, poison
from tests.helpers.programs import run_program

pytestmark = pytest.mark.gpu


@pytest.fixture(params=KERNELS)
def kernel(request, kernels):
    if request.param not in kernels:
        pytest.skip(f"this chip cannot run {request.param}")
    return request.param


@pytest.fixture
def stream(gpu):
    return _driver.Stream(gpu)


def run_both_ways(gpu, stream, enqueue):
    """Yields after running `enqueue` directly, and again after replaying it, where launches follow most closely."""
    enqueue()
    yield
    _driver.Graph(gpu, stream.handle, enqueue).replay()
    yield


def test_a_call_keeps_its_place_on_a_non_blocking_stream(gpu, stream, kernel):
    w = nvfp4.Tensor(nvfp4.to_device(ones((1, 16)).codes), nvfp4.to_device(ones((1, 16)).scales))
    x, value, y, copied = (nvfp4.to_device(np.zeros(size, np.float32)) for size in (16, 1, 1, 1))
    scratch = _driver.Allocation(gpu, 2**28)

    def fill(array, number):
        _driver.fill_words(gpu, array._view.pointer, int(np.float32(number).view("u4")), array.shape[0], stream.handle)

    def enqueue():
        fill(x, 0)
        _driver.fill_words(gpu, scratch.pointer, 0, 2**26, stream.handle)  # slow work
        strided_copy(gpu, x._view, value._view.broadcast_to("value", (16,)), stream.handle)
        nvfp4.gemv(w, x, out=y, stream=stream, kernel=kernel)
        strided_copy(gpu, copied._view, y._view, stream.handle)

    fill(value, 2)
    for _ in range(20):
        fill(y, np.nan)
        enqueue()
        assert copied.numpy().tolist() == [32]
    graph = _driver.Graph(gpu, stream.handle, enqueue)
    fill(value, 3)
    graph.replay()
    assert copied.numpy().tolist() == [48]


def test_each_fused_step_is_one_launch_and_ids_are_read_at_replay(gpu, stream, rng, kernel):
    w, x = Sample.random(rng, (4, 40, 256), 1e-4), rng.standard_normal((2, 1, 256)).astype(np.float16)
    tensor, vectors, out, hidden = (
        w.tensor().to("cuda"),
        nvfp4.to_device(x),
        poison(2, 2, 40, device="cuda"),
        poison(2, 2, 40, device="cuda"),
    )
    ids, bias = nvfp4.to_device(np.zeros((2, 2), np.int32)), nvfp4.to_device(np.ones(40, np.float32))

    def enqueue():
        nvfp4.gated_gemv(tensor, tensor, vectors, experts=ids, out=hidden, stream=stream.handle, kernel=kernel)
        nvfp4.gemv(tensor, vectors, bias=bias, experts=ids, out=out, stream=stream.handle, kernel=kernel)

    enqueue()
    graph = _driver.Graph(gpu, stream.handle, enqueue)
    assert graph.nodes == (10 if kernel == "gemm" else 2), "the GEMM takes memory, three launches, and its release"
    _driver.fill_words(gpu, ids._view.pointer, 3, 4, stream.handle)
    graph.replay()
    assert_meets(expect_gemv(w, x, bias.numpy(), np.full((2, 2), 3)), out)


def test_freeing_an_array_does_not_spoil_a_capture(gpu, stream):
    """The garbage collector may do so at any time."""
    w, x, y, garbage = (
        ones((4, 64)).tensor().to("cuda"),
        nvfp4.to_device(np.ones(64, np.float32)),
        poison(4, device="cuda"),
        [poison(2**20, device="cuda")],
    )
    nvfp4.gemv(w, x)
    _driver.Graph(gpu, stream.handle, lambda: (nvfp4.gemv(w, x, out=y, stream=stream), garbage.clear())).replay()
    assert y.numpy().tolist() == [64] * 4


def test_only_weights_that_nothing_can_be_writing_are_overlapped(gpu, launched):
    x = nvfp4.to_device(np.ones(64, np.float32))
    owned, fresh = ones((4, 64)).tensor().to("cuda"), nvfp4.quantize(nvfp4.to_device(np.ones((4, 64), np.float32)))
    for w in (
        owned,
        owned[1:],
        nvfp4.concatenate([fresh]),
        fresh.to("cuda"),
        fresh,
        nvfp4.Tensor(owned.codes, owned.scales),
    ):
        nvfp4.gemv(w, x)
    nvfp4.gated_gemv(owned, fresh, x)
    assert [launch.overlap for launch in launched] == [chip_of(gpu).has_tma] * 4 + [False] * 3


@pytest.mark.parametrize("vectors", [1, 8])
@pytest.mark.parametrize("size", [256, 4096])
def test_two_buffers_take_turns_as_x_and_out(gpu, stream, rng, kernel, vectors, size):
    """Each call reads what the one before wrote, and overwrites what that one read."""
    w = Sample.random(rng, (size, size), 1 / (RANDOM_RMS * size**0.5))
    tensor, start = w.tensor().to("cuda"), rng.standard_normal((vectors, size)).astype(np.float32)
    steps = [start]
    for _ in range(12):  # with a wait after every call
        steps.append(nvfp4.gemv(tensor, steps[-1], kernel=kernel))
    assert_meets(expect_gemv(w, steps[-2]), steps[-1])

    first, buffers = (
        nvfp4.to_device(start),
        (poison(vectors, size, device="cuda"), poison(vectors, size, device="cuda")),
    )

    def enqueue():
        for step in range(12):
            x = buffers[(step + 1) % 2] if step else first
            nvfp4.gemv(tensor, x, out=buffers[step % 2], stream=stream, kernel=kernel)

    for _ in run_both_ways(gpu, stream, enqueue):
        np.testing.assert_array_equal(buffers[1].numpy(), steps[-1])


def test_a_quick_call_does_not_overwrite_the_input_of_a_slow_earlier_one(gpu, stream, kernel):
    slow, quick = ones((16384, 8192)).tensor().to("cuda"), ones((8192, 64)).tensor().to("cuda")
    x, y, small = (
        poison(8192, device="cuda"),
        poison(16384, device="cuda"),
        nvfp4.to_device(np.array([[1] * 64, [2] * 64], np.float32)),
    )

    def enqueue():
        nvfp4.gemv(quick, small[0], out=x, stream=stream, kernel=kernel)
        nvfp4.gemv(slow, x, out=y, stream=stream, kernel=kernel)
        for _ in range(3):
            nvfp4.gemv(quick, small[1], out=x, stream=stream, kernel=kernel)

    for _ in run_both_ways(gpu, stream, enqueue):
        assert (y.numpy() == 64 * 8192).all()
        assert (x.numpy() == 128).all()


@pytest.mark.parametrize("operand", ["weights", "bias", "ids"])
def test_an_operand_written_by_the_call_just_before(gpu, stream, kernel, operand):
    """The writer is slow, and lets the next launch start early. Its results are reread as the operand."""
    writer, written = ones((256, 2**17)).tensor().to("cuda"), poison(256, device="cuda")
    # As bytes these are codes of 1 and of 2; as numbers, biases; as int32, a negative id and one past the end.
    bits = np.array([0x22222222, 0x44444444] if operand == "weights" else [0x40000000, 0xC0400000], np.uint32)
    biases, zeros = nvfp4.to_device(bits.view(np.float32)), nvfp4.to_device(np.zeros(2**17, np.float32))
    x, outs, owned = (
        nvfp4.to_device(np.ones((1, 64), np.float32)),
        poison(2, 1, 16, device="cuda"),
        ones((1, 16, 64)).tensor().to("cuda"),
    )

    def reread(shape, strides, dtype):
        return nvfp4.DeviceArray(written._view.restride(shape, strides, dtype=np.dtype(dtype)))

    w, options, answers = {
        "weights": (nvfp4.Tensor(reread((16, 32), (32, 1), "u1"), owned.scales[0]), {}, [64, 128]),
        "bias": (owned, {"bias": written[:16]}, [66, 61]),
        "ids": (owned, {"experts": reread((1,), (4,), "i4")}, [np.nan, 0]),
    }[operand]

    def enqueue():
        for turn in 0, 1, 0, 1:
            nvfp4.gemv(writer, zeros, bias=biases[turn], out=written, stream=stream)
            nvfp4.gemv(w, x, out=outs[turn], stream=stream, kernel=kernel, **options)

    for _ in run_both_ways(gpu, stream, enqueue):
        np.testing.assert_array_equal(outs.numpy(), np.reshape(answers, (2, 1, 1)).repeat(16, axis=2))


def test_weights_that_were_fetched_by_old_ids_are_dropped(gpu, stream, launched):
    """The slow writer makes the ids 0 and negative in turn, while the grouped kernel has started by the ones before."""
    writer, written = ones((256, 2**17)).tensor().to("cuda"), poison(256, device="cuda")
    biases, zeros = nvfp4.to_device(np.array([0, -3], np.float32)), nvfp4.to_device(np.zeros(2**17, np.float32))
    # The ids' rows are padded, since contiguous ones would count as one axis, and nothing would be fetched early.
    ids = nvfp4.DeviceArray(written._view.restride((4, 2), (16, 4), dtype=np.dtype(np.int32)))
    w, x = ones((2, 32, 64)).tensor().to("cuda"), nvfp4.to_device(np.ones((4, 2, 64), np.float16))
    outs = poison(2, 4, 2, 32, device="cuda")

    def enqueue():
        for turn in 0, 1, 0, 1:
            nvfp4.gemv(writer, zeros, bias=biases[turn], out=written, stream=stream, kernel="direct")
            nvfp4.gemv(w, x, experts=ids, out=outs[turn], stream=stream)

    for _ in run_both_ways(gpu, stream, enqueue):
        assert [set(each.ravel()) for each in outs.numpy()] == [{64}, {0}]
    last = launched[-1]
    assert (last.plan.cubin, last.plan.fields["prefetch"], last.overlap) == ("grouped", True, chip_of(gpu).has_tma)


LAUNCH_ON_THE_LEGACY_STREAM = """
import numpy as np, nvfp4
from cuda.bindings import driver
from tests.helpers.products import ones, poison

w, x = ones((4, 64)).tensor().to("cuda"), nvfp4.to_device(np.ones(64, np.float32))
streams, launch = [], driver.cuLaunchKernelEx
driver.cuLaunchKernelEx = lambda config, *rest: streams.append(int(config.hStream)) or launch(config, *rest)
for stream in None, 0, 1:
    assert (nvfp4.gemv(w, x, out=poison(4, device="cuda"), stream=stream).numpy() == 64).all()
print(streams)
"""


def test_the_legacy_stream_is_named_so_that_no_setting_of_the_bindings_changes_it():
    """With this one, they take 0 to mean the per-thread stream."""
    assert run_program(LAUNCH_ON_THE_LEGACY_STREAM, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1") == "[1, 1, 1]\n"
