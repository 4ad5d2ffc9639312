"""Leica LIF. Each series is a volume, and so is each tile of a tile scan that has not been merged."""

import mmap
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import liffile
import numpy as np

from ..geometry import Geometry
from .planes import Planes, Window, chosen, part_name
from .stored import Stored
from .units import axis_aligned, seconds

_LETTERS = {1: "x", 2: "y", 3: "z", 4: "t", 5: "W", 6: "A", 9: "E", 10: "M", 11: "L"}  # By the values of DimID.


class _Dimension(NamedTuple):
    """One axis of an image. The default stands for an axis that the image lacks."""

    size: int = 1
    stride: int = 0  # Bytes.
    origin: float = 0  # The first voxel's centre, in `unit`.
    length: float = 0  # From there to the last voxel's centre.
    unit: str = ""


@dataclass(frozen=True)
class _Series:
    """Where the voxels of one volume lie in the file."""

    axes: list[_Dimension]  # t,z,y,x
    channels: list[tuple[int, np.dtype]]  # The byte in the file at which each starts, and its type.
    end: int  # The byte at which the series' block of memory ends.
    has_origin: bool  # The tiles of a scan all state the same one, so theirs is not known.

    @property
    def shape(self) -> tuple[int, ...]:
        t, z, y, x = (axis.size for axis in self.axes)
        return t, len(self.channels), z, y, x

    @property
    def geometry(self) -> Geometry:
        space = self.axes[1:]
        steps = [axis.length / (axis.size - 1) if axis.size > 1 else 0 for axis in space]
        starts = [axis.origin for axis in space]
        is_placed = self.has_origin and any(starts)
        geometry = axis_aligned("zyx", steps, [axis.unit for axis in space], starts if is_placed else None)
        return geometry if geometry.has_unit else Geometry()


def _channel(description: Any) -> tuple[int, np.dtype]:
    """Return a channel's offset in bytes and its type. Twelve bits are stored in sixteen."""
    size = next(size for size in (1, 2, 4, 8) if int(description.get("Resolution")) <= 8 * size)
    return int(description.get("BytesInc")), np.dtype(f"<{'uf'[int(description.get('DataType'))]}{size}")


def _series_of(image: Any) -> dict[str, _Series]:
    description = image.xml_element.find("Data/Image/ImageDescription")
    dimensions = {
        _LETTERS.get(int(each.get("DimID")), f"D{each.get('DimID')}-"): _Dimension(
            int(each.get("NumberOfElements")),
            int(each.get("BytesInc")),
            float(each.get("Origin")),
            float(each.get("Length")),
            each.get("Unit"),
        )
        for each in description.iterfind("Dimensions/DimensionDescription")
    }
    described = description.findall("Channels/ChannelDescription")
    if sorted(each.get("ChannelTag") for each in described) == ["1", "2", "3"]:  # Red, green and blue.
        described.sort(key=lambda each: each.get("ChannelTag"))
    axes = [dimensions.pop(letter, _Dimension()) for letter in "tzyx"]
    further = {letter: axis for letter, axis in dimensions.items() if axis.size > 1}
    block, parts = image.memory_block, {}
    for indices in product(*(range(axis.size) for axis in further.values())):
        start = block.offset + sum(index * axis.stride for index, axis in zip(indices, further.values(), strict=True))
        channels = [(start + offset, dtype) for offset, dtype in map(_channel, described)]
        name = part_name(image.path.strip("/"), dict(zip(further, indices, strict=True)))
        parts[name] = _Series(axes, channels, block.offset + block.size, "M" not in further)
    return parts


def _all_series(path: Path) -> dict[str, _Series]:
    with liffile.LifFile(path) as file:
        images = (image for image in file.images if isinstance(image, liffile.LifImage))  # Not photon counts of FLIM.
        return {name: series for image in images for name, series in _series_of(image).items()}


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the series by the names that LAS X shows, with their t,c,z,y,x shapes."""
    return {name: series.shape for name, series in _all_series(path).items()}


def read(path: Path, dataset: str | None) -> Stored:
    """Open the series of this name, or else the only one."""
    everything, file = _all_series(path), path.absolute()
    name = chosen(path, dataset, {name: series.shape for name, series in everything.items()})
    series = everything[name]
    reach = sum((axis.size - 1) * axis.stride for axis in series.axes)
    if max(start + dtype.itemsize for start, dtype in series.channels) + reach > min(series.end, file.stat().st_size):
        raise EOFError(f"the series {name} is shorter than its header says")
    time, depth, rows, columns = (axis.stride for axis in series.axes)

    def plane(place: tuple[int, ...], window: Window) -> np.ndarray:
        t, c, z = place
        start, dtype = series.channels[c]
        with file.open("rb", buffering=0) as opened:  # Mapped anew for each plane, so that pages never add up.
            pages = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(series.shape[3:], dtype, pages, start + t * time + z * depth, (rows, columns))[window]

    dtype = np.result_type(*(dtype for _, dtype in series.channels))
    frames = series.axes[0]
    interval = seconds(frames.length / max(frames.size - 1, 1), frames.unit)
    return Stored(Planes(series.shape, dtype, 3, plane), "tczyx", series.geometry, dataset=name, interval=interval)
