"""Separable transforms of one tile, a vector of channels at a time: passes along x, y and z, through scratch memory.

The routine takes

    (passes, tile, steps z, y, x, vector; points, step between points; vectors, scratch, ahead, low and high on z, y, x)

Going in, voxels outside low to high count as zeros and are not read. Going back, those six are not used.
A point's vectors are adjacent, each followed by its imaginary part if it has one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .lines import lines
from .machine import LEVEL_1, LINE, Vectors
from .stencil import Pattern
from .trace import Code, traced

_LINES_AHEAD = 4
# The level of cache into which the passes along z, y and x prefetch, if any: going in, and going back.
_PREFETCH = {"winograd": ((2, 2, 0), (0, 1, 0)), "fft": ((2, 0, 2), (2, 0, 0)), "weights": ((2, 2, 0), (2, 2, 0))}


def _scratch(sizes: Sequence[int], item: int) -> tuple[int, int, int]:
    """The bytes of a row and a plane, and the planes that stay in the cache from the pass along x to that along y."""
    row = sizes[2] * item
    plane = sizes[1] * row + LINE  # The extra line spreads planes over the cache's sets.
    return row, plane, max(LEVEL_1 // 2 // plane, 1)


def scratch_bytes(sizes: Sequence[int], item: int) -> int:
    """For a transform with at most these sizes, and values of `item` bytes."""
    return max(sizes[0] * _scratch(sizes, item)[1], LEVEL_1 // 2) + LINE


class Transform(NamedTuple):
    """The code for one of a convolution's transforms, at every size of tile."""

    vectors: Vectors
    algorithm: str
    role: str
    patterns: Sequence[Pattern]
    back: bool

    def passes(self, groups: Sequence[int], sizes: Sequence[int], grid: Sequence[int], distant: bool) -> list[int]:
        """The routine and its table, between a tile of these `sizes` and a `grid` of points.

        The points are `distant` if they will have left the cache before they are read.
        """
        flat = self.patterns[0] == Pattern(1, 1, (((0, 0),),))
        along = [0 if flat else self._pass(0), self._pass(1), self._pass(2)]
        if self.algorithm == "fft" and self.role != "weights" and not (flat or self.back):
            along[0] = (along[0], self._pass(0, past_cache=True))[distant]  # Both, so that no size compiles more.
        item = self.vectors.size * (2 if self.algorithm == "fft" else 1)
        scratch = _scratch((0, max(sizes[1], grid[1]), grid[2]), item)
        next_tile = self.algorithm == "winograd" and self.role != "weights" and not self.back
        return [
            _transform(self.vectors, flat, self.back, next_tile),
            *along,
            *groups,
            *sizes[:2],
            *grid[1:],
            item,
            *scratch,
        ]

    def _pass(self, axis: int, past_cache: bool = False) -> int:
        level = _PREFETCH["weights" if self.role == "weights" else self.algorithm][self.back][axis] * (not past_cache)
        return lines(
            self.vectors, self.algorithm, self.role, self.patterns[axis], axis == 2, self.back, past_cache, level
        )


@traced
def _transform(code: Code, flat: bool, back: bool, next_tile: bool) -> None:
    """A flat tile has no pass along z, and its vectors take the place of planes.

    The pass along y touches only scratch memory, so it has time to fetch the voxels of the `next_tile`.
    """
    table, tile, step_z, step_y, step_x, step_vector, points, step, count, zeros, ahead = code.arguments.words(11)
    low, high, *bounds = code.arguments.words(6, 11)
    along_z, along_y, along_x, groups_z, groups_y, groups_x = table.words(6, 1)
    nz, ny, py, px, item, row, plane, chunk = table.words(8, 7)
    scratch = zeros + LINE
    code.vec(0).store(zeros)
    if flat:
        nz, step_z, low, high, count = count, step_vector, low * count, high * count, code.integer(1)
    # The steps from plane to plane, from line to line and along a line.
    voxels, rows, columns = (step_z, step_y, step_x), (plane, row, item), (plane, item, row)
    spread, deep = (item if flat else py * px * step, step, px * step), (px * step, step, py * px * step)

    for v in code.range(count):
        own = points + v * item
        pass_z = (groups_z, py, px, scratch, row, item, plane, own, *deep, own + step * _LINES_AHEAD, *deep)
        if back and not flat:
            along_z.call(*pass_z)
        for i in code.range((nz + chunk - 1) // chunk):
            z = i * chunk
            planes, held = chunk.at_most(nz - z), scratch if flat else scratch + z * plane
            start, level = tile + v * step_vector + z * step_z, own + z * spread[0]
            pass_x = (groups_x, planes, ny, start, *voxels, held, *rows, start + ahead, *voxels)
            far = (level, *spread) if flat else (held, *columns)
            following = level + (planes * item if flat else item * back)  # The points that are wanted next.
            if not back:
                along_x.call(*pass_x, zeros, low - z, high - z, *bounds)
            fetched = (start + ahead, step_z, step_x, step_y) if next_tile else (following, *spread)
            along_y.call(groups_y, planes, px, held, *columns, *far, *fetched)
            if back:
                along_x.call(*pass_x)
        if not back and not flat:
            along_z.call(*pass_z)
