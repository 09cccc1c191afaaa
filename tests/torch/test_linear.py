"""nvfp4.torch.Linear."""

import copy
import io
import weakref

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4._ops.dispatch import Dispatch
from nvfp4._runtime import caches
from nvfp4._tools.reference.products import Expected, Sample, expect_gemv

from tests.helpers.frameworks import STALL_CYCLES, Torch
from tests.helpers.products import BFLOAT16, FLOATS, assert_meets, ones
from tests.helpers.programs import run_program

torch = pytest.importorskip("torch")

from nvfp4.torch import Linear, _linear  # noqa: E402

ROWS, COLUMNS = 300, 128  # two whole tiles of rows, and part of a third
LONG = 65
SHIPPED_SWITCHES = dict(_linear.MOST_GEMV_TOKENS)  # before a fixture lowers one


class Case:
    """A layer, with its weights on the host for the reference."""

    def __init__(self, rng, device, *, layout="rows", bias=True, global_scale=None):
        self.framework, self.rng = Torch(device), rng
        self.w = Sample.random(rng, (ROWS, COLUMNS), rng.uniform(0.01, 0.02) if global_scale is None else global_scale)
        self.bias = rng.integers(-100, 100, ROWS).astype(np.float32) if bias else None  # exact in every dtype
        self.layer = Linear(self.w.tensor(layout), bias=self.bias, device=device)

    def x(self, *leading, dtype=np.float32):
        return self.framework.array(self.rng.standard_normal((*leading, COLUMNS)).astype(dtype))

    def check(self, x, y):
        assert (y.dtype, y.device) == (x.dtype, x.device)
        x, y = self.framework.numpy(x.detach()), self.framework.numpy(y.detach())
        expected = expect_gemv(self.w, x, self.bias)
        if x.size >= LONG * COLUMNS and (self.framework.device, x.dtype) == ("cuda", BFLOAT16):  # weights are rounded
            rounding = float(ml_dtypes.finfo(x.dtype).eps) * (np.abs(x.astype(np.float64)) @ np.abs(self.w.values()).T)
            expected = Expected(expected.values, expected.slack + rounding)
        assert_meets(expected, y)

    def check_layer(self, layer):
        """It gives this case's results, from weights that it need not wrap again."""
        x = self.x(2).to(layer.codes.device)
        self.check(x, layer(x))
        assert layer.weight._packed is layer._held._packed


@pytest.fixture(params=[1, _linear.TILE_VALUES], ids=["three tiles", "one tile"])
def tiles(request, monkeypatch):
    monkeypatch.setattr(_linear, "TILE_VALUES", request.param)


@pytest.fixture(autouse=True)
def _early_switch(monkeypatch):
    """A GPU starts to dequantise as early as the CPU."""
    monkeypatch.setitem(_linear.MOST_GEMV_TOKENS, (True, torch.bfloat16), LONG - 1)
    caches.reset()  # a repeat keeps to the way that it first took
    yield
    caches.reset()


@pytest.fixture
def case(rng, device):
    return Case(rng, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3, 4), (LONG - 1,), (LONG,), (3, 50)], ids=str)
def test_any_leading_shape(tiles, case, leading, dtype):
    x = case.x(*leading, dtype=dtype)
    case.check(x, case.layer(x))


@pytest.mark.parametrize("tokens", [2, LONG])
def test_blocked_scales_and_a_global_scale_for_each_row(tiles, device, tokens, rng):
    case = Case(rng, device, layout="blocked", bias=False, global_scale=rng.uniform(0.01, 0.1, ROWS).astype(np.float32))
    x = case.x(tokens, dtype=BFLOAT16)
    case.check(x, case.layer(x))


@pytest.mark.parametrize("tokens", [LONG - 1, LONG, 1000])
def test_small_weights_in_float16(device, tokens, rng):
    case = Case(rng, device, bias=False, global_scale=1e-9)
    x = 1000 * case.x(tokens, dtype=np.float16)
    case.check(x, case.layer(x))


def test_no_call_of_64_tokens_or_fewer_leaves_gemv():
    assert min(SHIPPED_SWITCHES.values()) >= 64


def test_eager_calls_do_not_import_the_compiler():
    program = """
import sys, torch, nvfp4, nvfp4.torch
layer = nvfp4.torch.Linear(nvfp4.quantize(torch.ones(4, 16)))
print(layer(torch.ones(16)).tolist(), layer(torch.ones(99, 16, requires_grad=True)).requires_grad)
print("torch._dynamo" in sys.modules, "transformers" in sys.modules)
"""
    assert run_program(program) == "[16.0, 16.0, 16.0, 16.0] True\nFalse False\n"


@pytest.mark.parametrize("length", [2, 5])
def test_input_that_is_not_contiguous(case, length):
    x = case.x(length, length, length, 2)[..., 0, :].permute(2, 1, 0, 3)
    for view in x, x.transpose(0, 3).contiguous().transpose(0, 3), x[:1].expand_as(x):
        case.check(view, case.layer(view))


def test_empty_input(case):
    assert case.layer(case.x(2, 3)[:, :0]).shape == (2, 0, ROWS)


def test_a_long_prompt_is_dequantized_a_tile_at_a_time(case, monkeypatch):
    monkeypatch.setattr(_linear, "TILE_VALUES", 1)
    shapes, dequantize = [], nvfp4.Tensor.dequantize
    monkeypatch.setattr(
        nvfp4.Tensor, "dequantize", lambda w, dtype: shapes.append(w.shape) or dequantize(w, dtype=dtype)
    )
    case.layer(case.x(LONG - 1, dtype=BFLOAT16))
    assert shapes == []
    case.layer(case.x(LONG, dtype=BFLOAT16))
    assert shapes == [(128, COLUMNS), (128, COLUMNS), (44, COLUMNS)]


@pytest.mark.parametrize("tokens", [1, LONG])
def test_bad_input(case, tokens):
    with pytest.raises(ValueError, match=f"must have {COLUMNS} features"):
        case.layer(case.x(tokens).reshape(-1, COLUMNS // 2))
    with pytest.raises(TypeError, match="got float64"):
        case.layer(case.x(tokens).double())


def test_bad_arguments(rng):
    w = Sample.random(rng, (2, 4, 16)).tensor()
    with pytest.raises(TypeError, match=r"must be an nvfp4\.Tensor"):
        Linear(torch.zeros(4, 16))
    with pytest.raises(ValueError, match=r"must have shape \[M, K\]"):
        Linear(w)
    with pytest.raises(ValueError, match=r"bias must have shape \(4,\)"):
        Linear(w[0], bias=torch.zeros(1))
    with pytest.raises(ValueError, match="got 'meta'"):
        Linear(w[0]).to("meta")


@pytest.mark.parametrize("tokens", [1, LONG])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=str)
def test_autocast_changes_nothing(tiles, case, device, tokens, dtype):
    x = case.x(tokens, dtype=dtype)
    with torch.autocast(device, torch.float16):
        y = case.layer(x)
    case.check(x, y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_change_of_dtype_reaches_only_the_bias(case, dtype):
    torch.nn.Sequential(case.layer).to(dtype).type(dtype)
    assert case.layer.bias.dtype == dtype
    case.check_layer(case.layer)


def test_copies_are_independent(case):
    file = io.BytesIO()
    torch.save(case.layer, file)
    copies = copy.deepcopy(case.layer), torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    case.layer.codes.zero_()
    case.layer.bias.zero_()
    for layer in copies:
        case.check_layer(layer)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(case, device, assign, rng, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    files.save_file(case.layer.state_dict(), tmp_path / "layer")
    other = Case(rng, device).layer
    other.load_state_dict(files.load_file(tmp_path / "layer", device), assign=assign)
    case.check_layer(other)


@pytest.mark.parametrize("assign", [False, True])
def test_narrow_types_in_a_state_dict_are_read_as_their_bytes(case, device, assign, rng):
    state, other = case.layer.state_dict(), Case(rng, device).layer
    narrow = {"codes": state["codes"].view(torch.float4_e2m1fn_x2), "scales": state["scales"].view(torch.float8_e4m3fn)}
    other.load_state_dict(state | narrow, assign=assign)
    case.check_layer(other)
    with pytest.raises(TypeError, match=r"scales must be torch.uint8 or torch.float8_e4m3fn, got torch.float32"):
        other.load_state_dict(state | {"scales": narrow["scales"].float()})


@pytest.mark.parametrize("layout", ["rows", "blocked"])
@pytest.mark.parametrize("prefix", ["", "block.up."])
@pytest.mark.parametrize("for_each_row", [False, True])
def test_load_reads_a_state_dict(layout, prefix, for_each_row, rng, tmp_path):
    case = Case(rng, "cpu", layout=layout, global_scale=np.float32(rng.random(ROWS)) if for_each_row else None)
    pytest.importorskip("safetensors.torch").save_file(case.layer.state_dict(prefix=prefix), tmp_path / "a.safetensors")
    layers = nvfp4.load(tmp_path)
    assert (list(layers), layers.skipped, list(layers.tensors)) == ([prefix[:-1]], {}, [])
    x = case.x(2)
    case.check(x, layers[prefix[:-1]](x))


def test_the_weight_answers_as_a_parameter_would(case, device):
    def forward(x):
        weight = case.layer.weight
        assert (weight.device.type, weight.is_cuda, weight.ndim) == (device, device == "cuda", 2)
        return case.layer(x.to(weight.device, weight.dtype))

    case.layer.bfloat16()
    x = case.x(2)
    for function in forward, torch.compile(forward, fullgraph=True, backend="aot_eager"):
        case.check(x.bfloat16(), function(x))
    assert isinstance(case.layer.weight, nvfp4.Tensor)
    case.check(x, nvfp4.gemv(case.layer.weight, x, bias=case.layer.bias))


def test_a_layer_goes_to_another_process(case):
    x = case.x(2)
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        returned = pool.apply_async(copy.copy, (case.layer,)).get(120)
    assert returned.codes.device == x.device
    case.check_layer(returned)
    case.check_layer(case.layer)


def test_a_state_dict_is_contiguous_where_rows_are_padded(device, rng):
    w = Sample.random(rng, (9, 272), 1e-3)
    state = Linear(w.tensor(), device=device).state_dict()
    assert all(tensor.is_contiguous() for tensor in state.values())
    other = Linear(Sample.random(rng, (9, 272)).tensor(), device=device)
    other.load_state_dict(state)
    x = rng.standard_normal((5, 272), np.float32)
    assert_meets(expect_gemv(w, x), other(torch.from_numpy(x).to(device)).cpu())


def test_loading_does_not_write_to_the_tensor_that_a_layer_was_made_from(case, device, rng):
    weight = case.w.tensor().to(device)
    Linear(weight, bias=case.bias).load_state_dict(Case(rng, device).layer.state_dict())
    case.check_layer(Linear(weight, bias=case.bias))


def test_a_copy_of_the_weight_is_not_changed_by_loading(case, device, rng):
    copies = [weight.to(place) for weight in (case.layer.weight, case.layer.weight[:]) for place in ("cpu", device)]
    case.layer.load_state_dict(Case(rng, device).layer.state_dict())
    for saved in copies:
        np.testing.assert_array_equal(saved.to("cpu").codes, case.w.codes)


def test_buffers_may_be_replaced(case, device, rng):
    x, tensors = case.x(2), {name: tensor.clone() for name, tensor in case.layer.state_dict().items()}
    case.check(x, torch.func.functional_call(Case(rng, device).layer, tensors, x))


def test_the_bias_may_be_a_plain_attribute(case):
    """As DataParallel and FSDP make it."""
    bias, x = case.layer.bias.detach(), case.x(2)
    del case.layer.bias
    case.layer.bias = bias
    case.check(x, case.layer(x))


def test_memory_lasts_as_long_as_the_layer_or_its_state(case):
    memory, state = weakref.ref(case.layer.weight._packed.codes.owner), case.layer.state_dict()
    del case.layer
    assert memory() is not None
    del state
    assert memory() is None


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_x_and_the_bias(rng, compiled):
    case = Case(rng, "cpu")
    x, grad = case.x(2, 3).requires_grad_(), torch.randn(2, 3, ROWS)
    layer = case.layer.requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    case.check(x, y)
    y.backward(grad)
    torch.testing.assert_close(x.grad, (grad.double() @ torch.from_numpy(case.w.values())).float(), rtol=0, atol=1e-3)
    torch.testing.assert_close(layer.bias.grad, grad.sum((0, 1)))


def test_one_compiled_graph_serves_every_layer_and_length(rng, monkeypatch):
    cases = [Case(rng, "cpu") for _ in range(3)]
    monkeypatch.setattr(nvfp4.Tensor, "__init__", None)  # so that wrapping the buffers anew would fail
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for case, tokens in zip(cases, (2, 5, LONG), strict=True):
            x = case.x(tokens)
            case.check(x, torch.compile(case.layer, fullgraph=True, dynamic=True, backend="aot_eager")(x))


def test_the_op_passes_torchs_checks(rng):
    case = Case(rng, "cpu")
    torch.library.opcheck(torch.ops.nvfp4.linear.default, (case.x(2), case.layer.bias, *case.layer.buffers()))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9, LONG])
def test_layers_of_one_shape_share_their_checks_but_not_their_values(tokens, rng, monkeypatch):
    cases = [Case(rng, "cuda") for _ in range(3)]
    for _ in range(2):
        cases[0].layer(cases[0].x(tokens, dtype=BFLOAT16))
    monkeypatch.delattr(Dispatch, "run")
    for case in cases:
        x = case.x(tokens, dtype=BFLOAT16)
        case.check(x, case.layer(x))
    with pytest.raises(ValueError, match="must be on the layer's device"):
        case.layer(x.cpu())


@pytest.mark.gpu
def test_moving_between_devices(rng):
    Torch("cuda")
    case = Case(rng, "cpu", layout="blocked")
    model = torch.nn.Sequential(case.layer)
    for move, place in (model.cuda, "cuda"), (model.cpu, "cpu"), (lambda: model.to("cuda", torch.float16), "cuda"):
        move()
        assert {tensor.device.type for tensor in model.state_dict().values()} == {place}
        case.check_layer(case.layer)
    with pytest.raises(ValueError, match="must be on the layer's device"):
        case.layer(case.x(2))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, LONG])
def test_a_layer_runs_on_torchs_current_stream(tiles, tokens, rng):
    case = Case(rng, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = case.x(tokens, dtype=BFLOAT16)
        late = torch.full_like(x, np.nan)
        case.layer(late)  # loads the kernels, which waits for the GPU
        torch.cuda._sleep(STALL_CYCLES)
        case.check(x, case.layer(late.copy_(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, LONG])
def test_a_graph_follows_new_inputs_and_newly_loaded_weights(tiles, tokens, rng):
    first, second = Case(rng, "cuda"), Case(rng, "cuda")
    x = first.x(tokens, dtype=BFLOAT16)
    first.layer(x)
    y, replay = first.framework.capture(lambda: first.layer(x))
    for case in first, second:
        first.layer.load_state_dict(case.layer.state_dict())
        x.copy_(case.x(tokens, dtype=BFLOAT16))
        y.fill_(np.nan)
        replay()
        case.check(x, y)


@pytest.mark.gpu
def test_a_call_sees_what_the_kernel_before_wrote_to_a_buffer(launched):
    """The writer is slow, lets the next launch start early, and leaves no trace in torch."""
    layer = Linear(ones((16, 128)).tensor(), device=Torch("cuda").device)
    writer, zeros = ones((256, 2**17)).tensor().to("cuda"), torch.zeros(2**17, device="cuda")
    codes_of_1_and_2 = torch.tensor([0x22222222, 0x44444444], dtype=torch.int32, device="cuda").view(torch.float32)
    x, buffer = torch.ones(128, device="cuda"), layer.codes.data.view(torch.float32).view(256)

    def write_and_call():
        for turn in 0, 1, 0, 1:
            nvfp4.gemv(writer, zeros, bias=codes_of_1_and_2[turn], out=buffer)
            yield layer(x)

    eager = list(write_and_call())
    replayed, replay = Torch("cuda").capture(lambda: list(write_and_call()))
    replay()
    for results in eager, replayed:
        assert torch.stack(results).tolist() == [[128] * 16, [256] * 16] * 2
    assert not any(launch.overlap for launch in launched[1::2])


def test_torch_may_write_a_buffer_at_any_time(case, rng, device):
    other = Case(rng, device)
    for name, values in other.layer.state_dict().items():
        getattr(case.layer, name).data.copy_(values)
    other.check_layer(case.layer)
    assert not case.layer.weight._is_constant
