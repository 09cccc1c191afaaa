import pytest

from nvfp4.llm._cpu import operations as _cpu
from nvfp4.llm._gpu import memory as _memory
from nvfp4.llm._gpu import resident as _resident
from nvfp4.llm._gpu import runner as _gpu
from nvfp4.llm._gpu.phases import plan_resident


@pytest.fixture
def unread(monkeypatch):
    """Fails the test if any weight is read."""
    for module in _cpu, _memory:
        monkeypatch.setattr(module, "read_all", lambda *_: pytest.fail("weights were read"))


@pytest.fixture
def lost_handoff(monkeypatch):
    """The first attention sends its results to the wrong place."""

    def plan(step, chip):
        plan = plan_resident(step, chip)
        plan.phases[2].out = plan.phases[2].parts
        return plan

    monkeypatch.setattr(_gpu, "plan_resident", plan)
    monkeypatch.setattr(_resident, "_PATIENCE", 10_000)
