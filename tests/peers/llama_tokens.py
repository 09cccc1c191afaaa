"""Decode tokens per second of a transformers Llama with random weights: NVFP4 beside bfloat16.

    python tests/peers/llama_tokens.py           # Llama-3.1-8B's size; needs about 22 GB of GPU memory
    python tests/peers/llama_tokens.py --tiny    # a small model on the CPU, without graphs

The batch is one. Each step is a replay of a CUDA graph of the whole model, with a static cache.
lm_head stays in bfloat16, as it does in published checkpoints.
"""

import argparse
import copy
import inspect
import statistics
import time

import torch
import transformers

import nvfp4.torch

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}
CHECKED_STEPS = 4
ROUNDS = 3
TOLERANCE = 0.2  # of logits, by norm. Over 32 random layers, bfloat16's rounding grows to 0.07, and quantising to 1.
CACHE_KEYWORD = (  # transformers has renamed it
    "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"
)


def make_twins(sizes, layers, dtype, device):
    """A swapped model, and a dense one that holds its dequantised weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, initializer_range=sizes["hidden_size"] ** -0.5, **sizes)
    with torch.device(device):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    swapped = copy.deepcopy(dense, {id(shared): shared for shared in dense.parameters()})
    for name in nvfp4.torch.swap_linears(swapped, skip="lm_head"):
        swapped.get_submodule(name).weight.dequantize(out=dense.get_submodule(name).weight)
    return swapped, dense


class Decoder:
    """Greedy decoding whose state is all in tensors at fixed addresses, so that a step can be captured."""

    def __init__(self, model, prompt, steps, *, compiled=False):
        length = prompt.shape[1] + steps
        self._model, self._prompt = model, prompt
        self._step_model = torch.compile(model, fullgraph=True) if compiled else model
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=length)
        self._slots = torch.arange(length, device=prompt.device)
        self._position, self.token = prompt.new_zeros(1), prompt.new_zeros(1, 1)
        self.logits = torch.zeros(model.config.vocab_size, device=prompt.device)

        self.read_prompt()
        self.step = _capture(self._step) if prompt.is_cuda else self._step
        self.read_prompt()

    def read_prompt(self):
        self._cache.reset()
        self._advance(self._model, self._prompt, self._slots[: self._prompt.shape[1]])

    def _step(self):
        self._advance(self._step_model, self.token, self._position)

    @torch.no_grad()
    def _advance(self, model, tokens, positions):
        mask = (self._slots <= positions[:, None])[None, None]
        cache = {CACHE_KEYWORD: self._cache}
        output = model(tokens, attention_mask=mask, position_ids=positions[None], logits_to_keep=1, **cache)
        self.logits.copy_(output.logits[0, -1])
        self.token.copy_(self.logits.argmax())
        self._position.copy_(positions[-1:] + 1)


def _capture(step):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # loads the kernels
    with torch.cuda.graph(graph, stream=stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


@torch.no_grad()
def decoding_error(decoder, twin, prompt, steps):
    """How far the decoder's logits get from the twin's, which reads the same tokens in one pass with no cache."""
    decoder.read_prompt()
    tokens, logits = [prompt], [decoder.logits.clone()]
    for _ in range(steps):
        tokens.append(decoder.token.clone())
        decoder.step()
        logits.append(decoder.logits.clone())
    expected = twin(torch.cat(tokens, dim=1), use_cache=False, logits_to_keep=steps + 1).logits[0].float()
    return ((torch.stack(logits) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def tokens_per_second(decoder, steps):
    decoder.read_prompt()
    decoder.token.item()  # waits for the GPU
    start = time.perf_counter()
    for _ in range(steps):
        decoder.step()
    decoder.token.item()
    return steps / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=128, help="its length in tokens")
    parser.add_argument("--steps", type=int, default=128, help="tokens to time")
    parser.add_argument("--compile", action="store_true", help="fuse both models' small kernels; takes minutes")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    sizes, device = (TINY, "cpu") if options.tiny else (LLAMA_8B, "cuda")
    print(
        f"{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}; {options.layers} layers of width {sizes['hidden_size']}, "
        f"{options.steps} tokens after {options.prompt}{', compiled' if options.compile else ''}"
    )

    swapped, dense = make_twins(sizes, options.layers, torch.bfloat16, device)
    prompt = torch.randint(sizes["vocab_size"], (1, options.prompt), device=device)
    models, decoders = {"bfloat16": dense, "nvfp4": swapped}, {}
    for name, model in models.items():
        decoders[name] = Decoder(model, prompt, max(options.steps, CHECKED_STEPS), compiled=options.compile)
        error = decoding_error(decoders[name], dense, prompt, CHECKED_STEPS)
        print(f"{name:>8}: logits are within {error:.4f} of the dequantised model's, by norm")
        if not error <= TOLERANCE:
            raise SystemExit(f"that is more than {TOLERANCE}")

    rates = {name: [] for name in decoders}
    for _ in range(ROUNDS):
        for name, decoder in decoders.items():
            rates[name].append(tokens_per_second(decoder, options.steps))
    for name, measured in rates.items():
        rate, gigabytes = statistics.median(measured), models[name].get_memory_footprint() / 1e9
        print(
            f"{name:>8}: {rate:6.1f} tokens/s ({min(measured):.1f} to {max(measured):.1f}), "
            f"{rate / statistics.median(rates['bfloat16']):.2f}× bfloat16, {gigabytes:.2f} GB of weights"
        )


if __name__ == "__main__":
    main()
