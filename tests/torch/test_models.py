"""Swapped transformers models, against twins that hold the dequantised weights."""

import copy

import pytest

from tests.helpers.frameworks import Torch

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from nvfp4.torch import swap_linears  # noqa: E402

from tests.peers.llama_tokens import TINY, Decoder, decoding_error, make_twins  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def twins(device):
    return make_twins(TINY, 1, torch.float32, Torch(device).device)


def random_tokens(count, device):
    return torch.randint(TINY["vocab_size"], (1, count), device=device)


def assert_same_logits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


def test_smollm_generates_what_its_twin_does():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        twin = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{SMOL} could not be downloaded: {error}")
    model = copy.deepcopy(twin)
    names = swap_linears(model, skip="lm_head")
    assert len(names) == 7 * 30
    for name in names:
        original, dequantized = twin.get_submodule(name).weight, model.get_submodule(name).weight.dequantize()
        error = original - torch.from_numpy(dequantized)
        assert error.norm() < 0.11 * original.norm()  # NVFP4 moves normal values by 0.095
        original.copy_(torch.from_numpy(dequantized))

    prompt = tokenizer("The capital of France is", return_tensors="pt")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, expected = model.generate(**prompt, **options), twin.generate(**prompt, **options)
    assert len(got.logits) == 3
    assert tokenizer.decode(got.sequences[0]) == tokenizer.decode(expected.sequences[0])
    assert_same_logits(got.logits, expected.logits)


@pytest.mark.parametrize("length", [1, 7, 100])
def test_a_swapped_llama_matches_its_twin(twins, device, length):
    tokens = random_tokens(length, device)
    assert_same_logits(*(model(tokens).logits for model in twins))


def test_a_swapped_llama_decodes_from_a_static_cache(twins, device):
    """On a GPU, each step is a replay of a CUDA graph."""
    (swapped, dense), prompt = twins, random_tokens(5, device)
    assert decoding_error(Decoder(swapped, prompt, 4), dense, prompt, 4) < 1e-4


def test_a_swapped_llama_compiles_whole(twins, device):
    """On a GPU, with the compiler's own CUDA graphs, as transformers asks for. The third call replays one."""
    swapped, dense = twins
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(swapped, fullgraph=True, **options)
    mask = torch.ones(3, 3, dtype=torch.bool, device=device).tril()[None, None]
    for _ in range(3):
        tokens = random_tokens(3, device)
        with torch.no_grad():
            logits = compiled(tokens, attention_mask=mask, use_cache=False).logits.clone()
        assert_same_logits(logits, dense(tokens).logits)
