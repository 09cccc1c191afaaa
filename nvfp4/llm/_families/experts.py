"""A mixture of experts, in place of a block's MLP."""

from collections.abc import Iterator

from ..._core.formats import BFLOAT16, INT32, Shape
from .._program import Buffer, Linear, Operation, TopK
from .._weights import Checkpoint, Weight, stacked
from .blocks import Blocks

MAX_EXPERTS = 1024


class Experts:
    """Builds the MLP half of a block. With `shared_inner`, every token also has a gated expert of that size."""

    def __init__(self, blocks: Blocks, total: int, *, normalize: bool, shared_inner: int = 0) -> None:
        self._blocks, self._total, self._normalize, self._shared_inner = blocks, total, normalize, shared_inner
        self._chosen, self._inner = map(blocks.config.count, ("num_experts_per_tok", "moe_intermediate_size"))
        if self._chosen > total:
            raise ValueError(
                f"num_experts_per_tok must be at most the number of experts, got {self._chosen} of {total}"
            )

    def __call__(self, at: int) -> Iterator[Operation]:
        blocks, width, module = self._blocks, self._blocks.width, f"{self._blocks.block(at)}.mlp"
        shapes = {"gate": (self._inner, width), "up": (self._inner, width), "down": (width, self._inner)}
        parts = {
            name: _parts(blocks.checkpoint, module, f"{name}_proj", (self._total, *shapes[name])) for name in shapes
        }
        routers, is_joined = [blocks.layer(f"{module}.gate", self._total, width)], False
        shared: list[Operation] = []
        if self._shared_inner:
            shared_gate = blocks.layer(f"{module}.shared_expert_gate", 1, width)
            # If it can join the stack of the others, the shared expert needs no launches of its own.
            if is_joined := self._join_shared(f"{module}.shared_expert", parts):
                routers.append(shared_gate)
            else:
                shared += blocks.side_by_side([shared_gate], gates := Buffer("shared gate", 1))
                shared += blocks.swiglu(f"{module}.shared_expert", self._shared_inner, gates=gates)

        joined = 1 if is_joined else 0
        slots, logits = self._chosen + joined, Buffer("router logits", self._total + joined)
        ids, topk_weights = Buffer("experts", slots, INT32), Buffer("top-k weights", slots)
        hidden = Buffer("experts' hidden", self._inner, BFLOAT16, slots)
        gate, up, down = (each[0] if len(each[0].shape) == 3 else stacked(each) for each in parts.values())
        yield from blocks.side_by_side(routers, logits)
        # A shared expert that did not join runs while the router's results and the others' are awaited.
        yield from shared[:-1]
        yield TopK(logits, ids, topk_weights, self._normalize, has_shared=is_joined)
        yield from blocks.gated((gate, None), (up, None), hidden, ids)
        yield from shared[-1:]
        yield Linear(down, hidden, blocks.residual, experts=ids, topk_weights=topk_weights, adds=True)

    def _join_shared(self, module: str, parts: dict[str, list[Weight]]) -> bool:
        """Appends the shared expert's matrices to the others' if their shapes and formats agree, and says whether."""
        if self._shared_inner != self._inner or any(len(each[0].shape) == 3 for each in parts.values()):
            return False
        own = {name: self._blocks.checkpoint.take(f"{module}.{name}_proj", parts[name][0].shape) for name in parts}
        if any(own[name].format.name != parts[name][0].format.name for name in parts):
            return False
        for name in parts:
            parts[name].append(own[name])
        return True


def _parts(checkpoint: Checkpoint, module: str, name: str, shape: Shape) -> list[Weight]:
    """Returns one stack, or a matrix for each expert.

    Producers store them both ways, with gate and up apart or fused.
    """
    total, rows, columns = shape
    for whole in f"experts.{name}", f"experts.{name.replace('_proj', '_stack')}", f"switch_mlp.{name}":
        if f"{module}.{whole}" in checkpoint:
            return [checkpoint.take(f"{module}.{whole}", shape)]
    if name != "down_proj" and (both := f"{module}.experts.gate_up_proj") in checkpoint:
        start = rows if name == "up_proj" else 0
        return [checkpoint.take(both, (total, 2 * rows, columns)).rows(start, start + rows)]
    return [checkpoint.take(f"{module}.experts.{at}.{name}", (rows, columns)) for at in range(total)]
