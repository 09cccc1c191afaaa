"""Turns a tiktoken file into the vocabulary and the merges that the tokenizers package takes."""

import base64
from typing import Any

from .byte_level import BYTE_OF_LETTER, LETTER_OF_BYTE


def bpe_model(text: str, source: str) -> dict[str, Any]:
    """Returns the "model" of a tokenizer.json. `source` names the file in errors.

    Each line has a token in base64, and its rank. That is its id, and also says how early it is merged.
    """
    try:
        pairs = [line.split() for line in text.splitlines() if line.strip()]
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(LETTER_OF_BYTE): int(rank)
            for token, rank in pairs
        }
    except ValueError as error:
        raise ValueError(f"each line of {source} must have a token in base64 and its rank: {error}") from None
    if sorted(ranks.values()) != list(range(len(pairs))) or not ranks.keys() >= BYTE_OF_LETTER.keys():
        raise ValueError(f"{source} must have every byte, and each rank from 0 up once; it may have been cut short")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return {"type": "BPE", "vocab": ranks, "merges": [" ".join(each) for each in merges], "ignore_merges": True}
