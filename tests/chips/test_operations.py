"""An operation that a device has no code for is an error, and is not skipped."""

import dataclasses
from typing import NamedTuple

import pytest

from nvfp4.llm import Model
from nvfp4.llm._program import Buffer

from tests.helpers.models import Toy


class Negate(NamedTuple):
    x: Buffer


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_unknown_operation(device, stand_in, tmp_path):
    program = Model(Toy().save(tmp_path), device="cpu")._runner._program
    program = dataclasses.replace(program, body=[*program.body, Negate(program.body[0].out)])
    stand_in("H100")
    with pytest.raises(AssertionError, match="Negate"):
        Model._of(program, device, 16).logits([1])
