"""The vector width and cache sizes of this computer, for the generators and the cost model."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from .compiler import target_features

LINE = 64  # Bytes in a cache line, and in the widest vector.
LEVEL_1, SHARED_CACHE_SHARE = 32 << 10, 3 << 20  # Bytes of the first and last caches that a thread can count on.
_MOST_TOGETHER = 5  # Vectors of a voxel that one turn of a loop takes.


@cache
def host_vector_bytes() -> int:
    """Return the size in bytes of the widest vectors that Numba compiles for."""
    features = target_features()
    return 64 if "+avx512vl" in features else 32 if "+avx" in features else 16


def cpu_name() -> str:
    """Describe the CPU type and its vector width, for benchmark reports."""
    return f"{llvm.get_host_cpu_name()}, {8 * host_vector_bytes()}-bit vectors"


@cache
def private_cache_bytes() -> int:
    """Return the size of one core's level 2 cache, in bytes. Where Linux does not tell it, a usual size is taken."""
    file = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return 1024 * int(file.read_text().strip().rstrip("K")) if file.exists() else 1 << 20


@dataclass(frozen=True)
class Vectors:
    """The element type and vector width that a kernel is generated for."""

    dtype: str
    size: int  # The bytes in one vector.

    @cached_property
    def item(self) -> int:
        """The size of one number, in bytes."""
        return np.dtype(self.dtype).itemsize

    @property
    def lanes(self) -> int:
        """The number of elements in one vector."""
        return self.size // self.item

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.size == 32 else 32  # AVX2 has 16; AVX-512 and NEON have 32.

    def count(self, channels: int) -> int:
        """Return the number of vectors that hold this many channels."""
        return -(-channels // self.lanes)

    def padded(self, channels: int) -> int:
        """Return the channels stored per voxel: whole vectors, half ones where that saves a tenth, or a power of 2."""
        if channels < self.lanes:
            return 1 << (channels - 1).bit_length()
        unit = self.lanes // 2 if self.count(channels) <= _MOST_TOGETHER else self.lanes
        return -(-channels // unit) * unit

    def channels_per_pass(self, channels: int) -> int:
        """Return the stored channels that one loop takes: all of a voxel's, or an even share in whole vectors."""
        count, left = divmod(self.padded(channels), self.lanes)
        shares = (n for n in range(_MOST_TOGETHER, 0, -1) if count % n == 0)
        return self.padded(channels) if left else self.lanes * next(shares)

    def narrowed(self, lanes: int) -> "Vectors":
        """Return the same element type with at most this many lanes."""
        return Vectors(self.dtype, min(self.size, lanes * self.item))
