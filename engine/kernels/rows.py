"""Kernels that walk a tensor row by row: fused pointwise code, alone or after a simple producer.

A producer is called with (job, n, z, y, x, voxels, tile), and leaves that many voxels' channels in the tile.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np

from .compiler import routine
from .memory import Workspace, record, rounded
from .native import call, view, words
from .sinks import Sink
from .threads import Task

_ROWS = record("z y x box_y box_x boxes sinks sink_count producer job scratch scratch_step voxel vector")
_BOX_BYTES = 8192  # A sink passes over a box once for each vector of channels, so it must stay in level 1 cache.
_BOXES_WORTH_SHARING = 2


def _rows(block: int) -> None:
    args = words(block)
    job, item, items = view(args[0], _ROWS), args[1], args[2]
    tile, sinks = job.scratch + args[3] * job.scratch_step, words(job.sinks)
    across, down = -(-job.x // job.box_x), -(-job.y // job.box_y)
    for box in range(job.boxes * item // items, job.boxes * (item + 1) // items):
        row, plane = box // across, box // (across * down)
        n, z, y, x = plane // job.z, plane % job.z, row % down * job.box_y, box % across * job.box_x
        rows, voxels = min(job.box_y, job.y - y), min(job.box_x, job.x - x)
        if job.producer:
            for j in range(rows):
                call(job.producer, (job.job, n, z, y + j, x, voxels, tile + j * voxels * job.voxel))
        for i in range(job.sink_count):
            place = (sinks[2 * i + 1], n, z, y, x, 1, rows, voxels)
            call(sinks[2 * i], (*place, tile, 0, voxels * job.voxel, job.voxel, job.vector, item))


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


def by_rows(sinks: Sequence[Sink], workspace: Workspace, producer: int = 0, job: int = 0) -> list[Task]:
    """Several sinks, over the same voxels, take turns on each small box."""
    joined = [] if producer else list(filter(None, map(_as_one_row, sinks)))
    sinks = joined if len(joined) == len(sinks) else sinks
    (n, _, z, y, x), vector = sinks[0].shape, sinks[0].vectors.size
    voxel = sum(sink.count * sink.vectors.size for sink in sinks)
    voxels = max(_BOX_BYTES // voxel, 8)
    box_x = min(x, voxels)
    box_y = min(y, voxels // box_x)
    boxes = n * z * -(-y // box_y) * -(-x // box_x)
    items = min(-(-boxes // _BOXES_WORTH_SHARING), workspace.slots)
    bound = [sink.bind(workspace, items, ahead=voxels) for sink in sinks]
    step = rounded(voxels * voxel)
    job = workspace.record(
        _ROWS, z=z, y=y, x=x, box_y=box_y, box_x=box_x, boxes=boxes, producer=producer, job=job,
        sinks=workspace.table([each[:2] for each in bound]), sink_count=len(sinks),
        scratch=workspace.temporary(step * workspace.threads), scratch_step=step, voxel=voxel, vector=vector,
    )  # fmt: skip
    return [Task(_rows_routine(), job, items), *(task for *_, finish in bound for task in finish)]


def copy(moves: Sequence[tuple[np.ndarray, np.ndarray]], workspace: Workspace, exact: bool = True) -> list[Task]:
    """Broadcast each source to its target. An exact copy writes nothing past the channels: its last vector overlaps."""
    alike: dict[tuple[int, ...], list[Sink]] = {}
    for source, target in moves:
        n, channels, *space = target.shape
        width = min(workspace.vectors.lanes, 1 << channels.bit_length() - 1)
        left = channels % width * exact
        for part in [slice(channels - left), slice(-width, None)][: 1 + bool(left)]:
            arrays = [source[:, part] if source.shape[1] > 1 else source, target[:, part]]
            sink = Sink(arrays[1].shape, [("load", 0), ("store", 1, 0)], arrays, workspace.vectors)
            alike.setdefault((n, *space), []).append(sink)
    return [task for sinks in alike.values() for task in by_rows(sinks, workspace)]
