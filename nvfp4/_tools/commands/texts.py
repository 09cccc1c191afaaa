"""Token ids for a model to be calibrated or judged on: from a file, or sampled by the model itself."""

from typing import Any

import numpy as np
from tqdm import tqdm

from ..._core.sizes import runs
from ...llm import Model
from ...llm._workbench import TextEncoder, vocabulary_size
from ..terminal import read_text

WINDOW = 512  # A text is run in separate sequences of at most this many tokens.
_FEWEST_TOKENS = 64
# Whatever generation_config.json says, samples come from the model's own distribution and do not stop.
_PLAIN_SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "stop": (), "stop_ids": ()}
_PLAIN_SAMPLING |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class TextFile:
    """The file of `--text`. The constructor reads it, so that a bad one is refused before any download."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path) as file:
            self._text = read_text(file, path, Model.max_prompt_characters)
        if not self._text.strip():
            raise ValueError(f"{path} is empty")

    def ids(self, tokenizer: TextEncoder | None, model: str) -> tuple[list[int], list[int]]:
        """Returns the ids that start every text (a BOS, or none), and the rest. Errors call the model `model`."""
        if tokenizer is None:
            raise ValueError(f"--text needs a tokenizer, and {model} has none")
        ids = tokenizer.encode(self._text)[len(tokenizer.start_ids) :]
        if len(ids) < _FEWEST_TOKENS:
            raise ValueError(f"{self.path} is too short: it has {len(ids)} tokens, and needs {_FEWEST_TOKENS}")
        return tokenizer.start_ids, ids


def windows_of(start: list[int], ids: list[int], length: int) -> list[list[int]]:
    """Cuts `ids` into pieces of at most `length`, and puts `start` before each."""
    return [start + ids[part] for part in runs(len(ids), length)]


def sample(
    model: Model, start: list[int], *, count: int, length: int, first_seed: int, at_once: int
) -> list[list[int]]:
    """Has the model write `count` texts, `at_once` in a batch, so that no data set is needed.

    Each is `start` and then `length` ids: a random one, and the model's continuation of it.
    """
    firsts = np.random.default_rng(first_seed).integers(vocabulary_size(model), size=count).tolist()
    samples = [[*start, first] for first in firsts]
    with tqdm(total=count * (length - 1), desc="sampling", unit=" tokens", leave=False) as progress:
        for part in runs(count, at_once):
            answers = [
                model.generate(each, max_tokens=length - 1, seed=seed, **_PLAIN_SAMPLING)
                for seed, each in enumerate(samples[part], first_seed + part.start)
            ]
            for tokens in zip(*answers, strict=True):
                for each, token in zip(samples[part], tokens, strict=True):
                    each.append(token.id)
                progress.update(len(tokens))
    return samples
