"""Linear resampling between two grids over the same space. Each voxel's value is the same in any box."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from .box import Box
from .volume import Volume


@dataclass(frozen=True)
class Resampling:
    source: Sequence[int]  # z,y,x shapes
    target: Sequence[int]

    def needs(self, box: Box) -> Box:
        """The source voxels that a box of the target depends on."""
        return Box.spanning(range(index.min(), index.max() + 1) for index, _ in self._taps(box))

    def apply(self, voxels: np.ndarray, box: Box) -> np.ndarray:
        """A box of the target, from the c,z,y,x floats of `needs(box)`."""
        taps = self._taps(box)
        for axis in sorted(range(3), key=lambda axis: self.target[axis] / self.source[axis]):  # Shrink first.
            if self.source[axis] != self.target[axis]:
                index, weights = taps[axis]
                weights = weights.astype(voxels.dtype).reshape(*weights.shape, *[1] * (2 - axis))
                parts = zip(index - index.min(), weights, strict=True)
                voxels = np.asarray(sum(voxels.take(each, axis + 1) * weight for each, weight in parts))
        return voxels

    def _taps(self, box: Box) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each axis, indices and weights as (tap, voxel): a triangle, wide enough not to alias."""
        taps = []
        for wanted, source, target in zip(box.ranges, self.source, self.target, strict=True):
            centres = (np.arange(wanted.start, wanted.stop) + 0.5) * (source / target) - 0.5
            radius = max(source / target, 1)
            index = np.floor(centres - radius) + 1 + np.arange(1 if source == target else ceil(2 * radius))[:, None]
            weights = np.maximum(radius - np.abs(index - centres), 0)
            taps.append((index.astype(int).clip(0, source - 1), weights / weights.sum(0)))
        return taps


def resampled(volume: Volume, shape: Sequence[int]) -> Volume:
    """A volume of floats, on a grid of another z,y,x shape."""
    grids = Resampling(volume.shape[1:], shape)
    return replace(
        volume, shape=(volume.shape[0], *shape), fetch=lambda box: grids.apply(volume.fetch(grids.needs(box)), box)
    )
