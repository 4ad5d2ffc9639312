"""Placing tensors in one arena, so that those whose lifetimes do not meet share memory."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Buffer:
    size: int
    first: int  # The places of the first and last groups that use it.
    last: int
    offset: int = 0


def place(buffers: Sequence[Buffer]) -> int:
    """Set each offset, largest buffer first, to the lowest that is free. Returns the arena's size."""
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        rivals = [other for other in placed if other.first <= buffer.last and buffer.first <= other.last]
        buffer.offset = 0
        for other in sorted(rivals, key=lambda other: other.offset):
            if other.offset >= buffer.offset + buffer.size:
                break
            buffer.offset = max(buffer.offset, other.offset + other.size)
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)
