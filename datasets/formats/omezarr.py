"""Zarr 2 and 3, plain or as OME-Zarr."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import zarr

from ..stores.headers import ask, files_of, find_volumes, has_header, name_in, open_chunks, read_header
from ..stores.url import Location, Url
from . import ngff
from .conventions import axis_letter, described
from .stored import Stored, choose_dataset


def read(path: Location, dataset: str | None) -> Stored:
    """Open the named array or pyramid, or else the only one. A pyramid gives its finest level."""
    folder = path / (dataset or "")
    if not (_array_header(folder) or _levels(folder)):
        dataset = choose_dataset(path, dataset, volumes(path))
        folder = path / dataset
    if not _array_header(folder):
        return _level(folder, _levels(folder)[0], dataset)
    folder = folder.resolve()
    ask(folder.parents[:2])
    for group in folder.parents[:2]:  # Some tools put each level in a group of its own.
        if (name := name_in(group, folder)) in _levels(group):
            return _level(group, name, dataset)
    if _multiscale(folder.parent):
        return _level(folder.parent, folder.name, dataset)
    return _plain(folder, dataset)


def _array_header(folder: Location) -> dict[str, Any]:
    """Return an array's header, or nothing for a group. It is bare JSON, as zarr refuses webKnossos's groups."""
    header = read_header(folder / "zarr.json")
    return header if header.get("node_type") == "array" else read_header(folder / ".zarray")


def group_attributes(folder: Location) -> dict[str, Any]:
    """Return the attributes of a Zarr 2 or Zarr 3 group."""
    return read_header(folder / ".zattrs") or read_header(folder / "zarr.json").get("attributes", {})


def _multiscale(folder: Location) -> dict[str, Any]:
    attributes = group_attributes(folder)
    return (attributes.get("ome", attributes).get("multiscales") or [{}])[0]


def _levels(folder: Location) -> list[str]:
    """Return the levels of a pyramid, finest first.

    Empty if this is no pyramid, or if its finest level is not there.
    """
    names = [level["path"] for level in _multiscale(folder).get("datasets", [])]
    return names if names and _array_header(folder / names[0]) else []


def volumes(root: Location) -> dict[str, tuple[int, ...]]:
    """List every image in a folder and below it, with its shape. A pyramid counts as one."""
    return find_volumes(root, _shape)


def _shape(folder: Location) -> tuple[int, ...] | None:
    header = _array_header(folder) or _array_header(folder / "".join(_levels(folder)[:1]))
    return tuple(header["shape"]) if header else None


def _plain(folder: Location, dataset: str | None) -> Stored:
    if isinstance(folder, Url):
        header = _array_header(folder)
        array = open_chunks(folder, {"driver": "zarr3" if header["zarr_format"] == 3 else "zarr"})
        stored = _described(array, group_attributes(folder), header.get("dimension_names"))
    else:
        stored = describe(zarr.open_array(folder, mode="r"))
    return replace(stored, dataset=dataset, files=files_of(folder, []))


def describe(array: zarr.Array) -> Stored:
    """Return an open array with its attributes, and the axes and geometry that they give."""
    return _described(array, dict(array.attrs), getattr(array.metadata, "dimension_names", None))


def _described(array: Any, attributes: dict[str, Any], dimension_names: Sequence[str] | None) -> Stored:
    names = attributes.get("_ARRAY_DIMENSIONS") or attributes.get("axis_names") or dimension_names
    axes = "".join(map(axis_letter, names or ()))
    is_named = "x" in axes and len(axes) == len(array.shape)
    return described(Stored(array, axes if is_named else None, attributes=attributes))


def _level(group: Location, name: str, dataset: str | None) -> Stored:
    """Open one level of a pyramid. Where the group's header does not fit the array, the array's own is used."""
    stored = _plain(group / name, dataset)
    axes, geometry, interval = ngff.read_level(_multiscale(group), name)
    if len(axes) == len(stored.array.shape):
        keeps_own = not geometry.voxel_size and stored.geometry.voxel_size and stored.axes in (axes, None)
        stored = replace(stored, axes=axes, geometry=stored.geometry if keeps_own else geometry, interval=interval)
    attributes = {key: value for key, value in group_attributes(group).items() if key not in ("ome", "multiscales")}
    headers = filter(has_header, [group / ".zattrs", group / "zarr.json"])
    return replace(stored, attributes=attributes, files=[*stored.files, *headers])
