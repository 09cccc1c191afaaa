"""Calls with the arrays of torch, CuPy and JAX."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nvfp4
from nvfp4._arrays.libraries import library_of
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.frameworks import STALL_CYCLES, Bare, Copying, Jax, Torch, open_framework
from tests.helpers.products import BFLOAT16, FLOATS, assert_meets, poison
from tests.helpers.waiting import wait_until

GPU = pytest.mark.gpu
ROWS, COLUMNS, VECTORS = 40, 256, 3


def frameworks(*names):
    """Fills the `framework` fixture. A name without "-cpu" is on the GPU."""
    marked = [pytest.param(name, marks=() if name.endswith("-cpu") else GPU) for name in names]
    return pytest.mark.parametrize("framework", marked, indirect=True)


every_framework = frameworks("torch-cpu", "jax-cpu", "torch", "cupy", "jax")
mutable_frameworks = frameworks("torch-cpu", "torch", "cupy")
frameworks_with_streams = frameworks("torch", "cupy")
jax_only = frameworks("jax-cpu", "jax")


@pytest.fixture
def framework(request):
    return open_framework(request.param)


@pytest.fixture
def stall():
    """Keeps a stream busy, by default the legacy one, so that whatever is not ordered after it runs too early."""
    cuda = Torch("cuda").module.cuda

    def enqueue(stream=None):
        with cuda.stream(cuda.default_stream() if stream is None else cuda.ExternalStream(handle_of(stream))):
            cuda._sleep(STALL_CYCLES)

    cuda._sleep(1)  # loading a kernel waits for the GPU, which would undo a stall
    yield enqueue
    cuda.synchronize()


@pytest.fixture
def w(rng):
    return Sample.random(rng, (ROWS, COLUMNS), 0.01)


@pytest.fixture
def x(rng):
    return rng.standard_normal((VECTORS, COLUMNS), np.float32)


def handle_of(stream):
    return stream.ptr if hasattr(stream, "ptr") else stream.cuda_stream


def wrap(framework, w):
    return nvfp4.Tensor(framework.array(w.codes), framework.array(w.scales), w.global_scale)


def warmed_up(weight):
    """Loads the kernel, which waits for the GPU and so would hide a lack of ordering."""
    nvfp4.gemv(weight, poison(VECTORS, COLUMNS))
    return weight


@every_framework
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_result_is_the_callers_kind_of_array(framework, dtype, w, x, rng):
    x, bias = x.astype(dtype), rng.standard_normal(ROWS).astype(dtype)
    for weight in wrap(framework, w), w.tensor().to(framework.device):
        y = nvfp4.gemv(weight, framework.array(x), bias=framework.array(bias))
        assert isinstance(y, framework.kind)
        assert framework.numpy(y).dtype == dtype
        assert_meets(expect_gemv(w, x, bias), framework.numpy(y))


@every_framework
def test_dtype_may_be_the_frameworks_own(framework, w, x):
    dtype = framework.array(x.astype(BFLOAT16)).dtype
    y = framework.numpy(nvfp4.gemv(wrap(framework, w), framework.array(x), dtype=dtype))
    assert y.dtype == BFLOAT16
    assert_meets(expect_gemv(w, x), y)


@every_framework
def test_arrays_are_read_in_place(framework, w, x):
    codes, vectors = framework.array(w.codes), framework.array(x)
    weight = nvfp4.Tensor(codes, framework.array(w.scales))
    assert weight.codes is codes
    assert weight._packed.codes.pointer == framework.address(codes)
    assert library_of("x", vectors).read(vectors).pointer == framework.address(vectors)


@every_framework
def test_fp4_and_fp8_dtypes(framework, w, x):
    weight = nvfp4.Tensor(*framework.narrow_types(w), w.global_scale)
    assert_meets(expect_gemv(w, x), framework.numpy(nvfp4.gemv(weight, framework.array(x))))


@every_framework
def test_expert_ids_and_arrays_of_global_scales(framework, x, rng):
    stack = Sample.random(rng, (4, ROWS, COLUMNS), rng.uniform(0.01, 0.02, (4, 1)).astype(np.float32))
    ids = np.array([[3, 0], [-1, 2], [1, 1]], np.int32)
    weight = nvfp4.Tensor(*map(framework.array, (stack.codes, stack.scales, stack.global_scale)))
    y = nvfp4.gemv(weight, framework.array(x[:, None]), experts=framework.array(ids))
    assert_meets(expect_gemv(stack, x[:, None], ids=ids), framework.numpy(y))


@every_framework
def test_quantized_vectors_stay_the_callers_kind(framework, w, x):
    on_host, vectors = nvfp4.quantize(x), nvfp4.quantize(framework.array(x))
    y, dense = nvfp4.gemv(wrap(framework, w), vectors, dtype=np.float32), vectors.dequantize()
    assert isinstance(y, framework.kind)
    assert isinstance(dense, framework.kind)
    assert_meets(expect_gemv(w, Sample(on_host.codes, on_host.scales, on_host.global_scale)), framework.numpy(y))
    np.testing.assert_array_equal(framework.numpy(dense), on_host.dequantize())


@every_framework
def test_a_result_outlives_later_calls(framework, w, x):
    weight = wrap(framework, w)
    y = nvfp4.gemv(weight, framework.array(x))
    gc.collect()
    _later = [nvfp4.gemv(weight, framework.array(poison(*x.shape))) for _ in range(4)]
    assert_meets(expect_gemv(w, x), framework.numpy(y))


@every_framework
def test_a_call_keeps_no_array(framework, w, x):
    weight, vectors = wrap(framework, w), framework.array(x)
    y = nvfp4.gemv(weight, vectors)
    alive = [weakref.ref(array) for array in (weight.codes, vectors, y)]
    del weight, vectors, y
    assert [reference() is None for reference in alive] == [True] * 3


@mutable_frameworks
def test_views_that_are_not_contiguous(framework, rng):
    wide, x = Sample.random(rng, (2 * ROWS, COLUMNS + 32), 0.01), rng.standard_normal((COLUMNS, 6), np.float32)
    bias, out = rng.standard_normal(2 * ROWS, np.float32), framework.array(poison(2 * ROWS, VECTORS))
    codes, scales = np.s_[1::2, 8:-8], np.s_[1::2, 1:-1]
    weight = nvfp4.Tensor(framework.array(wide.codes)[codes], framework.array(wide.scales)[scales], 0.01)
    target = out[::2].T
    assert nvfp4.gemv(weight, framework.array(x).T[::2], bias=framework.array(bias)[1::2], out=target) is target

    expected = expect_gemv(Sample(wide.codes[codes], wide.scales[scales], 0.01), x.T[::2], bias[1::2])
    assert_meets(expected, framework.numpy(out)[::2].T)
    assert np.isnan(framework.numpy(out)[1::2]).all()


@mutable_frameworks
def test_a_view_of_a_tensor_exports_the_callers_memory(framework, w):
    weight = wrap(framework, w)
    codes = weight[8:].codes
    assert isinstance(codes, framework.kind)
    assert framework.address(codes) == framework.address(weight.codes) + 8 * COLUMNS // 2
    del weight
    _reuse = framework.array(np.zeros_like(w.codes))
    np.testing.assert_array_equal(framework.numpy(codes), w.codes[8:])


@jax_only
def test_a_jax_array_is_refused_as_out(framework, w, x):
    weight = wrap(framework, w)
    with pytest.raises(TypeError, match="immutable"):
        nvfp4.gemv(weight, framework.array(x), out=framework.array(poison(VECTORS, ROWS)))
    with pytest.raises(TypeError, match="immutable"):
        weight.dequantize(out=framework.array(poison(ROWS, COLUMNS)))


def test_a_jax_tracer_is_refused(w, x):
    with pytest.raises(TypeError, match="outside jit"):
        Jax("cpu").module.jit(lambda x: nvfp4.gemv(w.tensor(), x))(x)


def test_a_torch_tensor_that_requires_grad_is_read_but_not_written(w, x):
    framework = Torch("cpu")
    y = nvfp4.gemv(w.tensor(), framework.module.nn.Parameter(framework.array(x)))
    assert_meets(expect_gemv(w, x), framework.numpy(y))
    with pytest.raises(ValueError, match="requires grad"):
        nvfp4.gemv(w.tensor(), x, out=y.requires_grad_())


def test_torch_tensors_without_memory_are_refused(w):
    torch = Torch("cpu").module
    with pytest.raises(ValueError, match="got a tensor on meta"):
        nvfp4.gemv(w.tensor(), torch.empty(COLUMNS, device="meta"))
    with torch._subclasses.FakeTensorMode(), pytest.raises(TypeError, match="got a FakeTensor"):
        nvfp4.gemv(w.tensor(), torch.empty(COLUMNS))


@GPU
@frameworks("torch-cpu", "jax-cpu")
def test_host_arrays_with_weights_on_a_gpu(framework, w, x):
    y = nvfp4.gemv(w.tensor().to("cuda"), framework.array(x))
    assert isinstance(y, framework.kind)
    assert_meets(expect_gemv(w, x), framework.numpy(y))


@frameworks("torch", "cupy", "jax")
def test_a_device_array_goes_to_a_framework_without_a_copy(framework, x):
    array = nvfp4.to_device(framework.array(x.astype(BFLOAT16)))
    imported = (framework.module.dlpack if isinstance(framework, Jax) else framework.module).from_dlpack(array)
    assert framework.address(imported) == array._view.pointer
    del array
    _reuse = nvfp4.to_device(poison(*x.shape, dtype=BFLOAT16))
    np.testing.assert_array_equal(framework.numpy(imported).astype(np.float32), x.astype(BFLOAT16).astype(np.float32))


@frameworks_with_streams
def test_a_call_runs_on_the_current_stream(framework, stall, w, x):
    weight, stream = warmed_up(w.tensor().to("cuda")), framework.new_stream()
    with framework.using(stream):
        source, late, out = map(framework.array, (x, poison(*x.shape), poison(VECTORS, ROWS)))
        stall(stream)
        framework.assign(late, source)
        nvfp4.gemv(weight, late, out=out)
        assert_meets(expect_gemv(w, x), framework.numpy(out))


@frameworks_with_streams
@pytest.mark.parametrize("spell", [handle_of, lambda stream: stream], ids=["handle", "object"])
def test_a_call_runs_on_the_given_stream(framework, spell, stall, w, x):
    weight, stream = warmed_up(w.tensor().to("cuda")), framework.new_stream()
    source, late = framework.array(x), framework.array(poison(*x.shape))
    with framework.using(stream):
        framework.array(poison(VECTORS, ROWS))  # and dropped, for the result to reuse
        stall(stream)
        framework.assign(late, source)
    y = nvfp4.gemv(weight, late, stream=spell(stream))
    with framework.using(stream):
        assert_meets(expect_gemv(w, x), framework.numpy(y))


@frameworks_with_streams
@pytest.mark.parametrize("legacy", [0, 1])
def test_the_legacy_stream_may_be_given_from_a_side_stream(framework, legacy, w, x):
    vectors = framework.array(x)
    with framework.using(framework.new_stream()):
        y = nvfp4.gemv(w.tensor().to("cuda"), vectors, stream=legacy)
    assert_meets(expect_gemv(w, x), framework.numpy(y))


@GPU
@pytest.mark.parametrize(("first", "second"), [("torch", "cupy"), ("cupy", "torch")])
class TestTwoLibraries:
    """x is the first library's, so the call runs on its stream, while the second has a stream of its own."""

    @pytest.fixture(autouse=True)
    def _on_side_streams(self, first, second):
        self.first, self.second = open_framework(first), open_framework(second)
        self.first_stream, self.second_stream = self.first.new_stream(), self.second.new_stream()
        with self.first.using(self.first_stream), self.second.using(self.second_stream):
            yield

    def test_the_call_waits_for_the_second(self, stall, w, x):
        weight = warmed_up(wrap(self.second, Sample(np.zeros_like(w.codes), w.scales, w.global_scale)))
        codes, vectors, out = self.second.array(w.codes), self.first.array(x), self.first.array(poison(VECTORS, ROWS))
        stall(self.second_stream)
        self.second.assign(weight.codes, codes)
        nvfp4.gemv(weight, vectors, out=out)
        assert_meets(expect_gemv(w, x), self.first.numpy(out))

    def test_the_second_waits_for_its_out(self, stall, w, x):
        weight, vectors = warmed_up(w.tensor().to("cuda")), self.first.array(x)
        out = self.second.array(poison(VECTORS, ROWS))
        stall(self.first_stream)
        nvfp4.gemv(weight, vectors, out=out)
        assert_meets(expect_gemv(w, x), self.second.numpy(out))

    def test_dropped_inputs_are_not_reused_too_early(self, stall, w, x):
        weight, vectors = warmed_up(wrap(self.second, w)), self.first.array(x)
        out = self.first.array(poison(VECTORS, ROWS))
        stall(self.first_stream)
        nvfp4.gemv(weight, vectors, out=out)
        del weight, vectors
        _reuse = [self.second.array(np.zeros_like(w.codes)) for _ in range(4)], self.first.array(poison(*x.shape))
        assert_meets(expect_gemv(w, x), self.first.numpy(out))


@GPU
def test_a_bare_producer_is_asked_to_order_its_work(stall, w, x):
    producer, weight = Torch("cuda"), warmed_up(w.tensor().to("cuda"))
    out, stream = nvfp4.to_device(poison(VECTORS, ROWS)), producer.new_stream()
    with producer.using(stream):
        source, late = producer.array(x), producer.array(poison(*x.shape))
        stall(stream)
        producer.assign(late, source)
        nvfp4.gemv(weight, Bare(late), out=out)
    assert_meets(expect_gemv(w, x), out)


@GPU
def test_a_bare_producers_dropped_array_is_held_until_the_kernel_ends(stall, w, x):
    producer, weight = Torch("cuda"), warmed_up(w.tensor().to("cuda"))
    out = nvfp4.to_device(poison(VECTORS, ROWS))
    with producer.using(producer.new_stream()):
        vectors = Bare(producer.array(x))
        stall()
        nvfp4.gemv(weight, vectors, out=out)
        del vectors
        _reuse = [producer.array(poison(*x.shape)) for _ in range(4)]
    assert_meets(expect_gemv(w, x), out)


@GPU
@pytest.mark.parametrize("operation", ["gemv", "gemv on a given stream", "quantize"])
def test_an_export_that_is_a_fresh_copy_lives_until_the_kernel_ends(operation, stall, w, x):
    producer, weight = Torch("cuda"), warmed_up(w.tensor().to("cuda"))
    out, stream = nvfp4.to_device(poison(VECTORS, ROWS)), producer.new_stream() if "given" in operation else None
    wanted = nvfp4.quantize(nvfp4.to_device(x)).codes.numpy()

    with producer.using(producer.new_stream()):
        vectors = Copying(source := producer.array(x), lambda array: array.clone())
        producer.module.full_like(source, 0)  # loads its kernel, which waits for the GPU
        stall(stream)
        result = (
            nvfp4.quantize(vectors) if operation == "quantize" else nvfp4.gemv(weight, vectors, out=out, stream=stream)
        )
        _reuse = [producer.module.full_like(source, np.nan) for _ in range(4)]
    if operation == "quantize":
        np.testing.assert_array_equal(result.codes.numpy(), wanted)
    else:
        assert_meets(expect_gemv(w, x), out)


@GPU
def test_a_graph_is_not_given_a_copy_that_will_be_gone(w, x):
    producer, weight = Torch("cuda"), warmed_up(w.tensor().to("cuda"))
    vectors, out = Copying(producer.array(x), lambda array: array.clone()), producer.array(poison(VECTORS, ROWS))

    def enqueue():
        with pytest.raises(ValueError, match="every DLPack export is a fresh copy"):
            nvfp4.gemv(weight, vectors, out=out)

    producer.capture(enqueue)


@GPU
def test_a_bare_producers_array_is_let_go_without_a_further_call(w, x):
    weight, vectors = w.tensor().to("cuda"), nvfp4.to_device(x)
    memory = weakref.ref(vectors._view.owner)
    y = nvfp4.gemv(weight, Bare(vectors))
    del vectors
    wait_until(lambda: memory() is None, seconds=10)
    assert_meets(expect_gemv(w, x), y)


@frameworks("jax")
def test_a_jax_call_waits_for_its_kernel(framework, stall, w, x):
    weight, producer = warmed_up(w.tensor().to("cuda")), Torch("cuda")
    vectors, out, side = framework.array(x), producer.array(poison(VECTORS, ROWS)), producer.new_stream()
    stall()
    nvfp4.gemv(weight, vectors, out=out)
    with producer.using(side):  # which, like JAX's streams, does not follow the legacy stream
        assert_meets(expect_gemv(w, x), producer.numpy(out))


@frameworks_with_streams
@pytest.mark.parametrize("owner", ["nvfp4", "torch", "cupy"])
def test_graph_capture(framework, owner, w, x):
    weight = w.tensor().to("cuda") if owner == "nvfp4" else wrap(open_framework(owner), w)
    vectors, out = framework.array(poison(*x.shape)), framework.array(poison(VECTORS, ROWS))

    def enqueue():
        nvfp4.gemv(weight, vectors, out=out)
        return nvfp4.gemv(weight, vectors)

    warmed_up(weight)
    y, replay = framework.capture(enqueue)
    for values in x, x[::-1]:
        framework.assign(vectors, framework.array(values))
        replay()
        assert_meets(expect_gemv(w, values), framework.numpy(out))
        assert_meets(expect_gemv(w, values), framework.numpy(y))


@frameworks_with_streams
def test_eight_threads_on_their_own_current_streams(framework, w, rng):
    weight, inputs = w.tensor().to("cuda"), rng.standard_normal((8, 40, VECTORS, COLUMNS), np.float32)

    def work(xs):
        with framework.using(framework.new_stream()):
            vectors, out = framework.array(xs), framework.array(poison(*xs.shape[:-1], ROWS))
            for step in range(len(xs)):
                nvfp4.gemv(weight, vectors[step], out=out[step])
            return framework.numpy(out)

    with ThreadPoolExecutor(8) as pool:
        assert_meets(expect_gemv(w, inputs), np.stack(list(pool.map(work, inputs))))
