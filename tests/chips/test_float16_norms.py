"""On every chip, the layers before attention and DeltaNet run with float16 inputs."""

import re

import pytest

from nvfp4.llm import Model
from nvfp4.llm._gpu import float16_norms

from tests.helpers.stand_in import CHIPS


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("name", "formats"), [("Llama-3.1-8B", {"nvfp4"}), ("Qwen3.6-27B", {"fp8", "bfloat16"})])
def test_products_take_float16(name, formats, chip, stand_in, sparse, monkeypatch):
    monkeypatch.setattr(float16_norms, "_fits_float16", lambda _: True)  # A sparse file's norms are zeros, and do not.
    gpu = stand_in(chip)
    model = Model(sparse(name, num_hidden_layers=4), device="cuda", drafts=0)
    assert len(list(model.generate(range(530), max_tokens=2))) == 2
    found = (re.search(r"_(nvfp4|fp8|bfloat16)_float16", kernel) for kernel in gpu.launched)
    assert {each[1] for each in found if each} == formats
