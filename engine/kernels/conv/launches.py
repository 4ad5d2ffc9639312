"""Turning a convolution's schedule and tensors into launches of the pipeline."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from ..epilogue import Epilogue
from ..machine import SHARED_CACHE_SHARE
from ..memory import Strided, Workspace, address, aligned
from ..rows import copy
from ..threads import Launch, LaunchList
from .depthwise import depthwise
from .jobs import ALL, INPUT, MULTIPLY, OUTPUT, ConvJob, MergeJob, Panel, Part, ThreadAreas, Tiles, WeightsJob
from .pipeline import merge_routine, tiles_routine, weights_routine
from .products import (
    ProductTable,
    dense_steps,
    gradient_products,
    panel_place,
    phases,
    tensor_prefetches,
    value_products,
)
from .schedule import Schedule
from .stencil import OUTPUT_SPAN
from .transform import Transform

Parts = Sequence[np.ndarray]  # Tensors whose channels follow one another.
WeightCache = dict[object, np.ndarray]  # A constant's packed forms: for the last tile size, and a small one before.
_CHEAP_TO_KEEP = 4 << 20  # bytes
_DISTANT = 3 * SHARED_CACHE_SHARE  # Bytes of transformed tiles for each thread.


class ValueOperands(NamedTuple):
    """What a convolution's value needs besides its input."""

    weights: np.ndarray
    epilogue: Epilogue
    cache: WeightCache | None  # None if the weights can change between runs.


class GradientOperands(NamedTuple):
    """What a weight gradient needs besides the convolution's input."""

    output_gradient: Parts
    epilogue: Epilogue


class _JobBuilder:
    """Fills in a `ConvJob`, and gathers the launches that go before and after its tiles."""

    def __init__(self, s: Schedule, workspace: Workspace, tables: list[np.ndarray], source: Parts, dy: Parts) -> None:
        self.s, self.workspace, self.tables, self.source = s, workspace, tables, source
        tiles_z, tiles_y, tiles_x = map(len, tables)
        prefetches, self.prefetched = tensor_prefetches(s, source, dy, tiles_x)
        start = workspace.temporary(sum(s.areas.values()))
        self.areas = dict(zip(s.areas, accumulate(s.areas.values(), initial=start), strict=False))
        self.gaps = [stencil.spacing for stencil in s.problem.stencils]
        self.before: list[Launch] = []
        self.after: list[Launch] = []
        clock = workspace.clock(s) if workspace.profile else 0
        self.job = ConvJob(
            input=self._tiles("input", self._transform("input"), source), vector=s.vectors.size,
            tiles_z=tiles_z, tiles_y=tiles_y, tiles_x=tiles_x, block=s.block, points=s.points,
            threads=ThreadAreas(self.areas["scratch"], s.scratch_bytes, s.transform_bytes, clock),
            work=self.areas["work"], work_step=0 if s.shared else s.work_bytes,
            weights_plane=s.weights_plane, prefetches=workspace.table(prefetches),
        )  # fmt: skip

    def _transform(self, role: str, back: bool = False) -> int:
        """Pack a `TransformTable` and return its address, or 0 for a direct convolution."""
        s = self.s
        if s.direct:
            return 0
        sizes = {"input": s.input_tile, "weights": s.problem.taps, "output": s.output_tile}[role]
        code = Transform(s.vectors, s.algorithm, role, s.problem.patterns, back)
        return self.workspace.pack(code.table(s.tile_size, sizes, s.grid, s.areas["work"] > _DISTANT * s.threads))

    def _tiles(self, name: str, transform: int, arrays: Parts = ()) -> int:
        """Pack the `Tiles` of one of the schedule's buffers, and return their address."""
        s, out, workspace = self.s, name != "input", self.workspace
        firsts = accumulate((s.vectors.count(array.shape[1]) for array in arrays), initial=0)
        parts = [
            Part(Strided.of(a), first * s.item, s.vectors.count(a.shape[1]), a.shape[1] * a.itemsize)
            for a, first in zip(arrays, firsts, strict=False)
        ]
        z, y, x = (workspace.table(table) + OUTPUT_SPAN * out for table in self.tables)
        (_, size_y, size_x), (gap_z, gap_y, gap_x) = s.output_tile if out else s.input_tile, self.gaps
        return workspace.pack(Tiles(
            z=z, y=y, x=x, gap_z=gap_z, gap_y=gap_y, gap_x=gap_x, size_y=size_y, size_x=size_x,
            parts=workspace.pack(*parts), part_count=len(parts), transform=transform,
            buffer=s.buffers[name].offset, plane=s.buffers[name].plane, row=s.output_row if out else s.input_row,
            voxel=s.output_voxel if out else s.input_voxel, ahead=s.output_tile[2],
        ))  # fmt: skip

    def _products(self, table: ProductTable) -> int:
        """Return the address of a table's records, which then last as long as the plan."""
        return self.workspace.hold(table.words, owner=table)

    def _weights_launch(self, tensor: Strided, buffer: int, transform: int, code: int = 0, table: int = 0) -> Launch:
        s, workspace, (z, y, x) = self.s, self.workspace, self.s.problem.taps
        panels = [] if s.direct else [Panel(*panel_place(s, panel), len(panel), panel.start) for panel in s.panels]
        job = WeightsJob(
            tensor=tensor, channels=s.problem.channels, transform=transform, vector=s.vectors.size,
            panels=workspace.pack(*panels), panel_count=len(panels), buffer=buffer, plane=s.weights_plane,
            threads=self.job.threads, taps_z=z, taps_y=y, taps_x=x, epilogue=code, epilogue_table=table,
        )  # fmt: skip
        return Launch(weights_routine(), workspace.pack(job), min(s.problem.channels, workspace.slots))

    def _pack_weights(self, weights: np.ndarray, buffer: int) -> list[Launch]:
        """Return the launches that put the weights in a buffer, laid out as the products read them."""
        if not self.s.direct:
            return [self._weights_launch(Strided.of(weights), buffer, self._transform("weights"))]
        moves = []
        for phase in (phase for phase in phases(self.s) if len(phase.depth)):
            part = weights[:, :, *phase.taps]
            stored = self.workspace.at(buffer, (*part.shape[2:], len(part), self.s.result_voxel // part.itemsize))
            moves.append((part, stored.transpose(3, 4, 0, 1, 2)[:, : part.shape[1]]))
            buffer += stored.nbytes
        return copy(moves, self.workspace, exact=False)

    def _packed_weights(self, weights: np.ndarray, cache: WeightCache | None) -> int:
        """Return the address of the packed weights. Constants are packed now, if at all, and others in every run."""
        if cache is None:
            self.before += self._pack_weights(weights, self.areas["weights"])
            return self.areas["weights"]
        s = self.s
        key = (s.algorithm, s.problem.patterns, (s.problem.parts, s.fold) if s.direct else s.tile_size)
        memory = cache.pop(key, None)
        for old in list(cache)[:-1] + [old for old, array in cache.items() if len(array) > _CHEAP_TO_KEEP]:
            cache.pop(old, None)
        if memory is None:
            memory = aligned(s.weights_bytes)
            LaunchList(self._pack_weights(weights, address(memory)), self.workspace.threads).run()
        cache[key] = memory
        return self.workspace.hold(memory)

    def add_value(self, value: ValueOperands, slots: int) -> None:
        """Make the job compute the convolution's value, with this many sets of partial sums in its epilogue."""
        s, workspace, size = self.s, self.workspace, self.s.vectors.size
        weights = self._packed_weights(value.weights, value.cache)
        written, store_prefetches, in_place, targets = 0, 0, 0, value.epilogue.cached_stores(scattered=True)[:1]
        if s.direct and targets and not s.problem.gradient:
            prefetches, written = tensor_prefetches(s, (), targets, self.job.tiles_x)
            store_prefetches = workspace.table(prefetches)
        products = value_products(s, self.prefetched, written)
        if s.in_place:
            steps = tuple(step * gap for step, gap in zip(self.source[0].strides[2:], self.gaps, strict=True))
            in_place = self._products(value_products(s, self.prefetched, written, steps))
        z, y, x = dense_steps(s.output_tile, s.result_voxel if s.direct else size)
        ahead = 0 if written else 2 * s.output_tile[2]
        code, table, finish = value.epilogue.bind(workspace, slots, self.gaps, ahead, scattered=True)
        self.job = self.job._replace(
            weights=weights, products=self._products(products), in_place=in_place, product_count=len(products),
            store_prefetches=store_prefetches, results=self._tiles("results", self._transform("output", back=True)),
            vectors=s.panels[-1].stop, tile_z=z, tile_y=y, tile_x=x,
            tile_vector=size if s.direct else prod(s.output_tile) * size, epilogue=code, epilogue_table=table,
        )  # fmt: skip
        self.after += finish

    def add_gradient(self, gradient: GradientOperands, sets: int) -> None:
        """Make the job compute the weight gradient, in this many sets of partial sums."""
        s, workspace, sums = self.s, self.workspace, self.areas["sums"]
        products = gradient_products(s, 0 if s.problem.value else self.prefetched)
        self.job = self.job._replace(
            output_gradient=self._tiles("output_gradient", self._transform("output"), gradient.output_gradient),
            gradients=self._products(products), gradient_count=len(products),
            sums=sums, sums_step=0 if s.shared else s.weights_bytes,
        )  # fmt: skip
        if sets > 1:
            merge = workspace.pack(MergeJob(sums, s.weights_bytes, sets, s.weights_bytes // s.vectors.item))
            self.after.append(Launch(merge_routine(np.dtype(s.vectors.dtype)), merge, workspace.slots))
        code, table, finish = gradient.epilogue.bind(workspace, workspace.slots, scattered=True)
        taps, voxel = s.problem.taps, s.output_voxel // s.width
        tensor = Strided(sums, prod(taps) * voxel, *dense_steps(taps, voxel))
        self.after += [self._weights_launch(tensor, sums, self._transform("weights", back=True), code, table), *finish]


def convolve(
    schedule: Schedule,
    workspace: Workspace,
    source: Parts,
    source_box: Sequence[range],
    box: Sequence[range],
    value: ValueOperands | None,
    gradient: GradientOperands | None,
) -> list[Launch]:
    """Return the launches that compute a convolution's value, its weight gradient, or both.

    `source` holds the input over the z,y,x ranges of `source_box`. The output, or its gradient, covers `box`.
    """
    stencils = schedule.problem.stencils
    if value and schedule.untiled:
        return depthwise(stencils, source, source_box, box, value.weights, value.epilogue, workspace)
    axes = zip(stencils, schedule.tile_size, source_box, box, strict=True)
    tables = [stencil.tiles(size, held, span, schedule.direct) for stencil, size, held, span in axes]
    build = _JobBuilder(schedule, workspace, tables, source, gradient.output_gradient if gradient else ())
    tiles, block = len(source[0]) * prod(map(len, tables)), schedule.block
    items = min(-(-tiles // block), schedule.sum_sets or workspace.slots)
    if value:
        build.add_value(value, min(block, workspace.slots) if schedule.shared else items)
    if gradient:
        build.add_gradient(gradient, items)
    job, launches = workspace.pack(build.job), []
    if not schedule.shared:
        return [*build.before, Launch(tiles_routine(), job, items, ALL, 0, tiles), *build.after]
    for first in range(0, tiles, block):
        last = min(first + block, tiles)
        for stage in (INPUT, MULTIPLY, OUTPUT)[: 3 if value else 2]:
            count = schedule.points if stage == MULTIPLY else last - first
            launches.append(Launch(tiles_routine(), job, min(count, workspace.slots), stage, first, last))
    return build.before + launches + build.after
