"""Which operations a GPU may run at the same time."""

from nvfp4._tools.random_models.configs import CONFIGS
from nvfp4._tools.random_models.model import random_program
from nvfp4.llm._gpu.branches import Branches, with_branches
from nvfp4.llm._program import Linear, TopK

SMALL = {"num_hidden_layers": 2, "vocab_size": 16, "hidden_size": 64, "ngram_vocab_size_base": 10}


def body_of(name, **changes):
    return random_program(CONFIGS[name] | SMALL | changes).body


def branches_of(operations):
    parts = list(with_branches(operations))
    flat = [op for part in parts for run in (part if isinstance(part, Branches) else [part]) for op in run]
    assert sorted(map(id, flat)) == sorted(map(id, operations))
    return [[[type(op).__name__ for op in run] for run in part] for part in parts if isinstance(part, Branches)]


def test_a_shared_expert_runs_beside_the_routed_ones():
    assert branches_of(body_of("Qwen4-35B-A3B")) == [[["TopK", "Linear"], ["Linear", "SigmoidGate", "Linear"]]] * 2


def test_a_shared_expert_that_has_joined_the_others_leaves_no_branch():
    assert branches_of(body_of("Qwen3.6-35B-A3B")) == []


def test_a_lone_layer_is_no_branch():
    assert branches_of(body_of("Nemotron-3.5-Lightning", hybrid_override_pattern="*E")) == []


def test_experts_that_take_another_layers_result_wait_for_it():
    assert branches_of(body_of("Nemotron-3.5-Lightning", hybrid_override_pattern="*E", moe_latent_size=32)) == []


def test_nothing_is_overwritten_while_the_other_branch_reads_it():
    operations = body_of("Qwen4-35B-A3B")
    at = next(at for at, op in enumerate(operations) if isinstance(op, Linear) and op.experts)
    shared_gated = operations[at - 3]
    operations[at] = operations[at]._replace(out=shared_gated.x)
    assert len(branches_of(operations)) == 1


def test_a_part_of_a_step_has_branches_only_where_it_has_both_their_ends():
    operations = body_of("Qwen4-35B-A3B")
    first, second = (at for at, op in enumerate(operations) if isinstance(op, TopK))
    assert [len(branches_of(part)) for part in (operations[first:], operations[:second], operations[first:second])] == [
        1,
        1,
        0,
    ]
