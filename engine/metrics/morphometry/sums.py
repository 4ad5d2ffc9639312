"""The sums over each object's voxels from which all its measurements follow. Those of two blocks can be added."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....datasets.box import Box
from ...kernels.compiler import helper, jit
from .crofton import CroftonStencil

AXIS_PAIRS = ([0, 0, 1], [1, 2, 2])  # zy, zx and yx.
_IMAGE_TYPES = (np.uint16, np.float32, np.float64)  # The kernel is compiled for these alone.
_STRETCH = 32  # Voxels that are compared with their neighbours at once.


@dataclass(frozen=True)
class ObjectSums:
    """A row for each id. The columns of the 2-D arrays are z, y and x, and then each channel's intensity.

    Values are summed as their excess over the object's `low`. The sums are thus small, and so exact for all but vast
    objects, and a variance is not lost beside a large mean.
    """

    ids: np.ndarray
    count: np.ndarray  # The number of voxels.
    crossings: np.ndarray  # The stencil's weights, summed over the neighbours that lie outside the object.
    low: np.ndarray
    high: np.ndarray
    first: np.ndarray  # The sum of the excesses.
    second: np.ndarray  # The sum of their squares.
    mixed: np.ndarray  # The sum of their products, for each of the `AXIS_PAIRS`.

    @classmethod
    def zeros(cls, ids: np.ndarray, channels: int) -> "ObjectSums":
        """Return the sums over no voxels."""
        low, high, first, second = (np.full((len(ids), 3 + channels), value) for value in (np.inf, -np.inf, 0.0, 0.0))
        return cls(
            ids, np.zeros(len(ids), np.int64), np.zeros(len(ids)), low, high, first, second, np.zeros((len(ids), 3))
        )

    @classmethod
    def of(
        cls, box: Box, ids: np.ndarray, counted: np.ndarray, image: np.ndarray, stencil: CroftonStencil
    ) -> "ObjectSums":
        """Sum over the voxels of `box` that are `counted`.

        `ids` and `counted` are z,y,x and include the stencil's margins. `image` is c,z,y,x, and does not.
        """
        flat, is_counted = ids.ravel(), counted.ravel()
        starts = np.flatnonzero(np.append(True, (flat[1:] != flat[:-1]) | (is_counted[1:] != is_counted[:-1])))
        found = flat[starts]
        values = np.unique(found)
        rows = np.where(is_counted[starts], np.searchsorted(values, found), -1).astype(np.int32)
        rows = _repeated(rows, starts, np.empty(len(flat) + _STRETCH, np.int32))  # A line's last stretch overhangs.

        sums = cls.zeros(values, len(image))
        origin, arrays = np.zeros_like(sums.low), list(vars(sums).values())[1:]
        strides = np.array([ids[0].size, ids.shape[2], 1])
        image = np.array(image, next(each for each in _IMAGE_TYPES if np.can_cast(image.dtype, each)), order="C")
        corner, steps = strides @ stencil.margins[0], stencil.offsets @ strides
        steps, weights = (np.append(each, np.zeros(-len(each) % 4, each.dtype)) for each in (steps, stencil.weights))
        _accumulate(rows, corner, strides, steps, weights, image, origin, *arrays)
        seen = sums.count > 0
        sums = sums.select(seen)._rebased(origin[seen], sums.low[seen])
        sums.low[:, :3] += box.start
        sums.high[:, :3] += box.start
        return sums

    @classmethod
    def total(cls, parts: Iterable["ObjectSums"]) -> "ObjectSums":
        """Add up one or more parts, in rising order of id. This holds a few times the rows of the result at most."""
        held: list[ObjectSums] = []
        fresh = 0
        for part in parts:
            held.append(part)
            fresh += len(part.ids) + 100  # Even an empty part takes memory.
            if fresh > max(len(held[0].ids), 1 << 16):
                held, fresh = [cls._joined(held)], 0
        return cls._joined(held)

    @classmethod
    def _joined(cls, parts: Sequence["ObjectSums"]) -> "ObjectSums":
        if len(parts) == 1:
            return parts[0]
        rows = cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
        rows = rows.select(np.argsort(rows.ids, kind="stable"))
        ids, starts, repeats = np.unique(rows.ids, return_index=True, return_counts=True)
        low, high = np.minimum.reduceat(rows.low, starts), np.maximum.reduceat(rows.high, starts)
        rows = rows._rebased(rows.low, np.repeat(low, repeats, axis=0))
        added = ("count", "crossings", "first", "second", "mixed")
        return cls(ids, low=low, high=high, **{name: np.add.reduceat(vars(rows)[name], starts) for name in added})

    def select(self, rows: np.ndarray) -> "ObjectSums":
        """Return the sums of these rows."""
        return ObjectSums(*(column[rows] for column in vars(self).values()))

    def _rebased(self, old: np.ndarray, new: np.ndarray) -> "ObjectSums":
        """Turn sums of the excess over `old` into sums of the excess over `new`."""
        with np.errstate(invalid="ignore"):  # An image may hold infinities.
            shift, (a, b) = old - new, AXIS_PAIRS
            first = self.first + self.count[:, None] * shift
            mixed = self.mixed + shift[:, a] * first[:, b] + shift[:, b] * self.first[:, a]
            return replace(self, first=first, second=self.second + shift * (first + self.first), mixed=mixed)


@jit
def _repeated(values: np.ndarray, starts: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out` with each value from its start to the next. `np.repeat` is slower."""
    for run in range(len(starts)):
        out[starts[run] : starts[run + 1] if run + 1 < len(starts) else len(out)] = values[run]
    return out


@helper
def _has_object(flat: np.ndarray, start: int) -> bool:
    """Tell whether the stretch from `start` has a row that is not negative."""
    signs = -1
    for x in range(_STRETCH):
        signs &= flat[np.uintp(start + x)]
    return signs >= 0


@helper
def _cross(flat: np.ndarray, at: int, width: int, steps: np.ndarray, weights: np.ndarray, outside: np.ndarray) -> bool:
    """For each voxel of a line, set `outside` to the weights of the neighbours that differ from it.

    Stretches with no object are passed over. Returns whether the line has any. Unsigned indices let loops vectorise.
    The steps are taken four at a time, which saves most loads and stores, so their number is a multiple of four.
    """
    has_object, stop = False, 0
    while stop < width:
        start = stop
        while stop < width and _has_object(flat, at + stop):
            stop += _STRETCH
        if stop > start:
            has_object = True
            for x in range(start, stop):
                outside[np.uintp(x)] = 0
            for k in range(0, len(steps), 4):
                a, b, c, d = at + steps[k], at + steps[k + 1], at + steps[k + 2], at + steps[k + 3]
                wa, wb, wc, wd = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
                for x in range(start, stop):
                    own = flat[np.uintp(at + x)]
                    outside[np.uintp(x)] += (
                        (wa if own != flat[np.uintp(a + x)] else 0)
                        + (wb if own != flat[np.uintp(b + x)] else 0)
                        + (wc if own != flat[np.uintp(c + x)] else 0)
                        + (wd if own != flat[np.uintp(d + x)] else 0)
                    )
        stop += _STRETCH
    return has_object


@jit
def _accumulate(
    flat: np.ndarray,
    corner: int,
    strides: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray,
    image: np.ndarray,
    origin: np.ndarray,
    count: np.ndarray,
    crossings: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    mixed: np.ndarray,
) -> None:
    """Add each run of voxels along x to the row of the sums that `flat` gives it, unless that is negative.

    In `flat`, the image's first voxel is at `corner`, z, y and x have these `strides`, and the stencil's offsets are
    these `steps`. An object's first voxel becomes its `origin`, over which the excesses are taken.
    """
    channels, depth, height, width = image.shape
    outside = np.empty(width + _STRETCH, np.int32)
    for z in range(depth):
        for y in range(height):
            at = corner + z * strides[0] + y * strides[1]
            if not _cross(flat, at, width, steps, weights, outside):
                continue
            stop = 0
            while stop < width:
                start, row, crossed = stop, flat[at + stop], 0
                while stop < width and flat[np.uintp(at + stop)] == row:
                    crossed += outside[np.uintp(stop)]
                    stop += 1
                if row < 0:
                    continue
                row, n = np.uintp(row), stop - start
                if not count[row]:
                    origin[row, 0], origin[row, 1], origin[row, 2] = z, y, start
                    for c in range(channels):
                        origin[row, 3 + c] = image[c, z, y, start]
                count[row] += n
                crossings[row] += crossed
                dz, dy, dx = z - origin[row, 0], y - origin[row, 1], (start + stop - 1) / 2 - origin[row, 2]
                for axis, (least, most, middle) in enumerate(((z, z, dz), (y, y, dy), (start, stop - 1, dx))):
                    low[row, axis], high[row, axis] = min(low[row, axis], least), max(high[row, axis], most)
                    first[row, axis] += n * middle
                    second[row, axis] += n * middle * middle
                second[row, 2] += n * (n * n - 1) / 12
                mixed[row, 0] += n * dz * dy
                mixed[row, 1] += n * dz * dx
                mixed[row, 2] += n * dy * dx
                for c in range(channels):
                    base, darkest, brightest = origin[row, 3 + c], low[row, 3 + c], high[row, 3 + c]
                    total = squares = 0.0
                    for x in range(start, stop):
                        value = np.float64(image[c, z, y, np.uintp(x)])
                        darkest, brightest = min(darkest, value), max(brightest, value)
                        total += value - base
                        squares += (value - base) ** 2
                    low[row, 3 + c], high[row, 3 + c] = darkest, brightest
                    first[row, 3 + c] += total
                    second[row, 3 + c] += squares
