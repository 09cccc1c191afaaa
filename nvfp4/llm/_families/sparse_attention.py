"""Qwen4's attention, which sees only the groups of positions that its index chooses."""

from collections.abc import Iterator

import numpy as np

from ..._core.formats import FLOAT16, INT32
from ..._core.sizes import ceil_div
from .._cache.spec import EveryPosition, PerPosition, RecurrentState
from .._program import MOST_DRAFTS, NO_WINDOW, Attention, Buffer, Index, Operation
from .blocks import Blocks
from .heads import Heads

_LARGEST_HEAD, _MOST_HEADS, _LARGEST_GROUP, _LARGEST_BUDGET = 256, 64, 64, 1 << 16


class SparseAttention:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks, config = blocks, blocks.config
        config.require({"indexer_kv_heads": 1})
        config.count("head_dim", most=_LARGEST_HEAD)  # This only refuses a larger head.
        self._count, self._bias = config.count("indexer_n_heads", most=_MOST_HEADS), config.flag("attention_bias")
        self._group = config.count("indexer_compress_ratio", most=_LARGEST_GROUP)
        budget, rest = divmod(config.count("indexer_budget", most=_LARGEST_BUDGET), self._group)
        if rest:
            raise config.refusal("indexer_budget", ", since indexer_compress_ratio does not divide it")
        size = config.count("indexer_head_dim", most=_LARGEST_HEAD)
        turned = 2 * len(blocks.rope.frequencies)
        if size % 16 or size < turned:
            raise config.refusal("indexer_head_dim", f"; it must be a multiple of 16, and at least RoPE's {turned}")
        self._heads, self._chosen = Heads(1, size, blocks.rope), Buffer("chosen groups", budget, INT32)

    def __call__(self, at: int) -> Iterator[Operation]:
        blocks, heads, group = self._blocks, self._heads, self._group
        module, rows = f"{blocks.block(at)}.self_attn.indexer", (self._count + 1) * heads.size
        order = np.arange(rows).reshape(-1, heads.size)[:, heads.column_order].ravel()
        w = blocks.checkpoint.take(f"{module}.index_qk_proj", (rows, blocks.width)).reordered(order)
        for op in blocks.attention(
            at, NO_WINDOW, qkv_bias=self._bias, o_bias=self._bias, has_qk_norms=True, is_gated=True, beside=(w, None)
        ):
            if not isinstance(op, Attention):
                yield op
                continue
            # Where groups do not divide a page evenly, two more values for each position make room for a further key.
            values = ceil_div(heads.size, group) + (0 if group.bit_count() == 1 else 2)
            yield Index(
                qk=op.qkv,
                out=self._chosen,
                start=op.qkv.width - rows,
                heads=self._count,
                head_size=heads.size,
                group_positions=group,
                max_positions=blocks.max_positions,
                rope=heads.rope,
                query_norm=blocks.head_gains(f"{module}.q_layernorm", heads),
                key_norm=blocks.head_gains(f"{module}.k_layernorm", heads),
                epsilon=blocks.epsilon,
                cache=PerPosition(values, FLOAT16, EveryPosition()),
                # This has room for a token, its drafts, and the rest of its group.
                recent=RecurrentState(((group + MOST_DRAFTS, heads.size),)),
            )
            yield op._replace(chosen=self._chosen, group_positions=group)
