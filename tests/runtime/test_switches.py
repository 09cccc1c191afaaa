import numpy as np
import pytest

import nvfp4
from nvfp4._plan.choose import key_of
from nvfp4._plan.kernels import Direct
from nvfp4._runtime import caches, tuned

from tests.helpers.problems import problem
from tests.helpers.products import ones, poison

pytestmark = pytest.mark.gpu


@pytest.fixture
def multiply_twice(tmp_path, monkeypatch, capsys):
    """Gives what that prints."""

    def run(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        caches.reset()
        w, x = ones((40, 512)).tensor(), np.ones(512, "bfloat16")
        wrapped = nvfp4.Tensor(nvfp4.to_device(w.codes), nvfp4.to_device(w.scales))
        for _ in range(2):
            assert (nvfp4.gemv(wrapped, nvfp4.to_device(x), out=poison(40, device="cuda")).numpy() == 512).all()
        return capsys.readouterr().err

    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path))
    yield run
    caches.reset()


def test_the_log_gives_each_choice_once_with_its_source(gpu, multiply_twice):
    key = key_of(problem(40, 512), False)
    assert multiply_twice(NVFP4_LOG="0") == ""
    [by_rule] = multiply_twice(NVFP4_LOG="1").splitlines()
    assert by_rule.startswith(f"nvfp4: {key} on cuda:0: Direct(")
    assert by_rule.endswith("from the rules")

    tuned.save(gpu, {key: Direct(2, 1, 5)})
    assert multiply_twice().endswith(f"{Direct(2, 1, 5)}, from the tuning\n")
    assert multiply_twice(NVFP4_RULES_ONLY="1").splitlines() == [by_rule]
