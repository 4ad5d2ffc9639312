"""Imaris 5.5 and later: HDF5 with a dataset for each resolution level, time point and channel."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...engine.errors import InputError
from ..geometry import Geometry
from . import hdf5
from .handles import open_hdf5
from .planes import Planes, chosen
from .stored import Stored
from .units import axis_aligned


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the images by the names of their groups, with their t,c,z,y,x shapes at full resolution."""
    with open_hdf5(path) as file:
        return {name: _shape(_numbered(file[name], "ResolutionLevel")[0]) for name in _images(file)}


def _images(file: h5py.File) -> list[str]:
    return [name for name in file if re.fullmatch(r"DataSet\d*", name)]


def read(path: Path, dataset: str | None) -> Stored:
    """Open the full resolution, or the level with the number `dataset`.

    In a file of several images, the name is that of an image's group, as in `DataSet1` or `DataSet1/2`.
    """
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is not in the format of Imaris 5.5 or later. Convert it with Imaris File Converter.")
    with open_hdf5(path) as file:
        images = _images(file)
        levels = {
            f"{image}/{number}" if len(images) > 1 else str(number): level
            for image in images
            for number, level in enumerate(_numbered(file[image], "ResolutionLevel"))
        }
        shapes = {name: _shape(level) for name, level in levels.items()}
        wanted = f"{dataset}/0" if f"{dataset}/0" in shapes else dataset
        name = chosen(path, "0" if len(images) == 1 and wanted in (None, *images) else wanted, shapes)
        level, shape = levels[name], shapes[name]
        names = [[f"{each.name}/Data" for each in _numbered(time, "Channel")] for time in _numbered(level, "TimePoint")]
        dtype = np.result_type(*(file[each].dtype for each in names[0]))
        geometry = _geometry(_info(level), shape[2:])
    absolute = path.absolute()

    @lru_cache(shape[1])
    def stack(t: int, c: int) -> Any:
        return hdf5.read(absolute, names[t][c].lstrip("/")).array

    stack(0, 0)  # A missing filter is reported now.
    array = Planes(shape, dtype, 2, lambda place, window: stack(*place)[window])
    return Stored(array, "tczyx", geometry, dataset=name)


def _numbered(group: h5py.Group, kind: str) -> list[h5py.Group]:
    """Return the groups `kind 0`, `kind 1` and so on, in the order of their numbers."""
    return [group[f"{kind} {number}"] for number in range(sum(name.startswith(f"{kind} ") for name in group))]


def _texts(group: h5py.Group | None) -> dict[str, str]:
    """Return a group's attributes, which Imaris stores as arrays of single bytes."""
    pieces = {} if group is None else {key: np.ravel(value).tolist() for key, value in group.attrs.items()}
    joined = {
        key: b"".join(each if isinstance(each, bytes) else str(each).encode() for each in value)
        for key, value in pieces.items()
    }
    return {key: text.replace(b"\xc2\xb5", b"\xb5").decode("latin-1") for key, text in joined.items()}


def _info(level: h5py.Group) -> dict[str, str]:
    return _texts(level.file.get(level.parent.name.replace("DataSet", "DataSetInfo") + "/Image"))


def _shape(level: h5py.Group) -> tuple[int, ...]:
    """Return a level's t,c,z,y,x shape, without the padding that fills its datasets to whole chunks."""
    times = _numbered(level, "TimePoint")
    channels = _numbered(times[0], "Channel")
    own, padded = _texts(channels[0]), channels[0]["Data"].shape
    info = _info(level) if level.name.endswith(" 0") else {}
    sizes = [own.get(f"ImageSize{axis}") or info.get(axis) or side for axis, side in zip("ZYX", padded, strict=True)]
    if any(int(size) > side for size, side in zip(sizes, padded, strict=True)):
        raise ValueError("its voxels are fewer than its header says")
    return len(times), len(channels), *map(int, sizes)


def _geometry(info: dict[str, str], shape: tuple[int, ...]) -> Geometry:
    """Read the geometry from the extents, which reach to the outer faces of the voxels at every level."""
    low, high = (np.array([float(info.get(f"{end}{axis}") or 0) for axis in "210"]) for end in ("ExtMin", "ExtMax"))
    steps = (high - low) / shape
    return axis_aligned("zyx", steps.tolist(), [info.get("Unit") or "um"] * 3, (low + steps / 2).tolist())
