"""Turning a schedule and its tensors into tasks for the pipeline."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import prod

import numpy as np

from .gemm import PRODUCT, gemm, prefetches, row_table, tile_rows
from .machine import LINE
from .memory import Workspace, address, aligned, strides
from .pipeline import ALL, ENTER, JOB, LEAVE, MULTIPLY, SIDE, WEIGHTS, merge_routine, tiles_routine, weights_routine
from .pointwise import Sink
from .rows import copy
from .schedule import Schedule
from .threads import Task, TaskList
from .transform import transform

Parts = Sequence[np.ndarray]
Value = tuple[np.ndarray, Sink, dict[object, np.ndarray] | None]  # Weights, sink, and a place to keep their transform.
Gradient = tuple[Sequence[np.ndarray], Sink]  # The partner's parts, and the sink.


def _offsets(*axes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Every sum of one offset from each axis, with the last axis varying fastest."""
    return sum(np.ix_(*(np.asarray(axis, np.int64) for axis in axes)), np.int64(0)).ravel()


def _dense_steps(sizes: Sequence[int], item: int) -> tuple[int, int, int]:
    return sizes[1] * sizes[2] * item, sizes[2] * item, item


class _Builder:
    def __init__(
        self, schedule: Schedule, workspace: Workspace, tables: list[np.ndarray], source: Parts, partner: Parts
    ) -> None:
        self.source, self.partner = source, partner
        self.s, self.problem, self.workspace, self.tables = schedule, schedule.problem, workspace, tables
        self.vectors = schedule.vectors
        start = workspace.temporary(sum(schedule.areas.values()))
        self.areas = dict(zip(schedule.areas, accumulate(schedule.areas.values(), initial=start), strict=False))
        self.clock = workspace.clock(schedule) if workspace.profile else 0
        self.gaps = [stencil.spacing for stencil in self.problem.stencils]
        channels, lanes = np.arange(self.problem.channels), self.vectors.lanes
        self.channels = channels // lanes * schedule.item + channels % lanes * self.vectors.item

    def transform(self, role: str, back: bool = False) -> int:
        s = self.s
        return 0 if s.direct else transform(self.vectors, s.algorithm, role, self.problem.patterns, s.groups, back)

    def side(self, name: str, arrays: Sequence[np.ndarray] = ()) -> int:
        """The `source`, the `partner`, or with no arrays the tiles of the `results`."""
        s, out, workspace = self.s, name != "source", self.workspace
        firsts = accumulate((self.vectors.count(array.shape[1]) for array in arrays), initial=0)
        parts = [
            (address(a), *strides(a), first * s.item, self.vectors.count(a.shape[1]), a.shape[1] * a.itemsize)
            for a, first in zip(arrays, firsts, strict=False)
        ]
        z, y, x = (workspace.table(table) + 24 * out for table in self.tables)
        size, (buffer, plane) = s.tile if out else s.window, s.buffers[name]
        return workspace.record(
            SIDE, z=z, y=y, x=x, gap_z=self.gaps[0], gap_y=self.gaps[1], gap_x=self.gaps[2], size_y=size[1],
            size_x=size[2], parts=workspace.table(parts), part_count=len(parts), buffer=buffer, plane=plane,
            transform=self.transform("partner" if out else "window") if arrays else 0, row=s.rows[out],
            voxel=s.out_voxel if out else s.source_voxel, ahead=s.tile[2],
        )  # fmt: skip

    def product(
        self, panel: range, tables: Sequence[np.ndarray], ahead: Sequence[tuple[int, int]], run: int = 1, **fields: int
    ) -> list[int]:
        """`ahead` gives the offset and size of three ranges to prefetch, evenly over the product of a whole block."""
        (a_rows, a_depth, c_rows), table, width = tables, self.workspace.table, self.s.width
        steps = max(-(-len(a_rows) // tile_rows(self.vectors, len(panel), width)) * len(a_depth) // run, 1)
        for name, (offset, size), lines in zip(
            ("first", "second", "third"), ahead, prefetches(len(panel), width, run), strict=True
        ):
            fields |= {name: offset, f"{name}_rate": min(-(-size // steps), lines * LINE)}
        fields |= {
            "a_rows": table(row_table(a_rows)),
            "a_depth": table(a_depth[::run]),
            "c_rows": table(row_table(c_rows)),
        }
        fields["code"] = gemm(self.vectors, len(panel), width, run)
        return [fields.get(name, 0) for name in PRODUCT.names or ()]

    def panel(self, panel: range) -> tuple[int, int]:
        """The offset of a panel within a point's weights, and the step between its rows."""
        if self.s.direct:
            return panel.start * self.s.item, self.s.out_voxel
        return self.problem.channels * panel.start * self.s.item, len(panel) * self.s.item

    def phases(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray, tuple[slice, ...]]]:
        """For each phase: where its rows lie in the source, its depth there, its rows in the results, and its taps."""
        s, patterns = self.s, self.problem.patterns
        if not s.direct:
            tiles = np.arange(s.block)
            return [(tiles * s.rows[0], self.channels, tiles * s.rows[1], ())]
        source, out = _dense_steps(s.window, s.source_voxel), _dense_steps(s.tile, s.out_voxel)
        rows = _offsets(*(np.arange(m) * p.step * step for m, p, step in zip(s.groups, patterns, source, strict=True)))
        result = []
        for phase in product(*(enumerate(pattern.phases) for pattern in patterns)):
            axes = list(zip(phase, patterns, s.tile, source, out, strict=True))
            depth = _offsets(*([o * step for _, o in taps] for (_, taps), _, _, step, _ in axes), self.channels)
            places = _offsets(*(np.arange(r, n, len(p.phases)) * step for (r, _), p, n, _, step in axes))
            numbers = [[tap for tap, _ in taps] or [0] for _, taps in phase]
            result.append((rows, depth, places, tuple(slice(t[0], t[-1] + 1, t[:2][-1] - t[0] or 1) for t in numbers)))
        return result

    def upcoming(self, calls: int) -> tuple[int, int]:
        """A table of what each of a block's products should fetch from memory, and the bytes that each covers.

        Tiles that share a z range sweep each of its planes from end to end. So a block fetches, from each plane that
        is new, the stretch that lies a row of tiles ahead of its own.
        """
        s, (_, down, across) = self.s, map(len, self.tables)
        stretches = []
        for arrays, size, step in (
            (self.source, s.window, s.groups[0] * self.problem.patterns[0].step),
            (self.partner, s.tile, s.tile[0]),
        ):
            for array in arrays:
                n, z, y, _ = strides(array)
                tile = y * array.shape[3] / (down * across)
                lead = (across * self.gaps[1] + s.block) * tile
                for plane in range(max(size[0] - step, 0), size[0]):
                    stretches.append(
                        (address(array) + plane * self.gaps[0] * z + lead, n, z, tile, 24 * (arrays is self.partner))
                    )
        table = np.array(stretches)
        ends = np.cumsum(table[:, 3] * s.block)
        at = np.arange(calls) * (ends[-1] / calls)
        index = np.searchsorted(ends, at, "right").clip(max=len(table) - 1)
        rows = table[index]
        rows[:, 0] += at - ends[index] + rows[:, 3] * s.block
        return self.workspace.table(rows), int(ends[-1] / calls) + 1

    def weights_job(self, buffer: int, **fields: int) -> Task:
        s = self.s
        panels = [] if s.direct else [(*self.panel(panel), len(panel), panel.start) for panel in s.panels]
        job = self.workspace.record(
            WEIGHTS, channels=self.problem.channels, panels=self.workspace.table(panels), panel_count=len(panels),
            buffer=buffer, plane=s.weights_plane, scratch=self.areas["scratch"], scratch_step=sum(s.scratch),
            tile=s.scratch[0], vector=self.vectors.size, clock=self.clock, **fields,
        )  # fmt: skip
        return Task(weights_routine(), job, min(self.problem.channels, self.workspace.slots))

    def pack(self, weights: np.ndarray, buffer: int) -> list[Task]:
        """Tasks that put the weights where the products want them."""
        if not self.s.direct:
            n, z, y, x = strides(weights)
            return [
                self.weights_job(
                    buffer, transform=self.transform("weights"), start=address(weights), n=n, z=z, y=y, x=x
                )
            ]
        tasks = []
        for _, depth, _, taps in self.phases():
            if len(depth):
                part = weights[:, :, *taps]
                target = self.workspace.at(buffer, (1, part.shape[1], 1, 1, len(depth)), self.s.out_voxel)
                target = target.reshape(-1, *part.shape[2:], len(part), copy=False).transpose(4, 0, 1, 2, 3)
                tasks += copy(part, target, self.workspace, exact=False)
            buffer += len(depth) * self.s.out_voxel
        return tasks

    def value(self, weights: np.ndarray, kept: dict[object, np.ndarray] | None) -> tuple[dict[str, int], list[Task]]:
        s, workspace, tasks = self.s, self.workspace, []
        if kept is None:
            buffer = self.areas["weights"]
            tasks = self.pack(weights, buffer)
        else:
            key = (s.algorithm, self.problem.patterns, s.direct or s.groups)
            if key not in kept:
                memory = aligned(s.weights_bytes)
                TaskList(self.pack(weights, address(memory)), workspace.threads).run()
                kept[key] = memory
            buffer = workspace.hold(kept[key])
        products, start, phases = [], 0, self.phases()
        run = next(run for run in (4, 2, 1) if run <= self.vectors.lanes and self.problem.channels % run == 0)
        share = s.block * s.rows[0] // (len(phases) * len(s.panels))
        upcoming, fresh = self.upcoming(s.points * len(phases) * len(s.panels))
        for rows, depth, places, _ in phases:
            for panel in s.panels:
                offset, step = self.panel(panel)
                ahead = [
                    (len(depth) * step, 0 if s.direct else len(depth) * step),
                    (len(products) * share, share * (not s.direct)),
                    (0, fresh),
                ]
                sizes = {"rows": len(rows) // s.block, "steps": len(depth) // run, "b_step": step}
                where = {"b": start + offset, "c": panel.start * s.item}
                products.append(self.product(panel, (rows, depth, places), ahead, run, **sizes, **where))
            start += len(depth) * s.out_voxel
        size = self.vectors.size
        z, y, x = _dense_steps(s.tile, s.out_voxel if s.direct else size)
        return dict(
            out=self.side("results"), upcoming=upcoming, products=workspace.table(products), product_count=len(products), weights=buffer,
            results=s.buffers["results"][0], results_plane=s.buffers["results"][1], results_row=s.rows[1],
            leave=self.transform("partner", back=True), vectors=s.panels[-1].stop, tile=s.scratch[0], tile_z=z, tile_y=y,
            tile_x=x, tile_vector=size if s.direct else prod(s.tile) * size,
        ), tasks  # fmt: skip

    def gradient(self, partner: Sequence[np.ndarray], sink: Sink, sets: int) -> tuple[dict[str, int], list[Task]]:
        s, workspace, sums = self.s, self.workspace, self.areas["sums"]
        ((rows, depth, _, _),) = self.phases()
        depth = depth.reshape(-1, self.problem.channels).T.ravel()  # Sums lie as weights do: channel, then tap.
        products = []
        share = s.block * s.rows[1] // len(s.panels)
        for panel in s.panels:
            offset, step = self.panel(panel)
            sizes = {"rows": len(depth), "steps": len(rows) // s.block, "b_step": s.out_voxel}
            tables = (depth, rows, np.arange(len(depth)) * step)
            ahead = [(len(depth) * step, 0 if s.direct else len(depth) * step), (len(products) * share, share), (0, 0)]
            products.append(self.product(panel, tables, ahead, b=panel.start * s.item, c=offset, **sizes))
        merge = workspace.table([sums, s.weights_bytes, sets, s.weights_bytes // self.vectors.item])
        tasks = [Task(merge_routine(np.dtype(self.vectors.dtype)), merge, workspace.slots)] * (sets > 1)
        code, table, finish = sink.bind(workspace, workspace.slots)
        taps, voxel = self.problem.taps, s.out_voxel // s.width
        z, y, x = _dense_steps(taps, voxel)
        leave = self.weights_job(
            sums, transform=self.transform("weights", back=True), start=sums, n=prod(taps) * voxel, z=z, y=y, x=x,
            sink=code, table=table, taps_z=taps[0], taps_y=taps[1], taps_x=taps[2],
        )  # fmt: skip
        return dict(
            partner=self.side("partner", partner), gradients=workspace.table(products), gradient_count=len(products),
            sums=sums, sums_step=0 if s.shared else s.weights_bytes,
        ), [*tasks, leave, *finish]  # fmt: skip


def convolve(
    schedule: Schedule,
    workspace: Workspace,
    source: Sequence[np.ndarray],
    source_box: Sequence[range],
    box: Sequence[range],
    value: Value | None,
    gradient: Gradient | None,
) -> list[Task]:
    """Convolve the source, given in parts over `source_box`, for `box`; or sum its products with a partner; or both."""
    axes = zip(schedule.problem.stencils, schedule.groups, source_box, box, strict=True)
    tables = [stencil.tiles(*rest) for stencil, *rest in axes]
    build = _Builder(schedule, workspace, tables, source, gradient[0] if gradient else ())
    tiles, block, slots = len(source[0]) * prod(map(len, tables)), schedule.block, workspace.slots
    items = min(-(-tiles // block), schedule.sum_sets or slots)
    fields: dict[str, int] = {}
    before: list[Task] = []
    after: list[Task] = []
    if value:
        fields, before = build.value(value[0], value[2])
        fields["sink"], fields["table"], after = value[1].bind(workspace, slots, build.gaps, 2 * schedule.tile[2])
    if gradient:
        more, finish = build.gradient(*gradient, items)
        fields, after = fields | more, after + finish
    job = workspace.record(
        JOB, source=build.side("source", source), tiles_z=len(tables[0]), tiles_y=len(tables[1]), tiles_x=len(tables[2]),
        block=block, points=schedule.points, vector=schedule.vectors.size, clock=build.clock, work=build.areas["work"],
        work_step=0 if schedule.shared else schedule.buffers["end"][0], scratch=build.areas["scratch"],
        scratch_step=sum(schedule.scratch), weights_plane=schedule.weights_plane, **fields,
    )  # fmt: skip
    if not schedule.shared:
        return [*before, Task(tiles_routine(), job, items, (ALL, 0, tiles)), *after]
    for first in range(0, tiles, block):
        last = min(first + block, tiles)
        for stage in (ENTER, MULTIPLY, LEAVE)[: 3 if value else 2]:
            count = schedule.points if stage == MULTIPLY else last - first
            before.append(Task(tiles_routine(), job, min(count, slots), (stage, first, last)))
    return before + after
