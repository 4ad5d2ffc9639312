"""Which planes of a volume a picture shows, at what size, and reading just those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...datasets.box import Box, Triple, triple
from ...datasets.labels import Labels
from ...datasets.volume import Volume

_TILE = 2048  # The side in voxels of the part of a plane that is read at once.
_BUDGET = 1 << 30  # The bytes that the files may have to fetch or decode for one picture.
_CHUNK = 64  # The planes that a file is taken to decode for the sake of one.
_PAGE = 4096  # The bytes that a file without chunks fetches for the sake of one voxel.
_LONGEST = 4096  # The most voxels shown along an axis, unless the user asks for more.


@dataclass(frozen=True)
class Placed:
    """A volume on the voxels of an image, with its first voxel at `start`."""

    labels: Labels
    start: Triple = (0, 0, 0)

    @property
    def volume(self) -> Volume:
        return self.labels.volume

    @property
    def box(self) -> Box:
        """The voxels of the image that it covers."""
        return self.volume.box.shift(self.start)

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Read the c,z,y,x values of any box of the image, and which are known. The others are 0."""
        values, known = np.zeros((self.volume.shape[0], *box.shape), self.volume.dtype), np.zeros(box.shape, bool)
        if (inside := box.intersect(self.box)).size:
            part = inside.relative_to(box).slices
            values[:, *part], known[part] = self.labels.read(inside.relative_to(self.box))
            values[:, ~known] = 0
        return values, known


@dataclass(frozen=True)
class Cut:
    """One plane of a picture. That across x is drawn with z to the right, so that it lines up with a section."""

    axis: int  # The axis that it is perpendicular to.
    box: Box  # One voxel thick along that axis.
    scale: tuple[float, ...]  # The pixels for each voxel along z, y and x.

    @classmethod
    def through(cls, window: Box, axis: int, index: int, scale: Sequence[float]) -> "Cut":
        """Return the plane of a window at this index of an axis."""
        ranges = [range(index, index + 1) if each == axis else window.ranges[each] for each in range(3)]
        return cls(axis, Box.spanning(ranges), tuple(scale))

    @property
    def axes(self) -> tuple[int, int]:
        """The axes that run down the picture and across it."""
        return ((1, 2), (0, 2), (1, 0))[self.axis]

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        height, width = (max(round(self.box.shape[axis] * self.scale[axis]), 1) for axis in self.axes)
        return width, height

    def pixel(self, axis: int, index: float) -> int:
        """Return the pixel along one of the `axes` at which the voxel with this index begins."""
        return round((index - self.box.start[axis]) * self.scale[axis])

    def read(self, placed: Placed) -> tuple[np.ndarray, np.ndarray]:
        """Read the values by channel, row and column, and which are known. At most four are kept for each pixel."""
        steps = [max(int(1 / scale), 1) for scale in self.scale]
        shape = [-(-side // step) for side, step in zip(self.box.shape, steps, strict=True)]
        values, known = np.zeros((placed.volume.shape[0], *shape), placed.volume.dtype), np.zeros(shape, bool)
        kept = tuple(slice(None, None, step) for step in steps)
        tile = self.box.shape if placed.volume.by_section else [step * max(_TILE // step, 1) for step in steps]
        for box in self.box.blocks(tile):
            part, is_known = placed.read(box)
            at = Box.of(is_known[kept].shape, np.subtract(box.start, self.box.start) // steps).slices
            values[:, *at], known[at] = part[:, *kept], is_known[kept]
        order = (self.axis, *self.axes)
        return values.transpose(0, *np.add(order, 1))[:, 0], known.transpose(order)[0]


def orthogonal_cuts(window: Box, centre: Sequence[int], sides: np.ndarray, pixels: int) -> list[Cut]:
    """Return the three planes through a voxel, or the one of a single section, on one scale.

    `sides` are the voxel's z,y,x lengths. Together, the planes are `pixels` wide or high, whichever is more.
    """
    depth, height, width = sides * window.shape * (window.shape[0] > 1, 1, 1)
    scale = (sides * pixels / (depth + max(height, width))).tolist()
    return [Cut.through(window, axis, centre[axis], scale) for axis in range(3 if depth else 1)]


def section_cuts(window: Box, count: int, sides: np.ndarray, pixels: int) -> list[Cut]:
    """Return up to `count` sections, spread evenly through a window. The longer side of each has `pixels`."""
    count, scale = min(count, window.shape[0]), (sides * pixels / (sides * window.shape)[1:].max()).tolist()
    indices = (window.start[0] + (2 * number + 1) * window.shape[0] // (2 * count) for number in range(count))
    return [Cut.through(window, 0, index, scale) for index in indices]


def affordable_window(
    whole: Box, centre: Sequence[int], sides: np.ndarray, volumes: Sequence[Volume], sections: int | None
) -> Box:
    """Return as much of `whole` around a voxel as can be read in seconds, with lengths that are as equal as may be.

    The picture has that many `sections`, or if that is None, three orthogonal planes.
    """
    shape = np.array(whole.shape)
    if sections is None:  # A plane along z decodes every such section that it crosses, and there are two.
        decoded = sum(2 * volume.nbytes // volume.shape[1] for volume in volumes if volume.by_section)
        shape[0] = min(shape[0], max(_BUDGET // 4 // max(decoded, 1), 1))
    shrinks = slice(0 if sections is None else 1, 3)
    while shape[shrinks].max() > _LONGEST or sum(_cost(volume, shape, sections) for volume in volumes) > _BUDGET:
        lengths = np.where(shape > 1, shape * sides, 0)[shrinks]
        if not lengths.any():
            break
        shape[shrinks] = np.where(lengths > 0.9 * lengths.max(), shape[shrinks] * 0.9, shape[shrinks])
    start = np.clip(np.subtract(centre, shape // 2), whole.start, np.subtract(whole.stop, shape))
    return Box.of(shape, triple(start))


def _cost(volume: Volume, shape: np.ndarray, sections: int | None) -> int:
    """Estimate the bytes that a file fetches or decodes for the planes of a window of this shape."""
    if volume.by_section:
        return 0
    (depth, height, width), voxel = shape.tolist(), volume.shape[0] * volume.dtype.itemsize
    thickness = [min(side, _CHUNK) * voxel for side in volume.shape[1:]]
    cost = (sections or 1) * height * width * thickness[0]
    if sections is None:
        cost += depth * width * thickness[1] + depth * height * max(thickness[2], min(volume.shape[3] * voxel, _PAGE))
    return min(cost, volume.nbytes)
