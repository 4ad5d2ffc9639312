"""Kernels that walk a tensor row by row: fused pointwise code, alone or after a simple producer.

A producer is called with (job, n, z, y, x, voxels, tile), and leaves that many voxels' channels in the tile.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from .compiler import routine
from .memory import Workspace, address, record, rounded, strides
from .native import call, view, words
from .pointwise import Sink
from .threads import Task

_ROWS = record("z y x box_y box_x boxes sink table producer job scratch scratch_step voxel vector")
_BOX_BYTES = 4096  # A sink passes over a box once for each vector of channels, so it must stay in level 1 cache.
_LONGEST_ROW = 128
_BOXES_WORTH_SHARING = 4


def _rows(block: int) -> None:
    args = words(block)
    job, item, items = view(args[0], _ROWS), args[1], args[2]
    tile = job.scratch + args[3] * job.scratch_step
    across, down = -(-job.x // job.box_x), -(-job.y // job.box_y)
    for box in range(job.boxes * item // items, job.boxes * (item + 1) // items):
        row, plane = box // across, box // (across * down)
        n, z, y, x = plane // job.z, plane % job.z, row % down * job.box_y, box % across * job.box_x
        rows, voxels = min(job.box_y, job.y - y), min(job.box_x, job.x - x)
        if job.producer:
            for j in range(rows):
                call(job.producer, (job.job, n, z, y + j, x, voxels, tile + j * voxels * job.voxel))
        call(
            job.sink, (job.table, n, z, y, x, 1, rows, voxels, tile, 0, voxels * job.voxel, job.voxel, job.vector, item)
        )


_rows_routine = cache(lambda: routine(_rows))


def by_rows(sink: Sink, workspace: Workspace, producer: int = 0, job: int = 0) -> list[Task]:
    n, _, z, y, x = sink.shape
    voxel = sink.count * sink.vectors.size
    voxels = max(_BOX_BYTES // voxel, 4)
    box_x = min(x, voxels, _LONGEST_ROW)
    box_y = min(y, voxels // box_x)
    boxes = n * z * -(-y // box_y) * -(-x // box_x)
    items = min(-(-boxes // _BOXES_WORTH_SHARING), workspace.slots)
    code, table, finish = sink.bind(workspace, items, ahead=voxels)
    step = rounded(voxels * voxel)
    job = workspace.record(
        _ROWS, z=z, y=y, x=x, box_y=box_y, box_x=box_x, boxes=boxes, sink=code, table=table, producer=producer, job=job,
        scratch=workspace.temporary(step * workspace.threads), scratch_step=step, voxel=voxel, vector=sink.vectors.size,
    )  # fmt: skip
    return [Task(_rows_routine(), job, items), *finish]


def copy(source: np.ndarray, target: np.ndarray, workspace: Workspace, exact: bool = True) -> list[Task]:
    """Broadcast `source` to `target`. An exact copy narrows its vectors so as not to write past the last channel."""
    channels = target.shape[1]
    vectors = workspace.vectors.narrowed(channels & -channels) if exact else workspace.vectors
    return by_rows(Sink(target.shape, [("load", 0), ("store", 1, 0)], [source, target], vectors), workspace)


@cache
def _over_channels(dtype: np.dtype, maximum: bool) -> int:
    item = dtype.itemsize

    def over_channels(block: int) -> None:
        args = words(block)
        job, out = words(args[0]), view(args[6], dtype)
        row = job[0] + args[1] * job[1] + args[2] * job[2] + args[3] * job[3] + args[4] * job[4]
        for x in range(args[5]):
            result = view(row + x * job[4], dtype)[0]
            for c in range(1, job[5]):
                value = view(row + x * job[4] + c * item, dtype)[0]
                result = max(result, value) if maximum else result + value
            out[x] = result

    return routine(over_channels, (dtype, maximum))


def reduce_channels(source: np.ndarray, maximum: bool, sink: Sink, workspace: Workspace) -> list[Task]:
    job = workspace.table([address(source), *strides(source), source.shape[1]])
    return by_rows(sink, workspace, _over_channels(source.dtype, maximum), job)


@cache
def _uniform(dtype: np.dtype) -> int:
    odd, u64, u32 = np.uint64(0x9E3779B97F4A7C15), np.uint64, np.uint32

    def uniform(block: int) -> None:
        args = words(block)
        job, out = words(args[0]), view(args[6], dtype)
        channels, key = job[5], u64(view(job[0], dtype)[0])
        for part in (job[1], args[1], args[2] + job[2], args[3] + job[3], 0):
            key = (key + u64(part) + u64(1)) * odd
            key ^= key >> u64(29)
        for x in range(args[5]):
            voxel = ((key + u64(args[4] + job[4] + x)) * odd) >> u64(32)
            for c in range(channels):  # Chris Wellons's lowbias32 mixer.
                bits = u32(voxel + u64(c) * u64(0x9E3779B9))
                bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x7FEB352D))
                bits = u32(u32(bits ^ (bits >> u32(15))) * u32(0x846CA68B))
                out[x * channels + c] = np.float32(np.int32(bits >> u32(8))) * np.float32(2.0**-24)

    return routine(uniform, dtype)


def uniform(seed: np.ndarray, salt: int, corner: Sequence[int], sink: Sink, workspace: Workspace) -> list[Task]:
    job = workspace.table([address(seed), salt, *corner, sink.count * sink.vectors.lanes])
    return by_rows(sink, workspace, _uniform(seed.dtype), job)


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
