import pytest

from tests.helpers.servers import parrot, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(parrot(tmp_path_factory.mktemp("parrot"))) as running:
        yield running


@pytest.fixture(scope="module")
def _served_agent(tmp_path_factory):
    from tests.helpers.agents import Agent

    agent = Agent(tmp_path_factory.mktemp("agent"))
    with serving(agent.model) as agent.server:
        yield agent


@pytest.fixture
def agent(_served_agent):
    _served_agent.text = None
    return _served_agent
