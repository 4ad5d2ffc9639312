"""Kernels that walk a tensor row by row: fused pointwise code, alone or after a simple producer.

A producer is called with (job, n, z, y, x, rows, voxels), and for each of two sinks a start and a step between rows.
There it leaves the box's voxels as a tensor holds them. That is the tensor which the sink writes, so that fetching its
lines overlaps the producer's arithmetic. Only a sink that writes none through the cache has a tile of scratch memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

from .compiler import helper, routine
from .machine import LINE
from .memory import Workspace, record, rounded, strides
from .native import call, view, words
from .sinks import Sink
from .threads import Task
from .trace import Code, Int

_ROWS = record("z y x box_z box_y box_x boxes sinks sink_count producer job scratch scratch_step vector")
_SINK = record("code table voxel scratch start n z y")  # It starts in a tensor, or else at an offset in the scratch.
_SINK_BYTES = _SINK.itemsize
# Bytes in a box. Each start costs a stall, so a box is a whole share of the work. But one that is passed over twice
# stays in level 2 cache, or in level 1 on its way from a producer.
_LEAST_BOX, _NEAR_BOX, _FAR_BOX = 16 << 10, 48 << 10, 256 << 10
_COLUMN_SIDE, _COLUMN_BYTES = 16, 60 << 10  # The most planes and rows in a column, and bytes in each of its planes.
_MOST_SUMMED = 128  # Turns of a loop that add up in single precision.


@helper
def _out(sink: Any, scratch: int, n: int, z: int, y: int, x: int, voxels: int) -> tuple[int, int]:
    if sink.scratch:
        return scratch + sink.start, voxels * sink.voxel
    return sink.start + n * sink.n + z * sink.z + y * sink.y + x * sink.voxel, sink.y


@helper
def _rectangle(job: Any, scratch: int, slot: int, n: int, z: int, y: int, x: int, rows: int, voxels: int) -> None:
    if job.producer:
        first, last = view(job.sinks, _SINK), view(job.sinks + (job.sink_count - 1) * _SINK_BYTES, _SINK)
        outs = _out(first, scratch, n, z, y, x, voxels) + _out(last, scratch, n, z, y, x, voxels)
        call(job.producer, (job.job, n, z, y, x, rows, voxels) + outs)
    for i in range(job.sink_count):
        sink = view(job.sinks + i * _SINK_BYTES, _SINK)
        if sink.code:
            tile, row = _out(sink, scratch, n, z, y, x, voxels)
            call(sink.code, (sink.table, n, z, y, x, 1, rows, voxels, tile, 0, row, sink.voxel, job.vector, slot))


def _rows(block: int) -> None:
    args = words(block)
    job, item, items = view(args[0], _ROWS), args[1], args[2]
    scratch, start = job.scratch + args[3] * job.scratch_step, job.boxes * item // items
    row, x = divmod(start, -(-job.x // job.box_x))
    layer, y = divmod(row, -(-job.y // job.box_y))
    n, z = divmod(layer, -(-job.z // job.box_z))
    z, y, x = z * job.box_z, y * job.box_y, x * job.box_x
    for _ in range(start, job.boxes * (item + 1) // items):
        for plane in range(z, min(z + job.box_z, job.z)):
            _rectangle(job, scratch, item, n, plane, y, x, min(job.box_y, job.y - y), min(job.box_x, job.x - x))
        x += job.box_x
        if x >= job.x:
            x, y = 0, y + job.box_y
        if y >= job.y:
            y, z = 0, z + job.box_z
        if z >= job.z:
            z, n = 0, n + 1


_rows_routine = cache(lambda: routine(_rows))


def each_row(code: Code) -> Iterator[list[Int]]:
    """For a producer that works row by row: (job, n, z, y, x, voxels, out, second out)."""
    job, n, z, y, x, rows, voxels, *outs = code.arguments.words(11)
    for j in code.range(rows):
        yield [job, n, z, y + j, x, voxels, outs[0] + j * outs[1], outs[2] + j * outs[3]]


def _as_one_row(sink: Sink) -> Sink | None:
    """The same work, if each array's rows follow one another evenly."""
    space = tuple(sink.shape[2:])
    if any(array.shape[2:] not in (space, (1, 1, 1)) for array in sink.arrays):
        return None
    try:
        arrays = [array.reshape(*array.shape[:2], 1, 1, -1, copy=False) for array in sink.arrays]
    except ValueError:
        return None
    return replace(sink, shape=(*sink.shape[:2], 1, 1, prod(space)), arrays=arrays)


def _box(sinks: Sequence[Sink], produced: bool, slots: int) -> tuple[int, int, int]:
    (n, _, z, y, x), voxel = sinks[0].shape, sum(sink.voxel for sink in sinks)
    passes = sum(sink.stored // sink.walk().span for sink in sinks if not sink.plain) + produced
    size = max(n * z * y * x * voxel // slots, _LEAST_BOX)
    size = min(size, _NEAR_BOX if produced else _FAR_BOX) if passes > 1 else size
    voxels = rounded(-(-size // voxel), 16)
    width = min(x, voxels, *(_MOST_SUMMED * sink.walk().pack for sink in sinks if sink.used_by("total")))
    return 1, min(y, voxels // width), width


def _column(sink: Sink, run: int, slots: int) -> tuple[int, int, int]:
    """A box in which neighbours along y and z are still in the cache."""
    n, _, z, y, x = sink.shape
    width = min(x, run * max(_COLUMN_BYTES // 4 // (_COLUMN_SIDE * run * sink.voxel), 1))
    height = min(y, _COLUMN_SIDE, max(_COLUMN_BYTES // (width * sink.voxel), 1))
    layers = -(-2 * slots // (n * -(-y // height) * -(-x // width)))
    return min(-(-z // layers), _COLUMN_SIDE), height, width


def by_rows(sinks: Sequence[Sink], workspace: Workspace) -> list[Task]:
    """Pointwise code alone. Several sinks, over the same voxels, take turns on each box."""
    joined = list(filter(None, map(_as_one_row, sinks)))
    return produce(0, 0, joined if len(joined) == len(sinks) else sinks, workspace)


def produce(producer: int, job: int, sinks: Sequence[Sink], workspace: Workspace, run: int = 0) -> list[Task]:
    """A producer that takes a `run` of voxels along x at a time is given columns."""
    n, _, z, y, x = sinks[0].shape
    box_z, box_y, box_x = (
        _column(sinks[0], run, workspace.slots) if run else _box(sinks, bool(producer), workspace.slots)
    )
    boxes = n * -(-z // box_z) * -(-y // box_y) * -(-x // box_x)
    items = min(boxes, workspace.slots)
    table, finish, step = list[Sequence[int]](), list[Task](), 0
    for sink in sinks:
        code, own, tasks = (0, 0, []) if sink.plain else sink.bind(workspace, items)
        home = sink.arrays if sink.plain else sink.cached_stores()
        place = (0, workspace.hold(home[0]), *strides(home[0])[:3]) if home else (1, step, 0, 0, 0)
        table.append((code, own, sink.voxel, *place))
        finish += tasks
        step += rounded(box_y * box_x * sink.voxel) + LINE if producer and not home else 0
    job = workspace.record(
        _ROWS, z=z, y=y, x=x, box_z=box_z, box_y=box_y, box_x=box_x, boxes=boxes, producer=producer, job=job,
        sinks=workspace.table(table), sink_count=len(sinks), vector=sinks[0].vectors.size,
        scratch=workspace.temporary(step * workspace.threads), scratch_step=step,
    )  # fmt: skip
    return [Task(_rows_routine(), job, items), *finish]


def copy(moves: Sequence[tuple[np.ndarray, np.ndarray]], workspace: Workspace, exact: bool = True) -> list[Task]:
    """Broadcast each source to its target. An exact copy writes nothing past the channels: its last vector overlaps."""
    alike: dict[tuple[int, ...], list[Sink]] = {}
    for source, target in moves:
        n, channels, *space = target.shape
        width = min(workspace.vectors.lanes, 1 << channels.bit_length() - 1)
        left = channels % width * (exact and workspace.vectors.padded(channels) > channels)
        for part in [slice(channels - left), slice(-width, None)][: 1 + bool(left)]:
            arrays = [source[:, part] if source.shape[1] > 1 else source, target[:, part]]
            sink = Sink(arrays[1].shape, [("load", 0), ("store", 1, 0)], arrays, workspace.vectors)
            alike.setdefault((n, *space), []).append(sink)
    return [task for sinks in alike.values() for task in by_rows(sinks, workspace)]
