"""Statistics of the whole volume that reaches a step. Each is exact, and is taken once, block by block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ....datasets.box import Box
from ....datasets.intensity.statistics import Moments
from ....datasets.selection import bounds
from ....datasets.volume import Volume
from ...base.pool import prefetch
from ...base.progress import advance
from ...errors import InputError
from ...networks.steps.arithmetic import Pooled
from .stages import Voxelwise

_BLOCK = (32, 256, 256)  # It is fixed, since the order of a sum decides its last digits.
_LONG = 64  # Blocks, from which a pass shows its progress.
_DIGIT = 16  # Bits of a float32 that one pass of a percentile's search settles.


@dataclass(frozen=True)
class VolumeStatistics:
    """Measures a lazy volume when asked, and keeps the results in `known`, which can be sent to workers."""

    volume: Volume
    mask: Volume | None
    known: dict[Any, Any]
    threads: int = 1
    input: Volume | None = None  # The model's input, before any step.

    def of_input(self, channels: range) -> "VolumeStatistics":
        """Return the statistics of some channels of the input."""
        assert self.input
        if channels.stop > self.input.shape[0]:
            raise InputError(
                f"A step of the model measures channel {channels[-1]}, which it lacks. Give another model."
            )
        chosen = Voxelwise(lambda voxels, _: voxels[channels.start : channels.stop], len(channels)).of(self.input)
        return VolumeStatistics(chosen, None, self._once(("input", channels), dict), self.threads)

    def moments(self, over: Pooled, masked: bool) -> np.ndarray:
        """Return the mean and the standard deviation, as (2, c, z, 1, 1). An axis that is pooled has length 1."""
        return self._once(("moments", over, masked), lambda: self._pooled(over, partial(self._moments, masked=masked)))

    def percentile(self, percent: float, over: Pooled) -> np.ndarray:
        """Return a percentile of the values as float32, as (c, z, 1, 1). An axis that is pooled has length 1."""
        if percent in (0, 100):
            low, high = self.extremes(None if "z" in over else 0)
            ends = high.max(0, keepdims=True) if percent else low.min(0, keepdims=True)
            return ends if "c" in over else high if percent else low
        return self._once((percent, over), lambda: self._pooled(over, partial(self._percentile, percent=percent))[0])

    def extremes(self, axis: int | None) -> np.ndarray:
        """Return each channel's least and greatest value as (2, c, z, y, x): in all, or in each section of an axis."""
        return self._once(("extremes", axis), lambda: self._extremes(axis))

    def nonzero_box(self) -> Box:
        """Return the smallest box that holds every voxel that is not 0, or the whole volume if there is none."""
        return self._once("box", self._nonzero_box)

    def _once(self, key: object, measure: Callable[[], Any]) -> Any:
        if key not in self.known:
            self.known[key] = measure()
        return self.known[key]

    def _blocks(self, region: Box) -> Iterator[tuple[Box, np.ndarray]]:
        boxes = list(region.blocks(_BLOCK))
        for done, voxels in enumerate(prefetch(self.volume.fetch, boxes, self.threads)):
            yield boxes[done], voxels
            if len(boxes) > _LONG:
                advance("Measuring the volume", done + 1, len(boxes))

    def _pooled(self, over: Pooled, measure: Callable[[Box, int], np.ndarray]) -> np.ndarray:
        """Measure the whole volume or each section. `measure` gives (statistic, group) for so many groups."""
        whole, groups = self.volume.box, 1 if "c" in over else self.volume.shape[0]
        regions = [whole] if "z" in over else whole.blocks((1, *whole.shape[1:]))
        return np.stack([measure(region, groups) for region in regions], axis=-1)[..., None, None]

    def _moments(self, region: Box, groups: int, masked: bool) -> np.ndarray:
        moments = [Moments() for _ in range(groups)]
        for box, voxels in self._blocks(region):
            chosen = voxels[:, self.mask.fetch(box)[0]] if masked and self.mask else voxels
            for each, values in zip(moments, chosen.reshape(groups, chosen.size // groups), strict=True):
                each.add(values)
        return np.transpose([(each.mean, each.std) for each in moments])

    def _percentile(self, region: Box, groups: int, percent: float) -> np.ndarray:
        """Find the values on both sides of a rank by their bits: the upper half in one pass, the lower in another."""
        count = region.size * self.volume.shape[0] // groups
        below, share = divmod(percent / 100 * (count - 1), 1)
        ranks = np.tile([int(below), min(int(below) + 1, count - 1)], (groups, 1))
        found = np.zeros((groups, 2), np.uint32)
        for shift in (_DIGIT, 0):
            counts = np.zeros((groups, 2, 1 << _DIGIT), np.int64)
            for _, voxels in self._blocks(region):
                for group, keys in enumerate(_sortable(voxels).reshape(groups, -1)):
                    upper = keys >> _DIGIT
                    for side, prefix in enumerate(found[group] >> _DIGIT):
                        digits = upper if shift else keys[upper == prefix].astype(np.uint16)
                        counts[group, side] += np.bincount(digits, minlength=1 << _DIGIT)
            is_lower = counts.cumsum(axis=-1) <= ranks[..., None]
            found |= is_lower.sum(axis=-1, dtype=np.uint32) << shift
            ranks -= (counts * is_lower).sum(axis=-1)
        low, high = np.where(found >> 31, found ^ (1 << 31), ~found).view(np.float32).astype(float).T
        return (low + share * (high - low))[None]

    def _extremes(self, axis: int | None) -> np.ndarray:
        shape = [side if each == axis else 1 for each, side in enumerate(self.volume.box.shape)]
        pooled = tuple(each + 1 for each in range(3) if each != axis)
        low, high = extremes = np.full((2, self.volume.shape[0], *shape), np.inf)
        high *= -1
        for box, voxels in self._blocks(self.volume.box):
            np.minimum(part := part_of(low, box), voxels.min(pooled, keepdims=True), out=part)
            np.maximum(part := part_of(high, box), voxels.max(pooled, keepdims=True), out=part)
        return extremes

    def _nonzero_box(self) -> Box:
        parts = (bounds((voxels != 0).any(axis=0), box) for box, voxels in self._blocks(self.volume.box))
        found = [part for part in parts if part.size] or [self.volume.box]
        start = np.min([part.start for part in found], axis=0)
        return Box.of(np.max([part.stop for part in found], axis=0) - start, start)


@dataclass(frozen=True)
class BlockStatistics:
    """The statistics of a whole volume as one box of it needs them. It is what a step's `apply` takes as `Measured`."""

    whole: VolumeStatistics
    box: Box

    def moments(self, over: Pooled, masked: bool = False) -> tuple[np.ndarray, np.ndarray]:
        mean, std = part_of(self.whole.moments(over, masked), self.box)
        return mean, std

    def percentile(self, percent: float, over: Pooled) -> np.ndarray:
        return part_of(self.whole.percentile(percent, over), self.box)

    def count(self, over: Pooled) -> int:
        return prod(side for axis, side in zip("czyx", self.whole.volume.shape, strict=True) if axis in over)

    def of_input(self, channels: range) -> "BlockStatistics":
        return BlockStatistics(self.whole.of_input(channels), self.box)

    def mask(self) -> np.ndarray:
        return self.whole.mask.fetch(self.box) if self.whole.mask else np.ones(1, bool)


def part_of(statistic: np.ndarray, box: Box) -> np.ndarray:
    """Return the view of a statistic that belongs to a box. Its last axes are z,y,x, of length 1 if they are pooled."""
    axes = zip(box.slices, statistic.shape[-3:], strict=True)
    z, y, x = (part if length > 1 else slice(None) for part, length in axes)
    return statistic[..., z, y, x]


def _sortable(voxels: np.ndarray) -> np.ndarray:
    """Return the bits of each value as float32, changed so that they sort as unsigned integers in the same order."""
    bits = np.ascontiguousarray(voxels, np.float32).view(np.int32)
    return (bits ^ ((bits >> 31) | np.int32(-(1 << 31)))).view(np.uint32)
