"""The moments that `nvfp4 quantize` finds, and when it does without."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4._tools.cli import main
from nvfp4._tools.commands import calibration, quantize
from nvfp4.llm import Model

from tests.helpers.families import GEMMA4_MOE, NEMOTRON_H, QWEN4_MOE, Twin
from tests.helpers.models import HYBRID_MOE, MOE, MixedToy, Toy, dequantized, random_ids, with_stacks
from tests.helpers.vocabularies import byte_tokenizer

TEXT = "Call me a quantiser. " * 30


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    for name in "_ON_A_CPU", "_ON_A_GPU":
        monkeypatch.setattr(calibration, name, {"count": 12, "length": 24, "at_once": 6})


@pytest.fixture
def command(tmp_path, quantize_device, capsys):
    """Gives the new folder and the line about its scales, or None and the error."""

    def run(source, *options):
        target = tmp_path / f"target {len(list(tmp_path.iterdir()))}"
        failed = main(["quantize", str(source), str(target), *map(str, options)])
        out, err = capsys.readouterr()
        assert target.exists() != failed
        return (None, err.splitlines()[-1]) if failed else (target, out.splitlines()[1])

    return run


def uneven(**config):
    """As in a trained model, a few of each layer's inputs are far larger than the rest."""
    toy, rng = Toy("nothing", np.float32, vocab_size=260, **config), np.random.default_rng(0)
    for name, values in toy.values.items():
        if "layernorm" in name:
            values *= np.where(rng.random(values.shape) < 0.1, 3, 0.3)
    return toy


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_default_loses_least_and_repeats(command, device, tmp_path):
    source, ids = uneven().save(tmp_path / "source"), random_ids(200)
    results = {method: command(source, "--method", method) for method in quantize.METHODS}
    target, line = command(source)
    assert line == "scales: by the moments of 288 tokens that the model sampled"
    assert [line for _, line in results.values()][1:] == ["scales: by least squares", "scales: by ModelOpt's recipe"]
    assert files(target) == files(results["moments"][0])
    wanted = Model(source, device=device, quantize=False).logits(ids)
    errors = [np.linalg.norm(Model(each, device=device).logits(ids) - wanted) for each, _ in results.values()]
    assert errors[0] < 0.9 * errors[1] < 0.9 * errors[2]
    layers = nvfp4.load(target)
    assert len({layers[f"model.layers.0.self_attn.{name}_proj"].weight.global_scale for name in "qkv"}) == 1


@pytest.mark.parametrize("config", [GEMMA4_MOE, NEMOTRON_H, QWEN4_MOE], ids=lambda config: config["model_type"])
def test_each_layer_of_a_newer_family_gets_its_moments(config, command, device, tmp_path, capsys):
    twin, ids = Twin(tmp_path / "twin", **config), random_ids(100)
    capsys.readouterr()
    target, line = command(twin.dense_folder)
    assert line == "scales: by the moments of 288 tokens that the model sampled"
    calibrated, plain = nvfp4.load(target), nvfp4.load(twin.folder)
    assert list(calibrated) == list(plain)
    assert [name for name in plain if np.array_equal(calibrated[name].weight.scales, plain[name].weight.scales)] == []
    wanted, *others = (
        Model(each, device=device, quantize=False).logits(ids) for each in (twin.dense_folder, target, twin.folder)
    )
    errors = [np.linalg.norm(each - wanted) for each in others]
    assert errors[0] < 1.2 * errors[1]


@pytest.mark.parametrize("config", [{}, MOE, HYBRID_MOE], ids=["dense", "experts", "hybrid"])
def test_the_moments_are_those_of_transformers_inputs(config, device, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5")
    source, ids = uneven(**config).save(tmp_path / "source"), random_ids(300)
    assert main(["quantize", str(source), str(tmp_path / "rounded"), "--method", "least-squares"]) == 0
    layers = nvfp4.load(tmp_path / "rounded")
    folder = uneven(**config).write(tmp_path / "twin", dequantized(layers), {"format": "pt"})
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = {}
    for name, module in twin.named_modules():
        if name in layers:
            module.register_forward_pre_hook(
                lambda _, given, name=name: inputs.update({name: given[0].reshape(300, -1)})
            )
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda each, given, name=name: inputs.update(of_experts(name, each, *given[:2]))
            )

    def of_experts(name, experts, x, chosen):
        for at, gate_up in enumerate(experts.gate_up_proj):
            own = x[(chosen == at).any(dim=1)]
            gate, up = (own @ gate_up.T).chunk(2, dim=1)
            yield from ((f"{name}.{at}.{each}_proj", own) for each in ("gate", "up"))
            yield f"{name}.{at}.down_proj", torch.nn.functional.silu(gate) * up

    with torch.no_grad():
        twin(torch.tensor([ids]))
    moments, tokens, _ = calibration.calibrate(
        source, "cpu" if device == "cpu" else "cuda:0", ([], ids), may_take_hours=False
    )
    assert (moments.keys(), inputs.keys(), tokens) == (layers.keys(), layers.keys(), 300)
    for name, x in inputs.items():
        blocks = x.numpy().reshape(len(x), -1, 16).swapaxes(0, 1)
        wanted = blocks.swapaxes(1, 2) @ blocks
        wanted += np.eye(16) * (4 * wanted.trace(axis1=1, axis2=2) / 16 / len(x))[:, None, None]
        assert np.linalg.norm(moments[name] - wanted) < (1e-3 if device == "cpu" else 0.15) * np.linalg.norm(wanted), (
            name
        )


def test_an_expert_that_the_text_did_not_reach_gets_least_squares(command, tmp_path):
    toy = uneven(**MOE)
    for name, values in toy.values.items():
        if name.endswith("mlp.gate.weight"):  # equal scores go to the first
            values[:] = 0
    byte_tokenizer(source := toy.save(tmp_path / "source"))
    (tmp_path / "text").write_text(TEXT)
    target, line = command(source, "--text", tmp_path / "text")
    assert line.endswith(
        f"632 tokens of {tmp_path}/text, and by least squares in 18 matrices of experts that those did not reach"
    )
    ours, theirs = nvfp4.load(target), nvfp4.load(command(source, "--method", "least-squares")[0])
    is_same = {name: np.mean(each.weight.scales == theirs[name].weight.scales) > 0.995 for name, each in ours.items()}
    assert is_same == {name: any(f"experts.{at}." in name for at in (3, 4, 5)) for name in ours}


def stacked_source(kind, transposed, folder):
    """A model with its experts in stacks, and the same values in float32 with a layer for each expert."""
    config = MOE | {"vocab_size": 260, "moe_intermediate_size": 64}
    toy = MixedToy({"_proj": kind}, **config) if kind else uneven(**MOE)
    exact = {name: values.astype(np.float32) for name, values in toy.values.items()}
    plain = Toy.write(toy, folder / "plain", exact)
    if not kind:
        return toy.write(folder / "source", with_stacks(toy.values, transposed=transposed)), plain
    toy.fp8 = with_stacks(toy.fp8)
    return toy.write(folder / "source", {name: w for name, w in toy.values.items() if "experts" not in name}), plain


@pytest.mark.parametrize("kind", [None, "row", "inv"], ids=["dense", "FP8 by row", "FP8 by block"])
def test_stacks_and_fp8_are_calibrated_as_their_values_alone_would_be(command, kind, tmp_path):
    (ours, line), (theirs, _) = map(command, stacked_source(kind, False, tmp_path))
    assert line == "scales: by the moments of 288 tokens that the model sampled"
    ours, theirs = nvfp4.load(ours), nvfp4.load(theirs)
    assert ours.keys() == theirs.keys()
    for name, layer in ours.items():
        assert np.mean(layer.weight.scales == theirs[name].weight.scales) > 0.99, name


def test_each_expert_of_a_transposed_stack_has_its_own_moments(device, tmp_path):
    text, device = ([], random_ids(200)), "cpu" if device == "cpu" else "cuda:0"
    folders = stacked_source(None, True, tmp_path)
    ours, apart = (calibration.calibrate(each, device, text, may_take_hours=False).moments for each in folders)
    stack = ours["model.layers.0.mlp.experts.gate_up_proj"]
    assert len(stack) == 6
    for at, moments in enumerate(stack):
        np.testing.assert_allclose(moments, apart[f"model.layers.0.mlp.experts.{at}.up_proj"], rtol=1e-3, atol=1e-2)


def test_layers_that_the_decoder_does_not_run_are_named(command, tmp_path):
    toy = uneven()
    toy.values["connector.0.fc.weight"] = np.ones((16, 16), np.float32)
    line = command(toy.save(tmp_path / "source"))[1]
    assert line.endswith("sampled, and by least squares in 1 layers that the decoder does not run: connector.0.fc")


def test_least_squares_is_announced_before_the_long_work(tmp_path, capsys):
    assert not main(["quantize", str(uneven(model_type="gemma").save(tmp_path / "source")), str(tmp_path / "target")])
    assert "cannot be calibrated, so this takes least squares" in capsys.readouterr().err.partition("quantising")[0]


def no_room(*_, **__):
    raise _driver.OutOfGpuMemory("it does not fit")


@pytest.mark.parametrize(
    ("config", "change", "reason"),
    [
        ({"model_type": "gemma"}, None, "model_type"),
        ({}, (Model, "_of", no_room), "it does not fit"),
        ({}, (calibration, "_MOST_VALUES_ON_A_CPU", 1000), "it would take hours on the CPU"),
    ],
)
def test_it_says_why_it_takes_least_squares(command, config, change, reason, device, tmp_path, monkeypatch):
    source = uneven(**config).save(tmp_path / "source")
    if change:
        monkeypatch.setattr(*change)
    (target, line), (asked_for, message) = command(source), command(source, "--method", "moments")
    if "hours" in reason:
        assert "by the moments" in message
    else:
        assert asked_for is None
        assert "cannot be calibrated" in message
    if "hours" not in reason or device == "cpu":
        assert line.startswith("scales: by least squares. The model cannot be calibrated")
        assert reason in line
        assert files(target) == files(command(source, "--method", "least-squares")[0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b"", [], "is empty"),
        (b"Too short.", [], "is too short"),
        (TEXT.encode("utf-16"), [], "is not UTF-8"),
        (TEXT.encode(), ["--method", "modelopt"], "has no use for it"),
    ],
    ids=["empty", "short", "UTF-16", "no use"],
)
def test_a_text_that_is_refused(command, text, options, message, tmp_path):
    byte_tokenizer(source := uneven().save(tmp_path / "source"))
    (tmp_path / "text").write_bytes(text)
    assert message in command(source, "--text", tmp_path / "text", *options)[1]
