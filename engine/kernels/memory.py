"""How tensors and jobs lie in memory.

A tensor is a NumPy array with axes n,c,z,y,x whose channels are adjacent, and padded as `Vectors.padded` says.
The padding may hold anything, and kernels may read a whole vector past a tensor's end.
"""

import ctypes
from collections.abc import Sequence
from math import prod

import numpy as np

from .machine import LINE, Vectors

SLOTS_PER_THREAD = 8  # Shares of a task for each thread: enough to even out, and few enough to keep a sum for each.


def rounded(size: int, unit: int = LINE) -> int:
    return -(-size // unit) * unit


def aligned(size: int) -> np.ndarray:
    """Bytes that start a cache line, with a line to spare after them. The system maps them when first touched."""
    raw = np.empty(size + 2 * LINE, np.uint8)
    return raw[-raw.ctypes.data % LINE :][:size]


def tensor_bytes(shape: Sequence[int], vectors: Vectors) -> int:
    return rounded(shape[0] * prod(shape[2:]) * vectors.padded(shape[1]) * vectors.item)


def tensor(shape: Sequence[int], vectors: Vectors, memory: np.ndarray | None = None) -> np.ndarray:
    """A tensor at the start of `memory`, or in new memory."""
    stored = (shape[0], *shape[2:], vectors.padded(shape[1]))
    memory = aligned(tensor_bytes(shape, vectors)) if memory is None else memory
    return np.ndarray(stored, vectors.dtype, memory.data).transpose(0, 4, 1, 2, 3)[:, : shape[1]]


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def strides(array: np.ndarray) -> list[int]:
    """Byte steps along n, z, y and x. An axis of size 1 has step 0, so it broadcasts."""
    return [array.strides[i] if array.shape[i] > 1 else 0 for i in (0, 2, 3, 4)]


def record(fields: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in fields.split()])


class Workspace:
    """Where a plan's tasks keep their tables, and the scratch memory that they use in turn."""

    def __init__(self, vectors: Vectors, threads: int, scratch: np.ndarray, profile: bool = False) -> None:
        self.vectors, self.threads, self.scratch, self.profile = vectors, threads, scratch, profile
        self.slots = threads * SLOTS_PER_THREAD
        self.clocks: list[tuple[object, np.ndarray]] = []
        self._held: list[np.ndarray] = []

    def hold(self, array: np.ndarray) -> int:
        """The address of an array, which then lives as long as the plan."""
        self._held.append(array)
        return address(array)

    def table(self, rows: object) -> int:
        return self.hold(np.ascontiguousarray(rows, np.int64))

    def record(self, kind: np.dtype, **fields: int) -> int:
        """Fields that are left out are zero."""
        values = [fields.pop(name, 0) for name in kind.names or ()]
        assert not fields, fields
        return self.table(values)

    def temporary(self, size: int) -> int:
        """Scratch memory, good until the next node's tasks start."""
        return address(self.scratch) if size <= len(self.scratch) else self.hold(aligned(size))

    def at(self, start: int, shape: Sequence[int]) -> np.ndarray:
        """The array at an address."""
        memory = (ctypes.c_char * (prod(shape) * self.vectors.item)).from_address(start)
        return np.frombuffer(memoryview(memory), self.vectors.dtype).reshape(shape)

    def clock(self, owner: object) -> int:
        """Counters for the nanoseconds that each thread spends in each stage of a convolution."""
        self.clocks.append((owner, np.zeros((self.threads, 8), np.int64)))
        return address(self.clocks[-1][1])

    def number(self, value: float) -> np.ndarray:
        array = tensor((1,) * 5, self.vectors)
        array[...] = value
        self.hold(array)
        return array
