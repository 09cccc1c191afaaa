"""What the host reads back from kernels. Each function takes the stand-in and the launch. Other kernels do nothing."""

import ctypes

import numpy as np

from nvfp4.llm._gpu.params import (
    MAX_QUEUED_STEPS,
    MAX_SEQUENCES,
    Penalty,
    SampledToken,
    SamplerParams,
    StepInputs,
)

from tests.helpers.stand_in.rules import require

LOGPROB = -1.5
WRITTEN_LOGITS = 16  # at the start of each row, which are ones. The rest stay zeros


def sample(gpu, launch):
    """As ptx/decoder/sample.cu, for a model that always chooses the next id up, and whose drafts are never right.

    Where a mask forbids that id, it chooses the first that the mask allows.
    """
    p, memory = SamplerParams.from_buffer_copy(launch.arguments[0]), gpu.memory
    if p.draft:
        return
    step = memory.value_at(p.step, StepInputs)
    results = _pinned(memory, p.results, SampledToken * MAX_SEQUENCES * MAX_QUEUED_STEPS)
    for row in range(0, launch.grid[0], step.width):
        options, progress = step.outputs[row], step.progress[row // step.width]
        if options.token < 0 or (token := step.tokens[options.token]).position < 0:
            continue
        memory.bytes_at(p.logits + 4 * p.pitch * row, 4 * WRITTEN_LOGITS).view(np.float32)[:] = 1
        if options.penalties:
            memory.find(options.penalties, p.vocabulary * ctypes.sizeof(Penalty))
        chosen = (token.id + 1) % p.vocabulary if options.given_id < 0 else options.given_id
        if options.mask:
            words = _pinned(memory, options.mask, ctypes.c_uint32 * -(-p.vocabulary // 32))
            allowed = np.unpackbits(np.frombuffer(words, np.uint8), bitorder="little")
            chosen = chosen if allowed[chosen] else int(allowed.argmax())
        results[progress.steps % MAX_QUEUED_STEPS][row] = SampledToken(kept=1, id=chosen, logprob=LOGPROB)
        progress.steps += 1
        if options.given_id < 0:
            has_stopped = chosen in options.stop_ids or token.position + 1 >= progress.end
            token.id, token.position = chosen, -1 if has_stopped else token.position + 1


def _pinned(memory, address, kind):
    require(memory.is_pinned(address, ctypes.sizeof(kind)), "a kernel uses {:#x}, which is not pinned", address)
    return kind.from_address(address)


KERNELS = {"sample": sample}
