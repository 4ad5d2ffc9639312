"""Steps that change the grid. A prediction always ends on the volume's own grid, so each of them is undone."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from .base import Axis, Finite, Step

_Side = Annotated[Finite, Field(gt=0)]


@dataclass(frozen=True, kw_only=True)
class Reorient(Step):
    """Permutes the axes: new axis i is old axis `order[i]`. It is undone after the model's last step.

    If `anatomical`, the volume is first permuted and flipped so that z, y and x run as nearly as they can towards
    superior, anterior and right (RAS).
    """

    type = "reorient"
    places = ("before",)
    order: tuple[Axis, Axis, Axis] = (0, 1, 2)
    anatomical: bool = False

    def __post_init__(self) -> None:
        if len(set(self.order)) < 3:
            raise ValueError("'order' must name each axis once")


@dataclass(frozen=True, kw_only=True)
class CropToNonzero(Step):
    """Crops to the box round all voxels that are not 0 in some channel. Those, with their holes filled, are the mask.

    It is undone after the model's last step, and all that lies outside the box is background.
    """

    type = "crop_to_nonzero"
    places = ("before",)


@dataclass(frozen=True, kw_only=True)
class _Interpolation(Step):
    """Resizing between two grids that share their faces, without antialiasing, and clipped to the input's range.

    An `order` of 0 takes the nearest voxel, 1 is linear, and 3 is the cubic B-spline. Along a separate axis, each
    section is resized and clipped by itself, and that axis is then resized at `order_z`. The coarsest axis is separate
    "always", "never", or if the spacing is "anisotropic": over 3 times the finest.
    """

    order: Literal[0, 1, 3] = 1
    order_z: Literal[0, 1, 3] = 0
    separate_z: Literal["never", "anisotropic", "always"] = "never"


@dataclass(frozen=True, kw_only=True)
class Resample(_Interpolation):
    """Resamples to a z,y,x `spacing`, in which None keeps an axis as it is.

    `spacing_from` says what the volume's own spacing is, in the same unit: its voxel size in "mm", the bare numbers
    in its "header" whatever their unit, those in a "json" file beside it, or those of a single "picture".
    """

    type = "resample"
    places = ("before",)
    spacing: tuple[_Side | None, _Side | None, _Side | None]
    spacing_from: Literal["mm", "header", "json", "picture"] = "mm"


@dataclass(frozen=True, kw_only=True)
class ResampleBack(_Interpolation):
    """Resamples to the grid that `Resample` started from, and then rounds to `float16` if that is set."""

    type = "resample_back"
    places = ("after",)
    float16: bool = False
