"""N5, with the voxel sizes and offsets that COSEM, Fiji, the N5 viewer, Paintera and Neuroglancer write.

N5 lists its axes fastest first, as x,y,z. A `Stored` has them in reverse, as NumPy does.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.errors import InputError
from ..geometry import Geometry
from ..stores.headers import ask, files_of, find_volumes, open_chunks, read_header
from ..stores.url import Location
from .conventions import axis_letter
from .stored import Stored, choose_dataset
from .units import axis_aligned

_Json = dict[str, Any]
_HEADER = "attributes.json"
_STRUCTURE = ("dimensions", "blockSize", "dataType", "compression")
_SIZES = ("pixelResolution", "resolution", "res")  # The keys under which a voxel size is given as x,y,z.


def read(path: Location, dataset: str | None) -> Stored:
    """Open the named array or pyramid, or else the only one. A pyramid gives its finest level, `s0`."""
    folder = path / (dataset or "")
    ask([folder, *folder.parents[:2]])
    if _shape(folder) is None:
        dataset = choose_dataset(path, dataset, volumes(path))
        folder = path / dataset
    folder = _finest(folder).resolve()
    own = read_header(folder / _HEADER)
    if own.get("isLabelMultiset"):
        raise InputError(f"{folder} holds Paintera's label multisets. Export them from Paintera as plain ids.")
    level = re.fullmatch(r"s(\d+)", folder.name)
    groups = [folder.parent, folder.parent.parent] if level else []  # The N5 viewer keeps defaults in the second.
    inherited = {key: value for group in groups[::-1] for key, value in read_header(group / _HEADER).items()}
    axes = _axes(inherited | own)
    geometry = _geometry(inherited, own, axes, _factors(folder, int(level[1]) if level else 0, inherited, own))
    attributes = {key: value for key, value in own.items() if key not in (*_STRUCTURE, *_SIZES, "offset")}
    array = open_chunks(folder, {"driver": "n5"}, is_reversed=True)
    files = files_of(folder, [group / _HEADER for group in groups])
    return Stored(array, axes, geometry, attributes, dataset, files, geometry_is_by_name=True)


def volumes(root: Location) -> dict[str, tuple[int, ...]]:
    """List every image in a folder and below it, with its shape. A pyramid counts as one."""
    return find_volumes(root, _shape)


def _finest(folder: Location) -> Location:
    return folder if "dataType" in (own := read_header(folder / _HEADER)) and "dimensions" in own else folder / "s0"


def _shape(folder: Location) -> tuple[int, ...] | None:
    dimensions = read_header(_finest(folder) / _HEADER).get("dimensions")
    return None if dimensions is None else tuple(dimensions[::-1])


def _axes(attributes: _Json) -> str | None:
    """Return the letters of the axes in NumPy's order, if the attributes name them."""
    rank = len(attributes["dimensions"])
    names = _cosem(attributes).get("axes") or attributes.get("axes", [])[::-1]
    if "pixelWidth" in attributes:  # ImageJ leaves out the axes of length 1.
        counts = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
        names = [*(axis for axis, key in counts.items() if attributes.get(key, 1) > 1), "y", "x"]
    letters = "".join(map(axis_letter, names))
    return letters if len(letters) == rank and "x" in letters else None


def _cosem(attributes: _Json) -> _Json:
    """Return COSEM's `transform` with its lists in NumPy's order, or nothing."""
    transform = attributes.get("transform")
    if not isinstance(transform, dict) or "scale" not in transform:
        return {}
    step = -1 if transform.get("ordering") == "F" else 1
    return {key: value[::step] for key, value in transform.items() if isinstance(value, list)}


def _factors(folder: Location, level: int, inherited: _Json, own: _Json) -> list[float]:
    """Return how many times larger a level's voxels are than the size that is stated for it, as x,y,z."""
    if "resolution" in own:  # Unlike `pixelResolution`, this is the level's own size.
        return []
    if "downsamplingFactors" in own or not level:
        return own.get("downsamplingFactors", [])
    listed = inherited.get("downsamplingFactors") or inherited.get("scales") or []
    if level < len(listed):
        return listed[level]
    finest = read_header(folder.parent / "s0" / _HEADER)
    if "dimensions" not in finest or any(key in own and own[key] != (inherited | finest).get(key) for key in _SIZES):
        return []
    return np.round(np.divide(finest["dimensions"], own["dimensions"])).tolist()


def _geometry(inherited: _Json, own: _Json, axes: str | None, factors: list[float]) -> Geometry:
    """Return the geometry in the first convention that the attributes follow."""
    if transform := _cosem(own):
        steps = transform["scale"]
        letters = "".join(map(axis_letter, transform.get("axes", "zyx"[-len(steps) :])))
        return axis_aligned(letters, steps, transform.get("units") or [None] * len(steps), transform.get("translate"))
    if "pixelWidth" in own:
        steps = [own.get(key, 0) for key in ("pixelDepth", "pixelHeight", "pixelWidth")]
        origin = [-own.get(f"{axis}Origin", 0) * step for axis, step in zip("zyx", steps, strict=True)]
        geometry = axis_aligned("zyx", steps, [own.get("unit")] * 3, origin if any(origin) else None)
        return geometry if geometry.has_unit else Geometry()
    attributes = inherited | own
    key = next((key for source in (own, inherited) for key in _SIZES if key in source), None)
    size: Any = attributes[key] if key else []
    units = attributes.get("units", "nm" if key == "resolution" else None)
    if isinstance(size, dict):
        size, units = size["dimensions"], size.get("unit")
    starts: Any = attributes.get("offset", attributes.get("off"))
    if not size or (key == "resolution" and set(size) == {1} and "units" not in attributes):
        size, units = [1] * len(starts or ()), None
    zoom = np.array([*factors, *[1] * len(size)][: len(size)], float)
    is_corner = key == "resolution" or "offset" in attributes  # As in CREMI's files, and then for every level.
    if not is_corner and (zoom != 1).any():  # A coarse voxel lies in the middle of those that it averages.
        starts = (np.resize(starts or 0, len(size)) + (zoom - 1) / 2 * size).tolist()
    letters = axes[::-1] if axes and len(axes) == len(size) else "xyz"[: len(size)]
    geometry = axis_aligned(letters, (zoom * size).tolist(), np.resize(np.array(units), len(size)).tolist(), starts)
    return replace(geometry, from_corner=is_corner)
