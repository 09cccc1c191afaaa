"""nvfp4.torch.Experts."""

import copy
import pickle

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample

from tests.helpers.frameworks import Torch

torch = pytest.importorskip("torch")

from nvfp4.torch import Experts  # noqa: E402

from tests.helpers.experts import dense_experts  # noqa: E402

COUNT, INNER, WIDTH, CHOSEN = 6, 80, 128, 3
ERRORS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}  # of each token, by norm


class Case:
    def __init__(self, rng, device, *, layout="rows", is_gated=True, activation=None):
        self.rng, self.device, self.activation = rng, Torch(device).device, activation
        shapes = [(COUNT, INNER, WIDTH)] * (1 + is_gated) + [(COUNT, WIDTH, INNER)]
        self.samples = [Sample.random(rng, shape, np.float32(rng.uniform(3e-4, 6e-4, (COUNT, 1)))) for shape in shapes]
        stacks = [None] * (not is_gated) + [each.tensor(layout) for each in self.samples]
        self.module = Experts(*stacks, activation=activation, device=device)

    def inputs(self, tokens, dtype=torch.float32):
        x, topk_weights = (
            torch.from_numpy(self.rng.standard_normal((tokens, width))).to(dtype) for width in (WIDTH, CHOSEN)
        )
        ids = torch.from_numpy(self.rng.integers(COUNT, size=(tokens, CHOSEN)))
        ids[1::2, 0] = -1
        return [each.to(self.device) for each in (x, ids, topk_weights)]

    def check(self, inputs, y):
        x, ids, topk_weights = (each.cpu() for each in inputs)
        assert (y.dtype, y.shape, y.device) == (x.dtype, x.shape, inputs[0].device)
        stacks = [torch.from_numpy(each.values()) for each in self.samples]
        wanted = dense_experts(stacks, x, ids, topk_weights, self.activation)
        assert ((y.cpu() - wanted).norm(dim=1) < ERRORS[y.dtype] * wanted.norm(dim=1)).all()

    def check_module(self, module, tokens=3, dtype=torch.float32):
        inputs = self.inputs(tokens, dtype)
        self.check(inputs, module(*inputs))


@pytest.fixture
def case(rng, device):
    return Case(rng, device)


@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 5, 200])
def test_any_number_of_tokens(case, tokens, dtype):
    for _ in range(3):  # so that it is a repeat
        case.check_module(case.module, tokens, dtype)


@pytest.mark.parametrize(
    "options", [{"layout": "blocked"}, {"activation": torch.nn.GELU()}, {"is_gated": False, "activation": torch.relu}]
)
def test_other_kinds(options, rng, device):
    case = Case(rng, device, **options)
    case.check_module(case.module)


def test_it_compiles_whole(case):
    torch.compiler.reset()
    compiled = torch.compile(case.module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 2, 70:
        case.check_module(compiled, tokens)


def test_copies_and_state(case, rng, device):
    loaded = Case(rng, device).module
    loaded.load_state_dict(case.module.state_dict())
    for module in loaded, copy.deepcopy(case.module).half(), pickle.loads(pickle.dumps(case.module)).cpu().to(device):
        case.check_module(module)


def test_bad_input(case):
    gate, up, down = (each.tensor() for each in case.samples)
    with pytest.raises(TypeError, match=r"or FP8Tensor, got Tensor"):
        Experts(gate, torch.zeros(up.shape), down)
    for stacks in (gate, up, up), (gate[:2], up, down), (gate[0], up[0], down[0]):
        with pytest.raises(ValueError, match=r"must be \[E, I, H\]"):
            Experts(*stacks)
    x, ids, topk_weights = case.inputs(4)
    for inputs in (x[:1], ids, topk_weights), (x, ids, topk_weights[:, :1]), (x[None], ids, topk_weights):
        with pytest.raises(ValueError, match=r"x must be \[T, H\]"):
            case.module(*inputs)
    with pytest.raises(ValueError, match=f"must have {WIDTH} features"):
        case.module(x[:, :64], ids, topk_weights)


def test_it_is_made_from_stacked_layers(rng):
    case = Case(rng, "cpu")
    stacks = [nvfp4.stack(each.tensor()[at] for at in range(COUNT)) for each in case.samples]
    case.check_module(Experts(*stacks))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_follows_new_inputs(tokens, rng):
    case = Case(rng, "cuda")
    inputs = case.inputs(tokens, torch.bfloat16)
    case.module(*inputs)
    y, replay = Torch("cuda").capture(lambda: case.module(*inputs))
    for _ in range(2):
        for target, new in zip(inputs, case.inputs(tokens, torch.bfloat16), strict=True):
            target.copy_(new)
        y.fill_(np.nan)
        replay()
        case.check(inputs, y)
