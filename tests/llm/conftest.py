import pytest

from nvfp4.llm._cpu import operations as _cpu
from nvfp4.llm._gpu import memory as _memory


@pytest.fixture
def unread(monkeypatch):
    """Fails the test if any weight is read."""
    for module in _cpu, _memory:
        monkeypatch.setattr(module, "read_all", lambda *_: pytest.fail("weights were read"))
