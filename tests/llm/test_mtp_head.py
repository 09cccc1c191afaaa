"""Drafts from a checkpoint's MTP head."""

import functools

import numpy as np
import pytest

from nvfp4.llm import Model
from nvfp4.llm._gpu import cheaper_mtp, costs
from nvfp4.llm._gpu.launches import Launcher, in_order
from nvfp4.llm._options import Options
from nvfp4.llm._program import Linear
from nvfp4.llm._runner import Segment, Sequence

from tests.helpers.answers import ids_of
from tests.helpers.models import HYBRID, HYBRID_MOE, Toy, assert_runs_as, random_ids, with_mtp


@pytest.fixture
def trained(fixtures):
    return fixtures / "models" / "qwen3.5", np.load(fixtures / "models" / "qwen3.5" / "logits.npz")


@pytest.mark.parametrize("drafts", [*range(8), None])
def test_the_trained_fixture_gives_its_tokens_in_few_rounds(trained, drafts, decoder_device, monkeypatch):
    """On a GPU, rounding may change a token whose margin is small. The answer then goes on from the fixture's."""
    # On a GPU, drafts do not pay in a model of four layers. These are the costs in a large one.
    monkeypatch.setattr(costs.Costs, "of", lambda self, drafts, position: 1 + 0.13 * drafts)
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
    assert 0.05 < np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)) < 0.4


def draft_logits(model, ids):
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
            list(runner._repeat([in_order(Launcher(runner._memory, 1, is_decode=True).of(mtp.start + mtp.draft))]))
        rows.append(runner.last_logits())
    return np.stack(rows)


@pytest.mark.parametrize(("name", "bound"), [("qwen3.5", 0.01), ("qwen3.5-moe", 0.03)])
def test_the_fixtures_draft_logits(fixtures, name, bound, device):
    stored = np.load(fixtures / "models" / name / "logits.npz")
    got = draft_logits(Model(fixtures / "models" / name, device=device), stored["tokens"].tolist())
    errors = np.linalg.norm(got - stored["draft_logits"], axis=1) / np.linalg.norm(stored["draft_logits"], axis=1)
    assert errors.max() <= 1e-4 if device == "cpu" else np.median(errors) <= bound
    assert errors[:4].max() <= 4 * bound  # where a token that should be hidden would matter most


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda toy: toy.values.pop("mtp.norm.weight"), "lacks mtp.norm"),
        (lambda toy: toy.values.update({"mtp.fc.weight": np.ones((96, 96), np.float32)}), "mtp.fc must have shape"),
        (lambda toy: toy.values.update({"mtp.layers.1.norm.weight": np.ones(96, np.float32)}), "has mtp.layers.1.norm"),
        (lambda toy: toy.config.update(mtp_num_hidden_layers=2), "mtp_num_hidden_layers"),
        (lambda toy: toy.config.update(mtp_use_dedicated_embeddings=True), "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_damaged_or_unknown_head_is_named_and_can_be_left_out(damage, cause, tmp_path):
    damage(toy := with_mtp(Toy(**HYBRID)))
    for drafts in None, 2:
        with pytest.raises(ValueError, match=f"MTP head cannot be used, and drafts=0 runs without it: .*{cause}"):
            Model(toy.save(tmp_path), device="cpu", drafts=drafts)
    assert len(list(Model(tmp_path, device="cpu", drafts=0).generate([1], max_tokens=3))) == 3


def test_a_head_whose_logits_are_nan_is_named(tmp_path, decoder_device):
    toy = with_mtp(Toy(**HYBRID))
    assert Model(toy.save(tmp_path), device=decoder_device)._drafting.has_mtp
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
    assert (ids_of(answer), answer.steps, model._drafting.has_mtp) == ([4] * 9, 4, False)
