"""The sizes of DeltaNet's state and scratch memory. They must agree with ptx/decoder/delta_net.cu."""

import ctypes

from ..._core.formats import FLOAT32
from ..._core.sizes import round_up
from .._program import DeltaNet
from .params import FEW_TOKENS, PAGE_TOKENS, STATE_SIZE, DeltaUpdate


def convolved_heads(op: DeltaNet) -> int:
    return 2 * op.key_heads + op.value_heads


def state_bytes(op: DeltaNet) -> int:
    taps, channels = op.convolution.shape
    nbytes = FLOAT32.itemsize * (op.value_heads * STATE_SIZE**2 + (taps - 1 + FEW_TOKENS) * channels)
    return round_up(nbytes, 256)


def mixed_bytes(op: DeltaNet) -> int:
    return FLOAT32.itemsize * PAGE_TOKENS * convolved_heads(op) * STATE_SIZE


def gates_bytes(op: DeltaNet) -> int:
    return FLOAT32.itemsize * PAGE_TOKENS * op.value_heads * 2


def updates_bytes(op: DeltaNet, tokens: int) -> int:
    return tokens * op.value_heads * ctypes.sizeof(DeltaUpdate)
