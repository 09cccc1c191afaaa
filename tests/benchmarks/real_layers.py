"""The linear layers of published models, from the sizes in their configs."""

from nvfp4._tools.benchmarks.workload import Workload

# Each model has its hidden size, its MLP's size, and the total widths of its query heads and of its key heads.
FITTED = {
    "Llama-3.2-1B": (2048, 8192, 2048, 512),
    "Llama-3.1-8B": (4096, 14336, 4096, 1024),
    "Llama-2-13B": (5120, 13824, 5120, 5120),
    "Qwen2.5-1.5B": (1536, 8960, 1536, 256),
    "Qwen2.5-7B": (3584, 18944, 3584, 512),
    "Qwen3-0.6B": (1024, 3072, 2048, 1024),
    "Qwen3-4B": (2560, 9728, 4096, 1024),
    "Qwen3.6-27B": (5120, 17408, 6144, 1024),
    "Gemma-2-2B": (2304, 9216, 2048, 1024),
    "Phi-3-mini": (3072, 8192, 3072, 3072),
}
# No rule may be fitted to these.
HELD_OUT = {
    "Llama-2-7B": (4096, 11008, 4096, 4096),
    "Llama-3.1-70B": (8192, 28672, 8192, 1024),
    "Qwen2.5-3B": (2048, 11008, 2048, 256),
    "Qwen3-1.7B": (2048, 6144, 2048, 1024),
    "Qwen3-8B": (4096, 12288, 4096, 1024),
    "Qwen3-32B": (5120, 25600, 8192, 1024),
    "Gemma-3-12B": (3840, 15360, 4096, 2048),
    "Gemma-3-27B": (5376, 21504, 4096, 2048),
    "Yi-34B": (7168, 20480, 7168, 1024),
}


def _shapes(models):
    """Returns the distinct (rows, columns, is gated) of the models' fused qkv, o, gated and down layers."""
    return dict.fromkeys(
        shape
        for width, mlp, queries, keys in models.values()
        for shape in (
            (queries + 2 * keys, width, False),
            (width, queries, False),
            (mlp, width, True),
            (width, mlp, False),
        )
    )


def fitted(**options):
    return [Workload(rows, columns, gated=gated, **options) for rows, columns, gated in _shapes(FITTED)]


def held_out(**options):
    shapes = [shape for shape in _shapes(HELD_OUT) if shape not in _shapes(FITTED)]
    return [Workload(rows, columns, gated=gated, **options) for rows, columns, gated in shapes]
