"""nvfp4.torch.swap_linears."""

import copy

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.checkpoint_files import modelopt, save, torchao
from tests.helpers.frameworks import Torch
from tests.helpers.products import BFLOAT16, assert_meets

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from nvfp4.torch import Linear, swap_linears  # noqa: E402


def make_model():
    block = nn.ModuleDict({"up": nn.Linear(64, 32), "down": nn.Linear(32, 64, bias=False)})
    return nn.ModuleDict({"block": block, "lm_head": nn.Linear(64, 10, bias=False)})


def assert_computes(layer, w, bias, framework, rng):
    x = rng.standard_normal((2, w.shape[1]), np.float32)
    assert_meets(expect_gemv(w, x, bias), framework.numpy(layer(framework.array(x))))


def assert_refused(model, message, *arguments):
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        swap_linears(model, *arguments)
    assert list(model.modules()) == before


def test_layers_are_quantized_where_they_are(device, rng):
    framework, original = Torch(device), make_model().requires_grad_(False)
    model = copy.deepcopy(original).to(device).requires_grad_().eval()
    assert swap_linears(model, skip="lm_head") == ["block.up", "block.down"]
    assert type(model.lm_head) is nn.Linear
    assert not any(module.training for module in model.modules())
    for name, old in original.block.items():
        w = nvfp4.quantize(old.weight.to(device), search=True).to("cpu")
        bias = None if old.bias is None else old.bias.numpy()
        assert_computes(model.block[name], Sample(w.codes, w.scales, w.global_scale), bias, framework, rng)


@pytest.mark.parametrize("on_meta", [False, True])
def test_layers_are_taken_from_a_checkpoint(device, on_meta, rng, tmp_path):
    framework, up, down = Torch(device), Sample.random(rng, (32, 64), 0.01), Sample.random(rng, (64, 32), 0.02)
    bias = rng.standard_normal(32).astype(BFLOAT16)
    blocked, metadata = torchao("block.down.weight", down, blocked=True)
    tensors = modelopt("block.up", up, bias=bias) | blocked | {"lm_head.weight": np.zeros((10, 64), BFLOAT16)}
    layers = nvfp4.load(save(tmp_path / "model.safetensors", tensors, metadata))
    model = make_model().to("meta" if on_meta else device)

    assert_refused(model, "lm_head: its weights are 16-bit", layers)
    assert swap_linears(model, layers, skip=layers.skipped) == ["block.up", "block.down"]
    if on_meta:
        model.block.to(device)
    assert_computes(model.block.up, up, bias, framework, rng)
    assert_computes(model.block.down, down, None, framework, rng)


def test_skip_takes_patterns_and_a_second_swap_takes_the_rest():
    model = make_model()
    assert swap_linears(model, skip=["*.up", "lm_*"]) == ["block.down"]
    assert swap_linears(model) == ["block.up", "lm_head"]


def test_a_shared_layer_stays_shared():
    shared = nn.Linear(16, 16)
    model = nn.Sequential(shared, nn.ReLU(), shared)
    assert swap_linears(model) == ["0", "2"]
    assert isinstance(model[0], Linear)
    assert model[0] is model[2]


def test_layers_that_cannot_be_swapped_are_named_together():
    model = make_model()
    model.update({"odd": nn.Linear(20, 4), "attention": nn.MultiheadAttention(16, 2), "hooked": nn.Linear(16, 4)})
    model.hooked.register_forward_hook(print)
    assert_refused(model, "3 layer.*\n  odd: .*got 20\n  attention.out_proj: it is a .*\n  hooked: it has hooks")
    assert_refused(nn.Linear(16, 4), "cannot itself be swapped")


def test_a_late_failure_leaves_the_model_unchanged(device):
    model = make_model().to(Torch(device).device).requires_grad_(False)
    model.lm_head.weight[3, 5] = np.inf
    assert_refused(model, "lm_head cannot be swapped: .*must be finite")
    model.lm_head.to("meta")
    assert_refused(model, "lm_head cannot be swapped: .*meta")


@pytest.mark.parametrize(
    ("name", "shape", "bias", "message"),
    [
        ("1", (4, 16), np.zeros(4, np.float32), "no layer of that name"),
        ("0", (4, 32), np.zeros(4, np.float32), r"the checkpoint's \(4, 32\)"),
        ("0", (4, 16), None, "only the model gives it a bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(name, shape, bias, message, rng):
    layers = {name: nvfp4.Linear(Sample.random(rng, shape).tensor(), bias=bias)}
    assert_refused(nn.Sequential(nn.Linear(16, 4)), message, layers)


def named_model(*names):
    model = nn.Module()
    for name in names:
        parent = model
        for part in name.split(".")[:-1]:
            parent.add_module(part, getattr(parent, part, nn.Module()))
            parent = getattr(parent, part)
        model.set_submodule(name, nn.Linear(16, 4, bias=False))
    return model


def test_layers_that_engines_fuse_share_the_scale_of_their_largest_weight(device):
    sets = [
        ["a.q_proj", "a.k_proj", "a.v_proj"],
        ["a.o_proj"],
        ["b.q_proj", "b.k_proj"],
        ["experts.0.w1", "experts.0.w3"],
        ["experts.1.w1"],
    ]
    model = named_model(*(name for names in sets for name in names)).to(Torch(device).device)
    dense = {name.removesuffix(".weight"): each for name, each in model.state_dict().items()}
    swap_linears(model)
    for names in sets:
        scale = np.float32(max(dense[name].abs().max().item() for name in names)) / np.float32(1344)
        for name in names:
            layer = model.get_submodule(name)
            wanted = nvfp4.quantize(dense[name], global_scale=scale, search=True).to("cpu")
            assert layer.global_scale.item() == scale
            np.testing.assert_array_equal(layer.weight.to("cpu").dequantize(), wanted.dequantize())


def test_a_skip_leaves_its_whole_set_and_what_must_be_dense_is_left():
    left = "a.q_proj", "a.v_proj", "experts.0.w1", "experts.0.w2", "experts.1.w2", "mixer.dt_proj", "mtp.fc"
    assert swap_linears(named_model("a.o_proj", *left), skip=["*.v_proj", "*.1.w2"]) == ["a.o_proj"]


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: nn.functional.linear(x, weight=w),
        lambda w, x: w @ x.T,
        lambda w, x: x @ w.T,
        lambda w, x: torch.cat([w, w]).sum(0) * x,
        lambda w, x: w.view(2, 8, 32).sum((0, 1)) * x,
        lambda w, x: x @ w.to(x.dtype).t(),
        lambda w, x: nn.functional.linear(x[:, 16:], w[:, 16:]),
    ],
)
def test_a_parent_can_compute_with_a_layers_weight(use, device, rng):
    w, x = Sample.random(rng, (16, 32), 0.01), torch.randn(3, 32, device=Torch(device).device)
    dense = torch.tensor(w.values(), dtype=torch.float32, device=x.device)
    torch.testing.assert_close(use(Linear(w.tensor(), device=x.device).weight, x), use(dense, x))


@pytest.mark.parametrize(
    "write",
    [lambda w: w.div_(2), lambda w: w.data.zero_(), nn.init.normal_, lambda w: torch.neg(torch.ones(16, 32), out=w)],
)
def test_a_write_to_a_layers_weight_is_not_silently_lost(write, rng):
    with pytest.raises((AttributeError, TypeError), match=r"keep the layer dense|__torch_function__"):
        write(Linear(Sample.random(rng, (16, 32)).tensor()).weight)


@pytest.mark.parametrize(
    "pairs",
    [
        {"model.language_model.layers.0.q": "language_model.model.layers.0.q", "lm_head": "language_model.lm_head"},
        {"model.tower.layers.0.q": "tower.layers.0.q", "model.language_model.layers.0.q": "model.layers.0.q"},
        {"model.layers.0.q": "thinker.model.layers.0.q", "model.layers.1.q": "thinker.model.layers.1.q"},
        {"model.layers.0.q": "model.layers.0.q", "layers.0.q": "layers.0.q"},
    ],
)
@pytest.mark.filterwarnings("error")
def test_names_may_differ_in_their_prefixes(pairs, rng):
    model, samples = named_model(*pairs), {name: Sample.random(rng, (4, 16)) for name in pairs}
    layers = {pairs[name]: nvfp4.Linear(w.tensor()) for name, w in samples.items()}
    assert sorted(swap_linears(model, layers)) == sorted(pairs)
    for name, w in samples.items():
        assert_computes(model.get_submodule(name), w, None, Torch("cpu"), rng)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["model.layers.0.q"], ["a.layers.0.q", "b.layers.0.q"]),
        (["model.layers.0.q"], ["language_model.layers.0.q", "transformer.layers.0.q"]),
        (["a.layers.0.q", "b.layers.0.q"], ["layers.0.q"]),
        (["decoder.layers.0.q"], ["encoder.layers.0.q"]),
        (["model.layers.0.q", "draft.layers.0.q"], ["draft.layers.0.q"]),
    ],
)
def test_a_doubtful_match_is_not_made(ours, theirs, rng):
    layers = {name: nvfp4.Linear(Sample.random(rng, (4, 16)).tensor()) for name in theirs}
    assert_refused(named_model(*ours), f"{ours[0]}: the checkpoint has no layer of that name", layers)


def test_a_layer_that_is_not_used_is_named(rng):
    layers = {name: nvfp4.Linear(Sample.random(rng, (4, 16)).tensor()) for name in ("a", "b", "c", "d")}
    with pytest.warns(UserWarning, match="1 layer.* not used:\n  d$"):
        assert swap_linears(named_model("a", "b"), layers, skip=["b", "c"]) == ["a"]
