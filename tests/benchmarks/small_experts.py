"""Times a layer of Qwen3.6-35B's experts with 2 to 512 tokens, beside a plain read of the experts that they chose.

    pip install torch humming-kernels
    python -m tests.benchmarks.small_experts

A layer is a `gated_gemv` and then a `gemv` that sums over the slots. A token has 8 of 256 experts, and a shared one.
With skewed routes, the nth most popular expert is 1/n as likely as the first. Results are first compared with float64.

The sum needs scratch memory. A call of `gemv` allocates that, and cannot overlap the kernel before. The decoder brings
its own, so both ways are timed. Humming's time is that of its two products alone, with no sort, activation or sum.
"""

import numpy as np
import torch

import nvfp4
from nvfp4 import _driver
from nvfp4._core.formats import UINT8
from nvfp4._core.operands import Operands, addresses_of, layouts_of
from nvfp4._ops.gemv import read_operands
from nvfp4._plan.problem import describe
from nvfp4._runtime.gemv import prepare
from nvfp4._runtime.transfer import allocate
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Workload, random_weights
from nvfp4._tools.reference.products import Sample

from tests.benchmarks.humming_layers import experts_product, humming_layer
from tests.benchmarks.peers import PEER_TOLERANCE

ROUTED, CHOSEN, HIDDEN, INNER = 256, 8, 2048, 512
TOKENS, LAYERS = (2, 3, 4, 8, 16, 32, 64, 128, 512), 12


class Layer:
    """One call's operands."""

    def __init__(self, rng, weights, tokens, skew):
        popularity = -skew * np.log(1 + rng.permutation(ROUTED))
        routed = np.argsort(popularity + rng.gumbel(size=(tokens, ROUTED)))[:, -CHOSEN:]
        self.ids = torch.tensor(np.pad(routed, ((0, 0), (0, 1)), constant_values=ROUTED), dtype=torch.int32).cuda()
        self.weights, self.factors = weights, torch.rand(self.ids.shape, device="cuda")
        self.x = torch.randn(tokens, 1, HIDDEN, dtype=torch.bfloat16, device="cuda")
        self.hidden = torch.empty(*self.ids.shape, INNER, dtype=torch.bfloat16, device="cuda")
        self.out = torch.empty(tokens, HIDDEN, device="cuda")

    def by_gemv(self, stream):
        gate, up, down = self.weights
        nvfp4.gated_gemv(gate, up, self.x, experts=self.ids, out=self.hidden, stream=stream)
        nvfp4.gemv(down, self.hidden, experts=self.ids, expert_weights=self.factors, out=self.out, stream=stream)

    def as_in_the_decoder(self, scratch):
        (gate, up, down), launches = self.weights, []
        for operands in (
            Operands(gate, self.x, up, experts=self.ids, out=self.hidden),
            Operands(down, self.hidden, experts=self.ids, expert_weights=self.factors, out=self.out),
        ):
            views = read_operands(operands)[0]
            prepared = prepare(describe(layouts_of(views)), None, True, True)
            assert prepared.scratch_bytes <= scratch.nbytes
            launches.append(prepared.bind_with(addresses_of(views), scratch.pointer))
        return lambda stream: [each(stream) for each in launches]

    def by_humming(self, gate_and_up, down, values=None):
        """With `values`, it first compares both products for the last token with float64."""
        both, slots = (self.x.new_full((self.ids.numel(), rows), torch.nan) for rows in (2 * INNER, HIDDEN))
        first = experts_product(gate_and_up, self.x[:, 0], self.ids, both)
        second = experts_product(down, self.hidden.flatten(0, 1), self.ids, slots)
        if values:
            first(), second()
            gate, up, down = (each[self.ids[-1].long()] for each in values)
            x, hidden = self.x[-1, 0].double(), self.hidden[-1, :, :, None].double()
            for got, wanted in (both, torch.cat([gate, up], 1) @ x), (slots, (down @ hidden)[..., 0]):
                if not (got[-len(wanted) :] - wanted).norm() <= PEER_TOLERANCE * wanted.norm():
                    raise SystemExit("a result of Humming's is wrong")
        return lambda stream: (first(), second())

    def check(self, call, stream, values):
        self.hidden.fill_(torch.nan), self.out.fill_(torch.nan)
        call(stream)
        hidden, out = (torch.zeros_like(each, dtype=torch.float64) for each in (self.hidden, self.out))
        for expert in self.ids.unique():
            (gate, up, down), (tokens, slots) = (each[expert] for each in values), torch.where(self.ids == expert)
            x = self.x[tokens, 0].double()
            hidden[tokens, slots] = torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
            out[tokens] += self.factors[tokens, slots, None] * (self.hidden[tokens, slots].double() @ down.T)
        if not all(
            torch.allclose(*pair, 2**-7, 1e-3) for pair in ((self.hidden.double(), hidden), (self.out.double(), out))
        ):
            raise SystemExit("a result is wrong")


def main():
    timer, rng = Timer(_driver.get_device(0)), np.random.default_rng(0)
    torch.cuda.set_stream(torch.cuda.ExternalStream(timer.stream))
    samples = random_weights(rng, Workload(INNER, HIDDEN, gated=True, experts=ROUTED + 1))
    samples += random_weights(rng, Workload(HIDDEN, INNER, experts=ROUTED + 1))
    values = [torch.from_numpy(each.values()).cuda() for each in samples]
    copies = [[each.tensor().to("cuda") for each in samples] for _ in range(3)]
    gate, up, down = samples
    joined = Sample(
        *(np.concatenate(each, axis=1) for each in zip(gate.arrays, up.arrays, strict=True)), gate.global_scale
    )
    peers = [[humming_layer(each, ROUTED + 1) for each in (joined, down)] for _ in copies]
    layer_bytes = sum(each.nbytes for each in copies[0])
    memory = allocate((LAYERS, layer_bytes // 256 * 256 + 256), UINT8, timer.device.ordinal)
    print(f"{timer.device.name}; µs of a layer, and their ratio to the read")
    print(f"{'routes':<8}{'tokens':>7}{'read':>8}{'in the decoder':>16}{'by gemv':>16}{'Humming':>16}")
    for routes, skew in ("even", 0), ("skewed", 1):
        for tokens in TOKENS:
            layers = [Layer(rng, copies[at % len(copies)], tokens, skew) for at in range(LAYERS)]
            nbytes = int(np.mean([len(each.ids.unique()) for each in layers]) * layer_bytes / (ROUTED + 1))
            read = min(timer.chain(calls, samples=3) for calls in timer.reads(memory, nbytes, overlap=True))
            times = []
            for calls in [each.as_in_the_decoder(memory[0]) for each in layers], [each.by_gemv for each in layers]:
                layers[0].check(calls[0], timer.stream, values)
                times.append(timer.chain(calls, laps=2, samples=3))
            calls = [each.by_humming(*peers[at % len(peers)], None if at else values) for at, each in enumerate(layers)]
            times.append(timer.chain(calls, laps=2, samples=3))
            print(f"{routes:<8}{tokens:>7}{read:>8.1f}", *(f"{each:>9.1f} {each / read:5.2f}" for each in times))


if __name__ == "__main__":
    main()
