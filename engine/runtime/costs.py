"""Choosing each convolution's algorithm, tile and block by a model of its cost.

No timing enters the choice, so the same CPU type and thread count always round the same way.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import log2, prod

from ..kernels.circuits import POINTS, dense_parts
from ..kernels.gemm import tile_rows
from ..kernels.machine import Vectors, private_cache_bytes
from ..kernels.schedule import ALGORITHMS, Problem, Schedule
from ..kernels.stencil import Stencil

HERTZ = 3.5e9
FFT_SIZES = (4, 6, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 40, 48, 64)
MOST_WORKSPACE = 1 << 29


def _winograd_groups(problem: Problem) -> Iterator[tuple[int, ...]]:
    """Transforms of seven or eight points lose accuracy, so at most two axes have them."""
    spans = [max(max(taps) for *_, taps in dense_parts(pattern)) for pattern in problem.patterns]
    for size in (3, 4, 5, 6, 8):
        sizes = [min(size, 6) if all(spans) else size, size, size]
        yield tuple(max(n - span, 1) if span and n in POINTS else 1 for n, span in zip(sizes, spans, strict=True))
    if all(spans):
        yield tuple(max(n - span, 1) for n, span in zip((4, 6, 6), spans, strict=True))


def _fft_groups(problem: Problem) -> Iterator[tuple[int, ...]]:
    def options(stencil: Stencil, outputs: int) -> list[int]:
        groups = [n - stencil.taps + 1 for n in FFT_SIZES if n > stencil.taps] if stencil.taps > 1 else []
        useful = [m for m in groups if m + stencil.taps <= (25 if volume else 33)] or groups[:2]
        return sorted(useful, key=lambda m: stencil.tile_count(m, outputs) * (m + stencil.taps - 1) ** 1.4)[:3] or [1]

    volume = min(problem.taps) > 1
    if all(stencil.stride == 1 for stencil in problem.stencils):
        yield from product(*map(options, problem.stencils, problem.out[2:]))


def _direct_groups(problem: Problem, vectors: Vectors) -> Iterator[tuple[int, ...]]:
    def even(stencil: Stencil, outputs: int, most: int) -> int:
        groups = -(-outputs // (stencil.spacing * len(stencil.pattern.phases)))
        return -(-groups // -(-groups // most))

    for shape in ((1, 1, 8), (1, 2, 16), (1, 4, 32), (2, 4, 8), (2, 4, 32), (4, 4, 16), (1, 8, 64), (4, 8, 32)):
        yield tuple(map(even, problem.stencils, problem.out[2:], shape))


def candidates(problem: Problem, vectors: Vectors, threads: int, algorithm: str) -> Iterator[Schedule]:
    if algorithm == "direct":
        yield from (
            Schedule(problem, vectors, threads, algorithm, g) for g in dict.fromkeys(_direct_groups(problem, vectors))
        )
        return
    for groups in dict.fromkeys(_winograd_groups(problem) if algorithm == "winograd" else _fft_groups(problem)):
        one = Schedule(problem, vectors, threads, algorithm, groups)
        rows = tile_rows(vectors, len(one.panels[-1]), one.width)
        for shared, multiples in ((False, (1, 2, 3, 4, 6, 12)), (True, (2, 4, 8, 16, 32))):
            share = one.tiles if shared else -(-one.tiles // threads)
            even = (-(-share // -(-share // (rows * multiple))) for multiple in multiples)
            for block in dict.fromkeys(min(-(-size // rows) * rows, share) for size in even):
                yield Schedule(problem, vectors, threads, algorithm, groups, block, shared)


def _transform(s: Schedule, sizes: tuple[int, ...]) -> float:
    """Values that one vector's transform moves, each weighted by its share of arithmetic."""
    (nz, ny, nx), (pz, py, px) = sizes, s.grid
    passes = (nz * ny * (nx / s.width + px), nz * px * (ny + py), (pz > 1) * py * px * (nz + pz))
    return sum(moved * s.width * log2(n + 2) / 3 for moved, n in zip(passes, s.window[::-1], strict=True)) + 40


def work(s: Schedule) -> dict[str, float]:
    """What a schedule does, in the units that `CYCLES` prices."""
    p, cache, line = s.problem, private_cache_bytes(), s.vectors.size
    inputs, outputs, blocks = s.vectors.count(p.channels), s.panels[-1].stop, -(-s.tiles // s.block)
    depth = p.channels * (prod(q.taps / len(q.phases) for q in p.patterns) if s.direct else 1)
    rows = prod(s.tile) if s.direct else s.tiles / blocks
    sums = starts = 0.0
    for panel in s.panels:
        height = tile_rows(s.vectors, len(panel), s.width)
        each = max(len(panel) * s.width**2, s.width * 1.4)
        for wanted, m, k in ((p.value, rows, depth), (p.gradient, depth, rows)):
            padded = -(-m // (height // 2)) * (height // 2)
            sums += wanted * blocks * s.points * padded * k * each
            starts += wanted * blocks * s.points * (padded * len(panel) * s.width + 30)
    weights = s.weights_bytes * (p.value + 2 * p.gradient) / 64
    held = s.buffers["end"][0] * (1 if s.shared else s.threads)
    resident = s.weights_bytes * (p.value + s.sum_sets) + held
    near = s.buffers["end"][0] + s.weights_bytes * (p.value + p.gradient) * 0.5
    moved = s.tiles * s.points * (s.rows[0] + s.rows[1] * (p.value + p.gradient)) / 64
    spilled = 1.0 if s.shared else min(max(near / cache - 0.6, 0) / 1.5, 1)
    far = min(max(resident / (12 << 20) - 1, 0) / 3, 1)
    held_far = min(max(held / (6 << 20) - 1, 0) / 4, 1)
    fresh = (p.value and not p.constant) + p.gradient
    if s.direct:
        gathered = s.tiles * (s.rows[0] + p.gradient * s.rows[1]) / line
        transforms = s.tiles * (prod(s.window[:2]) * 12 + 200) + gathered + fresh * s.weights_bytes / line
    else:
        transforms = s.tiles * (
            inputs * _transform(s, s.window) + (p.value + p.gradient) * outputs * _transform(s, s.tile)
        )
        transforms += fresh * p.channels * outputs * _transform(s, p.taps)
    shares = s.threads if s.shared else blocks / -(-blocks // s.threads)
    amounts = {
        "multiply": sums,
        "start": starts,
        "transform": transforms * (s.algorithm == "winograd"),
        "fft": transforms * (s.algorithm == "fft"),
        "gather": transforms * s.direct,
        "voxels": p.out[0] * prod(p.out[2:]) * (outputs * (p.value + p.gradient)) * line / 64
        + s.tiles * prod(s.window) * s.vectors.padded(p.channels) * s.vectors.item / 128,
        "spill": moved * spilled,
        "far spill": moved * held_far,
        "weights": blocks * weights * min(near / cache, 1) ** 2,
        "far weights": blocks * weights * far,
        "fresh weights": s.weights_bytes / 64 * (p.value + fresh + 3 * max(s.sum_sets - 1, 0)),
    }
    return {name: amount / shares for name, amount in amounts.items()} | {"barrier": 3 * blocks * s.shared}


# Cycles for each unit of `work`.
CYCLES = {
    "multiply": 0.52, "start": 1.0, "transform": 0.6, "fft": 0.7, "gather": 1.0, "voxels": 4.0, "spill": 3.0,
    "far spill": 8.0, "weights": 0.7, "far weights": 4.0, "fresh weights": 6.0, "barrier": 4000.0,
}  # fmt: skip


def seconds(schedule: Schedule) -> float:
    return sum(CYCLES[name] * amount for name, amount in work(schedule).items()) / HERTZ


@lru_cache(4096)
def choose(problem: Problem, vectors: Vectors, threads: int, algorithm: str | None = None) -> Schedule:
    """The cheapest schedule. FFT has no strided form, so forcing it leaves those to Winograd."""
    names = (
        [algorithm] if algorithm else [a for a in ALGORITHMS if max(problem.taps) > {"winograd": 1, "fft": 3}.get(a, 0)]
    )
    found = [schedule for name in names for schedule in candidates(problem, vectors, threads, name)]
    if not found:
        return choose(problem, vectors, threads, "winograd")
    return min(found, key=lambda s: (max(s.weights_bytes + sum(s.areas.values()), MOST_WORKSPACE), seconds(s)))
