"""Arithmetic on sizes."""

from collections.abc import Iterator


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def runs(size: int, length: int) -> Iterator[slice]:
    """Covers `range(size)` with slices of `length`, of which the last may be shorter."""
    return (slice(start, min(start + length, size)) for start in range(0, size, length))
