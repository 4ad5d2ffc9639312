"""NRRD, with its header attached or in a .nhdr file, after Teem's definition of the format."""

import bz2
import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from ...engine.errors import InputError
from ..geometry import Geometry
from .mapped import Mapped
from .slicer_segments import segmentation, segments_of
from .stored import Stored, unpack_attributes
from .units import axis_aligned, nanometres

ATTRIBUTES_KEY = "znn"
_MOST_HEADER = 64 << 20  # Bytes.
_UNPACKERS: dict[str, Any] = {"gzip": gzip.open, "gz": gzip.open, "bzip2": bz2.open, "bz2": bz2.open}
_SPATIAL_KINDS = ("domain", "space", "none", "???")
# The signs that turn x, y and z of each anatomical world into right, anterior and superior.
_WORLDS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), (-1, -1, 1)),
}


class _Packed(Mapped):
    """Voxels in a compressed stream that begins at the byte `start` of a file."""

    start = 0
    unpacker: Any = None

    @contextmanager
    def open_packed(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            with self.unpacker(file) as packed:
                yield packed


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the segments of a segmentation of Slicer's by their names, with their z,y,x shape."""
    header, _ = _header(path)
    return {segment.name: tuple(header["sizes"][:-4:-1].tolist()) for segment in segments_of(header)}


def read(path: Path, dataset: str | None) -> Stored:
    """Open an image, or a segmentation of Slicer's, of which `dataset` may name one segment."""
    header, end = _header(path)
    name = header.get("data file", header.get("datafile"))
    if name and (name.startswith("LIST") or ("%" in name and not (path.parent / name).exists())):
        raise InputError(f"{path} keeps its voxels in many files. Join them with: unu save -f nrrd -i {path} -o OUT")
    source = path.parent / name if name else path
    if not source.exists():
        raise InputError(f"{path} is a header whose voxels are in {source}, which does not exist. Copy both files.")
    attributes = unpack_attributes([header.get(ATTRIBUTES_KEY, "").encode()])
    axes, array = _axes(header), _voxels(header, source.absolute(), 0 if name else end)
    files = [path, source] if name else [path]
    stored = Stored(array, axes, _geometry(header, axes, bool(attributes)), attributes, dataset, files)
    if "Segment0_ID" in header:
        return segmentation(path, stored, header)
    if dataset:
        raise InputError(f"{path} holds no named segments. Leave out ':/{dataset}'.")
    return replace(stored, has_alpha="RGBA-color" in header.get("kinds", ()))


def _header(path: Path) -> tuple[Any, int]:
    """Return the header's fields, and the number of its bytes."""
    with path.open("rb") as file:
        lines = list(takewhile(bytes.strip, iter(lambda: file.readline(max(_MOST_HEADER - file.tell(), 0)), b"")))
        end = file.tell()
    if not lines:
        raise EOFError("it has no header")
    # Given bytes, pynrrd drops all that is not ASCII, which makes metres of µm.
    return nrrd.read_header([line.decode("utf-8-sig", "replace") for line in lines]), end


def _voxels(header: Any, source: Path, start: int) -> Any:
    """Return the voxels, whose lines and bytes to skip begin at the byte `start` of `source`."""
    shape, encoding = header["sizes"][::-1].tolist(), header["encoding"].lower()
    one = {"type": header["type"], "endian": header.get("endian", "little"), "dimension": 1, "encoding": "raw"}
    dtype = nrrd.read_data({**one, "sizes": np.array([1])}, BytesIO(bytes(8))).dtype  # pynrrd knows the types' names.
    skip = header.get("byte skip", header.get("byteskip", 0))
    with source.open("rb") as file:
        file.seek(start)
        for _ in zip(range(header.get("line skip", header.get("lineskip", 0))), file, strict=False):
            pass
        start = file.tell()
        if encoding in ("ascii", "text", "txt"):
            return np.array(file.read()[skip:].replace(b",", b" ").split(), dtype).reshape(shape)
    if encoding == "raw":  # A skip of -1 puts the voxels at the end of the file.
        at_end = max(source.stat().st_size - prod(shape) * dtype.itemsize, start)
        return Mapped(source, at_end if skip == -1 else start + skip, shape, dtype)
    if encoding not in _UNPACKERS:
        raise InputError(f"{source} has the NRRD encoding {encoding}. Save it again as raw or gzip.")
    packed = _Packed(source, max(skip, 0), shape, dtype, gzipped=True)
    packed.start, packed.unpacker = start, _UNPACKERS[encoding]
    return packed


def _vectors(header: Any) -> list[np.ndarray | None]:
    """Return the step in space along each axis, the slowest first, or None for an axis that has none."""
    rows = header.get("space directions", [None] * header["dimension"])
    return [None if row is None or np.isnan(row).any() else np.asarray(row) for row in rows][::-1]


def _axes(header: Any) -> str | None:
    """Name the axes, the slowest first. A list, vector or colour is the channels, unless it is labelled as time."""
    count, vectors = header["dimension"], _vectors(header)
    kinds, labels = (header.get(key, ["none"] * count)[::-1] for key in ("kinds", "labels"))
    has_vectors = any(vector is not None for vector in vectors)
    spatial, letters = iter("xyzt"), []
    for kind, label, vector in reversed(list(zip(kinds, labels, vectors, strict=True))):
        if kind == "time" or label.lower() in ("t", "time"):
            letters.append("t")
        elif kind not in _SPATIAL_KINDS or (has_vectors and vector is None):
            letters.append("c")
        else:
            letters.append(next(spatial, "?"))
    return "".join(letters[::-1]) if has_vectors or "kinds" in header or count <= 3 else None


def _geometry(header: Any, axes: str | None, is_own: bool) -> Geometry:
    """Read the geometry. In an anatomical world lengths are in mm, unless znn has left their unit out as unknown."""
    vectors = {axis: row for axis, row in zip(axes or "", _vectors(header), strict=False) if row is not None}
    if not vectors.keys() >= {"y", "x"}:
        steps = np.nan_to_num(header.get("spacings", np.zeros(header["dimension"]))).tolist()[::-1]
        geometry = axis_aligned(
            axes or "zyx".rjust(len(steps), "?"), steps, header.get("units", [""] * len(steps))[::-1]
        )
        return geometry if geometry.has_unit or set(geometry.sides) != {1} else Geometry()
    signs = _WORLDS.get(header.get("space", "").lower().removesuffix("-time"))
    units = header.get("space units") or ["mm" if signs and not is_own else ""]
    factors = [nanometres(1, unit) for unit in (*units, units[-1], units[-1])[:3]]

    def in_world(values: Any) -> np.ndarray:
        """Turn the header's x,y,z or x,y into z,y,x in nm."""
        return (np.append(values, 0)[:3] * (signs or 1) * [factor or 1 for factor in factors])[::-1]

    y, x = in_world(vectors["y"]), in_world(vectors["x"])
    normal = np.cross(y, x)  # In the order z,y,x, this is x × y.
    z = in_world(vectors["z"]) if "z" in vectors else normal / np.linalg.norm(normal)
    affine = np.eye(4)
    affine[:3] = np.transpose([z, y, x, in_world(np.nan_to_num(header.get("space origin", np.zeros(3))))])
    if not np.linalg.det(affine):
        return Geometry()
    geometry = Geometry.from_affine(affine, [float(f"{np.linalg.norm(step):.7g}") for step in (z, y, x)])
    return replace(
        geometry,
        spacing=geometry.spacing if "z" in vectors else (None, *geometry.spacing[1:]),
        origin=geometry.origin if "space origin" in header else None,
        has_unit=all(factors),
    )
