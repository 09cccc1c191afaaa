"""The parts of any mixture of experts, and Qwen's, which takes the place of a block's MLP."""

from collections.abc import Iterator

from ..._core.formats import BFLOAT16, INT32, Shape
from .._program import Buffer, Linear, Operation, SigmoidGate, TopK
from .._settings import Settings
from .._weights import Checkpoint, Weight, stacked
from .blocks import Blocks

MAX_EXPERTS = 1024


def chosen_experts(config: Settings, key: str, total: int) -> int:
    """Returns the setting that says how many experts a token chooses."""
    if (chosen := config.count(key)) > total:
        raise ValueError(f"{key} must be at most the number of experts, got {chosen} of {total}")
    return chosen


def top_k(total: int, slots: int, *, normalize: bool, shared_logits: int = 0) -> TopK:
    """Returns the operation that fills `slots` from `total` routed experts, with buffers of its own."""
    ids, topk_weights = Buffer("experts", slots, INT32), Buffer("top-k weights", slots)
    return TopK(Buffer("router logits", total + shared_logits), ids, topk_weights, total, normalize)


def experts_hidden(choice: TopK, inner: int) -> Buffer:
    return Buffer("experts' hidden", inner, BFLOAT16, choice.experts.width)


def sum_of_experts(down: Weight, choice: TopK, hidden: Buffer, out: Buffer, *, adds: bool) -> Linear:
    return Linear(down, hidden, out, experts=choice.experts, topk_weights=choice.topk_weights, adds=adds)


def take_stack(checkpoint: Checkpoint, module: str, name: str, shape: Shape) -> Weight:
    """Returns one projection, such as "up_proj", of all of a module's experts, as one stack."""
    return _as_stack(_parts(checkpoint, module, name, shape))


class Experts:
    """Builds the MLP half of a block. With `shared_inner`, every token also has a gated expert of that size."""

    def __init__(self, blocks: Blocks, total: int, *, normalize: bool, shared_inner: int = 0) -> None:
        self._blocks, self._total, self._normalize, self._shared_inner = blocks, total, normalize, shared_inner
        self._chosen = chosen_experts(blocks.config, "num_experts_per_tok", total)
        self._inner = blocks.config.count("moe_intermediate_size")

    def __call__(self, at: int) -> Iterator[Operation]:
        blocks, width = self._blocks, self._blocks.width
        module = f"{blocks.block(at)}.mlp"
        shapes = {"gate": (self._inner, width), "up": (self._inner, width), "down": (width, self._inner)}
        parts = {
            name: _parts(blocks.checkpoint, module, f"{name}_proj", (self._total, *shapes[name])) for name in shapes
        }
        routers = [blocks.layer(f"{module}.gate", self._total, width)]
        if self._shared_inner:
            routers.append(blocks.layer(f"{module}.shared_expert_gate", 1, width))
        # If it can join the stack of the others, the shared expert needs no launches of its own.
        is_joined = self._join_shared(f"{module}.shared_expert", parts)
        slots = self._chosen + 1 if is_joined else self._chosen
        choice = top_k(self._total, slots, normalize=self._normalize, shared_logits=1 if self._shared_inner else 0)
        hidden = experts_hidden(choice, self._inner)
        gate, up, down = map(_as_stack, parts.values())
        shared = [] if is_joined else self._shared_expert(f"{module}.shared_expert", choice.logits)

        yield from blocks.side_by_side(routers, choice.logits)
        # A shared expert that is not in the stack is interleaved with the routed ones, so it runs while they wait.
        yield from shared[:-1]
        yield choice._replace(has_shared=is_joined)
        yield from blocks.gated((gate, None), (up, None), blocks.normed, hidden, choice.experts)
        yield from shared[-1:]
        output = blocks.output(down, hidden)
        yield sum_of_experts(down, choice, hidden, output.out, adds=output.adds or bool(shared))

    def _shared_expert(self, module: str, logits: Buffer) -> list[Operation]:
        if not self._shared_inner:
            return []
        *gated, down = self._blocks.gated_mlp(module, self._shared_inner)
        assert isinstance(down, Linear)
        return [*gated, SigmoidGate(down.x, logits, column=self._total), down]

    def _join_shared(self, module: str, parts: dict[str, list[Weight]]) -> bool:
        """Appends the shared expert's matrices to `parts` if shapes and formats agree, and returns whether it did."""
        if self._shared_inner != self._inner or any(len(each[0].shape) == 3 for each in parts.values()):
            return False
        own = {name: self._blocks.checkpoint.take(f"{module}.{name}_proj", parts[name][0].shape) for name in parts}
        if any(own[name].format.name != parts[name][0].format.name for name in parts):
            return False
        for name in parts:
            parts[name].append(own[name])
        return True


def _as_stack(parts: list[Weight]) -> Weight:
    return parts[0] if len(parts[0].shape) == 3 else stacked(parts)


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
