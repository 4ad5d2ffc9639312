"""The matrix products of one point of a schedule: their offset tables, and what each prefetches."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ..machine import LINE, SHARED_CACHE_SHARE
from ..memory import address, strides
from .gemm import Product, gemm, row_table
from .jobs import Prefetch
from .microkernels import Microkernel, NarrowMicrokernel, PairedRowsMicrokernel
from .schedule import Schedule
from .stencil import OUTPUT_SPAN


class Phase(NamedTuple):
    """The outputs that use the same taps. Only a strided, transposed, direct convolution has several phases."""

    rows: np.ndarray  # The byte offset in the input of each output's window.
    depth: np.ndarray  # The byte offset within a window of each tap and channel.
    results: np.ndarray  # The byte offset of each output in the results.
    taps: tuple[slice, ...]  # The taps that these outputs use, along z, y and x.


class ProductTable:
    """The `Product` records of one point, as `words`, with the offset tables to which they point."""

    def __init__(self) -> None:
        self.words = np.empty((0, len(Product._fields)), np.int64)
        self._offsets: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self.words)

    def add(self, product: Product, **offsets: np.ndarray) -> None:
        """Append a product, whose named fields become the addresses of these tables."""
        tables = {name: np.ascontiguousarray(table, np.int64) for name, table in offsets.items()}
        self._offsets += tables.values()
        product = product._replace(**{name: address(table) for name, table in tables.items()})
        self.words = np.vstack([self.words, np.array(product, np.int64)])


def dense_steps(sizes: Sequence[int], item: int) -> tuple[int, int, int]:
    """Return the z,y,x strides of a dense box whose voxels take `item` bytes."""
    return sizes[1] * sizes[2] * item, sizes[2] * item, item


def _offsets(*axes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return every sum of one offset from each axis, with the last axis varying fastest."""
    return sum(np.ix_(*(np.asarray(axis, np.int64) for axis in axes)), np.zeros((), np.int64)).ravel()


@lru_cache(64)
def phases(s: Schedule, steps: tuple[int, ...] = ()) -> list[Phase]:
    """Return a schedule's phases. `steps` are the z,y,x strides in bytes of an input tile that is read in place."""
    parts, patterns = [1] if s.problem.depthwise else s.problem.parts, s.problem.patterns
    places = (
        (offset, *np.divmod(np.arange(count), s.vectors.lanes))
        for count, offset in zip(parts, s.part_offsets, strict=False)
    )
    channels = np.concatenate([offset + vector * s.item + lane * s.vectors.item for offset, vector, lane in places])
    if not s.direct:
        return [Phase(np.arange(s.block) * s.input_row, channels, np.arange(s.block) * s.output_row, ())]
    source, out = steps or dense_steps(s.input_tile, s.input_voxel), dense_steps(s.output_tile, s.result_voxel)
    rows = _offsets(*(np.arange(m) * p.step * step for m, p, step in zip(s.tile_size, patterns, source, strict=True)))
    result = []
    for phase in product(*(range(len(pattern.phases)) for pattern in patterns)):
        reads, writes, taps = [], [], []
        for axis, (index, pattern) in enumerate(zip(phase, patterns, strict=True)):
            reads.append([offset * source[axis] for _, offset in pattern.phases[index]])
            writes.append(np.arange(index, s.output_tile[axis], len(pattern.phases)) * out[axis])
            used = [tap for tap, _ in pattern.phases[index]] or [0]
            taps.append(slice(used[0], used[-1] + 1, used[1] - used[0] if len(used) > 1 else 1))
        result.append(Phase(rows, _offsets(*reads, channels), _offsets(*writes), tuple(taps)))
    return result


def panel_place(s: Schedule, panel: range) -> tuple[int, int]:
    """Return the offset of a panel within a point's weights or sums, and the step between its rows, in bytes."""
    if s.direct:
        return panel.start * s.item, s.output_voxel
    return s.problem.channels * panel.start * s.item, len(panel) * s.item


def _in_pairs(offsets: np.ndarray, gap: int) -> bool:
    return len(offsets) % 2 == 0 and bool((offsets[1::2] - offsets[::2] == gap).all())


def _direct_prefetches(s: Schedule, microkernel: Microkernel) -> tuple[int, int, int]:
    """Return the cache lines that each step of a direct convolution prefetches, in each stream.

    Its weights stay near, so the first stream fetches what the epilogue will write.
    """
    return microkernel.columns, 0, -(-microkernel.rows(s.vectors) * microkernel.run * s.vectors.item // LINE)


def _add(
    s: Schedule, table: ProductTable, p: Product, panel: range, phase: Phase, kernel: Microkernel, ahead: Sequence[int]
) -> None:
    """Add a product with its routine and offsets. Each prefetch stream spreads its bytes `ahead` over a block."""
    adjacent = kernel == Microkernel(1) and _in_pairs(phase.rows, 4) and _in_pairs(phase.results, s.vectors.size)
    if adjacent and s.vectors.item == 4:
        kernel, p = PairedRowsMicrokernel(1), p._replace(rows=p.rows // 2)
        phase = phase._replace(rows=phase.rows[::2], results=phase.results[::2])
    steps = max(-(-len(phase.rows) // kernel.rows(s.vectors)) * len(phase.depth) // kernel.run, 1)
    prefetches = _direct_prefetches(s, kernel) if s.direct and not s.problem.gradient else kernel.prefetches
    weights, tiles, tensor = (min(-(-size // steps), n * LINE) for size, n in zip(ahead, prefetches, strict=True))
    narrow = isinstance(kernel, NarrowMicrokernel)
    vectors = s.vectors.narrowed(kernel.run * s.result_voxel // s.vectors.item) if narrow else s.vectors
    p = p._replace(code=gemm(vectors, kernel, prefetches), weights_rate=weights, tiles_rate=tiles, tensor_rate=tensor)
    depth = phase.depth[:: kernel.run] + s.problem.depthwise * panel.start * s.item
    table.add(p, a_rows=row_table(phase.rows), c_rows=row_table(phase.results), a_depth=depth)


@lru_cache(256)
def value_products(s: Schedule, prefetched: int, written: int, steps: tuple[int, ...] = ()) -> ProductTable:
    """Return one point's products of input and weights, one for each phase and panel.

    Each prefetches `prefetched` bytes of the input tensor and, if direct, `written` bytes of the output tensor.
    """
    products = ProductTable()
    start, share = 0, 0 if s.direct else s.block * s.input_row // len(s.panels)
    for phase in phases(s, steps):
        for panel in s.panels:
            (offset, step), kernel = panel_place(s, panel), s.value_microkernel(panel)
            size = written if s.direct else len(phase.depth) * step
            p = Product(
                b=start + offset, b_step=s.result_voxel if s.direct else step, c=panel.start * s.item,
                rows=len(phase.rows) // s.block, steps=len(phase.depth) // kernel.run,
                next_weights=size, next_tiles=len(products) * share,
            )  # fmt: skip
            _add(s, products, p, panel, phase, kernel, (size, share, prefetched))
        start += len(phase.depth) * s.result_voxel
    return products


def gradient_products(s: Schedule, prefetched: int) -> ProductTable:
    """Return one point's products of transposed input and output gradient. Their sums lie by channel, then by tap."""
    products = ProductTable()
    (phase,), share = phases(s), s.block * s.output_row // len(s.panels)
    rows = phase.depth.reshape(-1, s.problem.channels).T.ravel()
    for panel in s.panels:
        (offset, step), kernel = panel_place(s, panel), s.microkernel(len(panel))
        size = 0 if s.direct else len(rows) * step
        p = Product(
            b=panel.start * s.item, b_step=s.output_voxel, c=offset, rows=len(rows), steps=len(phase.rows) // s.block,
            next_weights=size, next_tiles=len(products) * share,
        )  # fmt: skip
        transposed = Phase(rows, phase.rows, np.arange(len(rows)) * step, ())
        _add(s, products, p, panel, transposed, kernel, (size, share, prefetched))
    return products


def tensor_prefetches(
    s: Schedule, source: Sequence[np.ndarray], output: Sequence[np.ndarray], across: int
) -> tuple[np.ndarray, int]:
    """Return a table with a `Prefetch` for each product of a block, and the bytes that each is to fetch.

    A row of `across` tiles sweeps stretches of memory from end to end: some rows of each of its planes, or single rows
    if it is dilated along y. A block fetches, from each stretch, the part that later blocks will need.
    """
    (gap_z, gap_y, _), stretches = (stencil.spacing for stencil in s.problem.stencils), []
    moves = [periods * pattern.step for periods, pattern in zip(s.tile_size, s.problem.patterns, strict=True)]
    sides = (0, source, s.input_tile, moves), (OUTPUT_SPAN, output, s.output_tile, s.output_tile)
    for span, arrays, size, move in sides:
        for array in arrays:
            n, z, y, _ = strides(array)
            cached = gap_z * size[0] * z < SHARED_CACHE_SHARE * s.threads  # The planes that the last tiles shared.
            rows = range(0, size[1] * gap_y, gap_y) if gap_y > 1 else [size[1]]
            tile = (y if gap_y > 1 else y * move[1]) / across
            for plane, row in product(range(max(size[0] - move[0], 0) * cached, size[0]), rows):
                start = address(array) + plane * gap_z * z + row * y + (s.block + s.problem.stencils[2].spacing) * tile
                stretches.append(Prefetch(start, n, z, y, tile, span))
    calls = s.points * len(s.panels) * (len(phases(s)) if s.direct else 1)
    table = Prefetch(*np.array(stretches).T)  # Each field is a column.
    ends = np.cumsum(table.tile * s.block)
    at = np.arange(calls) * (ends[-1] / calls)
    index = np.searchsorted(ends, at, "right").clip(max=len(ends) - 1)
    chosen = Prefetch(*(column[index] for column in table))
    chosen = chosen._replace(start=chosen.start + (at - ends[index] + chosen.tile * s.block))
    return np.transpose(chosen), int(ends[-1] / calls) + 1
