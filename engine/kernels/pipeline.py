"""The loop that all convolutions share: bring a block of tiles in, multiply point by point, and send them out.

Winograd and FFT differ only in their transforms. A direct convolution has none: its one point is the window,
which is copied only if it is ragged, in parts, or needed for a gradient.
Transformed tiles lie as [point][tile][channel], and weights and their gradient's sums as [point][panel][channel].
"""

from functools import cache
from typing import Any

import numpy as np

from .compiler import helper, routine
from .gemm import PRODUCT
from .memory import record
from .native import call, clear, move, nanoseconds, view, words

# Tiles to read: the source's windows, or the partner's tiles. The tables are those of `Stencil.tiles`.
SIDE = record("z y x gap_z gap_y gap_x size_y size_x parts part_count transform buffer plane row voxel ahead")
PART = record("start n z y x offset vectors bytes")  # One tensor of a concatenation.
UPCOMING = record("start n z y tile column")  # What one product prefetches; `column` is that of the tile tables.
PANEL = record("offset step vectors first")
JOB = record(
    "source partner out tiles_z tiles_y tiles_x block points vector clock"
    " work work_step scratch scratch_step"
    " products in_place product_count upcoming outgoing results results_plane results_row leave sink table vectors"
    " tile tile_z tile_y tile_x tile_vector"
    " weights weights_plane gradients gradient_count sums sums_step"
)
# Weights on their way in, or their gradient on its way out.
WEIGHTS = record(
    "transform start n z y x vector channels panels panel_count buffer plane scratch scratch_step tile sink table"
    " taps_z taps_y taps_x clock"
)
ALL, ENTER, MULTIPLY, LEAVE = range(4)
_UPCOMING = UPCOMING.itemsize
_TILE_ROW, _PART, _PANEL, _PRODUCT = 48, PART.itemsize, PANEL.itemsize, PRODUCT.itemsize


@helper
def _transform(passes: int, arguments: Any) -> None:
    call(words(passes)[0], (passes,) + arguments)


@helper
def _locate(job: Any, side: Any, t: int) -> Any:
    row, plane = t // job.tiles_x, t // (job.tiles_x * job.tiles_y)
    z, y, x = plane % job.tiles_z, row % job.tiles_y, t % job.tiles_x
    return (
        plane // job.tiles_z,
        words(side.z + z * _TILE_ROW),
        words(side.y + y * _TILE_ROW),
        words(side.x + x * _TILE_ROW),
    )


@helper
def _corner(part: Any, n: int, z: Any, y: Any, x: Any) -> int:
    return part.start + n * part.n + z[0] * part.z + y[0] * part.y + x[0] * part.x


@helper
def _is_whole(side: Any, z: Any, y: Any, x: Any) -> bool:
    return (z[2] - z[1]) * (y[2] - y[1]) * (x[2] - x[1]) * side.voxel == side.row


@helper
def _enter(job: Any, side: Any, first: int, last: int, origin: int, work: int, scratch: int) -> None:
    for t in range(first, last):
        n, z, y, x = _locate(job, side, t)
        row = work + side.buffer + (t - origin) * side.row
        if not side.transform and not _is_whole(side, z, y, x):
            clear(row, side.row)
        elif job.in_place:
            continue
        for i in range(side.part_count):
            part = view(side.parts + i * _PART, PART)
            corner = _corner(part, n, z, y, x)
            sz, sy, sx, to = part.z * side.gap_z, part.y * side.gap_y, part.x * side.gap_x, row + part.offset
            if side.transform:
                place = (corner, sz, sy, sx, job.vector, to, side.plane, part.vectors, scratch, side.ahead * sx)
                _transform(side.transform, place + (z[1], z[2], y[1], y[2], x[1], x[2]))
                continue
            run = x[2] - x[1] if sx == side.voxel and side.part_count == 1 else 1
            for a in range(z[1], z[2]):
                for b in range(y[1], y[2]):
                    for c in range(x[1], x[2], max(run, 1)):
                        at = to + ((a * side.size_y + b) * side.size_x + c) * side.voxel
                        move(at, corner + a * sz + b * sy + c * sx, (run - 1) * sx + part.bytes)


@helper
def _fresh(table: int, product: int, n: int, z: Any, y: Any, across: int) -> int:
    u = view(table + product * _UPCOMING, UPCOMING)
    return u.start + n * u.n + z[u.column] * u.z + y[u.column] * u.y + across * u.tile


@helper
def _multiply(job: Any, first: int, last: int, tiles: int, work: int, sums: int, accumulate: int, t: int) -> None:
    """While one point is multiplied, the next one's operands are fetched."""
    source, partner = view(job.source, SIDE), view(job.partner, SIDE)
    n, z, y, x = _locate(job, source, t)
    across, products, start = t % job.tiles_x, job.products, work + source.buffer
    if job.in_place and _is_whole(source, z, y, x):
        products, start = job.in_place, _corner(view(source.parts, PART), n, z, y, x)
    for point in range(first, last):
        a = start + point * source.plane
        for i in range(job.gradient_count):
            p = view(job.gradients + i * _PRODUCT, PRODUCT)
            b, c = work + partner.buffer + point * partner.plane, sums + point * job.weights_plane + p.c
            ahead = (
                c + p.next_weights,
                b + partner.plane + p.next_tiles,
                _fresh(job.upcoming, point * job.gradient_count + i, n, z, y, across),
            )
            call(p.code, (job.gradients + i * _PRODUCT, a, b + p.b, c, p.rows, p.steps * tiles, accumulate) + ahead)
        for i in range(job.product_count):
            p = view(products + i * _PRODUCT, PRODUCT)
            b, c = job.weights + point * job.weights_plane + p.b, work + job.results + point * job.results_plane
            fresh = _fresh(job.upcoming, point * job.product_count + i, n, z, y, across)
            first = _fresh(job.outgoing, i, n, z, y, across) if job.outgoing else b + p.next_weights
            ahead = (first, a + source.plane + p.next_tiles, fresh)
            call(p.code, (products + i * _PRODUCT, a, b, c + p.c, p.rows * tiles, p.steps, 0) + ahead)


@helper
def _leave(job: Any, first: int, last: int, origin: int, work: int, scratch: int, slot: int) -> None:
    side, sz, sy, sx, sv = view(job.out, SIDE), job.tile_z, job.tile_y, job.tile_x, job.tile_vector
    for t in range(first, last):
        n, z, y, x = _locate(job, side, t)
        tile = row = work + job.results + (t - origin) * job.results_row
        if job.leave:
            tile = scratch + job.tile
            _transform(
                job.leave, (tile, sz, sy, sx, sv, row, job.results_plane, job.vectors, scratch, 0, 0, 0, 0, 0, 0, 0)
            )
        corner = (z[0] + z[1] * side.gap_z, y[0] + y[1] * side.gap_y, x[0] + x[1] * side.gap_x)
        box, tile = (z[2] - z[1], y[2] - y[1], x[2] - x[1]), tile + z[1] * sz + y[1] * sy + x[1] * sx
        call(job.sink, (job.table, n) + corner + box + (tile, sz, sy, sx, sv, slot))


@helper
def _lap(clock: int, thread: int, stage: int, since: int) -> int:
    """Charge the time since the last lap to a stage, if there is a clock."""
    if not clock:
        return 0
    now = nanoseconds()
    words(clock)[thread * 8 + stage] += now - since
    return now


def _tiles(block: int) -> None:
    """Under ALL, a thread takes its own blocks through every stage while they are in its cache.

    Otherwise all threads share one stage of the block from `first` to `last`, so that they read the weights only once.
    """
    args = words(block)
    job, item, items, thread, stage, first, last = (
        view(args[0], JOB),
        args[1],
        args[2],
        args[3],
        args[4],
        args[5],
        args[6],
    )
    work, scratch = job.work + thread * job.work_step, job.scratch + thread * job.scratch_step
    start, stop = first + (last - first) * item // items, first + (last - first) * (item + 1) // items
    low, high, sums, accumulate, blocks = 0, job.points, job.sums + item * job.sums_step, int(first > 0), 1
    if stage == MULTIPLY:
        start, stop, low, high = first, last, high * item // items, high * (item + 1) // items
    elif stage == ALL:
        blocks = -(-last // job.block)
        start, stop = blocks * item // items * job.block, min(blocks * (item + 1) // items * job.block, last)
    time = _lap(job.clock, thread, ALL, 0)
    for begin in range(start, stop, job.block):
        end, origin = min(begin + job.block, stop), begin if stage == ALL else first
        if stage == ALL or stage == ENTER:
            for side in (job.source, job.partner):
                if side:
                    _enter(job, view(side, SIDE), begin, end, origin, work, scratch)
            time = _lap(job.clock, thread, ENTER, time)
        if stage == ALL or stage == MULTIPLY:
            _multiply(job, low, high, end - begin, work, sums, accumulate, begin)
            time, accumulate = _lap(job.clock, thread, MULTIPLY, time), 1
        if (stage == ALL or stage == LEAVE) and job.sink:
            _leave(job, begin, end, origin, work, scratch, item)
            time = _lap(job.clock, thread, LEAVE, time)


def _weights(block: int) -> None:
    """Transform the weights of some input channels, or turn their sums into the gradient and send that to its sink."""
    args = words(block)
    job, item, items, thread = view(args[0], WEIGHTS), args[1], args[2], args[3]
    scratch, time = job.scratch + thread * job.scratch_step, _lap(job.clock, thread, ALL, 0)
    for c in range(job.channels * item // items, job.channels * (item + 1) // items):
        tile = scratch + job.tile if job.sink and job.transform else job.start + c * job.n
        for i in range(job.panel_count):
            panel = view(job.panels + i * _PANEL, PANEL)
            at, row = tile + panel.first * job.vector, job.buffer + panel.offset + c * panel.step
            place = (at, job.z, job.y, job.x, job.vector, row, job.plane, panel.vectors, scratch)
            _transform(job.transform, place + (0, 0, 0, 0, 0, 0, 0))
        if job.sink:
            box = (job.taps_z, job.taps_y, job.taps_x)
            call(job.sink, (job.table, c, 0, 0, 0) + box + (tile, job.z, job.y, job.x, job.vector, item))
    _lap(job.clock, thread, LEAVE if job.sink else ENTER, time)


tiles_routine = cache(lambda: routine(_tiles))
weights_routine = cache(lambda: routine(_weights))


@cache
def merge_routine(dtype: np.dtype) -> int:
    """Adds later sets of sums to the first. Its job is (sums, bytes between sets, sets, numbers in a set)."""

    def merge(block: int) -> None:
        job, item, items = words(words(block)[0]), words(block)[1], words(block)[2]
        total, start, stop = view(job[0], dtype), job[3] * item // items, job[3] * (item + 1) // items
        for index in range(1, job[2]):
            other = view(job[0] + index * job[1], dtype)
            for i in range(start, stop):
                total[i] += other[i]

    return routine(merge, dtype)
