"""The heads of an attention layer: their number and size, and how RoPE turns them."""

from .._rope import Rope, over_a_whole_head
from .._settings import Settings, Unsupported

_LARGEST_HEAD = 512


def read_sizes(config: Settings) -> tuple[int, int]:
    """Returns the number of KV heads, and the size of a head."""
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f", since it does not divide num_attention_heads, {heads}")
    if size % 16 or size > _LARGEST_HEAD:
        raise Unsupported(f"head_dim must be a multiple of 16 up to {_LARGEST_HEAD}, got {size}")
    return kv_heads, size


class Heads:
    """Holds a layer's number of KV heads, their size, and their RoPE.

    The given RoPE may turn only a head's first columns, but the runners turn whole heads. So `rope` is widened, and the
    columns of queries and keys must be put in `column_order` and multiplied by `column_gains`.
    """

    def __init__(self, kv_heads: int, size: int, rope: Rope) -> None:
        self.kv_heads, self.size = kv_heads, size
        self.rope, self.column_order, self.column_gains = over_a_whole_head(rope, size)
