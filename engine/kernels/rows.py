"""Kernels that walk a tensor row by row: fused pointwise code, alone or after a simple producer.

A producer is called with (job, n, z, y, x, voxels, out, second out), and leaves that many voxels at each, as a tensor
holds them. That is a sink's tile, or the tensor itself if the sink would only copy.
"""

from collections.abc import Sequence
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

_ROWS = record("z y x box_y box_x boxes sinks sink_count producer job scratch scratch_step vector")
_SINK = record("code table voxel start n z y")  # With code, it starts within the scratch. Without, it is a tensor.
_SINK_BYTES = _SINK.itemsize
# Bytes in a box. It stays in level 1 cache if it is passed over twice. Else it is large, as each start costs a stall.
_LEAST_BOX, _NEAR_BOX, _FAR_BOX = 8 << 10, 16 << 10, 1 << 20
_MOST_SUMMED = 128  # Turns of a loop that add up in single precision.
_BOXES_WORTH_SHARING = 2


@helper
def _out(sink: Any, scratch: int, n: int, z: int, y: int, x: int, voxels_before: int) -> int:
    if sink.code:
        return scratch + sink.start + voxels_before * sink.voxel
    return sink.start + n * sink.n + z * sink.z + y * sink.y + x * sink.voxel


def _rows(block: int) -> None:
    args = words(block)
    job, item, items = view(args[0], _ROWS), args[1], args[2]
    scratch = job.scratch + args[3] * job.scratch_step
    first, last = view(job.sinks, _SINK), view(job.sinks + (job.sink_count - 1) * _SINK_BYTES, _SINK)
    start, across, down = job.boxes * item // items, -(-job.x // job.box_x), -(-job.y // job.box_y)
    row, plane = start // across, start // (across * down)
    n, z, y, x = plane // job.z, plane % job.z, row % down * job.box_y, start % across * job.box_x
    for _ in range(start, job.boxes * (item + 1) // items):
        rows, voxels = min(job.box_y, job.y - y), min(job.box_x, job.x - x)
        for j in range(rows if job.producer else 0):
            outs = _out(first, scratch, n, z, y + j, x, j * voxels), _out(last, scratch, n, z, y + j, x, j * voxels)
            call(job.producer, (job.job, n, z, y + j, x, voxels) + outs)
        for i in range(job.sink_count):
            sink = view(job.sinks + i * _SINK_BYTES, _SINK)
            if sink.code:
                tile = (scratch + sink.start, 0, voxels * sink.voxel, sink.voxel, job.vector)
                call(sink.code, (sink.table, n, z, y, x, 1, rows, voxels) + tile + (item,))
        x += voxels
        if x == job.x:
            x, y = 0, y + rows
        if y == job.y:
            y, z = 0, z + 1
        if z == job.z:
            z, n = 0, n + 1


_rows_routine = cache(lambda: routine(_rows))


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


def _box(sinks: Sequence[Sink], tiled: bool, slots: int) -> int:
    """In voxels."""
    (n, _, *space), voxel, walk = sinks[0].shape, sum(sink.voxel for sink in sinks), sinks[0].walk()
    once = not tiled and (sinks[0].plain or (len(sinks) == 1 and walk.span * sinks[0].widest.item == voxel))
    size = min(max(n * prod(space) * voxel // slots // _BOXES_WORTH_SHARING, _LEAST_BOX), _FAR_BOX if once else _NEAR_BOX)
    voxels = max(size // voxel // 16 * 16, 8)
    return min(voxels, _MOST_SUMMED * walk.pack) if any(sink.used_by("total") for sink in sinks) else voxels


def by_rows(sinks: Sequence[Sink], workspace: Workspace, producer: int = 0, job: int = 0) -> list[Task]:
    """Several sinks, over the same voxels, take turns on each box."""
    joined = [] if producer else list(filter(None, map(_as_one_row, sinks)))
    sinks = joined if len(joined) == len(sinks) else sinks
    (n, _, z, y, x), tiled = sinks[0].shape, bool(producer) and not all(sink.plain for sink in sinks)
    voxels = _box(sinks, tiled, workspace.slots)
    box_x = min(x, voxels)
    box_y = min(y, voxels // box_x)
    boxes = n * z * -(-y // box_y) * -(-x // box_x)
    items = min(-(-boxes // _BOXES_WORTH_SHARING), workspace.slots)
    table, finish, step = list[Sequence[int]](), list[Task](), 0
    for sink in sinks:
        if sink.plain:
            table.append((0, 0, sink.voxel, workspace.hold(sink.arrays[0]), *strides(sink.arrays[0])[:3]))
            continue
        code, own, tasks = sink.bind(workspace, items, ahead=0 if sink.streams else _LEAST_BOX // sink.voxel + 1)
        table.append((code, own, sink.voxel, step, 0, 0, 0))
        finish, step = finish + tasks, step + tiled * (rounded(voxels * sink.voxel) + LINE)
    job = workspace.record(
        _ROWS, z=z, y=y, x=x, box_y=box_y, box_x=box_x, boxes=boxes, producer=producer, job=job,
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
