"""The memory layout of tensors, and the memory in which launches keep their jobs.

A tensor is a NumPy array with axes n,c,z,y,x whose channels are adjacent, and padded as `Vectors.padded` says.
The padding may hold anything, and kernels may read a whole vector past a tensor's end.
"""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from .machine import LINE, Vectors
from .records import Word, flatten

SLOTS_PER_THREAD = 8  # Work items for each thread: enough to even out, and few enough to keep a partial sum for each.


def rounded(size: int, unit: int = LINE) -> int:
    """Round a size up to a multiple of `unit`."""
    return -(-size // unit) * unit


def aligned(size: int) -> np.ndarray:
    """Allocate bytes that start a cache line, with a line to spare. The system maps them when first touched."""
    raw = np.empty(size + 2 * LINE, np.uint8)
    return raw[-raw.ctypes.data % LINE :][:size]


def tensor_bytes(shape: Sequence[int], vectors: Vectors) -> int:
    """Return the bytes that a tensor of this n,c,z,y,x shape takes, in whole cache lines."""
    return rounded(shape[0] * prod(shape[2:]) * vectors.padded(shape[1]) * vectors.item)


def tensor(shape: Sequence[int], vectors: Vectors, memory: np.ndarray | None = None) -> np.ndarray:
    """Return a channels-last tensor at the start of `memory`, or in new memory."""
    stored = (shape[0], *shape[2:], vectors.padded(shape[1]))
    memory = aligned(tensor_bytes(shape, vectors)) if memory is None else memory
    return np.ndarray(stored, vectors.dtype, memory.data).transpose(0, 4, 1, 2, 3)[:, : shape[1]]


def address(array: np.ndarray) -> int:
    """Return the address of an array's first element."""
    return array.__array_interface__["data"][0]


def strides(array: np.ndarray) -> list[int]:
    """Return a tensor's strides along n, z, y and x, in bytes. An axis of size 1 has stride 0, so it broadcasts."""
    return [array.strides[i] if array.shape[i] > 1 else 0 for i in (0, 2, 3, 4)]


class Strided(NamedTuple):
    """A tensor as a routine sees it: the address of its first voxel, and its strides in bytes."""

    start: Word
    n: Word
    z: Word
    y: Word
    x: Word

    @classmethod
    def of(cls, array: np.ndarray) -> "Strided":
        """Describe an array with axes n,c,z,y,x."""
        return cls(address(array), *strides(array))

    def at(self, n: Word, z: Word, y: Word, x: Word) -> Word:
        """Return the address of a voxel."""
        return self.start + n * self.n + z * self.z + y * self.y + x * self.x


class Workspace:
    """Holds the jobs and tables of a plan's launches, and the scratch memory that they use in turn."""

    def __init__(self, vectors: Vectors, threads: int, scratch: np.ndarray, profile: bool = False) -> None:
        self.vectors, self.threads, self.scratch, self.profile = vectors, threads, scratch, profile
        self.slots = threads * SLOTS_PER_THREAD
        self.clocks: list[tuple[object, np.ndarray]] = []
        self._held: list[object] = []

    def hold(self, array: np.ndarray, owner: object = None) -> int:
        """Keep an array, and any `owner` of what it points to, alive as long as the plan, and return its address."""
        self._held += array, owner
        return address(array)

    def table(self, rows: object) -> int:
        """Store an array of integers as 64-bit words, and return its address."""
        return self.hold(np.ascontiguousarray(rows, np.int64))

    def pack(self, *records: tuple) -> int:
        """Store records end to end, and return the address of the first."""
        return self.table(flatten(records))

    def temporary(self, size: int) -> int:
        """Return the address of `size` bytes of scratch memory, good until the next node's launches start."""
        return address(self.scratch) if size <= len(self.scratch) else self.hold(aligned(size))

    def at(self, start: int, shape: Sequence[int]) -> np.ndarray:
        """Return an array that views the memory at an address."""
        memory = (ctypes.c_char * (prod(shape) * self.vectors.item)).from_address(start)
        return np.frombuffer(memoryview(memory), self.vectors.dtype).reshape(shape)

    def clock(self, owner: object) -> int:
        """Return the address of counters for the nanoseconds that each thread spends in each convolution stage."""
        self.clocks.append((owner, np.zeros((self.threads, 8), np.int64)))
        return address(self.clocks[-1][1])

    def number(self, value: float) -> np.ndarray:
        """Return a tensor that holds one number."""
        array = tensor((1,) * 5, self.vectors)
        array[...] = value
        self.hold(array)
        return array
