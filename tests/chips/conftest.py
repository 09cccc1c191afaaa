import functools
from contextlib import ExitStack

import pytest

from cubin_build import toolchain

from tests.helpers.sparse import skip_large_weights, write_sparse
from tests.helpers.stand_in import CHIPS, standing_in


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    """Gives the folder of the full-size checkpoint with that name."""
    return functools.cache(lambda name, **changes: write_sparse(name, tmp_path_factory.mktemp("sparse"), **changes))


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes the named chip cuda:0 for the rest of the test, with no kept verdicts. It leaves large weights unread."""
    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path / "cache"))
    for name in "NVFP4_LAUNCHES", "NVFP4_NO_GRAPHS":
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:

        def start(chip, **traits):
            stack.close()
            if CHIPS[chip].capability >= (10, 0) and toolchain.missing_packages():
                pytest.skip("Blackwell's cubins are left out of the build, for want of a sound nvcc")
            gpu = stack.enter_context(standing_in(chip, most_copied_bytes=1 << 20, **traits))
            skip_large_weights(stack.enter_context(pytest.MonkeyPatch.context()), gpu)
            return gpu

        yield start
