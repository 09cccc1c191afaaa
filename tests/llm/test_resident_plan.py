"""Tests the resident kernel's planner, which needs no GPU."""

from dataclasses import replace

import numpy as np
import pytest

from nvfp4._core.formats import BFLOAT16
from nvfp4._tools.random_models.configs import CONFIGS
from nvfp4._tools.random_models.model import RandomCheckpoint
from nvfp4.llm._families import build_program
from nvfp4.llm._gpu.phases import Unsuitable, plan_resident
from nvfp4.llm._gpu.resident_launch import resident_launch
from nvfp4.llm._gpu.resident_params import STATIC_BYTES
from nvfp4.llm._gpu.resident_plan import AttentionPhase, DeltaNetPhase, ProductPhase
from nvfp4.llm._program import Buffer
from nvfp4.llm._weights import Weight

from tests.helpers.models import BASE, HYBRID, MOE, WIDE, WIDE_EXPERTS, WIDE_HYBRID
from tests.helpers.problems import CHIPS

LLAMA_70B = CONFIGS["Llama-3.1-8B"] | {"hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
SUITABLE = [config for name, config in CONFIGS.items() if name.startswith(("Llama", "Qwen2", "Qwen3"))]


class Shapes(RandomCheckpoint):
    def take(self, name, shape):
        return Weight(shape, (len(shape) == 2 and self._packed_format(name)) or BFLOAT16, None)


def shapes_of(config):
    return build_program(config, lambda: Shapes(config))


def plan_of(config, chip):
    return plan_resident(shapes_of(config), chip)


def handoffs_of(phase):
    """Returns the set of hand-offs that a phase reads, and the list of those that it writes."""
    if isinstance(phase, AttentionPhase):
        # With a gate, the queries start partway through the hand-off that begins with the gate.
        return {phase.qkv if phase.sigmoid_gate is None else phase.sigmoid_gate}, [phase.out, phase.parts]
    if isinstance(phase, DeltaNetPhase):
        return {phase.inputs}, [phase.out]
    x_squares, out_squares = (norm.squares if norm else None for norm in (phase.x_norm, phase.out_norm))
    inputs = {phase.x, x_squares, phase.router_logits, phase.silu_gate, phase.sigmoid_gate} - {None}
    return inputs, [each for each in (phase.out, out_squares) if each is not None]


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.has_tma])
@pytest.mark.parametrize(
    "config", [*SUITABLE, BASE, WIDE, WIDE_EXPERTS, WIDE_HYBRID], ids=lambda each: each["hidden_size"]
)
def test_a_plan_fits_the_chip_and_reads_only_what_was_sent_once(config, chip):
    chip = CHIPS[chip]
    plan = plan_of(config, chip)
    for tokens in range(1, 9 if chip.sm_count > 100 else 2):
        launch = resident_launch(plan, chip, tokens)
        assert launch.plan.grid == (chip.sm_count, 1, 1)
        assert launch.plan.shared_bytes + STATIC_BYTES <= chip.shared_bytes_each(1)
        assert 1 <= launch.in_flight[0] <= launch.in_flight[1] <= launch.slots
    sent = set()
    for phase in plan.phases:
        inputs, outputs = handoffs_of(phase)
        assert inputs <= sent
        assert len(sent | set(outputs)) == len(sent) + len(outputs)
        sent |= set(outputs)
        if isinstance(phase, ProductPhase):
            assert 0 <= (first := phase.bands.first_sm) < chip.sm_count
            assert phase.bands.count <= phase.bands.most_each * (chip.sm_count - first)
    assert (min(sent), max(sent) < plan.token_bytes) == (-plan.common_bytes, True)
    assert sum(not isinstance(phase, ProductPhase) for phase in plan.phases) == config["num_hidden_layers"]


def test_a_small_layer_goes_to_the_sms_that_its_neighbour_leaves_idle():
    _, qkvz, ba, *_ = plan_of(CONFIGS["Qwen3.6-27B"], CHIPS["H100"]).phases
    assert [(each.bands.first_sm, each.bands.most_each) for each in (qkvz, ba)] == [(0, 8), (128, 2)]


@pytest.mark.parametrize(
    ("config", "changes", "reason"),
    [
        (BASE, {"target": "sm_89"}, "no TMA"),
        (BASE, {"sm_count": 1}, "attention needs 2 SMs"),
        (BASE | HYBRID | {"linear_value_head_dim": 15, "linear_num_value_heads": 16}, {}, "an odd size"),
        (BASE | MOE | {"num_experts": 1024}, {}, "among more than 1023"),
        (BASE | MOE | {"num_experts": 20, "num_experts_per_tok": 17}, {}, "more than 16 experts"),
        (BASE | {"hidden_size": 100}, {}, "its width is not a multiple of 16"),
        (BASE | {"intermediate_size": 100}, {}, "columns are not a multiple of 16"),
        (LLAMA_70B, {"sm_count": 48}, "more than 512 rows for each SM"),
        (LLAMA_70B | {"intermediate_size": 53248}, {"shared_bytes": 100 * 1024}, "leaves no ring"),
    ],
)
def test_what_it_does_not_suit(config, changes, reason):
    chip = replace(CHIPS["H100"], **changes)
    with pytest.raises(Unsuitable, match=reason):
        resident_launch(plan_of(config, chip), chip, 1)


def edited(config, edit):
    program = shapes_of(config)
    return replace(program, body=edit(program.body))


def changed(index, **fields):
    return lambda body: [each._replace(**fields) if at == index else each for at, each in enumerate(body)]


BIAS, OTHER = Weight((96,), np.dtype("float32"), None), Buffer("other", 96, BFLOAT16)


# A dense block is: 1 norm, 2 qkv, 3 attention, 4 o, 5 norm, 6 gate and up, 7 down. With experts, 6 is the router.
@pytest.mark.parametrize(
    ("config", "edit", "reason"),
    [
        (BASE, lambda body: [*body[:5], ("new",), *body[5:]], "no phase for tuple"),
        (BASE, lambda body: [*body[:2], body[1]._replace(out=OTHER), *body[2:]], "a norm does not directly follow"),
        (BASE, lambda body: [body[0], body[2]._replace(x=body[0].out), *body[3:]], "no phase sends residual"),
        (BASE, lambda body: [*body[:3], body[2]._replace(start=16), *body[3:]], "in several parts"),
        (BASE | HYBRID, changed(3, start=500), "parts leave a gap"),
        (BASE | HYBRID, lambda body: [*body[:3], *body[4:]], "no phase sends qkvzba"),
        (BASE | HYBRID, lambda body: [*body[:13], body[12], *body[13:]], "a sigmoid gate does not directly follow"),
        (BASE | {"mlp_bias": True}, lambda body: [*body[:6], body[7], body[6], *body[8:]], "a SiLU does not directly"),
        (BASE, changed(4, x=Buffer("normed", 96, BFLOAT16)), "a layer's x has an unusual"),
        (BASE, changed(4, out=Buffer("other", 96)), "adds to something else"),
        (BASE, changed(3, head_size=128), "not all of one size"),
        (BASE, changed(6, bias=BIAS), "a gated layer has a bias"),
        (BASE | MOE, lambda body: [*body[:10], body[9], *body[10:]], "does not take their gated results"),
        (BASE | MOE, lambda body: [*body[:9], body[7], *body[9:]], "no phase sends experts' hidden"),
        (BASE | MOE, changed(9, bias=BIAS), "its experts have biases"),
        (BASE | MOE, changed(9, topk_weights=None), "not those of the router before"),
    ],
)
def test_it_refuses_a_program_that_it_does_not_wholly_recognise(config, edit, reason):
    with pytest.raises(Unsuitable, match=reason):
        plan_resident(edited(config, edit), CHIPS["H100"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Qwen4-35B-A3B", "it has several residual streams"),
        ("Nemotron-3.5-Lightning", "it has Mamba-2 layers"),
        ("Gemma-4-31B", "its attention layers are not all of one size"),
    ],
)
def test_it_refuses_a_family_in_words_that_a_user_knows(name, reason):
    with pytest.raises(Unsuitable, match=reason):
        plan_of(CONFIGS[name], CHIPS["H100"])
