"""Turning a schedule and its tensors into tasks for the pipeline."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from .depthwise import depthwise
from .machine import SHARED_CACHE_SHARE
from .memory import Workspace, address, aligned, strides
from .pipeline import ALL, ENTER, JOB, LEAVE, MULTIPLY, SIDE, WEIGHTS, merge_routine, tiles_routine, weights_routine
from .products import dense_steps, gradient_products, panel_place, phases, upcoming, value_products
from .rows import copy
from .schedule import Schedule
from .sinks import Sink
from .threads import Task, TaskList
from .transform import Transform

Parts = Sequence[np.ndarray]  # Tensors whose channels follow one another.
Transforms = dict[object, np.ndarray]  # Of constant weights, for the last size of tile, and a small one before.
Value = tuple[np.ndarray, Sink, Transforms | None]
Gradient = tuple[Parts, Sink]  # The partner, and the way out for the weights' gradient.
_CHEAP_TO_KEEP = 4 << 20  # bytes
_DISTANT = 3 * SHARED_CACHE_SHARE  # Bytes of transformed tiles for each thread.


class _Builder:
    """Gathers the fields of a `JOB`, and the tasks that go before and after its tiles."""

    def __init__(
        self, s: Schedule, workspace: Workspace, tables: list[np.ndarray], source: Parts, partner: Parts
    ) -> None:
        self.s, self.workspace, self.tables, self.source = s, workspace, tables, source
        fetches, self.fresh = upcoming(s, source, partner, len(tables[2]))
        start = workspace.temporary(sum(s.areas.values()))
        self.areas = dict(zip(s.areas, accumulate(s.areas.values(), initial=start), strict=False))
        self.gaps = [stencil.spacing for stencil in s.problem.stencils]
        self.before: list[Task] = []
        self.after: list[Task] = []
        self.common = {"scratch": self.areas["scratch"], "scratch_step": sum(s.scratch), "tile": s.scratch[0]}
        self.common |= {"vector": s.vectors.size, "clock": workspace.clock(s) if workspace.profile else 0}
        self.fields = self.common | dict(zip(("tiles_z", "tiles_y", "tiles_x"), map(len, tables), strict=True))
        self.set(source=self.side("source", source), block=s.block, points=s.points, weights_plane=s.weights_plane)
        self.set(
            upcoming=workspace.table(fetches), work=self.areas["work"], work_step=0 if s.shared else s.buffers["end"][0]
        )

    def set(self, **fields: int) -> None:
        self.fields |= fields

    def transform(self, role: str, back: bool = False) -> int:
        s = self.s
        if s.direct:
            return 0
        sizes = {"window": s.window, "weights": s.problem.taps, "partner": s.tile}[role]
        code = Transform(s.vectors, s.algorithm, role, s.problem.patterns, back)
        return self.workspace.table(code.passes(s.groups, sizes, s.grid, s.areas["work"] > _DISTANT * s.threads))

    def side(self, name: str, arrays: Parts = ()) -> int:
        """The `source`, the `partner`, or with no arrays the tiles of the `results`."""
        s, out, workspace = self.s, name != "source", self.workspace
        firsts = accumulate((s.vectors.count(array.shape[1]) for array in arrays), initial=0)
        parts = [
            (address(a), *strides(a), first * s.item, s.vectors.count(a.shape[1]), a.shape[1] * a.itemsize)
            for a, first in zip(arrays, firsts, strict=False)
        ]
        z, y, x = (workspace.table(table) + 3 * table.itemsize * out for table in self.tables)
        size, (buffer, plane) = s.tile if out else s.window, s.buffers[name]
        return workspace.record(
            SIDE, z=z, y=y, x=x, gap_z=self.gaps[0], gap_y=self.gaps[1], gap_x=self.gaps[2], size_y=size[1],
            size_x=size[2], parts=workspace.table(parts), part_count=len(parts), buffer=buffer, plane=plane,
            transform=self.transform("partner" if out else "window") if arrays else 0, row=s.rows[out],
            voxel=s.out_voxel if out else s.source_voxel, ahead=s.tile[2],
        )  # fmt: skip

    def weights_task(self, buffer: int, start: int, steps: Sequence[int], **fields: int) -> Task:
        s = self.s
        panels = [] if s.direct else [(*panel_place(s, panel), len(panel), panel.start) for panel in s.panels]
        fields |= self.common | dict(zip("nzyx", steps, strict=True))
        fields |= {"panels": self.workspace.table(panels), "panel_count": len(panels), "plane": s.weights_plane}
        job = self.workspace.record(WEIGHTS, buffer=buffer, start=start, channels=s.problem.channels, **fields)
        return Task(weights_routine(), job, min(s.problem.channels, self.workspace.slots))

    def pack(self, weights: np.ndarray, buffer: int) -> list[Task]:
        """Tasks that put the weights where the products want them."""
        if not self.s.direct:
            return [self.weights_task(buffer, address(weights), strides(weights), transform=self.transform("weights"))]
        moves = []
        for phase in (phase for phase in phases(self.s) if len(phase.depth)):
            part = weights[:, :, *phase.taps]
            stored = self.workspace.at(buffer, (*part.shape[2:], len(part), self.s.result_voxel // part.itemsize))
            moves.append((part, stored.transpose(3, 4, 0, 1, 2)[:, : part.shape[1]]))
            buffer += stored.nbytes
        return copy(moves, self.workspace, exact=False)

    def value(self, weights: np.ndarray, sink: Sink, kept: Transforms | None, slots: int) -> None:
        s, workspace, size = self.s, self.workspace, self.s.vectors.size
        if kept is None:
            self.set(weights=self.areas["weights"])
            self.before += self.pack(weights, self.areas["weights"])
        else:
            key = (s.algorithm, s.problem.patterns, (s.problem.parts, s.fold) if s.direct else s.groups)
            memory = kept.pop(key, None)
            for old in list(kept)[:-1] + [old for old, array in kept.items() if len(array) > _CHEAP_TO_KEEP]:
                kept.pop(old, None)
            if memory is None:
                memory = aligned(s.weights_bytes)
                TaskList(self.pack(weights, address(memory)), workspace.threads).run()
            kept[key] = memory
            self.set(weights=workspace.hold(kept[key]))
        written, targets = 0, sink.cached_stores(scattered=True)[:1]
        if s.direct and targets and not s.problem.gradient:
            fetches, written = upcoming(s, (), targets, len(self.tables[2]))
            self.set(outgoing=workspace.table(fetches))
        products = value_products(s, workspace, self.fresh, written)
        self.set(products=workspace.table(products), product_count=len(products))
        if s.in_place:
            steps = tuple(step * gap for step, gap in zip(self.source[0].strides[2:], self.gaps, strict=True))
            self.set(in_place=workspace.table(value_products(s, workspace, self.fresh, written, steps)))
        self.set(results=s.buffers["results"][0], results_plane=s.buffers["results"][1], results_row=s.rows[1])
        self.set(out=self.side("results"), leave=self.transform("partner", back=True), vectors=s.panels[-1].stop)
        z, y, x = dense_steps(s.tile, s.result_voxel if s.direct else size)
        self.set(tile_z=z, tile_y=y, tile_x=x, tile_vector=size if s.direct else prod(s.tile) * size)
        code, table, totals = sink.bind(workspace, slots, self.gaps, 0 if written else 2 * s.tile[2], scattered=True)
        self.set(sink=code, table=table)
        self.after += totals

    def gradient(self, partner: Parts, sink: Sink, sets: int) -> None:
        s, workspace, sums = self.s, self.workspace, self.areas["sums"]
        products = gradient_products(s, workspace, 0 if s.problem.value else self.fresh)
        self.set(gradients=workspace.table(products), gradient_count=len(products))
        self.set(partner=self.side("partner", partner), sums=sums, sums_step=0 if s.shared else s.weights_bytes)
        if sets > 1:
            merge = workspace.table([sums, s.weights_bytes, sets, s.weights_bytes // s.vectors.item])
            self.after.append(Task(merge_routine(np.dtype(s.vectors.dtype)), merge, workspace.slots))
        code, table, totals = sink.bind(workspace, workspace.slots, scattered=True)
        taps, voxel = s.problem.taps, s.out_voxel // s.width
        fields = dict(zip(("taps_z", "taps_y", "taps_x"), taps, strict=True))
        fields |= {"transform": self.transform("weights", back=True), "sink": code, "table": table}
        self.after += [
            self.weights_task(sums, sums, (prod(taps) * voxel, *dense_steps(taps, voxel)), **fields),
            *totals,
        ]


def convolve(
    schedule: Schedule,
    workspace: Workspace,
    source: Parts,
    source_box: Sequence[range],
    box: Sequence[range],
    value: Value | None,
    gradient: Gradient | None,
) -> list[Task]:
    """Convolve the source, given over `source_box`, for `box`; or sum its products with a partner there; or both."""
    if value and schedule.slides:
        return depthwise(schedule.problem.stencils, source, source_box, box, *value[:2], workspace)
    axes = zip(schedule.problem.stencils, schedule.groups, source_box, box, strict=True)
    tables = [stencil.tiles(groups, held, span, schedule.direct) for stencil, groups, held, span in axes]
    build = _Builder(schedule, workspace, tables, source, gradient[0] if gradient else ())
    tiles, block = len(source[0]) * prod(map(len, tables)), schedule.block
    items = min(-(-tiles // block), schedule.sum_sets or workspace.slots)
    if value:
        build.value(*value, min(block, workspace.slots) if schedule.shared else items)
    if gradient:
        build.gradient(*gradient, items)
    job, tasks = workspace.record(JOB, **build.fields), []
    if not schedule.shared:
        return [*build.before, Task(tiles_routine(), job, items, (ALL, 0, tiles)), *build.after]
    for first in range(0, tiles, block):
        last = min(first + block, tiles)
        for stage in (ENTER, MULTIPLY, LEAVE)[: 3 if value else 2]:
            count = schedule.points if stage == MULTIPLY else last - first
            tasks.append(Task(tiles_routine(), job, min(count, workspace.slots), (stage, first, last)))
    return build.before + tasks + build.after
