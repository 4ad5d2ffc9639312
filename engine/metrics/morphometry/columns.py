"""The columns of a table of measurements, from the sums of its objects."""

from dataclasses import dataclass

import numpy as np

from ....datasets.box import Box
from ....datasets.volume import Volume
from .crofton import CroftonStencil, crofton_stencil
from .sums import AXIS_PAIRS, ObjectSums

Table = dict[str, np.ndarray]


@dataclass(frozen=True)
class Space:
    """The axes along which a volume is measured, and the map from its voxels to lengths."""

    axes: str  # "zyx", or "yx" for a single section.
    affine: np.ndarray  # From indices along `axes` to the world's z,y,x: a column for each axis, and then the origin.
    is_metric: bool  # Whether lengths are in µm. If not, they are in the voxel's side along x.

    @classmethod
    def of(cls, volume: Volume) -> "Space":
        """Return a volume's space. A voxel size that lacks a unit still gives the voxel's proportions."""
        axes, geometry = "zyx" if volume.shape[1] > 1 else "yx", volume.geometry
        is_known = all(geometry.spacing[-len(axes) :])
        if is_metric := is_known and geometry.has_unit:
            to_centre = [0.5 if side and geometry.from_corner else 0 for side in geometry.spacing]
            affine = geometry.shifted(to_centre).affine[:3] / 1000
        else:
            affine = np.eye(3, 4) * [*(geometry.sides / geometry.sides[2] if is_known else (1, 1, 1)), 0]
        return cls(axes, affine[:, -len(axes) - 1 :], is_metric)

    @property
    def steps(self) -> np.ndarray:
        """The world's z,y,x of one voxel's step, with a column for each axis."""
        return self.affine[:, :-1]

    @property
    def stencil(self) -> CroftonStencil:
        return crofton_stencil(tuple(np.linalg.norm(self.steps, axis=0).tolist()))

    @property
    def voxel_measure(self) -> float:
        """A voxel's volume, or a pixel's area."""
        return float(np.prod(np.linalg.svd(self.steps, compute_uv=False)))

    @property
    def size_column(self) -> str:
        """The name of the column that says how large an object is."""
        return "voxels" if not self.is_metric else "volume_um3" if len(self.axes) == 3 else "area_um2"

    def unit(self, power: int = 1) -> str:
        """Return the ending of a column of lengths, or for a `power` of 2, of areas."""
        return f"um{power if power > 1 else ''}" if self.is_metric else "voxels"


def size_columns(sums: ObjectSums, space: Space, measured: int) -> Table:
    """Return the volume and the surface, and the share of the `measured` voxels."""
    surface = f"surface_{space.unit(2)}" if len(space.axes) == 3 else f"perimeter_{space.unit()}"
    table = {"voxels": sums.count} | ({space.size_column: sums.count * space.voxel_measure} if space.is_metric else {})
    return table | {"share": sums.count / max(measured, 1), surface: sums.crossings * space.stencil.unit}


def shape_columns(sums: ObjectSums, space: Space, region: Box) -> Table:
    """Return the roundness, position and principal axes, and whether each object touches a face of the `region`."""
    rank, own = len(space.axes), slice(3 - len(space.axes), 3)
    size, surface = sums.count * space.voxel_measure, sums.crossings * space.stencil.unit
    start, stop = sums.low[:, own].astype(np.int64), sums.high[:, own].astype(np.int64) + 1
    centroid = start + sums.first[:, own] / sums.count[:, None]
    if rank == 3:
        table = {"sphericity": np.cbrt(36 * np.pi * size**2) / surface}
    else:
        table = {"circularity": 4 * np.pi * size / surface**2}
    table["touches_border"] = ((start == region.start[own]) | (stop == region.stop[own])).any(axis=1)
    table |= _by_axis({"centroid": centroid, "bbox_start": start, "bbox_stop": stop}, space.axes, "_voxels")
    world_axes = "zyx" if space.steps[0].any() else "yx"  # A single section may lie aslant in the world.
    if space.is_metric:
        middle, half = _placed((start + stop - 1) / 2, space), (stop - start) @ np.abs(space.steps.T) / 2
        points = {"centroid": _placed(centroid, space), "bbox_min": middle - half, "bbox_max": middle + half}
        table |= _by_axis(points, world_axes, "_um")
    names = ("axis_major", "axis_middle", "axis_minor") if rank == 3 else ("axis_major", "axis_minor")
    lengths, directions = _principal_axes(sums, space)
    table |= {f"{name}_length_{space.unit()}": lengths[:, n] for n, name in enumerate(names)}
    return table | _by_axis({name: directions[..., n] for n, name in enumerate(names)}, world_axes)


def intensity_columns(sums: ObjectSums, endings: list[str]) -> Table:
    """Return the mean, standard deviation, least and greatest value of the channels, whose names have these endings."""
    table: Table = {}
    for column, ending in enumerate(endings, 3):
        least, most, excess = sums.low[:, column], sums.high[:, column], sums.first[:, column] / sums.count
        with np.errstate(invalid="ignore"):
            deviation = np.sqrt(np.maximum(sums.second[:, column] / sums.count - excess**2, 0))
            values = {"mean": least + excess, "std": deviation, "min": least, "max": most}
        is_known = np.isfinite(excess)
        table |= {f"intensity_{name}{ending}": np.where(is_known, each, np.nan) for name, each in values.items()}
    return table


def _by_axis(points: Table, axes: str, ending: str = "") -> Table:
    """Split arrays with a row for each object, and x as their last column, into a column for each of `axes`."""
    places = {axis: "zyx".index(axis) - 3 for axis in axes}
    return {f"{name}_{axis}{ending}": each[:, at] for name, each in points.items() for axis, at in places.items()}


def _placed(indices: np.ndarray, space: Space) -> np.ndarray:
    return indices @ space.steps.T + space.affine[:, -1]


def _principal_axes(sums: ObjectSums, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Find the ellipsoid with each object's second moments.

    Returns its full lengths by object and axis, longest first, and their unit vectors by object, z,y,x and axis.
    """
    rank, (a, b) = len(space.axes), AXIS_PAIRS
    count = sums.count[:, None]
    mean, covariance = sums.first[:, :3] / count, np.empty((len(count), 3, 3))
    covariance[:, range(3), range(3)] = sums.second[:, :3] / count - mean**2
    covariance[:, a, b] = covariance[:, b, a] = sums.mixed / count - mean[:, a] * mean[:, b]
    variances, vectors = np.linalg.eigh(space.steps @ covariance[:, -rank:, -rank:] @ space.steps.T)
    variances, vectors = variances[:, ::-1][:, :rank], vectors[..., ::-1][..., :rank]
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1, keepdims=True), axis=1)
    return np.sqrt(4 * (rank + 2) * np.maximum(variances, 0)), np.round(vectors * np.sign(largest), 9) + 0.0
