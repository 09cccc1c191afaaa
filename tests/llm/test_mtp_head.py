"""Drafts from a checkpoint's MTP head."""

import functools
import warnings

import numpy as np
import pytest

from nvfp4._tools.reference.products import Sample
from nvfp4.llm import Model
from nvfp4.llm._drafts.lookup import PromptLookup
from nvfp4.llm._drafts.mtp import MtpDrafts
from nvfp4.llm._gpu import cheaper_mtp, costs
from nvfp4.llm._gpu.attention import Context
from nvfp4.llm._gpu.calls.kernel_call import StepShape
from nvfp4.llm._gpu.launches import Launcher, in_order
from nvfp4.llm._options import Options
from nvfp4.llm._program import Linear
from nvfp4.llm._runner import Segment, Sequence

from tests.helpers.answers import ids_of
from tests.helpers.checkpoint_files import E4M3, save_index
from tests.helpers.models import HYBRID, HYBRID_MOE, Toy, assert_runs_as, random_ids, relative_errors, with_mtp


@pytest.fixture
def trained(fixtures):
    return fixtures / "models" / "qwen3.5", np.load(fixtures / "models" / "qwen3.5" / "logits.npz")


@pytest.mark.parametrize("drafts", [*range(8), None])
def test_the_trained_fixture_gives_its_tokens_in_few_rounds(trained, drafts, decoder_device, monkeypatch):
    """On a GPU, rounding may change a token whose margin is small. The answer then goes on from the fixture's."""
    # On a GPU, drafts do not pay in a model of four layers. These are the costs in a large one.
    monkeypatch.setattr(costs.Costs, "of", lambda self, counts, *_: [1 + 0.13 * each for each in counts])
    folder, stored = trained
    model, rounds = Model(folder, device=decoder_device, drafts=drafts), 0
    for prompt, wanted, margins in zip(
        *(stored[name].tolist() for name in ("prompts", "greedy", "margins")), strict=True
    ):
        done = 0
        while done < len(wanted):
            answer = model.generate(prompt + wanted[:done], max_tokens=len(wanted) - done, temperature=0, stop_ids=())
            for token in answer:
                done += 1
                if token.id != wanted[done - 1]:
                    assert decoder_device != "cpu"
                    assert margins[done - 1] < 0.1
                    break
            rounds += answer.steps
            answer.close()
        rounds -= 1
    tokens_per_round = stored["greedy"][:, 1:].size / rounds
    if not drafts:
        assert tokens_per_round == 1 if drafts == 0 else tokens_per_round > 1.3
    else:
        assert tokens_per_round >= 0.98 * stored["tokens_per_round"][min(drafts, 3) - 1]


@pytest.mark.gpu
def test_a_head_in_nvfp4_drafts_nearly_as_well(trained, monkeypatch):
    monkeypatch.setattr(cheaper_mtp, "_FEWEST_VALUES", 0)
    folder, stored = trained
    model = Model(folder, device="cuda", drafts=3)
    assert {each.w.format.name for each in model._runner._program.mtp.draft if isinstance(each, Linear)} == {"nvfp4"}
    answers = [model.generate(each, max_tokens=128, temperature=0, stop_ids=()) for each in stored["prompts"].tolist()]
    assert [len(list(each)) for each in answers] == [128] * 4
    tokens_per_round = 4 * 127 / sum(each.steps - 1 for each in answers)
    print(f"{tokens_per_round:.3f} tokens a round")
    assert tokens_per_round > 0.9 * stored["tokens_per_round"][2]


@pytest.mark.gpu
def test_a_heads_experts_in_nvfp4_give_nearly_the_same_logits(fixtures, monkeypatch):
    monkeypatch.setattr(cheaper_mtp, "_FEWEST_VALUES", 1000)
    stored = np.load(fixtures / "models" / "qwen3.5-moe" / "logits.npz")
    got = draft_logits(Model(fixtures / "models" / "qwen3.5-moe", device="cuda"), stored["tokens"][:41].tolist())
    wanted = stored["draft_logits"][:40]
    assert 0.05 < np.median(relative_errors(got, wanted)) < 0.4


def draft_logits(model, ids, context=Context.SHORT):
    """The head's guess after each id but the first, when it and all before it are true."""
    runner, sequence, rows = model._runner, Sequence(ids, Options()), []
    mtp = runner._program.mtp
    pages = [runner.new_page() for _ in range(0, len(ids), runner.page_tokens)]
    segment = functools.partial(
        Segment, sequence, pages=pages, state=[runner.new_page() for _ in range(runner.layout.state_pages)]
    )
    for at in range(1, len(ids)):
        list(runner.run([segment(at - 1, at, samples=False)]))
        batch = [segment(at, at + 1, samples=True)]
        if model.device == "cpu":
            runner._interpreter.forward(batch, mtp.start + mtp.draft)
            rows.append(runner._interpreter.buffers[runner._program.logits][0, 0])
            continue
        with runner._current():
            runner._inputs.write_batch(batch)
            list(
                runner._queue.repeat(
                    [
                        in_order(
                            Launcher(StepShape(runner._memory, 1, is_decode=True, context=context)).of(
                                mtp.start + mtp.draft
                            )
                        )
                    ]
                )
            )
        rows.append(runner.last_logits())
    return np.stack(rows)


@pytest.mark.parametrize(
    ("name", "bound"), [("qwen3.5", 0.01), ("qwen3.5-moe", 0.03), ("nemotron-h", 0.03), ("qwen4-moe", 0.03)]
)
def test_the_fixtures_draft_logits(fixtures, name, bound, device):
    stored = np.load(fixtures / "models" / name / "logits.npz")
    got = draft_logits(Model(fixtures / "models" / name, device=device), stored["tokens"].tolist())
    errors = relative_errors(got, stored["draft_logits"])
    assert errors.max() <= 1e-4 if device == "cpu" else np.median(errors) <= bound
    assert errors[:4].max() <= 4 * bound  # where a token that should be hidden would matter most
    # In qwen3.5-moe, two experts are within 0.002 at position 181, and taking the other moves a sixth of the rows.
    if name != "qwen3.5-moe":
        assert np.percentile(errors, 90) <= 0.06


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_the_draft_logits_by_flash_attention_and_in_8_bits(fixtures, kv_bits, device):
    stored = np.load(fixtures / "models" / "qwen3.5" / "logits.npz")
    model, wanted = Model(fixtures / "models" / "qwen3.5", device=device, kv_bits=kv_bits), stored["draft_logits"][:40]
    got = draft_logits(model, stored["tokens"][:41].tolist(), Context.SHARED)
    errors = relative_errors(got, wanted)
    assert (np.median(errors) <= 0.02, errors[:4].max() <= 0.04) == (True, True), errors


FC, UP = "mtp.fc.weight", "mtp.layers.0.mlp.up_proj"
ONES = np.ones((96, 96), np.float32)
DAMAGE = {  # changes to the tensors, where None takes one away, and to the config
    "lacks mtp.norm": ({"mtp.norm.weight": None}, {}),
    "mtp.fc must have shape": ({FC: ONES}, {}),
    "has mtp.draft_lm_head": ({"mtp.draft_lm_head.weight": ONES}, {}),
    "has mtp.layers.1.norm": ({"mtp.layers.1.norm.weight": ONES[0]}, {}),
    "mtp_num_hidden_layers to 0": ({}, {"mtp_num_hidden_layers": 0}),
    "mtp_num_hidden_layers to 2": ({}, {"mtp_num_hidden_layers": 2}),
    "mtp_num_hidden_layers to 'one'": ({}, {"mtp_num_hidden_layers": "one"}),
    "mtp_use_dedicated_embeddings": ({}, {"mtp_use_dedicated_embeddings": True}),
    "it is MXFP8": ({f"{UP}.weight": np.ones((160, 96), E4M3), f"{UP}.weight_scale": np.ones((160, 3), np.uint8)}, {}),
    "up_proj of .* cannot be used": ({f"{UP}.weight": None, f"{UP}.qweight": np.ones((12, 160), np.int32)}, {}),
    "has model.layers.2.* declares no such MTP head": (
        {"model.layers.2.eh_proj.weight": ONES, "model.layers.2.input_layernorm.weight": ONES[0]},
        {},
    ),
}


def assert_runs_without_its_head(folder, cause, wanted):
    """`wanted` is the model as it would be with no head in its files."""
    with pytest.warns(
        UserWarning, match=f"runs without its MTP head, and drafts by prompt lookup: .*{cause}"
    ) as caught:
        model = Model(folder, device="cpu")
    assert [each.filename for each in caught] == [__file__]
    assert model._runner._program.mtp is None
    np.testing.assert_array_equal(model.logits([1, 2, 3]), wanted.logits([1, 2, 3]))
    answer = model.generate(random_ids(5), max_tokens=40, logit_bias={4: 100})
    assert (ids_of(answer), answer.steps < 30) == ([4] * 40, True)
    with warnings.catch_warnings(action="error"):
        Model(folder, device="cpu", drafts=0)


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    """It is in 16 bits, so it also shows that a quantised head does not keep a model from being quantised."""
    return Model(Toy("nothing", **HYBRID).save(tmp_path_factory.mktemp("headless")), device="cpu")


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_or_unknown_head_is_left_out_unless_drafts_are_asked_for(cause, headless, tmp_path):
    toy, (tensors, settings) = with_mtp(Toy("nothing", **HYBRID)), DAMAGE[cause]
    toy.values = {name: values for name, values in (toy.values | tensors).items() if values is not None}
    toy.config |= settings
    with pytest.raises(ValueError, match=f"MTP head cannot be used, and drafts=0 runs without it: .*{cause}"):
        Model(toy.save(tmp_path), device="cpu", drafts=1)
    assert_runs_without_its_head(tmp_path, cause, headless)


@pytest.mark.parametrize(
    "tensors",
    [
        {f"{UP}.weight": np.full((160, 96), np.inf, np.float32)},
        {f"{UP}.weight": np.full((160, 96), np.nan, E4M3), f"{UP}.weight_scale": np.float32(1)},
        {f"{UP}.weight": np.ones((160, 96), E4M3), f"{UP}.weight_scale": np.float32("nan")},
        {f"{UP}.weight": Sample(np.zeros((160, 48), np.uint8), np.full((160, 6), 0x7F, np.uint8))},
    ],
    ids=["dense", "FP8", "a scale of FP8", "a scale of NVFP4"],
)
def test_a_head_with_a_value_that_is_not_finite_is_left_out(tensors, headless, tmp_path):
    toy = with_mtp(Toy("nothing", **HYBRID))
    toy.values |= tensors
    assert_runs_without_its_head(toy.save(tmp_path), UP, headless)


@pytest.mark.parametrize("cause", ["is missing", "is truncated", "lacks the tensor"])
def test_a_head_that_only_the_index_has_is_left_out(cause, headless, tmp_path):
    toy = with_mtp(Toy("nothing", **HYBRID))
    places = {name: "mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in toy.values}
    toy.write(tmp_path, {name: values for name, values in toy.values.items() if not name.startswith("mtp.")})
    if cause == "is truncated":
        (tmp_path / "mtp.safetensors").write_bytes(bytes(9))
    elif cause == "lacks the tensor":
        places = dict.fromkeys(places, "model.safetensors")
    save_index(tmp_path, places)
    assert_runs_without_its_head(tmp_path, cause, headless)
    save_index(tmp_path, places | {"lm_head.bias": places[FC]})
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        Model(tmp_path, device="cpu")


def test_a_fault_of_the_model_is_not_blamed_on_its_head(tmp_path):
    toy = Toy(**HYBRID)
    toy.values |= {"model.layers.2.eh_proj.weight": ONES, "model.layers.1.mlp.norm.weight": ONES[0]}
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match=r"has model\.layers\.1\.mlp"):
        Model(toy.save(tmp_path), device="cpu")


def test_a_head_whose_logits_are_nan_is_named(tmp_path, decoder_device):
    toy = with_mtp(Toy(**HYBRID))
    assert isinstance(Model(toy.save(tmp_path), device=decoder_device)._drafting.source, MtpDrafts)
    toy.values["mtp.fc.weight"][3, 5] = np.nan
    with pytest.raises(ValueError, match="the MTP head's logits are NaN"):
        list(Model(toy.save(tmp_path), device=decoder_device, drafts=2).generate([1, 2], max_tokens=9))


@pytest.mark.parametrize("config", [{}, HYBRID, HYBRID_MOE], ids=["text", "hybrid", "experts"])
def test_rejected_drafts_leave_no_trace(config, decoder_device, tmp_path):
    """In a model whose logits depend strongly on all that came before, against transformers."""
    toy = with_mtp(Toy(**config)) if config else Toy()
    model = Model(toy.save(tmp_path), device=decoder_device, drafts=4)
    assert_runs_as(model, Toy(**config).logits, random_ids(model._runner.page_tokens - 20), count=60)
    answer = model.generate([1], max_tokens=60, temperature=1, seed=0)
    assert len(list(answer)) == 60
    assert 20 < answer.steps <= (55 if config else 60)


def test_a_checkpoint_without_its_head_drafts_from_the_text(tmp_path):
    model = Model(Toy(**HYBRID, mtp_num_hidden_layers=1).save(tmp_path), device="cpu", drafts=3)
    answer = model.generate(random_ids(5), max_tokens=9, logit_bias={4: 100})
    assert (ids_of(answer), answer.steps, type(model._drafting.source)) == ([4] * 9, 4, PromptLookup)
