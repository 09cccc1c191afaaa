"""transformers' `generate` on a Llama of Llama-3.1-8B's size from `nvfp4.torch.from_pretrained`, beside bfloat16.

    python -m tests.peers.generate             # needs about 25 GB of GPU memory
    python -m tests.peers.generate --static    # also with a static cache, which takes minutes to compile
    python -m tests.peers.generate --tiny      # a small model on the CPU

Weights are random, and the bfloat16 model holds the dequantised ones. The two take turns, and each time is a median.
"""

import argparse
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers

import nvfp4.torch

from tests.peers.llama_tokens import LLAMA_8B, TINY, TOLERANCE, make_twins

PROMPTS, PROMPT, ANSWER = (65, 200, 512, 2048), 128, 32


def load_watching_memory(folder):
    """All of the GPU's memory counts, since most of ours is not from torch's allocator."""
    torch.cuda.empty_cache()
    free, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def watch():
        while not done.wait(0.002):
            free.append(torch.cuda.mem_get_info()[0])

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = nvfp4.torch.from_pretrained(folder, device_map="cuda")
    seconds = time.perf_counter() - start
    done.set()
    peak = free[0] - min(*free, torch.cuda.mem_get_info()[0])
    stored = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    print(f"loading takes {seconds:.1f} s and at most {peak / 1e9:.2f} GB, {peak / stored:.2f}× the checkpoint")
    return model


def generate(model, prompt, count, **options):
    return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **options)


@torch.no_grad()
def check(model, twin, prompt, **options):
    answer = generate(model, prompt, 3, output_logits=True, return_dict_in_generate=True, **options)
    wanted = twin(answer.sequences[:, :-1], use_cache=False, logits_to_keep=3).logits[0].float()
    error = ((torch.cat(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
    if not error <= TOLERANCE:
        raise SystemExit(f"the logits are off by {error}")


def compare(what, models, length, count, rounds, **options):
    prompt = torch.randint(models[0].config.vocab_size, (1, length), device=models[0].device)

    def milliseconds(model):
        start = time.perf_counter()
        generate(model, prompt, count, **options).cpu()
        return 1e3 * (time.perf_counter() - start)

    for model in models:  # first at the full length, for which a static cache is then made
        generate(model, prompt, count, **options)
    check(*models, prompt, **options)
    times = [[milliseconds(model) for model in models] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{what:<40}{ours:9.1f} ms against {theirs:7.1f}: {ours / theirs:.2f}× the time", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--static", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    place = "CPU" if options.tiny else torch.cuda.get_device_name()
    print(f"{place}, torch {torch.__version__}, transformers {transformers.__version__}")
    sizes, layers, device = (TINY, 1, "cpu") if options.tiny else (LLAMA_8B, 32, "cuda")
    swapped, dense = make_twins(sizes | {"max_position_embeddings": 4096}, layers, torch.bfloat16, device)
    with tempfile.TemporaryDirectory() as folder:
        swapped.save_pretrained(folder)
        del swapped
        models = (nvfp4.torch.from_pretrained if options.tiny else load_watching_memory)(folder), dense

    compare(f"{ANSWER} tokens after {PROMPT}", models, PROMPT, ANSWER, rounds=3)
    for length in PROMPTS:
        compare(f"the first token after {length}", models, length, 1, rounds=7)
    if options.static:
        what = f"{4 * ANSWER} tokens after {PROMPT}, static cache"
        compare(what, models, PROMPT, 4 * ANSWER, rounds=3, cache_implementation="static")


if __name__ == "__main__":
    main()
