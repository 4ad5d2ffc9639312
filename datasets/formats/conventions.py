"""The attributes in which ilastik, Fiji, PlantSeg, CREMI and funlib describe an HDF5 or Zarr array."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..geometry import Geometry
from .stored import Stored, spatial_axes
from .units import axis_aligned, seconds

_LETTERS = {"channel": "c", "channels": "c", "time": "t"} | {letter: letter for letter in "tczyx"}


def axis_letter(name: object) -> str:
    """Return the letter for an axis's name, or "?". funlib ends the names of axes that are not in space with ^."""
    return _LETTERS.get(str(name).lower().rstrip("^"), "?")


def described(stored: Stored) -> Stored:
    """Fill in the axes and the geometry from the attributes, where they have them."""
    attributes = stored.attributes
    if "axistags" in attributes:
        tags = _parsed(attributes["axistags"])["axes"]
        if len(tags) == len(stored.array.shape):
            axes, units = "".join(axis_letter(tag["key"]) for tag in tags), _parsed(attributes.get("axis_units", {}))
            steps = [tag.get("resolution", 0) for tag in tags]
            geometry = axis_aligned(axes, steps, [units.get(axis) for axis in axes])
            interval = seconds(dict(zip(axes, steps, strict=True)).get("t"), units.get("t"))
            stored = replace(
                stored, axes=axes, geometry=geometry if geometry.has_unit else Geometry(), interval=interval
            )
    cremi = _cremi(attributes, stored.axes)
    if len(sizes := _numbers(attributes.get("element_size_um"))) in (2, 3):  # These are z,y,x, whatever the layout.
        fiji = axis_aligned("zyx"[-len(sizes) :], sizes, ["um"] * 3)
        origin = cremi.origin if cremi.has_unit else None
        return replace(stored, geometry=replace(fiji, origin=origin), geometry_is_by_name=True)
    return stored if cremi == Geometry() else replace(stored, geometry=cremi)


def _cremi(attributes: Mapping[str, Any], axes: str | None) -> Geometry:
    """Read `resolution` or `voxel_size`, and `offset`. They are in stored order, and in nm unless there are `units`."""
    starts = _numbers(attributes.get("offset"))
    steps = _numbers(attributes.get("resolution", attributes.get("voxel_size"))) or [1.0] * len(starts)
    letters = axes if axes and len(axes) == len(steps) else spatial_axes(axes)
    if len(steps) in (2, 3) and len(steps) != len(letters):
        letters = "zyx"[-len(steps) :]
    has_offset, is_default = len(starts) == len(steps), set(steps) == {1} and "units" not in attributes
    if len(steps) != len(letters) or (is_default and not has_offset):
        return Geometry()
    units = np.resize("" if is_default else attributes.get("units", "nm"), len(steps)).tolist()
    return axis_aligned(letters, steps, units, starts if has_offset else None)


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _numbers(value: Any) -> list[float]:
    numbers = np.ravel(value)
    return numbers.astype(float).tolist() if numbers.dtype.kind in "iuf" else []
