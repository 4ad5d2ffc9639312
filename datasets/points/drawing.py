"""Points as lazy volumes: a heat map to learn from, or a ball round each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
from scipy.spatial import KDTree

from ..box import Box
from ..volume import Volume

CUTOFF = 3
"""A heat map is 0 beyond this many sigmas from every point."""


@dataclass(frozen=True, eq=False)
class Balls:
    """An ellipsoid round the voxel of each point."""

    points: np.ndarray
    radii: Sequence[float]  # In voxels, along z, y and x.

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(np.rint(self.points))

    def heat(self, box: Box) -> np.ndarray:
        """Return the c,z,y,x Gaussian of the distance to the nearest point. It is exactly 1 at the points alone."""
        heat = np.zeros(box.shape, np.float32)
        for _, part, squares in self._near(box):
            np.maximum(heat[part], np.exp(-(CUTOFF**2) / 2 * squares) * (squares <= 1), out=heat[part])
        return heat[None]

    def ids(self, box: Box) -> np.ndarray:
        """Return the c,z,y,x number of the nearest point, counted from 1, or 0 outside all balls."""
        ids, nearest = np.zeros(box.shape, np.uint32), np.full(box.shape, np.nextafter(1, 2))
        for index, part, squares in self._near(box):
            ids[part][squares < nearest[part]] = index + 1
            np.minimum(nearest[part], squares, out=nearest[part])
        return ids[None]

    def _near(self, box: Box) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray]]:
        """Yield each point that reaches a box: its index, the part reached, and the squared distances in radii."""
        middle, half = np.add(box.start, box.stop) / 2, np.add(np.divide(box.shape, 2), self.radii)
        near = np.array(self._tree.query_ball_point(middle, half.max(), p=np.inf, return_sorted=True), int)
        for index in near[(np.abs(self._tree.data[near] - middle) <= half).all(axis=1)]:
            centre = self._tree.data[index]
            part = Box.of((1, 1, 1), centre).grow(map(int, self.radii)).intersect(box)
            if part.size:
                axes = zip(np.ix_(*part.ranges), centre, self.radii, strict=True)
                z, y, x = (((along - at) / radius) ** 2 for along, at, radius in axes)
                yield index, part.relative_to(box).slices, z + y + x

    def volume(self, fetch: Callable[[Box], np.ndarray], name: str, image: Volume) -> Volume:
        """Return what `fetch` draws as a volume on the voxels of an image. It records `sigma`, as a heat map has it."""
        dtype, digest = fetch(Box.of((1, 1, 1))).dtype, sha256(np.append(self.points, self.radii).tobytes()).hexdigest()
        attributes = {"sigma": [round(radius / CUTOFF, 6) for radius in self.radii], "points": len(self.points)}
        return Volume(name, (1, *image.box.shape), dtype, fetch, image.geometry, attributes, lazy_name=digest)


def heat_map(points: np.ndarray, sigma: Sequence[float], name: str, image: Volume) -> Volume:
    """Draw a Gaussian at each point, with this z,y,x `sigma` in voxels, on the voxels of an image."""
    balls = Balls(points, np.multiply(sigma, CUTOFF).tolist())
    return balls.volume(balls.heat, name, image)
