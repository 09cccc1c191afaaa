"""`nvfp4 compare`: measures how far one language model's predictions are from another's."""

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from ..._checkpoint.source import ModelSource
from ..._core.formats import NDArray
from ...llm import Model
from ...llm._workbench import TextEncoder, checked_vocabulary_size, read_tokenizer
from ..terminal import printable
from .texts import WINDOW, TextFile, sample, windows_of

_SAMPLES, _SAMPLE_TOKENS, _SEED = 16, 256, 1


def run(paths: tuple[str, str], text_path: str | None, device: str | None, kv_bits: int) -> None:
    """Prints how far the second model is from the first. `kv_bits` applies to the second alone."""
    text = None if text_path is None else TextFile(text_path)
    sources = list(map(ModelSource, paths))
    # Every check that needs no weights comes before their download.
    sizes = list(map(checked_vocabulary_size, sources))
    tokenizers = [read_tokenizer(source.folder) for source in sources]
    start = tokenizers[0].start_ids if tokenizers[0] else []
    ids = None
    if text:
        start, ids = text.ids(tokenizers[0], paths[0])
    if difference := _vocabulary_difference(sizes[0], sizes[1], *tokenizers):
        raise ValueError(f"{paths[0]} and {paths[1]} have different vocabularies: {difference}")

    a = Model(paths[0], device=device, quantize=False, drafts=0)
    b = Model(paths[1], device=device, quantize=False, drafts=0, kv_bits=kv_bits)
    room = min(WINDOW, a.context, b.context) - len(start)
    if room < 2:
        raise ValueError(f"a context of {min(a.context, b.context)} is too short to compare the models in")
    if ids is None:
        length, origin = min(room, _SAMPLE_TOKENS), "text that A sampled"
        windows = sample(a, start, count=_SAMPLES, length=length, first_seed=_SEED, at_once=_SAMPLES)
    else:
        windows, origin = windows_of(start, ids, room), printable(str(text_path))

    progress = tqdm(windows, desc="comparing", leave=False, disable=None)
    figures = np.array([each for window in progress for each in _figures(window, a.logits(window), b.logits(window))])
    loss_a, loss_b, divergence, agreement = figures.mean(axis=0)
    print(f"{len(figures):,} predictions of {origin}, in windows of up to {max(map(len, windows))} tokens")
    print(f"perplexity of A: {np.exp(loss_a):.3f} ({printable(paths[0])})")
    print(f"perplexity of B: {np.exp(loss_b):.3f} ({printable(paths[1])})")
    print(f"KL divergence: {divergence:.4f}")
    print(f"same first choice: {agreement:.1%}")


def _vocabulary_difference(size_a: int, size_b: int, a: TextEncoder | None, b: TextEncoder | None) -> str | None:
    """Describes the first difference between two vocabularies, or returns None if it finds none."""
    if size_a != size_b:
        return f"{size_a:,} and {size_b:,} tokens"
    if a and b:
        for at in range(size_a):
            if a.spelling(at) != b.spelling(at):
                return f"id {at} is {a.spelling(at)!r:.50} and {b.spelling(at)!r:.50}"
    return None


def _figures(ids: list[int], logits_a: NDArray, logits_b: NDArray) -> Iterator[tuple[float, float, float, bool]]:
    """Yields for each id but the first: both models' losses, KL(A ‖ B), and whether their likeliest ids agree."""
    for actual, a, b in zip(ids[1:], map(_log_softmax, logits_a), map(_log_softmax, logits_b), strict=False):
        yield -a[actual], -b[actual], np.sum(np.exp(a) * (a - b)), a.argmax() == b.argmax()


def _log_softmax(logits: NDArray) -> NDArray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
