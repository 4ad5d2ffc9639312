"""The stages of the steps `Resample`, `ResampleBack` and `AppendLabels`, which follow nnU-Net's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....datasets.box import Box, Triple, sizes_text, triple
from ....datasets.splines import AxisSpline
from ....datasets.volume import Volume
from ...errors import InputError
from ...networks.steps import AppendLabels, Resample, ResampleBack
from .measuring import VolumeStatistics, part_of
from .stages import Stage

_ANISOTROPIC = 3  # The ratio of a voxel's longest side to its shortest, above which that axis is resized apart.
_FARTHEST = 100  # The largest factor between two spacings.
_MOST_GROWTH = 2000  # The largest factor by which resampling may multiply the number of voxels.


@dataclass(frozen=True)
class SpacedGrid:
    """A z,y,x shape with its spacing."""

    shape: Triple
    spacing: tuple[float, ...]

    def at(self, spacing: Sequence[float | None], name: str) -> "SpacedGrid":
        """Return the grid of the same extent at another spacing, in which None keeps an axis as it is."""
        wanted = tuple(new or old for old, new in zip(self.spacing, spacing, strict=True))
        zoom = np.divide(self.spacing, wanted)
        if not all(1 / _FARTHEST <= factor <= _FARTHEST for factor in zoom) or zoom.prod() > _MOST_GROWTH:
            raise InputError(
                f"{name} has a spacing of {sizes_text(self.spacing)}, and the model's is {sizes_text(wanted)}: over "
                f"{_FARTHEST} times apart or {_MOST_GROWTH:,} times the voxels, too far to resample. "
                "If a unit is wrong, give --voxel-size."
            )
        return SpacedGrid(triple(np.maximum(np.round(zoom * self.shape), 1)), wanted)


class Interpolated(Stage):
    """Resizes from one grid to another as a step says. Without `statistics`, a cubic spline may overshoot."""

    def __init__(
        self,
        step: Resample | ResampleBack | AppendLabels,
        source: SpacedGrid,
        target: SpacedGrid,
        statistics: VolumeStatistics | None = None,
    ):
        self._apart = _separate_axis(step.separate_z, source.spacing, target.spacing)
        orders = [step.order_z if axis == self._apart else step.order for axis in range(3)]
        self._splines = list(map(AxisSpline, source.shape, target.shape, orders))
        self._shape, self._zoom = target.shape, np.divide(target.shape, source.shape)
        self._statistics = statistics if step.order == 3 else None
        self._is_half = isinstance(step, ResampleBack) and step.float16

    def of(self, volume: Volume) -> Volume:
        def fetch(box: Box) -> np.ndarray:
            voxels = self.apply(volume.fetch(self.needs(box)), box)
            return (voxels.astype(np.float16) if self._is_half else voxels).astype(volume.dtype)

        return replace(volume, shape=(volume.shape[0], *self._shape), fetch=fetch)

    def needs(self, box: Box) -> Box:
        return Box.spanning(map(AxisSpline.needs, self._splines, box.ranges))

    def spans(self, sides: np.ndarray) -> np.ndarray:
        return sides * self._zoom

    def apply(self, voxels: np.ndarray, box: Box) -> np.ndarray:
        """Return a box of the target, from the c,z,y,x voxels of `needs(box)`."""
        for axis in sorted((2, 1, 0), key=lambda axis: min(self._zoom[axis], 1)):  # Shrink first.
            if axis != self._apart:
                voxels = self._splines[axis].apply(voxels, axis + 1, box.ranges[axis])
        if self._statistics:
            voxels = voxels.clip(*part_of(self._statistics.extremes(self._apart), self.needs(box)))
        if self._apart is not None:
            voxels = self._splines[self._apart].apply(voxels, self._apart + 1, box.ranges[self._apart])
        return voxels


def resized_labels(labels: Volume, step: AppendLabels, source: SpacedGrid, target: SpacedGrid) -> Volume:
    """Resize one channel of labels: each voxel takes the value whose interpolated indicator is largest.

    A tie goes to the nearest voxel's value if that is among the tied, and otherwise to the lowest.
    """
    smooth, nearest = (Interpolated(each, source, target) for each in (step, replace(step, order=0, order_z=0)))

    def fetch(box: Box) -> np.ndarray:
        needed = smooth.needs(box)
        given = labels.fetch(needed)
        favoured = nearest.apply(given[:, *nearest.needs(box).relative_to(needed).slices], box)
        winners, best = favoured.copy(), np.zeros(favoured.shape)
        for value in np.unique(given):
            share = smooth.apply(given == value, box)
            np.putmask(winners, (share > best) | ((share == best) & (favoured == value)), value)
            np.maximum(best, share, out=best)
        return winners

    return replace(labels, shape=(1, *target.shape), fetch=fetch)


def _separate_axis(rule: str, source: Sequence[float], target: Sequence[float]) -> int | None:
    """Return the coarsest axis if it is to be resized apart from the others, and if no other is as coarse."""
    for spacing in () if rule == "never" else (source, target):
        if rule == "always" or max(spacing) / min(spacing) > _ANISOTROPIC:
            return int(np.argmax(spacing)) if spacing.count(max(spacing)) == 1 else None
    return None
