"""Copies that change the order of axes."""

from functools import cache
from math import gcd

import numpy as np

from .compiler import routine
from .memory import SLOTS_PER_THREAD, Workspace, address, record, strides
from .native import move, view, words
from .threads import Task, TaskList
from .trace import Code, Vec, traced


def _transposed(code: Code, rows: list[Vec]) -> list[Vec]:
    """Of a square. Each round shuffles the two halves together, as with cards."""
    count, half = len(rows), len(rows) // 2
    masks = [[first + i // 2 + i % 2 * count for i in range(count)] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [code.shuffle(rows[i].value, mask, rows[i + half].value) for i in range(half) for mask in masks]
    return rows


@traced
def _swap(code: Code) -> None:
    """The job: rows, columns and taps of the target. Then for it and the source: a start, and steps for n and tap."""
    job, share, shares = code.arguments.words(3)
    rows, columns, taps, target, target_n, target_tap, source, source_n, source_tap = job.words(9)
    side, item = code.vectors.lanes, code.vectors.item
    down, across = (rows + side - 1) // side, (columns + side - 1) // side
    start = down * across * share // shares
    for i in code.range(down * across * (share + 1) // shares - start):
        band = (start + i) // across
        row, column = band * side, (start + i - band * across) * side
        for tap in code.range(taps):
            at = source + tap * source_tap + row * item
            square = [code.load(at + (column + k).at_most(columns - 1) * source_n) for k in range(side)]
            at = target + tap * target_tap + column * item
            for k, value in reversed(list(enumerate(_transposed(code, square)))):  # A last row is written over.
                value.store(at + (row + k).at_most(rows - 1) * target_n)


def swap(source: np.ndarray, target: np.ndarray, workspace: Workspace) -> list[Task]:
    """target[k, c] = source[c, k], for weights whose taps follow one another evenly."""
    source, target = (array.reshape(*array.shape[:2], -1, copy=False) for array in (source, target))
    job = [*target.shape, *(word for array in (target, source) for word in (address(array), *array.strides[::2]))]
    code = _swap(workspace.vectors.narrowed(gcd(workspace.vectors.padded(target.shape[1]), workspace.vectors.lanes)))
    return [Task(code, workspace.table(job), min(-(-target.size // 8192), workspace.slots))]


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
