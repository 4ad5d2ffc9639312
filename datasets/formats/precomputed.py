"""Neuroglancer's precomputed volumes, sharded or not, in any encoding. Each scale is a dataset, named by its key."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.errors import InputError
from ..geometry import Geometry
from ..stores.access import DeniedError, Files
from ..stores.headers import open_chunks, read_header
from ..stores.url import Location, Url
from .stored import Stored, choose_dataset
from .units import axis_aligned

DRIVER = "neuroglancer_precomputed"
OWN = "znn"  # The key in `info` for a result's attributes.
REMAINDER = "znn_offset"  # The key in a scale for the x,y,z part of a voxel that its `voxel_offset` has no room for.


def read(path: Location, dataset: str | None) -> Stored:
    """Open the scale with the given key, or else the finest."""
    info = read_header(path / "info")
    if not (scales := info.get("scales")):
        raise InputError(f"{path} has no `info` file that lists scales, so it is no precomputed volume.")
    keys = [scale["key"] for scale in scales]
    finest = min(scales, key=lambda scale: np.prod(scale["resolution"], dtype=float))
    if dataset is not None and dataset not in keys:
        choose_dataset(path, dataset, volumes(path))
    scale = scales[number := keys.index(dataset or finest["key"])]
    _check_chunks(path / scale["key"], scale)
    array = open_chunks(path, {"driver": DRIVER, "scale_index": number}, is_reversed=True)
    geometry = _geometry(scale, has_unit=set(finest["resolution"]) != {1})
    files = [path / "info", *([] if isinstance(path, Url) else [path / scale["key"]])]
    return Stored(array, "czyx", geometry, info.get(OWN, {}), dataset, files)


def volumes(path: Location) -> dict[str, tuple[int, ...]]:
    """List the scales by their keys, with their c,z,y,x shapes."""
    info = read_header(path / "info")
    return {scale["key"]: (info["num_channels"], *scale["size"][::-1]) for scale in info.get("scales", [])}


def _geometry(scale: dict[str, Any], has_unit: bool) -> Geometry:
    """Return a scale's geometry. The format demands a resolution, so one of 1,1,1 stands for none."""
    steps = scale["resolution"]
    corner = np.add(scale.get("voxel_offset", [0] * 3), scale.get(REMAINDER, 0)) * steps
    return replace(axis_aligned("xyz", steps, ["nm" if has_unit else None] * 3, corner.tolist()), from_corner=True)


def _check_chunks(folder: Location, scale: dict[str, Any]) -> None:
    """Refuse a scale whose chunks would all be taken for missing, and so read as 0."""
    if isinstance(folder, Url):
        axes = zip(scale.get("voxel_offset", [0] * 3), scale["chunk_sizes"][0], scale["size"], strict=True)
        first = "_".join(f"{start}-{start + min(side, length)}" for start, side, length in axes)
        try:
            is_packed = Files(folder).read(f"{first}.gz") is not None
        except DeniedError:  # Such a server refuses missing chunks too, so none is taken for blank.
            return
    elif not folder.is_dir():
        raise InputError(f"{folder} does not exist, though `info` lists that scale. Name another, as in FOLDER:/KEY.")
    else:
        is_packed = any(file.suffix in (".gz", ".br", ".zstd", ".xz", ".bz2") for file in folder.iterdir())
    if is_packed:
        raise InputError(
            f"The chunks in {folder} are packed as files of their own, as CloudVolume does on a disk. Neuroglancer's "
            "format has no such files. Unpack them, as with gunzip -r."
        )
