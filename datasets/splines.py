"""Nearest, linear and cubic B-spline resizing along one axis, as `scipy.ndimage.zoom(grid_mode=True, mode="nearest")`.

A cubic spline's prefilter is folded into its weights, so that each voxel is a fixed sum over its neighbours and has
the same bits in any box.
"""

from dataclasses import dataclass

import numpy as np

from ..engine.kernels.compiler import jit

_POLE = np.sqrt(3) - 2  # The prefilter's response falls by this factor from one voxel to the next.
_RADIUS = {1: 1, 3: 17}  # In source voxels, by order. The cubic's weights beyond it are under 1e-9.
_STRETCH = 512  # Sums that are kept in the cache at a time.


@dataclass(frozen=True)
class AxisSpline:
    """Resizes an axis from `source` to `target` voxels, at an `order` of 0, 1 or 3. The edge voxels repeat outwards."""

    source: int
    target: int
    order: int

    def needs(self, wanted: range) -> range:
        """Return the source voxels on which these target voxels depend."""
        index = self._neighbours(np.array([wanted.start, wanted.stop - 1]))[0].clip(0, self.source - 1)
        return range(index.min(), index.max() + 1)

    def apply(self, voxels: np.ndarray, axis: int, wanted: range) -> np.ndarray:
        """Return the `wanted` voxels along an `axis` of an array that holds `needs(wanted)`. Sums are float64."""
        if self.source == self.target:
            return voxels
        index, distances = self._neighbours(np.arange(wanted.start, wanted.stop))
        index = index.clip(0, self.source - 1) - self.needs(wanted).start
        if self.order == 0:
            return voxels.take(index[:, 0], axis)
        if axis == voxels.ndim - 1:  # The kernel's vectors run along the axes that follow.
            return self.apply(voxels.swapaxes(axis - 1, axis), axis - 1, wanted).swapaxes(axis - 1, axis)
        before, length, after = voxels.shape[:axis], voxels.shape[axis], voxels.shape[axis + 1 :]
        source = np.require(voxels, np.float64, ["C", "W"]).reshape(np.prod(before, dtype=int), length, -1)
        target = np.zeros((len(source), len(wanted), source.shape[2]))
        _add_taps(source, index, 1 - np.abs(distances) if self.order == 1 else _cardinal(distances), target)
        return target.reshape(*before, len(wanted), *after)

    def _neighbours(self, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of each target voxel's neighbours in the source, and their distances, as (voxel, tap)."""
        positions = ((voxels + 0.5) * (self.source / self.target) - 0.5)[:, None]
        if self.order == 0 or self.source == self.target:
            index = np.floor(positions + 0.5)
        else:
            index = np.floor(positions) + np.arange(1 - _RADIUS[self.order], 1 + _RADIUS[self.order])
        return index.astype(np.int64), index - positions


def _cardinal(distances: np.ndarray) -> np.ndarray:
    """Return the cubic spline that is 1 at 0 and 0 at every other whole number: four B-splines, each prefiltered."""
    knots, t = np.divmod(distances, 1)
    pieces = ((1 - t) ** 3, 4 - 6 * t**2 + 3 * t**3, 1 + 3 * t * (1 + t - t**2), t**3)
    powers = _POLE ** np.arange(_RADIUS[3] + 3)
    return np.sqrt(3) / 6 * sum(powers[np.abs(knots + i).astype(int)] * each for i, each in enumerate(pieces, -1))


@jit
def _add_taps(source: np.ndarray, index: np.ndarray, weights: np.ndarray, target: np.ndarray) -> None:
    """Add weights[j, k] × source[:, index[j, k]] to target[:, j], for an even number of taps k."""
    for outer in range(len(source)):
        for start in range(0, source.shape[2], _STRETCH):
            stop = start + _STRETCH
            for j in range(len(index)):
                row = target[outer, j, start:stop]
                for k in range(0, index.shape[1], 2):
                    first, second = source[outer, index[j, k], start:stop], source[outer, index[j, k + 1], start:stop]
                    a, b = weights[j, k], weights[j, k + 1]
                    for i in range(len(row)):
                        row[i] += a * first[i] + b * second[i]
