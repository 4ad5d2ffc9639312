"""TIFF results, with their voxel size and origin where Fiji and OME readers look for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ...engine.errors import InputError
from ..formats.stored import pack_attributes
from ..formats.tiff import ATTRIBUTES_TAG
from .metadata import own_attributes
from .stacks import StackWriter


class TiffWriter(StackWriter):
    """Writes an ImageJ hyperstack, or OME-TIFF if the name or the type of the voxels calls for it."""

    frame_suffix = ".h5"

    def room(self) -> int:
        if self.layout.dtype.name in ("uint64", "int64"):
            raise InputError(f"{self.target} cannot hold 64-bit ids. Write .h5 or .zarr.")
        return super().room()

    def convert(self, path: Path) -> None:
        (depth, height, width), dtype = self.layout.box.shape, self.layout.dtype
        is_ome = ".ome." in path.name.lower() or dtype.name not in ("uint8", "uint16", "float32")
        axes = "TZCYX" if is_ome else "TZCYXS"  # For ImageJ, tifffile would take a width of 1 for the samples.
        frames, interval = self.layout.frames, self.layout.time and self.layout.time.interval
        is_big = frames * self.layout.nbytes > 4e9
        geometry, count = self.layout.geometry, len(self.channels)
        spacing = zip("zyx", geometry.spacing, strict=True)
        sides = {axis: side / 1000 for axis, side in spacing if side and geometry.has_unit}
        origin = {axis: geometry.offset["zyx".index(axis)] / 1000 for axis in sides if geometry.origin}
        sections = np.tile(np.arange(depth).repeat(count), frames)
        metadata = _ome_metadata(sides, origin, sections) if is_ome else _imagej_metadata(sides, origin)
        if interval:
            metadata |= {"TimeIncrement": interval, "TimeIncrementUnit": "s"} if is_ome else {"finterval": interval}
        resolution = (1 / sides["x"], 1 / sides["y"]) if {"x", "y"} <= sides.keys() and not is_ome else None
        tifffile.imwrite(
            path,
            self.planes(self.channels),
            shape=(frames, depth, count, height, width, 1)[: len(axes)],
            dtype=dtype,
            ome=is_ome,
            imagej=not is_ome,
            bigtiff=is_big and is_ome,
            truncate=is_big and not is_ome,  # ImageJ's own way past 4 GB: one header, then all planes.
            photometric="minisblack",
            resolution=resolution,
            metadata={"axes": axes} | metadata,
            extratags=[(ATTRIBUTES_TAG, "s", 0, pack_attributes(own_attributes(self.layout)), True)],
        )


def _imagej_metadata(sides: Mapping[str, float], origin: Mapping[str, float]) -> dict[str, Any]:
    """Return ImageJ's calibration, from lengths in µm by axis. Its origin is the index of the world's 0."""
    metadata: dict[str, Any] = {f"{axis}origin": -at / sides[axis] for axis, at in origin.items() if at}
    return metadata | ({"unit": "um"} if sides else {}) | ({"spacing": sides["z"]} if "z" in sides else {})


def _ome_metadata(sides: Mapping[str, float], origin: Mapping[str, float], sections: np.ndarray) -> dict[str, Any]:
    """Return OME's voxel size and the position of each plane, from lengths in µm by axis and each plane's z."""
    metadata: dict[str, Any] = {f"PhysicalSize{axis.upper()}": side for axis, side in sides.items()}
    planes = {}
    for axis, at in origin.items():
        planes[f"Position{axis.upper()}"] = (at + sections * (sides[axis] if axis == "z" else 0.0)).tolist()
        planes[f"Position{axis.upper()}Unit"] = ["µm"] * len(sections)
    return metadata | ({"Plane": planes} if planes else {})
