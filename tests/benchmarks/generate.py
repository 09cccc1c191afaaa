"""Times transformers' `generate` on Llama-3.1-8B's shapes, from `nvfp4.torch.from_pretrained`, and in bfloat16.

    python -m tests.benchmarks.generate             # needs about 25 GB of GPU memory
    python -m tests.benchmarks.generate --static    # also with a static cache, which takes a minute or two to compile
    python -m tests.benchmarks.generate --switch    # also the first token by the kernel and by dequantising
    python -m tests.benchmarks.generate --tiny      # a small model on the CPU

Weights are random, and the bfloat16 model holds the dequantised ones. The two take turns, and each time is a median.
"""

import argparse
import itertools
import math
import statistics
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import transformers

import nvfp4.torch
from nvfp4._runtime import caches
from nvfp4.torch import _linear

from tests.helpers.twins import LLAMA_8B, TINY, make_twins

PROMPTS, PROMPT, ANSWER = (65, 200, 384, 512, 2048), 128, 32
SWITCHES = 768, 1024, 1536, 4096, 8192
# This bounds ‖error‖ / ‖logits‖. Over 32 random layers, bfloat16's rounding makes that 0.07, and quantising makes it 1.
TOLERANCE = 0.2


def load_watching_memory(folder):
    """Loads the model, printing the time and peak memory. It watches the whole GPU: nvfp4 allocates outside torch."""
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
    return model.generate(prompt, max_new_tokens=count, do_sample=False, **options)


@torch.no_grad()
def check(model, twin, prompt, **options):
    answer = generate(model, prompt, 3, output_logits=True, return_dict_in_generate=True, **options)
    wanted = twin(answer.sequences[:, :-1], use_cache=False, logits_to_keep=3).logits[0].float()
    error = ((torch.cat(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
    if not error <= TOLERANCE:
        raise SystemExit(f"the logits are off by {error}")


def compare(what, models, lengths, count, **options):
    """Prints each model's time for `count` tokens. The first length warms up and checks; then they take turns."""
    first, *prompts = (torch.randint(models[0].config.vocab_size, (1, n), device=models[0].device) for n in lengths)

    def milliseconds(model, prompt):
        start = time.perf_counter()
        if generate(model, prompt, count, **options).cpu().numel() != prompt.numel() + count:
            raise SystemExit("an answer ended early")
        return 1e3 * (time.perf_counter() - start)

    for model in models:  # The first answer has the full length, so that a static cache is made large enough.
        generate(model, first, count, **options)
    check(*models, first, **options)
    times = list(map(milliseconds, itertools.cycle(models), prompts))
    ours, theirs = statistics.median(times[::2]), statistics.median(times[1::2])
    print(f"{what:<46}{ours:9.1f} ms against {theirs:7.1f}: {ours / theirs:.2f}× the time", flush=True)


def compare_ways(models, length):
    for way, most in ("the kernel", math.inf), ("dequantising", 0):
        with mock.patch.dict(_linear.MOST_GEMV_TOKENS, {(True, torch.bfloat16): most}):
            caches.reset()
            compare(f"the first token after {length}, by {way}", models, [length] * 11, 1)
    caches.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--static", action="store_true")
    parser.add_argument("--switch", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    place = "CPU" if options.tiny else torch.cuda.get_device_name()
    print(f"{place}, torch {torch.__version__}, transformers {transformers.__version__}")
    # With its small vocabulary, the tiny model would soon choose the EOS and end an answer early.
    sizes, layers, device = (TINY | {"eos_token_id": None}, 1, "cpu") if options.tiny else (LLAMA_8B, 32, "cuda")
    swapped, dense = make_twins(sizes | {"max_position_embeddings": 16384}, layers, torch.bfloat16, device)
    with tempfile.TemporaryDirectory() as folder:
        swapped.save_pretrained(folder)
        del swapped
        load = nvfp4.torch.from_pretrained if options.tiny else load_watching_memory
        models = load(folder), dense

    compare(f"{ANSWER} tokens after {PROMPT}", models, [PROMPT] * 11, ANSWER)
    for length in PROMPTS:
        compare(f"the first token after {length}", models, [length] * 19, 1)
        compare("  and after lengths just above, each new to it", models, range(length, length + 19), 1)
    for length in SWITCHES if options.switch else ():
        compare_ways(models, length)
    if options.static:
        what = f"{4 * ANSWER} tokens after {PROMPT}, static cache"
        compare(what, models, [PROMPT] * 11, 4 * ANSWER, cache_implementation="static")


if __name__ == "__main__":
    main()
