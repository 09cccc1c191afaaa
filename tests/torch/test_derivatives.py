"""However they are asked for, derivatives are those of the dequantised layer."""

import pytest

from nvfp4._tools.reference.products import Sample

from tests.helpers.frameworks import Torch

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402

from nvfp4.torch import Experts, Linear  # noqa: E402

from tests.helpers.experts import dense_experts  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TOKENS, WIDTH = 5, 32


class Routed(torch.nn.Module):
    """Its top-k weights depend on x, as a router's do."""

    def __init__(self, experts, ids):
        super().__init__()
        self.experts, self.ids = experts, ids

    def forward(self, x):
        return self.experts(x, self.ids, x[:, :2].softmax(1))


@pytest.fixture(params=["linear", "experts", "experts with another activation"])
def twins(request, device, rng):
    """A module, and a function that does the same in float64."""
    device = Torch(device).device
    samples = [Sample.random(rng, (3, WIDTH, WIDTH), 1e-3) for _ in range(3)]
    gate, up, down = (torch.from_numpy(each.values()).to(device) for each in samples)
    if request.param == "linear":
        layer = Linear(samples[0].tensor()[0], bias=torch.ones(WIDTH), device=device)
        return layer, lambda x: (x.double() @ gate[0].T + 1).float()
    ids = torch.tensor([[0, 1], [2, 2], [1, -1], [2, 0], [1, 2]], device=device)
    activation = None if request.param == "experts" else torch.nn.Tanh()

    def dense(x, ids, topk_weights):
        return dense_experts((gate, up, down), x, ids, topk_weights, activation).float()

    experts = Experts(*(each.tensor() for each in samples), activation=activation, device=device)
    return Routed(experts, ids), Routed(dense, ids).forward


def backward(function, x, other):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, other)[0]


def twice_backward(function, x, other):
    x = x.clone().requires_grad_()
    [first] = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first, x, other)[0]


def dual(function, x, other):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, other))).tangent


WAYS = {
    "backward": backward,
    "twice backward": twice_backward,
    "dual tensors": dual,
    "jvp": lambda function, x, other: torch.func.jvp(function, (x,), (other,))[1],
    "grad": lambda function, x, other: torch.func.grad(lambda x: (function(x) * other).sum())(x),
}
FORMS = {
    "eager": lambda module, x: module,
    "exported": lambda module, x: torch.export.export(module, (x,)).module(),
    "compiled": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize(
    ("form", "way"), [*((form, way) for form in ("eager", "exported") for way in WAYS), ("compiled", "backward")]
)
def test_derivatives(twins, form, way, device):
    torch.compiler.reset()
    (module, dense), (x, other) = twins, torch.randn(2, TOKENS, WIDTH, generator=torch.manual_seed(0)).to(device)
    got, wanted = WAYS[way](FORMS[form](module, x), x, other), WAYS[way](dense, x, other)
    assert (got - wanted).norm() < 1e-4 * wanted.norm()
