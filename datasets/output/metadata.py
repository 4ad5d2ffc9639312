"""What results say about their axes and geometry, in the terms that other programs read."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..formats.geometry_record import recorded
from .layout import Layout

_AXIS_TYPES = {"c": 1, "z": 2, "y": 2, "x": 2, "t": 8}  # The flags of VIGRA, which ilastik reads.


def own_attributes(layout: Layout) -> dict[str, Any]:
    """Return the attributes that znn keeps in every format: the layout's, and its whole geometry."""
    return {**layout.attributes, **recorded(layout.geometry, layout.box.shape)}


def hdf5_attributes(layout: Layout) -> dict[str, Any]:
    """Return the attributes of an HDF5 dataset: znn's own, ilastik's axes, and Fiji's and CREMI's geometry."""
    steps = {"t": interval} if (interval := layout.time and layout.time.interval) else {}
    tags = [{"key": axis, "typeFlags": _AXIS_TYPES[axis], "resolution": steps.get(axis, 0)} for axis in layout.axes]
    attributes = {
        **own_attributes(layout),
        "axistags": json.dumps({"axes": [tag | {"description": ""} for tag in tags]}),
    }
    if interval:
        attributes["axis_units"] = json.dumps({"t": "seconds"})
    if size := layout.geometry.voxel_size:
        attributes |= {"element_size_um": np.divide(size, 1000), "resolution": size}
        if layout.geometry.origin:
            attributes["offset"] = layout.geometry.offset
    return attributes


def zarr_attributes(layout: Layout, name: str, factors: Sequence[np.ndarray], is_averaged: bool) -> dict[str, Any]:
    """Return the attributes of an OME-Zarr 0.4 group whose levels are coarser than the layout by `factors`.

    A level either `is_averaged` from the voxels that it covers, or takes the first of them.
    """
    geometry, rank = layout.geometry, len(layout.shape)
    units = [{"unit": "nanometer"} if side and geometry.has_unit else {} for side in geometry.spacing]
    axes = [{"name": axis, "type": "space"} | unit for axis, unit in zip("zyx", units, strict=True)]
    interval, levels = layout.time and layout.time.interval, []
    step, start = ([interval or 1.0], [0.0]) if layout.time else ([], [])
    for level, factor in enumerate(factors):
        shift = np.add(geometry.offset, (factor - 1) / 2 * geometry.sides * is_averaged)
        steps = [
            {"type": "scale", "scale": step + [1.0, *(factor * geometry.sides).tolist()][-rank:]},
            {"type": "translation", "translation": start + [0.0, *shift.tolist()][-rank:]},
        ]
        levels.append({"path": str(level), "coordinateTransformations": steps})
    axes = [{"name": "c", "type": "channel"}, *axes][-rank:]
    if layout.time:
        axes.insert(0, {"name": "t", "type": "time"} | ({"unit": "second"} if interval else {}))
    return {
        **own_attributes(layout),
        "multiscales": [{"version": "0.4", "name": name, "axes": axes, "datasets": levels}],
    }
