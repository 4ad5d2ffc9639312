"""NIfTI 1 and 2. The file's i,j,k are x,y,z, whichever way they point."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from .stored import Mapped, Stored, nanometres, unpack_attributes


class _Voxels:
    """The scaled voxels, with the axes in C order."""

    def __init__(self, path: Path, proxy: Any):
        self.proxy, self.shape = proxy, proxy.shape[::-1]
        self.is_scaled = (proxy.slope, proxy.inter) != (1, 0)
        self.dtype = np.dtype("float32") if self.is_scaled else proxy.dtype
        self._raw = Mapped(path, proxy.offset, self.shape, proxy.dtype, gzipped=path.suffix.lower() == ".gz")

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        raw = self._raw[index]
        return raw * np.float32(self.proxy.slope) + np.float32(self.proxy.inter) if self.is_scaled else raw


def read(path: Path, dataset: None) -> Stored:
    image: Any = nibabel.load(path)
    header, unit = image.header, image.header.get_xyzt_units()[0]
    sizes = [float(size) for size in header.get_zooms()[:3][::-1]]
    is_unknown = unit == "unknown" and set(sizes) == {1}
    spacing = [] if is_unknown else [nanometres(size, "mm" if unit == "unknown" else unit) for size in sizes]
    attributes = unpack_attributes(extension.content for extension in header.extensions)
    axes = attributes.pop("axes", "xyztc??"[: image.ndim][::-1])
    affine = image.affine.copy()
    affine[:3] *= {"meter": 1e3, "micron": 1e-3}.get(unit, 1)
    return Stored(_Voxels(path, image.dataobj), axes, spacing, attributes, affine=affine)
