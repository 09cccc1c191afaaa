"""Each error names the rule and the value, and comes before anything is written."""

import numpy as np
import pytest

import nvfp4

from tests.helpers.products import ones, put, to_host


def zeros(*shape, dtype=np.uint8):
    return np.zeros(shape, dtype)


def floats(*shape):
    return np.ones(shape, np.float32)


def routed(shape, expert_weights):
    return {"experts": zeros(*shape, dtype=int), "expert_weights": expert_weights}


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((zeros(4, 12), zeros(4, 1)), {}, ValueError, r"multiple of 16, got shape \(4, 24\)"),
        ((zeros(4, 0), zeros(4, 0)), {}, ValueError, "K must be positive"),
        ((zeros(4, 16), zeros(4, 1)), {}, ValueError, r"scales must have shape \(4, 2\).* got \(4, 1\)"),
        ((zeros(4, 16), floats(4, 2)), {}, TypeError, "scales must have dtype uint8 or float8_e4m3fn, got float32"),
        ((zeros(4, 16, dtype=np.int8), zeros(4, 2)), {}, TypeError, "codes must be uint8.* got int8"),
        ((zeros(16, 4).T, zeros(4, 2)), {}, ValueError, "codes must be contiguous along a row"),
        ((zeros(4, 16), zeros(2, 4).T), {}, ValueError, "scales must be contiguous along a row"),
        (([0] * 8, zeros(1)), {}, TypeError, "codes must be a numpy array or support DLPack, got list"),
        ((zeros(4, 16), zeros(4, 2), floats(3)), {}, ValueError, r"global_scale must broadcast to shape \(4,\)"),
        ((zeros(4, 16), zeros(4, 2), np.ones(4)), {}, TypeError, "global_scale must have dtype float32, got float64"),
        ((zeros(4, 16), zeros(4, 2), np.nan), {}, ValueError, "global_scale must be finite"),
        ((zeros(4, 16), zeros(4, 2)), {"scale_layout": "swizzled"}, ValueError, "got 'swizzled'"),
        ((zeros(4, 16), zeros(4, 2)), {"scale_layout": "blocked"}, ValueError, "must have 512 bytes.* got 8"),
        ((zeros(4, 16), zeros(16, 32).T), {"scale_layout": "blocked"}, ValueError, "must be contiguous"),
    ],
)
def test_tensor(arguments, options, error, message):
    with pytest.raises(error, match=message):
        nvfp4.Tensor(*arguments, **options)


@pytest.mark.parametrize(
    ("w_shape", "x", "options", "error", "message"),
    [
        ((4, 32), floats(48), {}, ValueError, r"K = 32 .* got shape \(48,\)"),
        ((4, 32), np.ones(32), {}, TypeError, "x must have dtype float16 or bfloat16 or float32, got float64"),
        ((32,), floats(32), {}, ValueError, r"\[..., M, K\], got \(32,\)"),
        ((0, 4, 32), floats(1, 32), {"experts": zeros(1, dtype=int)}, ValueError, "weights must not be empty"),
        ((2, 4, 32), floats(3, 32), {}, ValueError, r"must broadcast, got \(2,\) and \(3,\)"),
        ((2, 1, 2, 4, 32), floats(1, 2, 1, 32), {}, ValueError, "at most two strided axes"),
        (
            (4, 32),
            floats(32),
            {"bias": floats(5)},
            ValueError,
            r"bias must broadcast to shape \(4,\), got shape \(5,\)",
        ),
        ((4, 32), floats(32), {"bias": zeros(4)}, TypeError, "bias must have dtype"),
        ((4, 32), floats(32), {"out": floats(5)}, ValueError, r"out must have shape \(4,\), got \(5,\)"),
        ((4, 32), floats(32), {"out": zeros(4)}, TypeError, "out must have dtype"),
        ((4, 32), floats(32), {"dtype": np.int32}, TypeError, "got int32"),
        ((4, 32), floats(32), {"dtype": "soft"}, TypeError, "got 'soft'"),
        ((4, 32), floats(32), {"kernel": "fast"}, ValueError, "kernel must be one of .* got 'fast'"),
        ((4, 32), floats(1, 32), {"experts": zeros(1, dtype=int)}, ValueError, r"\[E, M, K\]"),
        ((2, 4, 32), floats(2, 32), {"experts": zeros(2, 2, dtype=int)}, ValueError, "exactly one more axis"),
        ((2, 4, 32), floats(1, 32), {"experts": floats(1)}, TypeError, "int32 or int64, got float32"),
        ((4, 32), floats(2, 32), {"residual": floats(4)}, ValueError, r"the result's shape, \(2, 4\), got \(4,\)"),
        ((4, 32), floats(32), {"residual": zeros(4)}, TypeError, "residual must have dtype"),
        ((4, 32), floats(32), {"expert_weights": floats(1)}, ValueError, "expert_weights need experts"),
        ((2, 4, 32), floats(1, 32), routed((3,), floats(2)), ValueError, r"same shape.* got \(2,\) and \(3,\)"),
        ((2, 4, 32), floats(1, 32), routed((0,), floats(0)), ValueError, "k at least 1"),
        ((2, 4, 32), floats(32), routed((), floats()), ValueError, "k at least 1"),
        ((2, 4, 32), floats(1, 32), routed((3,), zeros(3)), TypeError, "expert_weights must have dtype"),
        ((2, 4, 32), floats(1, 32), {**routed((3,), floats(3)), "out": floats(3, 4)}, ValueError, r"shape \(4,\), got"),
        ((2, 4, 32), floats(2, 1, 1, 32), routed((2, 3, 1), floats(2, 3, 1)), ValueError, "one strided axis"),
    ],
)
def test_gemv(device, w_shape, x, options, error, message):
    options = {name: put(value, device) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    with pytest.raises(error, match=message):
        nvfp4.gemv(ones(w_shape).tensor().to(device), put(x, device), **options)


def test_weights_must_be_a_tensor():
    with pytest.raises(TypeError, match=r"weights must be an nvfp4\.Tensor or FP8Tensor, got ndarray"):
        nvfp4.gemv(floats(4, 32), floats(32))


def test_gate_and_up_must_match():
    with pytest.raises(ValueError, match=r"same shape, got \(4, 32\) and \(5, 32\)"):
        nvfp4.gated_gemv(ones((4, 32)).tensor(), ones((5, 32)).tensor(), floats(32))


@pytest.mark.parametrize("options", [{"kernel": "tma"}, {"stream": 7}])
def test_gpu_options_are_not_ignored_on_the_cpu(options):
    with pytest.raises(ValueError, match="for weights on a GPU"):
        nvfp4.gemv(ones((4, 32)).tensor(), floats(32), **options)


def test_out_must_be_writable_and_not_overlap_itself():
    w, frozen = ones((4, 32)).tensor(), floats(4)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        nvfp4.gemv(w, floats(32), out=frozen)
    with pytest.raises(ValueError, match="out must not overlap itself"):
        nvfp4.gemv(w, floats(32), out=np.lib.stride_tricks.as_strided(floats(1), (4,), (0,)))


def test_out_must_not_overlap_an_input_but_may_interleave_with_one(device):
    w, buffer = ones((4, 32)).tensor().to(device), put(floats(2, 40), device)
    with pytest.raises(ValueError, match="out must not overlap an input"):
        nvfp4.gemv(w, buffer[:, :32], out=buffer[:, 31:35])
    with pytest.raises(ValueError, match="out must not overlap an input"):
        nvfp4.gemv(w, buffer[:, :32], bias=buffer[0, 36:], out=buffer[:, 36:])
    assert (to_host(buffer) == 1).all()
    nvfp4.gemv(w, buffer[:, :32], out=buffer[:, 32:36])
    assert to_host(buffer).tolist() == [[1] * 32 + [32] * 4 + [1] * 4] * 2


@pytest.mark.gpu
def test_operands_on_different_devices():
    w, x = ones((2, 4, 32)), floats(1, 32)
    on_gpu, x_on_gpu = w.tensor().to("cuda"), nvfp4.to_device(x)
    for call, message in (
        (lambda: nvfp4.gemv(w.tensor(), x_on_gpu), "x on cuda:0 and weights on cpu"),
        (lambda: nvfp4.gemv(on_gpu, x_on_gpu, bias=floats(4)), "bias on cpu"),
        (lambda: nvfp4.gemv(on_gpu, x_on_gpu, experts=zeros(1, dtype=int)), "experts on cpu"),
        (lambda: nvfp4.gemv(on_gpu, x_on_gpu, out=floats(2, 4)), "out must be on the same device"),
        (lambda: nvfp4.gated_gemv(on_gpu, w.tensor(), x_on_gpu), "up on cpu"),
        (lambda: nvfp4.Tensor(on_gpu.codes, w.scales), "scales on cpu"),
        (lambda: nvfp4.stack([on_gpu, w.tensor()]), "on one device"),
        (lambda: w.tensor().to("cuda:99"), "there is no cuda:99"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_a_forced_kernel_that_cannot_serve_the_call():
    with pytest.raises(
        ValueError, match="'cp_async' cannot serve this call: rows of scales must be aligned to 4 bytes"
    ):
        nvfp4.gemv(ones((4, 48)).tensor().to("cuda"), floats(48), kernel="cp_async")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nvfp4.quantize(floats(4, 24)), ValueError, "multiple of 16"),
        (lambda: nvfp4.quantize(np.ones(16)), TypeError, "got float64"),
        (lambda: nvfp4.quantize(floats(16), global_scale=0), ValueError, "positive.* got 0"),
        (lambda: nvfp4.concatenate([]), ValueError, "at least one"),
        (lambda: nvfp4.concatenate([ones((1, 16)).tensor(), ones((1, 32)).tensor()]), ValueError, "only in their rows"),
        (lambda: nvfp4.stack([ones((1, 16)).tensor(), ones((2, 16)).tensor()]), ValueError, "one shape"),
        (lambda: nvfp4.stack([floats(16)]), TypeError, "got ndarray"),
        (lambda: ones((16,)).tensor().to("gpu"), ValueError, "got 'gpu'"),
        (lambda: ones((16,)).tensor().dequantize(out=floats(17)), ValueError, "out must have shape"),
        (lambda: nvfp4.Linear(ones((4, 16)).tensor(), bias=floats(3)), ValueError, "bias must broadcast"),
    ],
)
def test_other_functions(call, error, message):
    with pytest.raises(error, match=message):
        call()
