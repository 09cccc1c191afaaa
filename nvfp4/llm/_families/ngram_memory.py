"""Qwen4's memory of n-grams, which adds to the residual streams before some blocks."""

import math
from collections.abc import Iterator

from ..._core.formats import BFLOAT16, FLOAT32
from .._cache.spec import RecurrentState
from .._ngrams import NgramHash, NgramTable
from .._program import MOST_DRAFTS, Buffer, NgramMemory, NgramRows, Operation
from .._weights import Weight
from .blocks import MOST_TAPS, Blocks

_LONGEST_NGRAM, _MOST_HEADS = 16, 256


class NgramMemories:
    """Builds the operations that come before a block, which are none unless `ple_layer_ids` lists that block."""

    def __init__(self, blocks: Blocks, streams: Buffer) -> None:
        self._blocks, self._streams, config = blocks, streams, blocks.config
        self._numbers = config.indices("ple_layer_ids", blocks.count + 1)  # These count from 1.
        if 0 in self._numbers:
            raise config.invalid("ple_layer_ids", "blocks' numbers, counted from 1", config["ple_layer_ids"])
        if not self._numbers:
            return
        self._length = config.count("ngram_size", least=2, most=_LONGEST_NGRAM)
        self._heads = (self._length - 1) * config.count("heads_per_ngram", most=_MOST_HEADS)
        self._width = config.count("ple_embed_dim", blocks.width)
        self._taps = config.count("ple_conv_kernel_size", most=MOST_TAPS)
        if self._width % self._heads:
            raise config.invalid("ple_embed_dim", f"a multiple of the {self._heads} heads of n-grams", self._width)
        if not config.indices("eos_token_id"):
            raise config.invalid("eos_token_id", "given, since n-grams start anew after it", config.get("eos_token_id"))
        self._eos = eos[0] if isinstance(eos := config["eos_token_id"], list) else eos

    def __call__(self, at: int) -> Iterator[Operation]:
        if at + 1 not in self._numbers:
            return
        blocks, module, channels = self._blocks, f"{self._blocks.block(at)}.ple", self._streams.width
        # Each table has its own buffer, since the host fills them all before a step needs the first.
        rows = Buffer(f"n-grams' rows {at}", self._width, BFLOAT16)
        keys_and_value = Buffer("recalled keys", channels + blocks.width, is_transient=True)
        yield NgramRows(self._table(f"{module}.ple_embedding"), rows)
        sizes = {"key": channels, "value": blocks.width}
        layers = [blocks.layer(f"{module}.{name}_proj", count, self._width) for name, count in sizes.items()]
        yield from blocks.side_by_side(layers, keys_and_value, x=rows)
        key, query, norm = (blocks.gains(f"{module}.norm_{name}", channels) for name in ("key", "query", "conv"))
        convolution = blocks.checkpoint.take(f"{module}.conv1d", (channels, 1, self._taps))
        yield NgramMemory(
            keys_and_value=keys_and_value,
            out=self._streams,
            match_gains=Weight(key.shape, FLOAT32, lambda: key.read() * query.read() / math.sqrt(blocks.width)),
            norm=norm,
            convolution=convolution.mapped(lambda taps: taps[:, 0].T, (self._taps, channels)),
            dilation=self._length,
            epsilon=blocks.epsilon,
            # This has room for a token, its drafts, and the earlier tokens that its convolution reaches.
            cache=RecurrentState((((self._taps - 1) * self._length + 1 + MOST_DRAFTS, channels),)),
        )

    def _table(self, module: str) -> NgramTable:
        checkpoint = self._blocks.checkpoint
        multipliers = checkpoint.integers(f"{module}.layer_multipliers", self._length)
        sizes = checkpoint.integers(f"{module}.ngram_heads_vocab_sizes", self._heads)
        offsets = checkpoint.integers(f"{module}.ngram_heads_offsets", self._heads)
        if sizes.min() < 1 or offsets.min() < 0:
            raise ValueError(
                f"{module} must have positive ngram_heads_vocab_sizes, and no negative ngram_heads_offsets"
            )
        rows = max(int(size) + int(offset) for size, offset in zip(sizes, offsets, strict=True))
        read = checkpoint.table(f"{module}.ngram_embedding", rows, self._width // self._heads)
        return NgramTable(NgramHash(multipliers, sizes, offsets, self._eos), read)
