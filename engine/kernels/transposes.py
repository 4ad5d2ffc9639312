"""Copies that change the order of axes."""

from functools import cache

import numpy as np

from .compiler import routine
from .memory import SLOTS_PER_THREAD, Workspace, address, record, strides
from .native import move, view, words
from .threads import Task, TaskList

_SWAP = record("source source_n source_tap target target_n target_tap rows columns taps")
_SWAP_BLOCK = 16


@cache
def _swap(dtype: np.dtype) -> int:
    item = dtype.itemsize

    def swap(block: int) -> None:
        args = words(block)
        job, share, shares = view(args[0], _SWAP), args[1], args[2]
        blocks, step, rows, columns = -(-job.rows // _SWAP_BLOCK), job.source_n, job.rows, job.columns
        for i in range(blocks * job.taps * share // shares, blocks * job.taps * (share + 1) // shares):
            tap, first = i % job.taps, i // job.taps * _SWAP_BLOCK
            for corner in range(0, columns, _SWAP_BLOCK):
                for row in range(first, min(first + _SWAP_BLOCK, rows)):
                    out = view(job.target + tap * job.target_tap + row * job.target_n, dtype)
                    source = job.source + tap * job.source_tap + row * item
                    for column in range(corner, min(corner + _SWAP_BLOCK, columns)):
                        out[column] = view(source + column * step, dtype)[0]

    return routine(swap, dtype)


def swap(source: np.ndarray, target: np.ndarray, workspace: Workspace) -> list[Task]:
    """target[k, c] = source[c, k], for weights whose taps follow one another evenly."""
    source, target = (array.reshape(*array.shape[:2], -1, copy=False) for array in (source, target))
    rows, columns, taps = target.shape
    job = workspace.record(
        _SWAP, source=address(source), source_n=source.strides[0], source_tap=source.strides[2], target=address(target),
        target_n=target.strides[0], target_tap=target.strides[2], rows=rows, columns=columns, taps=taps,
    )  # fmt: skip
    return [Task(_swap(source.dtype), job, min(-(-target.size // 4096), workspace.slots))]


_TRANSFER = record("channels z y x rows")  # Then for the source and the target: address, and steps c, n, z, y, x.
_STRETCH = 256  # Voxels of a row whose channels stay in the cache.
_WORTH_THREADS = 1 << 15  # elements


@cache
def _transfer(dtype: np.dtype) -> int:
    item, header = dtype.itemsize, _TRANSFER.itemsize

    def transfer(block: int) -> None:
        args = words(block)
        job, a, b = view(args[0], _TRANSFER), words(args[0] + header), words(args[0] + header + 48)
        across = -(-job.x // _STRETCH)
        for piece in range(job.rows * across * args[1] // args[2], job.rows * across * (args[1] + 1) // args[2]):
            row, x = piece // across, piece % across * _STRETCH
            n, z, y, count = row // (job.z * job.y), row // job.y % job.z, row % job.y, min(_STRETCH, job.x - x)
            source_step, target_step = a[5], b[5]
            for c in range(job.channels):
                source = a[0] + c * a[1] + n * a[2] + z * a[3] + y * a[4] + x * source_step
                target = b[0] + c * b[1] + n * b[2] + z * b[3] + y * b[4] + x * target_step
                if source_step == item and target_step == item:
                    move(target, source, count * item)
                    continue
                for i in range(count):
                    view(target + i * target_step, dtype)[0] = view(source + i * source_step, dtype)[0]

    return routine(transfer, dtype)


def transfer(source: np.ndarray, target: np.ndarray, threads: int) -> None:
    """target[...] = source, for tensors of one shape and any layout, on all threads."""
    code = _transfer(target.dtype)
    if target.size < _WORTH_THREADS or source.dtype != target.dtype:
        target[...] = source
        return
    n, channels, z, y, x = target.shape
    places = [word for array in (source, target) for word in (address(array), array.strides[1], *strides(array))]
    job = np.array([channels, z, y, x, n * z * y, *places], np.int64)
    TaskList([Task(code, address(job), threads * SLOTS_PER_THREAD)], threads).run()
