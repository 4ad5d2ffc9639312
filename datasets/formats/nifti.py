"""NIfTI 1 and 2. The file's i,j,k are x,y,z, whichever way they point."""

from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from .mapped import Mapped
from .nifti_header import read_geometry
from .stored import Stored, unpack_attributes
from .units import seconds
from .values import blocks_of, scaled

_HEADER_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # The relative error of a slope or intercept, with room.
_MOST_ERROR = 0.25  # With more from the header's rounding, every value would pass for a whole number.
_FINE_STEP = 0.01  # With a coarser slope, values may be near whole numbers by chance, unless they fill the type.


class _Quantised:
    """Integers with a slope below 1, which may stand for whole numbers.

    Asked to save labels of a float type as integers, nibabel spreads them over the type's range, and they come back
    a hair off. If every voxel is within that rounding of a whole number, the whole numbers are given.
    """

    def __init__(self, raw: Mapped, slope: float, intercept: float):
        self.raw, self.slope, self.intercept = raw, slope, intercept
        self.voxels = scaled(raw, slope, intercept)
        self.shape, self.dtype = raw.shape, self.voxels.dtype

    @cached_property
    def _is_whole(self) -> bool:
        limits, step = np.iinfo(self.raw.dtype), abs(self.slope)
        error = _HEADER_ROUNDING * (step * limits.max + abs(self.intercept))
        if error > _MOST_ERROR or step * (limits.max - limits.min) < 0.5:
            return False
        is_telling = step <= _FINE_STEP
        for block in blocks_of(self.raw):
            values = block * np.float64(self.slope) + self.intercept
            if np.abs(values - values.round()).max() > step / 2 + error:
                return False
            is_telling = is_telling or block.max() == limits.max
        return is_telling

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        voxels: np.ndarray = self.voxels[index]
        return voxels.round() + 0 if self._is_whole else voxels  # Adding 0 turns -0 into 0.


def read(path: Path, dataset: None) -> Stored:
    """Open an image, with the header's slope and intercept applied."""
    image: Any = nibabel.load(path)
    header, proxy, gzipped = image.header, image.dataobj, path.suffix.lower() == ".gz"
    attributes = unpack_attributes(extension.content for extension in header.extensions)
    axes, geometry = attributes.pop("axes", "xyztc??"[: image.ndim][::-1]), read_geometry(header)
    interval = seconds(header["pixdim"][4], header.get_xyzt_units()[1])
    if colours := proxy.dtype.names:
        array = Mapped(path, proxy.offset, (*proxy.shape[::-1], len(colours)), "u1", gzipped=gzipped)
        return Stored(array, f"{axes}c", geometry, attributes, has_alpha="A" in colours, interval=interval)
    raw = Mapped(path, proxy.offset, proxy.shape[::-1], proxy.dtype, gzipped=gzipped)
    slope, intercept = float(proxy.slope), float(proxy.inter)
    is_quantised = raw.dtype.kind in "iu" and abs(slope) < 1
    voxels = (_Quantised if is_quantised else scaled)(raw, slope, intercept)
    return Stored(voxels, axes, geometry, attributes, interval=interval)
