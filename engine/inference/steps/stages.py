"""Stages: steps that are fitted to one volume. A voxel's value never depends on the box in which it is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....datasets.box import Box, Triple, triple
from ....datasets.geometry import Geometry
from ....datasets.resampling import Resampling, resampled
from ....datasets.volume import Volume
from ...base.pool import run_in_threads


class Stage:
    """Makes one lazy volume of another. The defaults are those of a stage that keeps the grid."""

    def of(self, volume: Volume) -> Volume:
        """Return the stage's result for a volume."""
        raise NotImplementedError

    def needs(self, box: Box) -> Box:
        """Return the box of its input that a box of its result depends on. It may be empty."""
        return box

    def needs_at_most(self, box: Box) -> Box:
        """Return what a box of this shape needs where it costs most."""
        return self.needs(box)

    def spans(self, sides: np.ndarray) -> np.ndarray:
        """Return the z,y,x voxels of its result that so many voxels of its input span."""
        return sides


@dataclass(frozen=True)
class Voxelwise(Stage):
    """Applies a function of a c,z,y,x block and its box. It gives `channels` of `dtype`, by default those it gets."""

    function: Callable[[np.ndarray, Box], np.ndarray]
    channels: int | None = None
    dtype: np.dtype | None = None

    def of(self, volume: Volume) -> Volume:
        return replace(
            volume,
            shape=(self.channels or volume.shape[0], *volume.box.shape),
            dtype=volume.dtype if self.dtype is None else self.dtype,
            fetch=lambda box: self.function(volume.fetch(box), box),
        )


@dataclass(frozen=True)
class Turned(Stage):
    """Permutes the axes of a volume of `shape`: new axis i is old axis `order[i]`, backwards if `signs[i]` is -1."""

    shape: Triple
    order: Triple
    signs: Triple

    @classmethod
    def to_ras(cls, shape: Triple, geometry: Geometry) -> "Turned":
        """Return the turn after which z, y and x run most nearly along those of the world."""
        left, _, right = np.linalg.svd(geometry.direction or np.eye(3))
        cosines, order, signs = left @ right, [0, 0, 0], [1, 1, 1]  # Without any shear, as (old axis, new axis).
        for _ in range(3):
            old, new = np.unravel_index(np.abs(cosines).argmax(), (3, 3))
            order[new], signs[new] = int(old), np.sign(cosines[old, new])
            cosines[old] = cosines[:, new] = 0
        return cls(shape, triple(order), triple(signs))

    def inverse(self) -> "Turned":
        back = np.argsort(self.order)
        return Turned(triple(np.take(self.shape, self.order)), triple(back), triple(np.take(self.signs, back)))

    def of(self, volume: Volume) -> Volume:
        axes, steps = (0, *(axis + 1 for axis in self.order)), [slice(None, None, sign) for sign in self.signs]
        return replace(
            volume,
            shape=(volume.shape[0], *triple(np.take(self.shape, self.order))),
            fetch=lambda box: volume.fetch(self.needs(box)).transpose(axes)[:, *steps],
            geometry=volume.geometry.transposed(self.order),
        )

    def needs(self, box: Box) -> Box:
        parts = {
            old: part if sign > 0 else range(self.shape[old] - part.stop, self.shape[old] - part.start)
            for old, sign, part in zip(self.order, self.signs, box.ranges, strict=True)
        }
        return Box.spanning(parts[axis] for axis in range(3))

    def spans(self, sides: np.ndarray) -> np.ndarray:
        return sides.take(self.order)


@dataclass(frozen=True)
class Uncropped(Stage):
    """Puts a volume back at `place` in one of `shape`. Outside, its first channel is `background` and the rest 0."""

    place: Box
    shape: Triple
    background: int = 0

    def of(self, volume: Volume) -> Volume:
        def fetch(box: Box) -> np.ndarray:
            if self.place.contains(box):
                return volume.fetch(self.needs(box))
            voxels = np.zeros((volume.shape[0], *box.shape), volume.dtype)
            voxels[0] = self.background
            if (inside := box.intersect(self.place)).size:
                voxels[:, *inside.relative_to(box).slices] = volume.fetch(self.needs(box))
            return voxels

        return replace(volume, shape=(volume.shape[0], *self.shape), fetch=fetch)

    def needs(self, box: Box) -> Box:
        return box.intersect(self.place).relative_to(self.place)

    def needs_at_most(self, box: Box) -> Box:
        shape = np.minimum(box.shape, self.place.shape)
        return Box.of(shape, (self.place.shape - shape) // 2)


@dataclass(frozen=True)
class Rescaled(Stage):
    """Resamples from one shape to another, linearly and without aliasing, as `--resample` does."""

    source: Triple
    target: Triple

    def of(self, volume: Volume) -> Volume:
        return resampled(volume, self.target)

    def needs(self, box: Box) -> Box:
        return Resampling(self.source, self.target).needs(box)

    def spans(self, sides: np.ndarray) -> np.ndarray:
        return sides * np.divide(self.target, self.source)


def through(stages: Sequence[Stage], volume: Volume) -> Volume:
    """Return the result of several stages in turn."""
    for stage in stages:
        volume = stage.of(volume)
    return volume


def assembled(volume: Volume, box: Box, block: Sequence[int], threads: int) -> np.ndarray:
    """Return a box of a lazy volume, fetched by threads in blocks, so that no stage holds more than a block."""
    voxels = np.empty((volume.shape[0], *box.shape), volume.dtype)

    def fill(part: Box) -> None:
        voxels[:, *part.relative_to(box).slices] = volume.fetch(part)

    even = np.ceil(box.shape / np.ceil(np.divide(box.shape, block)))
    run_in_threads(fill, zip(box.blocks(even)), threads)
    return voxels
