"""`nvfp4 compare`: how far one language model's predictions are from another's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from .._checkpoint.folder import read_config
from .._checkpoint.source import find_model
from .._core.formats import NDArray
from ..llm import Model
from ..llm._sampling import log_softmax
from ..llm._tokenizer import Tokenizer
from ..llm._tokenizer_files import has_tokenizer
from .host import printable, read_text

_WINDOW, _FEWEST_TOKENS = 512, 64
_SAMPLES, _SAMPLE_TOKENS, _SEED = 16, 256, 1
# Whatever generation_config.json says, samples come from the model's own distribution and do not stop.
_PLAIN_SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "stop": (), "stop_ids": ()}
_PLAIN_SAMPLING |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def run(paths: tuple[str, str], text_path: str | None, device: str | None) -> None:
    text = None if text_path is None else _read(text_path)  # before any download
    folders = [find_model(path) for path in paths]
    tokenizers = [Tokenizer(folder, read_config(folder)) if has_tokenizer(folder) else None for folder in folders]
    start, ids = tokenizers[0].start_ids if tokenizers[0] else [], None
    if text is not None:
        if tokenizers[0] is None:
            raise ValueError(f"--text needs a tokenizer, and {paths[0]} has none")
        ids = tokenizers[0].encode(text)[len(start) :]
        if len(ids) < _FEWEST_TOKENS:
            raise ValueError(f"{text_path} is too short: it has {len(ids)} tokens, and needs {_FEWEST_TOKENS}")

    a, b = (Model(folder, device=device, quantize=False) for folder in folders)
    if difference := _vocabulary_difference(a._vocabulary, b._vocabulary, *tokenizers):
        raise ValueError(f"{paths[0]} and {paths[1]} have different vocabularies: {difference}")
    room = min(_WINDOW, a.context, b.context) - len(start)
    if room < 2:
        raise ValueError(f"a context of {min(a.context, b.context)} is too short to compare the models in")
    if ids is None:
        windows, origin = _sample(a, start, min(room, _SAMPLE_TOKENS)), "text that A sampled"
    else:
        windows, origin = [start + ids[at : at + room] for at in range(0, len(ids), room)], printable(str(text_path))

    progress = tqdm(windows, desc="comparing", leave=False, disable=None)
    figures = np.array([each for window in progress for each in _figures(window, a.logits(window), b.logits(window))])
    loss_a, loss_b, divergence, agreement = figures.mean(axis=0)
    print(f"{len(figures):,} predictions of {origin}, in windows of up to {max(map(len, windows))} tokens")
    print(f"perplexity of A: {np.exp(loss_a):.3f} ({printable(paths[0])})")
    print(f"perplexity of B: {np.exp(loss_b):.3f} ({printable(paths[1])})")
    print(f"KL divergence: {divergence:.4f}")
    print(f"same first choice: {agreement:.1%}")


def _read(path: str) -> str:
    with open(path) as file:
        text = read_text(file, path, Model.max_prompt_characters)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def _vocabulary_difference(size_a: int, size_b: int, a: Tokenizer | None, b: Tokenizer | None) -> str | None:
    if size_a != size_b:
        return f"{size_a:,} and {size_b:,} tokens"
    if a and b:
        for at in range(size_a):
            if a.spelling(at) != b.spelling(at):
                return f"id {at} is {a.spelling(at)!r:.50} and {b.spelling(at)!r:.50}"
    return None


def _sample(model: Model, start: list[int], length: int) -> list[list[int]]:
    """Each goes on from a random id, so no data set is needed."""
    firsts = np.random.default_rng(_SEED).integers(model._vocabulary, size=_SAMPLES).tolist()
    samples = [[*start, first] for first in firsts]
    answers = [
        model.generate(sample, max_tokens=length - 1, seed=seed, **_PLAIN_SAMPLING)
        for seed, sample in enumerate(samples, _SEED)
    ]
    for tokens in tqdm(zip(*answers, strict=True), desc="sampling", total=length - 1, leave=False, disable=None):
        for sample, token in zip(samples, tokens, strict=True):
            sample.append(token.id)
    return samples


def _figures(ids: list[int], logits_a: NDArray, logits_b: NDArray) -> Iterator[tuple[float, float, float, bool]]:
    """For each id but the first: both models' losses, KL(A ‖ B), and whether their first choices agree."""
    for actual, a, b in zip(ids[1:], map(log_softmax, logits_a), map(log_softmax, logits_b), strict=False):
        yield -a[actual], -b[actual], np.sum(np.exp(a) * (a - b)), a.argmax() == b.argmax()
