"""A producer of random numbers, each a hash of the seed and its position."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from .compiler import routine
from .memory import Workspace, address
from .native import view, words
from .rows import produce
from .sinks import Sink
from .threads import Task


@cache
def _uniform(dtype: np.dtype) -> int:
    odd, u64, u32 = np.uint64(0x9E3779B97F4A7C15), np.uint64, np.uint32

    def uniform(block: int) -> None:
        args = words(block)
        job, channels = words(args[0]), words(args[0])[5]
        for j in range(args[5]):
            out, key = view(args[7] + j * args[8], dtype), u64(view(job[0], dtype)[0])
            for part in (job[1], args[1], args[2] + job[2], args[3] + j + job[3], 0):
                key = (key + u64(part) + u64(1)) * odd
                key ^= key >> u64(29)
            for x in range(args[6]):
                voxel = ((key + u64(args[4] + job[4] + x)) * odd) >> u64(32)
                for c in range(channels):  # Chris Wellons's lowbias32 mixer.
                    bits = u32(voxel + u64(c) * u64(0x9E3779B9))
                    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x7FEB352D))
                    bits = u32(u32(bits ^ (bits >> u32(15))) * u32(0x846CA68B))
                    out[x * channels + c] = np.float32(np.int32(bits >> u32(8))) * np.float32(2.0**-24)

    return routine(uniform, dtype)


def uniform(seed: np.ndarray, salt: int, corner: Sequence[int], sink: Sink, workspace: Workspace) -> list[Task]:
    job = workspace.table([address(seed), salt, *corner, sink.stored])
    return produce(_uniform(seed.dtype), job, [sink], workspace)
