"""Times a mixture of experts, with 8 of 128 chosen for each token, in the shapes of Qwen3-30B-A3B.

    pip install torch
    python -m tests.benchmarks.experts

It first times the gated layer with every token choosing the same experts. Then it times the gated and down layers for a
prompt whose tokens choose random experts, beside torch's grouped product on bfloat16 weights. torch is given its tokens
already sorted by expert, and neither its activation nor its sum over experts is timed. Every result is checked against
float64 first.
"""

import functools

import numpy as np
import torch

import nvfp4
from nvfp4 import _driver
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Workload, random_ids, random_weights
from nvfp4._tools.reference.products import expect_gated, expect_gemv

from tests.benchmarks.peers import PEER_TOLERANCE
from tests.helpers import products

EXPERTS, SLOTS, HIDDEN, INNER = 128, 8, 2048, 768
PROMPT = 512


poison = functools.partial(products.poison, dtype="bfloat16", device="cuda")


def time_same_experts(timer, rng, samples, copies, tokens):
    """Returns the gated layer's µs. Each call takes other experts or another copy, so its weights are not in L2."""
    x, out = rng.standard_normal((tokens, 1, HIDDEN)).astype("bfloat16"), poison(tokens, SLOTS, INNER)
    all_ids = [np.tile(chosen, (tokens, 1)) for chosen in rng.permutation(EXPERTS).astype(np.int32).reshape(-1, SLOTS)]
    vectors, on_gpu = nvfp4.to_device(x), [nvfp4.to_device(ids) for ids in all_ids]
    calls = [
        lambda stream, w=w, ids=ids: nvfp4.gated_gemv(*w[:2], vectors, experts=ids, out=out, stream=stream)
        for w in copies
        for ids in on_gpu
    ]
    calls[0](timer.stream)
    products.assert_meets(expect_gated(*samples[:2], x, all_ids[0]), out)
    return timer.chain(calls)


def time_prompt(timer, rng, samples, copies):
    """Returns the µs of both layers by nvfp4, and by torch."""
    x, ids = rng.standard_normal((PROMPT, 1, HIDDEN)).astype("bfloat16"), random_ids(rng, PROMPT, SLOTS, EXPERTS)
    factors = rng.random(ids.shape, np.float32)
    vectors, chosen, weights = map(nvfp4.to_device, (x, ids, factors))
    hidden, out = poison(PROMPT, SLOTS, INNER), poison(PROMPT, HIDDEN)

    def ours(stream, gate, up, down):
        nvfp4.gated_gemv(gate, up, vectors, experts=chosen, out=hidden, stream=stream)
        nvfp4.gemv(down, hidden, experts=chosen, expert_weights=weights, out=out, stream=stream)

    ours(timer.stream, *copies[0])
    products.assert_meets(expect_gated(*samples[:2], x, ids), hidden)
    each_slot = expect_gemv(samples[2], hidden.numpy(), ids=ids)
    products.assert_meets(each_slot.summed_over(ids, factors), out)

    gate, up, down = (torch.from_dlpack(w.dequantize(dtype="bfloat16")) for w in copies[0])
    gate_up, order = torch.cat([gate, up], dim=1), np.argsort(ids.ravel(), kind="stable")
    ends = torch.from_numpy(np.bincount(ids.ravel(), minlength=EXPERTS).cumsum()).to("cuda", torch.int32)
    sorted_x = torch.from_dlpack(vectors)[order // SLOTS, 0]
    sorted_hidden = torch.from_dlpack(hidden).flatten(0, 1)[order]

    def theirs(_):
        return torch._grouped_mm(sorted_x, gate_up.mT, offs=ends), torch._grouped_mm(sorted_hidden, down.mT, offs=ends)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(timer.stream)):
        result = theirs(None)[1].float().cpu().numpy()[np.argsort(order)].reshape(each_slot.values.shape)
        if not (error := each_slot.relative_error(result)) <= PEER_TOLERANCE:
            raise SystemExit(f"torch's relative error is {error}")
        grouped = timer.chain([theirs])
    return timer.chain([lambda stream, w=w: ours(stream, *w) for w in copies]), grouped


def main():
    timer, rng = Timer(_driver.get_device(0)), np.random.default_rng(0)
    samples = random_weights(rng, Workload(INNER, HIDDEN, gated=True, experts=EXPERTS))
    samples += random_weights(rng, Workload(HIDDEN, INNER, experts=EXPERTS))
    count = timer.copies_for(sum(w.codes.nbytes + w.scales.nbytes for w in samples[:2]))
    copies = [[w.tensor().to("cuda") for w in samples] for _ in range(count)]
    print(f"{timer.device.name}, torch {torch.__version__}; µs")
    one, sixteen = (time_same_experts(timer, rng, samples, copies, tokens) for tokens in (1, 16))
    print(f"gated, on the same experts: {one:.1f} for 1 token and {sixteen:.1f} for 16, or {sixteen / one:.2f}×")
    ours, grouped = time_prompt(timer, rng, samples, copies)
    print(f"{PROMPT} tokens, gated then down: {ours:.0f}, and {grouped:.0f} for torch, or {ours / grouped:.2f}×")


if __name__ == "__main__":
    main()
