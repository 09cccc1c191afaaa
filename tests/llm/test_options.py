"""A bad option is a ValueError at the call, which names it."""

import itertools
import math

import numpy as np
import pytest

from nvfp4.llm import Model

from tests.helpers.models import Toy

NEVER = True, False, np.True_, math.nan, np.float32("nan"), math.inf, np.float32("inf"), 1j, b"1", "", [None], object()
BAD = {
    "max_tokens": [-1, 1.0, "1"],
    "temperature": [-0.1, "1", 10**400],
    "top_k": [-1, 1.0],
    "top_p": [-0.1, 1.1],
    "seed": [-1, 2**64, 1.0],
    "stop_ids": [-1, 260, 1.0, "1", [260], [True], [[1]], {1: 1}, np.ones(2), itertools.repeat(1)],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, -1, 1e7],
    "presence_penalty": [-2.1, 2.1],
    "frequency_penalty": [-2.1, 2.1],
    "logit_bias": [[(1, 1)], {1: 101}, {1: math.nan}, {1: True}, {260: 1}, {"a": 1}, {True: 1}, {1: 1, "1": 2}],
    "stop": [1, [""], ["a", 1], "a" * 1025, ["a"] * 257, {"a": 1}],
    "top_logprobs": [None, -1, 21, 1.0],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(Toy(vocab_size=260).save(tmp_path_factory.mktemp("model")), device="cpu")


@pytest.mark.parametrize("name", BAD)
def test_a_bad_option_is_refused(model, name):
    for value in (*NEVER, *BAD[name]):
        with pytest.raises(ValueError, match=f"^{name} (must|has)"):
            model.generate([1], **{name: value})


def test_options_can_be_checked_without_a_model():
    Model.check_options(top_p=0.5, stop="a", logit_bias={200_000: 1}, tools=[{}], seed=None)
    for name in (*BAD, "tools", "template_options"):
        with pytest.raises(ValueError, match=f"^{name} must"):
            Model.check_options(**{name: math.nan})
    with pytest.raises(TypeError, match="no option top_q"):
        Model.check_options(top_q=1)


@pytest.mark.filterwarnings("error")
def test_numpys_numbers_are_numbers(model):
    options = {"max_tokens": np.uint8(5), "temperature": np.float32(0.5), "top_p": np.float16(0.5), "seed": np.int64(1)}
    plain = {name: value.item() for name, value in options.items()}
    assert list(model.generate([1], **options)) == list(model.generate([1], **plain)) != []


@pytest.mark.parametrize("options", [*({"drafts": each} for each in (8, -1, False, 0.0, "0")), {"context": True}])
def test_a_bad_option_of_the_model_is_refused_before_it_is_looked_for(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Model("/nowhere", **options)
