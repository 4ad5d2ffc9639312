"""The choice of a tile: the one with which the volume is done soonest, within the memory allowed."""

from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import numpy as np

from ...datasets.box import Box, Triple, triple
from .predictors.base import Cost, Tileable

_BYTES_A_SECOND = 1e9  # How fast the system hands out fresh memory.
_SECONDS_A_TILE = 0.02  # For planning a tile and logging it.
_LONGEST = 60  # Seconds for one tile, and so the most that a kill can lose.
_STRAGGLING = 0.25  # The share of a tile's time by which the last worker ends after the others.
_FIRST_TRY = 1 << 21  # voxels
_TRIES = 5
_SLAB = 24  # planes


@dataclass(frozen=True)
class Copies:
    """The bytes for each voxel of a tile that are held outside the runtime."""

    input: float = 0
    output: float = 0
    planes: float = np.inf  # The number of output planes that are held at a time.
    whole: float = 0  # Further bytes of output, which are held for all planes.

    def nbytes(self, inputs: Any, outputs: Any, depth: Any) -> Any:
        return inputs * self.input + outputs * (np.minimum(self.planes / depth, 1) * self.output + self.whole)


@dataclass(frozen=True)
class Tiling:
    """A division of a region into `count` tiles of z,y,x shape `tile`, each of which needs `nbytes` of memory."""

    tile: Triple
    count: int
    nbytes: int
    seconds: float  # An estimate, for one tile.
    box: Box  # The tile that these figures are for.
    cost: Cost


def estimate_tiling(predictor: Tileable, tile: Triple, copies: Copies, region: Box | None = None) -> Tiling:
    """Estimate the time and memory for tiles of this shape, from one in the middle of the region."""
    whole = Box.of(predictor.shape)
    region = region or whole
    tile = triple(map(min, tile, region.shape))
    counts = [ceil(length / side) for length, side in zip(region.shape, tile, strict=True)]
    axes = zip(tile, counts, region.ranges, predictor.shape, strict=True)
    start = (part.start + side * ((count - (part.stop == end)) // 2) for side, count, part, end in axes)
    box = Box.of(tile, map(min, start, np.subtract(predictor.shape, tile)))
    cost = predictor.cost(box)
    nbytes = cost.nbytes + copies.nbytes(cost.voxels, box.size, tile[0])
    return Tiling(tile, prod(counts), round(nbytes), cost.seconds, box, cost)


def choose_tiling(
    predictor: Tileable,
    budget: int,
    copies: Copies,
    region: Box | None = None,
    workers: int = 1,
    most: float = np.inf,
) -> Tiling:
    """Return the fastest tiling within `budget` bytes and `most` voxels a tile, or the smallest if none fits.

    Planning a tile takes too long to try many. So all tiles are judged by a rule of thumb, scaled to those that were
    planned: memory grows with the tile and its halo, up to the depth that is held at a time, and work with the tile
    and half of its halo.
    """
    region = region or Box.of(predictor.shape)
    axes = list(map(_Axis, region.ranges, predictor.shape, predictor.grain, predictor.halo))
    size, padded, work, total, count = (
        np.einsum("z,y,x->zyx", *(getattr(axis, name) for axis in axes)).ravel()
        for name in ("sides", "padded", "work", "total", "counts")
    )
    planes, depth = (each.repeat(len(padded) // len(each)) for each in (axes[0].sides, axes[0].padded))
    rounds = count if workers == 1 else np.ceil(count / workers) + _STRAGGLING
    tried: dict[int, Tiling] = {}
    pick = int(np.where(padded <= max(_FIRST_TRY, padded.min()), total, np.inf).argmin())
    while pick not in tried:
        place = np.unravel_index(pick, [len(axis.sides) for axis in axes])
        tile = triple(axis.sides[i] for axis, i in zip(axes, place, strict=True))
        last = tried[pick] = estimate_tiling(predictor, tile, copies, region)
        held = padded * _share_held(tried, depth, predictor.halo[0])
        rule = held * _bytes_a_voxel(tried, held) + copies.nbytes(
            padded * last.cost.voxels / padded[pick], size, planes
        )
        known = sorted(tried, key=rule.__getitem__)
        nbytes = rule + np.interp(rule, rule[known], [tried[i].nbytes - rule[i] for i in known])
        pace = last.seconds / work[pick]
        seconds = rounds * (total / count * pace + _SECONDS_A_TILE) + nbytes / _BYTES_A_SECOND
        # Blended tiles repeat the patches on their borders, so neither time nor `most` may make them small.
        longest, largest = (
            (np.inf, max(most, 8 * prod(predictor.halo))) if last.cost.is_checkpointed else (_LONGEST, most)
        )
        allowed = (nbytes <= budget * 0.98 ** len(tried)) & (work * pace <= longest) & (padded <= largest)
        allowed &= last.nbytes > budget or len(tried) < _TRIES
        allowed[list(tried)] = [each.nbytes <= budget and each.seconds <= longest for each in tried.values()]
        pick = int(np.where(allowed, seconds, np.inf).argmin() if allowed.any() else padded.argmin())
    return tried[pick]


def _share_held(tried: dict[int, Tiling], depth: np.ndarray, halo: int) -> np.ndarray:
    """Estimate the share of each tile's planes that is in memory at a time.

    Until a deep tile has been tried, it assumes little more than the halo.
    """
    hope = halo + _SLAB
    known = [depth[i] * each.cost.held for i, each in tried.items() if each.cost.held < 1]
    share = np.minimum(min(known, default=np.inf if depth[list(tried)].max() > hope else hope) / depth, 1)
    share[[i for i, each in tried.items() if each.cost.held == 1]] = 1
    return share


def _bytes_a_voxel(tried: dict[int, Tiling], padded: np.ndarray) -> float:
    """Return the slope of memory against voxels between the smallest and the largest tile tried."""
    small, large = min(tried, key=padded.__getitem__), max(tried, key=padded.__getitem__)
    if padded[large] > 1.5 * padded[small] and tried[large].cost.nbytes > tried[small].cost.nbytes:
        return (tried[large].cost.nbytes - tried[small].cost.nbytes) / (padded[large] - padded[small])
    return tried[large].cost.nbytes / padded[large]


class _Axis:
    """The ways to cut one axis into nearly equal parts. Each attribute has one entry for each way, in voxels.

    `padded` is a side with its halo, `work` a side with half of it, and `total` the sum of `work` over all parts.
    """

    def __init__(self, part: range, end: int, grain: int, halo: int):
        length, inner = len(part), (part.start > 0) + (part.stop < end)
        parts = np.unique(np.geomspace(1, ceil(length / grain), 48).round())
        self.sides = np.unique(np.minimum(grain * np.ceil(length / parts / grain), length))
        self.counts = np.ceil(length / self.sides)
        extra = halo * np.minimum(self.counts - 1 + inner, 2) / 2  # At a face of the volume there is no neighbour.
        self.padded, self.work = self.sides + extra, self.sides + extra / 2
        self.total = length + (self.counts - 1 + inner / 2) * halo / 2
