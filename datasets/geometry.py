"""A volume's place in space."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .box import sizes_text

Vector = tuple[float, float, float]
VoxelSize = Vector  # z,y,x in nm
ROUNDING = 1e-4  # Two lengths are the same if they differ by less than this share.
MILLIMETRE = 1e6  # nm
_UNITS = (("mm", MILLIMETRE), ("µm", 1e3), ("nm", 1))


def vector(values: Iterable[Any]) -> Vector:
    """Return exactly three values as a z,y,x tuple of floats."""
    z, y, x = (float(value) + 0.0 for value in values)  # Adding 0 turns -0 into 0.
    return z, y, x


def unit_for(sides: Iterable[float | None]) -> tuple[str, float]:
    """Return the name and the length in nm of the largest unit in which a voxel's known sides are all 0.1 or more."""
    least = min(filter(None, sides), default=0)
    return next((unit for unit in _UNITS if least >= unit[1] / 10), _UNITS[-1])


def voxel_text(sides: Sequence[float]) -> str:
    """Format a voxel size in nm for a message, in the unit that suits it, as in 2×0.5×0.5 µm."""
    name, length = unit_for(sides)
    return f"{sizes_text(side / length for side in sides)} {name}"


@dataclass(frozen=True)
class Geometry:
    """The centre of voxel (k, j, i) lies at `origin` + the sum over z, y, x of index × `spacing` × `direction`.

    Lengths are in nm, and every triple is z,y,x. Where a file has an anatomical frame, the world's x,y,z point right,
    anterior and superior, as in NIfTI. Whatever the file leaves unknown is None.
    """

    spacing: tuple[float | None, float | None, float | None] = (None, None, None)
    origin: Vector | None = None
    direction: tuple[Vector, Vector, Vector] | None = None  # Of each axis. Of length 1, unless the world is scaled.
    has_unit: bool = True  # If not, the lengths are the file's bare numbers, and only their ratios mean something.
    nifti: "NiftiForms | None" = None
    from_corner: bool = False  # Whether `origin` names the first voxel's corner instead, as CREMI's `offset` does.
    stated: "Geometry | None" = None  # What the file says, if the user gave another voxel size. Its labels may too.

    @classmethod
    def of(cls, voxel_size: Sequence[float] | None) -> "Geometry":
        """Return the geometry of which only the voxel size is known, if that."""
        return cls() if voxel_size is None else cls(vector(voxel_size))

    @classmethod
    def from_affine(cls, affine: np.ndarray, spacing: Iterable[float]) -> "Geometry":
        """Return the geometry with this `affine` and `spacing`."""
        sides = vector(spacing)
        z, y, x = map(vector, (affine[:3, :3] / sides).T)
        return cls(sides, vector(affine[:3, 3]), (z, y, x))

    @property
    def voxel_size(self) -> VoxelSize | None:
        """The spacing in nm, if it is known along all three axes."""
        return vector(self.spacing) if self.has_unit and all(self.spacing) else None

    @property
    def sides(self) -> np.ndarray:
        """The spacing, with 1 where it is unknown."""
        return np.array([side or 1.0 for side in self.spacing])

    @property
    def affine(self) -> np.ndarray:
        """The 4×4 map from z,y,x indices to the world's z,y,x. What is unknown is filled in from the identity."""
        affine = np.eye(4)
        affine[:3, :3] = np.transpose(self.direction or np.eye(3)) * self.sides
        affine[:3, 3] = self.origin or 0
        return affine

    @property
    def offset(self) -> Vector:
        """The origin measured along the volume's own axes, for the formats that have no directions."""
        return vector(np.linalg.solve(np.transpose(self.direction or np.eye(3)), self.origin or np.zeros(3)))

    def shifted(self, start: Iterable[float]) -> "Geometry":
        """Return the geometry of a crop that begins at the z,y,x index `start`."""
        steps = vector(start)
        if not any(steps):
            return self
        is_known = self.origin or all(side for side, step in zip(self.spacing, steps, strict=True) if step)
        origin = vector((self.affine @ (*steps, 1))[:3]) if is_known else None
        return replace(self, origin=origin)._passed_on(self, lambda other: other.shifted(steps))

    def scaled(self, factors: Iterable[Any]) -> "Geometry":
        """Return the geometry of voxels that are `factors` times as long, from the same corner of the volume."""
        zoom = np.array(vector(factors))
        z, y, x = (side and side * factor for side, factor in zip(self.spacing, zoom.tolist(), strict=True))
        moved = self if self.from_corner else self.shifted((zoom - 1) / 2)
        return replace(moved, spacing=(z, y, x))._passed_on(self, lambda other: other.scaled(zoom))

    def transposed(self, order: Sequence[int]) -> "Geometry":
        """Return the geometry of the same voxels after `np.transpose(order)`.

        A world with no directions turns with them.
        """
        z, y, x = (self.spacing[axis] for axis in order)
        turned = replace(self, spacing=(z, y, x))._passed_on(self, lambda other: other.transposed(order))
        if self.direction is None:
            return replace(turned, origin=self.origin and vector(self.origin[axis] for axis in order))
        first, second, third = (self.direction[axis] for axis in order)
        return replace(turned, direction=(first, second, third))

    def with_voxel_size(self, voxel_size: Sequence[float]) -> "Geometry":
        """Return the geometry with a voxel size that the user gave, z,y,x in nm, in place of the file's."""
        size = vector(voxel_size)
        if size == self.voxel_size:
            return self
        origin = self.origin if self.has_unit else self.origin and vector(self.origin / self.sides * size)
        given = replace(self, spacing=size, origin=origin, has_unit=True)
        given = given._passed_on(self, lambda other: replace(other.with_voxel_size(size), stated=None))
        return replace(given, stated=self.stated or (self if any(self.spacing) else None))

    def _passed_on(self, before: "Geometry", change: Callable[["Geometry"], "Geometry"]) -> "Geometry":
        """Return this geometry with the alternative ones of `before`, each after the same `change`."""
        nifti = before.nifti and replace(before.nifti, qform=before.nifti.qform and change(before.nifti.qform))
        return replace(self, nifti=nifti, stated=before.stated and change(before.stated))

    def __str__(self) -> str:
        name, unit = unit_for(self.spacing)
        name = f" {name}"
        if not self.has_unit:
            name, unit = "", MILLIMETRE if self.nifti else 1  # A NIfTI's bare numbers are kept as if they were mm.
        sides = "×".join(f"{side / unit:.7g}" if side else "?" for side in self.spacing)
        parts = [f"voxels of {sides}{name}" if any(self.spacing) else "no voxel size"]
        parts.append(f"origin {_listed(np.divide(self.origin, unit))}{name}" if self.origin else "no origin")
        if self.direction:
            parts.append("z,y,x along " + " ".join(f"({_listed(np.round(axis, 4) + 0)})" for axis in self.direction))
        return ", ".join(parts)


@dataclass(frozen=True)
class NiftiForms:
    """What a NIfTI header says besides its best affine, kept so that a NIfTI result can say the same."""

    sform_code: int  # Which world each form leads to: 0 for none, 1 for the scanner's, and so on.
    qform_code: int
    qform: Geometry | None = None  # Only if there is an sform as well, which then is the volume's geometry.
    unit: str = "mm"  # Of the header's lengths, by nibabel's name.


def _listed(values: Iterable[float]) -> str:
    return ",".join(f"{value:.7g}" for value in values)
