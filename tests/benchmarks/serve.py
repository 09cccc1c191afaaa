"""Measures the speed that streaming clients get from `nvfp4 serve` through each API, beside the in-process speed.

    python -m tests.benchmarks.serve [NAME]      # on a GPU, with random weights. The default is Llama-3.1-8B
    python -m tests.benchmarks.serve --tiny      # a small model on the CPU
    python -m tests.benchmarks.serve --scripted  # no GPU: each step sleeps as long as Llama-3.1-8B's does on an H100

The clients are in another process. Each speed covers whole chats, from the request to the last token, and is the better
of two runs. Each percentage is of the in-process speed with as many answers and no schema.
"""

import argparse
import functools
import http.client
import itertools
import json
import math
import multiprocessing
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import numpy as np

from nvfp4._server.server import Server
from nvfp4._tools.commands.serve import bind
from nvfp4._tools.random_models.configs import CONFIGS, model_name
from nvfp4._tools.random_models.model import random_program
from nvfp4.llm._cpu.runner import CpuRunner
from nvfp4.llm._sampling import Choice
from nvfp4.llm._text.text import Text
from nvfp4.llm._workbench import how_steps_run, start_model

from tests.helpers.vocabularies import BYTE_LEVEL, CHATML, added, user

ANSWER, CLIENTS, ROUNDS = 240, 32, 2
TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
TINY |= {"num_key_value_heads": 1, "head_dim": 32}
LONE_STEP, FULL_STEP = 1 / 540, CLIENTS / 8600  # These are the seconds of a step for 1 and for CLIENTS answers.
QUOTE, FIRST_WORD = 1, 256  # These are ids in the vocabulary of `write_tokenizer`.
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "guest"]},
        "notes": {"type": "string"},
    },
    "required": ["name", "age", "role", "notes"],
    "additionalProperties": False,
}


def write_tokenizer(folder, vocabulary, respelled=None):
    """Writes a tokenizer of every byte, then random words, half with a leading space, then two special tokens.

    It has no merges, so a prompt is encoded a byte at a time. `respelled` gives some ids other texts.
    """
    rng, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase))
    pieces = dict.fromkeys(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]))
    while len(pieces) < vocabulary - 2:
        space = "Ġ" if rng.integers(2) else ""
        pieces[space + "".join(letters[rng.integers(26, size=rng.integers(2, 10))])] = None
    spec = {
        "version": "1.0",
        "model": {
            "type": "BPE",
            "vocab": {each: at for at, each in (dict(enumerate(pieces)) | (respelled or {})).items()},
            "merges": [],
        },
        "added_tokens": [added("<|im_start|>", id=vocabulary - 2), added("<|im_end|>", id=vocabulary - 1)],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": CHATML}))


def replace_steps_with_waits(model, vocabulary):
    """Makes each of the model's steps sleep for as long as a GPU would take, and choose arbitrary allowed tokens.

    As on a GPU, queued steps may run a little ahead of the host, but a step that the host must start cannot.
    """

    def choose(sequence):
        options, mask = sequence.options, sequence.masks([])[0] if sequence.masks else None
        drawn = hash((options.seed, len(sequence.ids)))
        if mask is None:
            return options.logit_bias[0][0] if options.logit_bias else FIRST_WORD + drawn % (vocabulary - 300)
        if mask[0] >> QUOTE & 1 and drawn % 8 == 0:
            return QUOTE
        words = np.flatnonzero(mask[:8] if drawn % 64 == 1 else mask)
        word = int(words[drawn // 64 % len(words)])
        return 32 * word + (int(mask[word]) & 0xFFFFFFFF).bit_length() - 1

    def run(batch, limit, drafts, chore):
        seconds, end = np.interp(len(batch), (1, CLIENTS), (LONE_STEP, FULL_STEP)), time.perf_counter()
        for step in itertools.count():
            if step and step >= limit():
                return
            end = max(end, time.perf_counter() - 2 * seconds) + seconds
            choices = [[Choice(choose(each.sequence), -1.0)] for each in batch if each.samples]
            time.sleep(max(end - time.perf_counter(), 0))
            yield choices

    model._runner.run = run


def chat(number, **options):
    usual = {"max_tokens": ANSWER, "temperature": 1, "seed": number, "stop_ids": []}
    return {"messages": [user(f"Story {number}?")], **usual, **options}


def people(count, vocabulary, **options):
    """Returns a request for a JSON array of `count` people.

    Random weights would hardly ever close a string, so a bias makes a quote come after about eight tokens.
    """
    schema = {"type": "array", "items": PERSON, "minItems": count, "maxItems": count}
    return chat(0, json_schema=schema, logit_bias={QUOTE: math.log(vocabulary / 5)}, **options)


def in_process(model, chats):
    """Returns the text and the number of tokens of each answer, and the seconds that all of them took."""
    start = time.perf_counter()
    answers = [model.generate(it["messages"], **{k: v for k, v in it.items() if k != "messages"}) for it in chats]
    texts = [[token.text for token in each if token] for each in zip(*zip_longest(*answers), strict=True)]
    return [("".join(each), len(each)) for each in texts], time.perf_counter() - start


def events_of(port, path, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": True}))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read())
        return [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]


def by_chat_completions(port, body):
    *chunks, last = events_of(port, "/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    text = "".join(each["choices"][0]["delta"].get("content", "") for each in chunks)
    return text, last["usage"]["completion_tokens"]


def by_responses(port, body):
    body = dict(body)
    body |= {"input": body.pop("messages"), "max_output_tokens": body.pop("max_tokens")}
    if schema := body.pop("json_schema", None):
        body["text"] = {"format": {"type": "json_schema", "schema": schema}}
    events = events_of(port, "/v1/responses", body)
    return "".join(each.get("delta", "") for each in events), events[-1]["response"]["usage"]["output_tokens"]


def by_messages(port, body):
    body = dict(body)
    if schema := body.pop("json_schema", None):
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    events = events_of(port, "/v1/messages", body)
    return "".join(each.get("delta", {}).get("text", "") for each in events), events[-2]["usage"]["output_tokens"]


APIS = {"chat": by_chat_completions, "responses": by_responses, "messages": by_messages}


def over_http(api, port, chats):
    start = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as threads:
        return list(threads.map(functools.partial(APIS[api], port), chats)), time.perf_counter() - start


def check(model, vocabulary, local, remote):
    """Checks that answers over HTTP equal those in the process. It also builds the CUDA graph for each batch size."""
    for body in chat(0, max_tokens=40), people(2, vocabulary, max_tokens=1500):
        if (wanted := local([body])[0]) != (got := remote([body])[0]):
            raise SystemExit(f"a lone answer is {got} over HTTP, and {wanted} in the process")
    if [list(each) for each in json.loads(got[0][0])] != [PERSON["required"]] * 2:
        raise SystemExit(f"an answer does not follow its schema: {got}")
    # In a batch, rounding can change an answer, so a bias makes each one repeat a word of its own.
    chats = [chat(at, max_tokens=8 + at, logit_bias={FIRST_WORD + at: 100}) for at in range(CLIENTS)]
    wanted = [(model.decode([FIRST_WORD + at] * (8 + at)), 8 + at) for at in range(CLIENTS)]
    for count in 2, 3, 4, 6, 8, 10, 12, 14, 16, 24, CLIENTS:
        local([chat(at, max_tokens=2) for at in range(count)])
    if (got := remote(chats)[0]) != wanted:
        raise SystemExit(f"{CLIENTS} answers at once are {got}, and should be {wanted}")


def measure(vocabulary, local, remotes):
    loads = {
        "1 client": [chat(1)],
        f"{CLIENTS} clients": list(map(chat, range(CLIENTS))),
        "1 client with a schema": [people(ANSWER, vocabulary)],
    }
    print(f"{'tokens a second':<24}{'in process':>12}" + "".join(f"{api:>12}{'':>6}" for api in APIS))
    lone = None
    for name, chats in loads.items():
        speeds = dict.fromkeys((local, *remotes), 0)
        for way in [local, *remotes] * ROUNDS:
            answers, seconds = way(chats)
            if {count for _, count in answers} != {ANSWER}:
                raise SystemExit(f"with {name}, an answer ended early")
            speeds[way] = max(speeds[way], len(chats) * ANSWER / seconds)
        lone = lone or speeds[local]
        baseline = lone if len(chats) == 1 else speeds[local]
        columns = "".join(f"{speeds[each]:>12,.0f}{speeds[each] / baseline:>6.0%}" for each in remotes)
        print(f"{name:<24}{speeds[local]:>12,.0f}{columns}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", type=model_name, default="Llama-3.1-8B")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--scripted", action="store_true")
    arguments = parser.parse_args()
    is_small = arguments.tiny or arguments.scripted
    config = CONFIGS["Llama-3.1-8B"] | TINY if is_small else CONFIGS[arguments.name]
    vocabulary = 1000 if arguments.tiny else config["vocab_size"]
    if arguments.scripted:
        CpuRunner.page_tokens = 512  # A GPU's pages have this size.
    model = start_model(random_program(config | {"vocab_size": vocabulary}), "cpu" if is_small else "cuda:0", 2048)
    if arguments.scripted:
        replace_steps_with_waits(model, vocabulary)
    with (
        tempfile.TemporaryDirectory() as folder,
        bind("127.0.0.1", 0) as listener,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        ThreadPoolExecutor(1) as thread,
    ):
        write_tokenizer(Path(folder), vocabulary)
        model._text = Text(Path(folder), {})
        server, port = Server(model, arguments.name, listener), listener.getsockname()[1]
        ended = thread.submit(server.run)
        local = functools.partial(in_process, model)
        remotes = [lambda chats, api=api: clients.submit(over_http, api, port, chats).result() for api in APIS]
        try:
            for remote in remotes:
                check(model, vocabulary, local, remote)
            print(f"the answers are right on {model.device}, where a lone token runs by {how_steps_run(model)}")
            measure(vocabulary, local, remotes)
        finally:
            server.stop()
            ended.result()


if __name__ == "__main__":
    main()
