"""Choosing each convolution's algorithm, tile and block by a model of its cost.

No timing enters the choice, so the same CPU type and thread count always round the same way.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from math import ceil, log2, prod

from ..kernels.conv.passes import overlap, tile_sizes
from ..kernels.conv.schedule import ALGORITHMS, Problem, Schedule
from ..kernels.conv.stencil import Stencil
from ..kernels.machine import LEVEL_1, LINE, SHARED_CACHE_SHARE, Vectors, private_cache_bytes

HERTZ = 4e9
_RAGGED = 0.2  # The usual share of windows that reach into padding.
_USUAL_CUBE, _USUAL_PLANE, _USUAL_THREADS = (48, 48, 48), (2, 240, 240), 2
MOST_WORKSPACE, WORKSPACE_FOR_A_THREAD = 480 << 20, 16 << 20
# Points on the axes that have a kernel. A transform of 6 points multiplies rounding error by 2.9, one of 8 by 6.8 and
# one of 10 by 18.5. These keep a layer within about 2e-5 of its largest output. So does 8 by 10 on wider kernels.
WINOGRAD_SIZES: dict[int, list[tuple[int, ...]]] = {
    0: [()],
    1: [(4,), (6,), (8,), (10,)],
    2: [(3, 3), (4, 4), (5, 5), (6, 6), (8, 8), (6, 10)],
    3: [(3, 3, 3), (4, 4, 4), (5, 5, 5), (4, 6, 6), (6, 6, 6), (6, 8, 8)],
}
_PRECISE_POINTS = 6  # The most on an axis, under `Settings.precise`.
DIRECT_TILES = (
    (1, 1, 8),
    (1, 1, 32),
    (1, 1, 128),
    (1, 2, 16),
    (1, 4, 32),
    (1, 8, 64),
    (2, 4, 8),
    (2, 4, 32),
    (4, 4, 16),
)


def _winograd_tiles(problem: Problem, precise: bool) -> Iterator[tuple[int, ...]]:
    overlaps = list(map(overlap, problem.patterns))
    active = list(filter(None, overlaps))
    known = WINOGRAD_SIZES[len(active)] + [(8, 10)] * (len(active) == 2 and min(active) > 2)
    for sizes in (iter(each) for each in known if not precise or max(each, default=0) <= _PRECISE_POINTS):
        yield tuple(max(next(sizes) - extra, 1) if extra else 1 for extra in overlaps)


def _fft_tiles(problem: Problem) -> Iterator[tuple[int, ...]]:
    def options(axis: int) -> list[int]:
        stencil, outputs = problem.stencils[axis], problem.out[2 + axis]
        known = tile_sizes("fft", stencil.pattern, axis == 2)
        return sorted(known, key=lambda m: stencil.tile_count(m, outputs) * stencil.pattern.inputs(m) ** 1.4)[:2]

    if all(stencil.stride == 1 for stencil in problem.stencils):
        yield from product(*map(options, range(3)))


def _direct_tiles(problem: Problem) -> Iterator[tuple[int, ...]]:
    def even(stencil: Stencil, outputs: int, most: int) -> int:
        periods = -(-outputs // (stencil.spacing * len(stencil.pattern.phases)))
        return -(-periods // -(-periods // most))

    tiles = (map(even, problem.stencils, problem.out[2:], shape) for shape in DIRECT_TILES)
    pairs = problem.parts == (1,) or problem.gradient  # Whether products take rows in pairs.
    return ((z, y, x + x % 2 * pairs) for z, y, x in tiles)


def blocks(one: Schedule) -> Iterator[Schedule]:
    """Yield a schedule with each sensible size of block: whole register tiles, in shares as even as can be."""
    rows = one.microkernel(len(one.panels[-1])).rows(one.vectors)
    for shared, multiples in ((False, [1, 2, 3, 4, 6, 12]), (True, [2, 4, 8, 16, 32])):
        share = one.tiles if shared else -(-one.tiles // one.threads)
        multiples += (-(-one.threads // rows), -(-2 * one.threads // rows)) * shared
        even = (-(-share // -(-share // (rows * multiple))) for multiple in multiples)
        for block in dict.fromkeys(min(-(-size // rows) * rows, share) for size in even):
            yield replace(one, block=block, shared=shared)


def candidates(
    problem: Problem, vectors: Vectors, threads: int, algorithm: str, precise: bool = False
) -> Iterator[Schedule]:
    """Yield the schedules of one algorithm that are worth pricing."""
    winograd = partial(_winograd_tiles, precise=precise)
    options: dict[str, Callable] = {"direct": _direct_tiles, "winograd": winograd, "fft": _fft_tiles}
    for tile_size in dict.fromkeys(options[algorithm](problem)):
        one = Schedule(problem, vectors, threads, algorithm, tile_size)
        yield from [one] if one.direct else blocks(one)


def _transform(s: Schedule, sizes: tuple[int, ...]) -> float:
    """Count the values that the transform of one vector moves, each weighted by its share of arithmetic."""
    (nz, ny, nx), (pz, py, px) = sizes, s.grid
    passes = (nz * ny * (nx / s.width + px), nz * px * (ny + py), (pz > 1) * py * px * (nz + pz))
    return sum(moved * s.width * log2(n + 2) / 3 for moved, n in zip(passes, s.input_tile[::-1], strict=True)) + 40


def _beyond(size: float, cache: float, slack: float) -> float:
    """Return the share of a working set's traffic that misses a cache: 0 if it fits, 1 at 1 + `slack` times that."""
    return min(max(size / cache - 1, 0) / slack, 1)


def _products(s: Schedule, blocks: int) -> dict[str, float]:
    p = s.problem
    depth = p.channels * (prod(q.taps / len(q.phases) for q in p.patterns) if s.direct else 1)
    rows = prod(s.output_tile) if s.direct else s.tiles / blocks
    sums = starts = 0.0
    for panel in s.panels:
        unit = s.microkernel(len(panel)).rows(s.vectors) // 2
        each = max(len(panel) * s.microkernel.sums, s.width * 1.4)  # A panel one vector wide waits on its loads,
        each *= 1 + p.depthwise  # and so does a depthwise product.
        for wanted, m, k in ((p.value, rows, depth / s.fold), (p.gradient, depth, rows)):
            padded = -(-m // unit) * unit
            sums += wanted * blocks * s.points * padded * k * each
            starts += wanted * blocks * s.points * (padded * len(panel) * s.width + 30)
    return {"multiply": sums, "start": starts}


def _transforms(s: Schedule, changing: int) -> dict[str, float]:
    p, inputs, outputs = s.problem, s.part_offsets[-1] // s.item, s.panels[-1].stop
    if s.direct:
        copied = s.tiles * (s.input_row + p.gradient * s.output_row) / LINE
        band = s.input_row * p.out[4] / s.output_tile[2]  # A row of tiles, which is as far as prefetches run ahead.
        both = s.input_row + s.output_row
        return {
            "gather": (copied + s.tiles * prod(s.input_tile[:2]) * 4) * (_RAGGED if s.in_place else 1) + s.tiles * 50,
            "large window": s.tiles * both / LINE * _beyond(both, LEVEL_1, 8),
            "deep window": copied * max(s.tile_size[0] > 1, _beyond(band, private_cache_bytes() / 2, 3)),
        }
    moved = s.tiles * (
        inputs * _transform(s, s.input_tile) + (p.value + p.gradient) * outputs * _transform(s, s.output_tile)
    )
    moved += changing * p.channels * outputs * _transform(s, p.taps)
    return {s.algorithm: moved, "large transform": moved * _beyond(s.transform_bytes, LEVEL_1, 16)}


def _traffic(s: Schedule, blocks: int, changing: int) -> dict[str, float]:
    """Count the cache lines that a schedule moves, by kind."""
    p, passes, held = s.problem, s.problem.value + s.problem.gradient, s.work_bytes
    voxels = p.out[0] * prod(p.out[2:]) * s.output_voxel / s.width * passes
    voxels += s.tiles * prod(s.input_tile) * s.vectors.padded(sum(p.parts)) * s.vectors.item / 2
    tiles = s.tiles * s.points * (s.input_row + s.output_row * passes)
    weights = blocks * s.weights_bytes * (p.value + 2 * p.gradient)
    near = held + s.weights_bytes * passes / 2
    every = held * (1 if s.shared else s.threads)
    last_level = SHARED_CACHE_SHARE * s.threads
    lines = {
        "voxels": voxels,
        "spilled tiles": tiles * _beyond(near, 0.6 * private_cache_bytes(), 2.5),
        "shared tiles": tiles * s.shared,
        "distant tiles": tiles * _beyond(every, last_level, 4),
        "spilled weights": weights * _beyond(near, 0.6 * private_cache_bytes(), 1),
        "distant weights": weights * _beyond(every + s.weights_bytes * (p.value + s.sum_sets), 2 * last_level, 3),
        "new weights": s.weights_bytes * (p.value + changing),
        "merged sums": s.weights_bytes * max(s.sum_sets - 1, 0),
        "sent weights": s.weights_bytes * (p.value and not p.constant) * (not s.shared) * (min(s.threads, blocks) - 1),
    }
    return {name: size / LINE for name, size in lines.items()}


def _shares(items: float, threads: int) -> float:
    return items / ceil(items / threads)


def work(s: Schedule) -> dict[str, float]:
    """Count what a schedule gives its busiest thread to do, in the units that `CYCLES` prices."""
    if s.untiled:
        vectors = prod(s.problem.out) / s.problem.out[1] * s.panels[-1].stop / s.threads
        lines = vectors * s.vectors.size / LINE
        return {"multiply": vectors * (1.2 * prod(s.problem.taps) + prod(s.problem.taps[:2])), "voxels": 2 * lines}
    blocks, changing = -(-s.tiles // s.block), (s.problem.value and not s.problem.constant) + s.problem.gradient
    transforms = _transforms(s, changing)
    amounts = _products(s, blocks) | transforms | _traffic(s, blocks, changing)
    # All threads share the tiles of one block, and then its points. Or else they share the blocks.
    by_tile, by_point = (
        _shares(n, s.threads) for n in ((s.tiles / blocks, s.points) if s.shared else (blocks, blocks))
    )
    own = {
        name: amount / (by_tile if name in (*transforms, "voxels") else by_point) for name, amount in amounts.items()
    }
    return own | {"barrier": 3 * blocks * s.shared}


# Cycles for each unit of `work`: fitted to timings of 1,400 schedules of 110 layers on an AMD Zen 5.
CYCLES = {
    "multiply": 0.5, "start": 1.2, "winograd": 1.8, "fft": 1.8, "large transform": 0.8, "gather": 7.5,
    "large window": 0.2, "deep window": 1.9, "voxels": 5.6, "spilled tiles": 0.2, "shared tiles": 15.0,
    "distant tiles": 3.3, "spilled weights": 0.89, "distant weights": 6.7, "new weights": 4.5, "merged sums": 20.0,
    "sent weights": 8.0, "barrier": 15000.0,
}  # fmt: skip


def seconds(schedule: Schedule) -> float:
    """Estimate the time that a schedule takes, in seconds."""
    return sum(CYCLES[name] * amount for name, amount in work(schedule).items()) / HERTZ


def _cheapest(schedules: Iterable[Schedule]) -> Schedule:
    def excess(s: Schedule) -> int:
        return max(s.weights_bytes + sum(s.areas.values()) - MOST_WORKSPACE - WORKSPACE_FOR_A_THREAD * s.threads, 0)

    return min(schedules, key=lambda s: (excess(s), seconds(s)))


@lru_cache(4096)
def _usual(layer: Problem, vectors: Vectors, algorithm: str | None, precise: bool) -> Schedule:
    names = [algorithm] if algorithm else ALGORITHMS[: 1 + (max(layer.taps) > 1) + (max(layer.taps) > 3)]
    found = [schedule for name in names for schedule in candidates(layer, vectors, _USUAL_THREADS, name, precise)]
    return _cheapest(found) if found else _usual(layer, vectors, "winograd", precise)


def usual(problem: Problem, vectors: Vectors, algorithm: str | None = None, precise: bool = False) -> Schedule:
    """Return the cheapest schedule for a layer at a usual size. Forcing FFT on a strided one gives Winograd."""
    stencils = tuple(replace(s, dilation=s.dilation // s.spacing, before=0) for s in problem.stencils)
    sides = _USUAL_CUBE if problem.taps[0] > 1 else _USUAL_PLANE
    return _usual(replace(problem, stencils=stencils, out=(1, problem.out[1], *sides)), vectors, algorithm, precise)


@lru_cache(4096)
def choose(
    problem: Problem, vectors: Vectors, threads: int, algorithm: str | None = None, precise: bool = False
) -> Schedule:
    """Return the cheapest schedule with the layer's usual algorithm, so that no size changes which code is compiled."""
    return _cheapest(
        candidates(problem, vectors, threads, usual(problem, vectors, algorithm, precise).algorithm, precise)
    )
