"""Zarr 2 and 3, plain or as OME-Zarr."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

from .hdf5 import spacing_in
from .stored import Stored, choose_dataset, nanometres

_AXIS_TYPES = {"channel": "c", "time": "t"}


def read(path: Path, dataset: str | None) -> Stored:
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        named = node.get(dataset) if dataset else node
        if named is None or not (isinstance(named, zarr.Array) or _multiscale(named)):
            dataset = choose_dataset(path, dataset, _volumes(node))
        path = path / (dataset or "")
        node = zarr.open(path, mode="r")
    elif dataset:
        choose_dataset(path, dataset, {"": node.shape})
    if isinstance(node, zarr.Group):
        return _level(node, _multiscale(node)["datasets"][0], dataset)
    parent = path.resolve().parent
    if any((parent / marker).exists() for marker in ("zarr.json", ".zgroup")):
        group = zarr.open_group(parent, mode="r")
        for level in _multiscale(group).get("datasets", []):
            if level["path"] == path.resolve().name:
                return _level(group, level, dataset)
    return _plain(node, dataset)


def _multiscale(group: zarr.Group) -> dict[str, Any]:
    attributes: Any = group.attrs.get("ome", group.attrs)
    return attributes.get("multiscales", [{}])[0]


def _volumes(group: zarr.Group) -> dict[str, tuple[int, ...]]:
    """Every image below a group. A pyramid counts as one."""
    shapes = {}
    for _, member in sorted(group.members()):
        if isinstance(member, zarr.Array):
            shapes |= {member.path: member.shape} if member.ndim >= 2 else {}
        elif _multiscale(member):
            shapes[member.path] = _level(member, _multiscale(member)["datasets"][0], None).array.shape
        else:
            shapes |= _volumes(member)
    return shapes


def _plain(array: zarr.Array, dataset: str | None) -> Stored:
    attributes: dict[str, Any] = dict(array.attrs)
    names = attributes.get("_ARRAY_DIMENSIONS") or attributes.get("axis_names")
    names = names or getattr(array.metadata, "dimension_names", None)
    axes = "".join(map(_letter, names)) if names else None
    return Stored(array, axes if axes and "x" in axes else None, spacing_in(attributes), attributes, dataset)


def _letter(name: str | None) -> str:
    name = (name or "").lower().rstrip("^")
    return name if name in list("tczyx") else _AXIS_TYPES.get(name, "?")


def _level(group: zarr.Group, level: dict[str, Any], dataset: str | None) -> Stored:
    """One level of a pyramid. Before version 0.3 the axes were always tczyx, and before 0.4 bare names."""
    multiscale, array = _multiscale(group), zarr.open_array(group.store_path / level["path"], mode="r")
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    letters = "".join(_AXIS_TYPES.get(axis.get("type", "")) or _letter(axis["name"]) for axis in axes)
    steps = level.get("coordinateTransformations", []) + multiscale.get("coordinateTransformations", [])
    scale = np.prod([np.ones(len(axes)), *(step["scale"] for step in steps if "scale" in step)], axis=0)
    spacing = [nanometres(scale[i], axes[i].get("unit")) for i, letter in enumerate(letters) if letter in "zyx"]
    attributes = {name: value for name, value in group.attrs.items() if name not in ("ome", "multiscales")}
    return Stored(array, letters, spacing, attributes, dataset)
