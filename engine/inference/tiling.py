"""The choice of a tile: the one with which the volume is done soonest, within the memory allowed."""

from dataclasses import dataclass
from math import ceil, prod

import numpy as np

from ...datasets.box import Box, Triple, triple
from .predictor import Predictor

_COPIES = 3  # Of a tile's input and of its output: one with the kernels, and two with the reader or the writer.
_BYTES_A_SECOND = 1e9  # How fast the system hands out fresh memory.
_SECONDS_A_TILE = 0.02  # For planning a tile and logging it.
_LONGEST = 120  # Seconds for one tile, and so the most that a kill can lose.
_STRAGGLING = 0.5  # The share of a tile's time by which the last worker ends after the others.
_FIRST_TRY = 1 << 21  # voxels
_TRIES = 3


@dataclass(frozen=True)
class Tiling:
    tile: Triple
    count: int
    nbytes: int
    seconds: float  # An estimate, for one tile.
    box: Box  # The tile that these figures are for.


def weigh(predictor: Predictor, tile: Triple, voxel_bytes: tuple[int, int], region: Box | None = None) -> Tiling:
    """What a tile costs in the thick of a region. `voxel_bytes` are those of an input and an output voxel."""
    whole = Box.of(predictor.shape)
    region = region or whole
    tile = triple(map(min, tile, region.shape))
    counts = [ceil(length / side) for length, side in zip(region.shape, tile, strict=True)]
    axes = zip(tile, counts, region.ranges, predictor.shape, strict=True)
    start = (part.start + side * ((count - (part.stop == end)) // 2) for side, count, part, end in axes)
    box = Box.of(tile, map(min, start, np.subtract(predictor.shape, tile)))
    cost = predictor.cost(box)
    nbytes = cost.nbytes + _COPIES * (cost.voxels * voxel_bytes[0] + box.size * voxel_bytes[1])
    return Tiling(tile, prod(counts), nbytes, cost.seconds, box)


def choose_tiling(
    predictor: Predictor,
    budget: int,
    voxel_bytes: tuple[int, int],
    region: Box | None = None,
    workers: int = 1,
    most: float = np.inf,
) -> Tiling:
    """The best tile that fits the budget and has at `most` so many voxels, or the smallest if none does.

    Planning a tile takes too long to try many. So all tiles are judged by a rule of thumb, scaled to the last that
    was planned: memory grows with the tile and its halo, and work with the tile and half of its halo.
    """
    region = region or Box.of(predictor.shape)
    axes = list(map(_Axis, region.ranges, predictor.shape, predictor.grain, predictor.halo))
    bulk, work, total, count = (
        np.einsum("z,y,x->zyx", *(getattr(axis, name) for axis in axes)).ravel()
        for name in ("bulk", "work", "total", "counts")
    )
    tried: dict[int, Tiling] = {}
    pick = int(np.where(bulk <= max(_FIRST_TRY, bulk.min()), total, np.inf).argmin())
    while pick not in tried:
        place = np.unravel_index(pick, [len(axis.sides) for axis in axes])
        tile = triple(axis.sides[i] for axis, i in zip(axes, place, strict=True))
        last = tried[pick] = weigh(predictor, tile, voxel_bytes, region)
        if last.nbytes <= budget and len(tried) >= _TRIES:
            break
        nbytes = last.nbytes + (bulk - bulk[pick]) * _bytes_a_voxel(tried, bulk)
        pace = last.seconds / work[pick]
        rounds = count if workers == 1 else np.ceil(count / workers) + _STRAGGLING
        seconds = rounds * (total / count * pace + _SECONDS_A_TILE) + nbytes / _BYTES_A_SECOND
        allowed = (nbytes <= budget * 0.97 ** len(tried)) & (work * pace <= _LONGEST) & (bulk <= most)
        allowed[list(tried)] = [each.nbytes <= budget and each.seconds <= _LONGEST for each in tried.values()]
        pick = int(np.where(allowed, seconds, np.inf).argmin() if allowed.any() else bulk.argmin())
    return tried[pick]


def _bytes_a_voxel(tried: dict[int, Tiling], bulk: np.ndarray) -> float:
    """The slope between the smallest and the largest tile tried, which leaves out what all tiles need alike."""
    small, large = min(tried, key=bulk.__getitem__), max(tried, key=bulk.__getitem__)
    if bulk[large] > 1.5 * bulk[small] and tried[large].nbytes > tried[small].nbytes:
        return (tried[large].nbytes - tried[small].nbytes) / (bulk[large] - bulk[small])
    return tried[large].nbytes / bulk[large]


class _Axis:
    """The ways to cut one axis into nearly equal parts."""

    def __init__(self, part: range, end: int, grain: int, halo: int):
        length, inner = len(part), (part.start > 0) + (part.stop < end)
        parts = np.unique(np.geomspace(1, ceil(length / grain), 48).round())
        self.sides = np.unique(np.minimum(grain * np.ceil(length / parts / grain), length))
        self.counts = np.ceil(length / self.sides)
        extra = halo * np.minimum(self.counts - 1 + inner, 2) / 2  # At a face of the volume there is no neighbour.
        self.bulk, self.work = self.sides + extra, self.sides + extra / 2
        self.total = length + (self.counts - 1 + inner / 2) * halo / 2
