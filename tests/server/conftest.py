import pytest

from tests.helpers.servers import parrot, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(parrot(tmp_path_factory.mktemp("parrot"))) as running:
        yield running
