"""Finds the operations that can run at the same time as the routed experts, such as a shared expert's."""

from collections.abc import Iterator
from typing import NamedTuple

from .._program import ActivateAndMul, Buffer, Linear, Operation, SigmoidGate, TopK, parts_of


class Branches(NamedTuple):
    """Two runs of operations, neither of which writes a buffer that the other uses."""

    routed: list[Operation]
    others: list[Operation]


def with_branches(operations: list[Operation]) -> Iterator[list[Operation] | Branches]:
    """Cuts the operations into runs. Those between a router and the sum of its experts are branches, if they can be."""
    done, routers = 0, dict[Buffer, int]()
    choice: TopK | None = None
    for at, op in enumerate(operations):
        if isinstance(op, TopK):
            choice = op
        elif isinstance(op, Linear) and not op.topk_weights:
            routers[op.out] = at  # Whichever layer last wrote a choice's logits is its router.
        elif isinstance(op, Linear) and choice and choice.logits in routers:
            start = routers.pop(choice.logits) + 1
            if branches := _branches(operations[start:at], choice):
                yield operations[done:start]
                yield branches
                done = at
    yield operations[done:]


def _branches(operations: list[Operation], choice: TopK) -> Branches | None:
    routed, others = list[Operation](), list[Operation]()
    for op in operations:
        (routed if op is choice or _used([op]) & _written(routed) else others).append(op)
    are_apart = not (_written(routed) & _used(others) or _written(others) & _used(routed))
    # A lone layer stays in turn, where it already loads its weights while the experts are chosen.
    return Branches(routed, others) if len(others) > 1 and are_apart else None


def _used(operations: list[Operation]) -> set[Buffer]:
    return set(parts_of(operations, Buffer))


def _written(operations: list[Operation]) -> set[Buffer]:
    written = set[Buffer]()
    for op in operations:
        match op:
            case Linear(out=out) | ActivateAndMul(out=out) | SigmoidGate(x=out):
                written.add(out)
            case TopK():
                written |= {op.experts, op.topk_weights}
            case _:
                written |= _used([op])
    return written
