"""The choice of a tile: the one that is done soonest, within the memory allowed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import ceil, prod

from ...datasets.box import Box, Triple, triple
from .predictor import Predictor

_COPIES = 3  # Of a tile's input and of its output: one with the kernels, and two with the reader or the writer.
_BYTES_A_SECOND = 1e9  # How fast the system hands out fresh memory.
_LONGEST = 120  # Seconds for one tile, and so the most that a kill can lose.


@dataclass(frozen=True)
class Tiling:
    tile: Triple
    count: int
    nbytes: int
    seconds: float  # An estimate, for one tile.

    @property
    def total(self) -> float:
        """Large tiles waste less on halo, but their memory has to be touched once."""
        return self.count * self.seconds + self.nbytes / _BYTES_A_SECOND


def weigh(predictor: Predictor, tile: Triple, voxel_bytes: tuple[int, int]) -> Tiling:
    """What a tile costs in the thick of the volume. `voxel_bytes` are those of an input and an output voxel."""
    tile = triple(map(min, tile, predictor.shape))
    counts = [ceil(length / side) for length, side in zip(predictor.shape, tile, strict=True)]
    box = Box.of(tile, (side * ((count - 1) // 2) for side, count in zip(tile, counts, strict=True)))
    cost = predictor.cost(box)
    nbytes = cost.nbytes + _COPIES * (cost.voxels * voxel_bytes[0] + box.size * voxel_bytes[1])
    return Tiling(tile, prod(counts), nbytes, cost.seconds)


def choose_tiling(predictor: Predictor, budget: int, voxel_bytes: tuple[int, int]) -> Tiling:
    """Cut the volume ever finer, each time along the axis that frees most memory for the least extra work.

    If nothing fits the budget, the result is the smallest tile.
    """
    weighed = cache(lambda tile: weigh(predictor, tile, voxel_bytes))
    best = weighed(predictor.shape)
    while finer := [weighed(tile) for tile in _finer(predictor, best.tile, _excess(best, budget) > 3)]:
        if _excess(best, budget) > 1:
            best = min(finer, key=_price(best))
        elif (fastest := min(finer, key=lambda each: each.total)).total < best.total and fastest.nbytes <= budget:
            best = fastest
        else:
            break
    return best


def _excess(tiling: Tiling, budget: int) -> float:
    return max(tiling.nbytes / budget, tiling.seconds / _LONGEST)


def _price(coarse: Tiling) -> Callable[[Tiling], float]:
    """The share of extra work, for the share of a tile's size that it saves."""

    def price(fine: Tiling) -> float:
        saved = 2 - fine.nbytes / coarse.nbytes - fine.seconds / max(coarse.seconds, 1e-12)
        extra = fine.count * fine.seconds / max(coarse.count * coarse.seconds, 1e-12) - 1
        return (max(extra, 0) + 1e-3) / max(saved, 1e-6)

    return price


def _finer(predictor: Predictor, tile: Triple, halve: bool) -> Iterator[Triple]:
    """For each axis, the next smaller tile that cuts it into nearly equal parts."""
    for axis, (side, length, grain) in enumerate(zip(tile, predictor.shape, predictor.grain, strict=True)):
        if side > grain:
            count = ceil(length / side)
            count = 2 * count if halve else ceil(count * 1.2)
            smaller = grain * min(ceil(length / count / grain), ceil(side / grain) - 1)
            smaller = grain * ceil(length / ceil(length / smaller) / grain)
            yield triple(smaller if each == axis else tile[each] for each in range(3))
