"""MRC and CCP4 maps, after the MRC2014 standard and IMOD's `mrc_format.txt`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np
from mrcfile.gzipmrcfile import GzipMrcFile
from mrcfile.utils import data_dtype_from_header, data_shape_from_header

from ..geometry import Geometry, Vector, vector
from .mapped import Mapped
from .stored import Stored, unpack_attributes
from .units import axis_aligned
from .values import Converted, scaled

_IMOD_STAMP, _IMOD_STAMP_AT = 1146047817, 152  # IMOD's flags follow its stamp.
_SIGNED_BYTES, _STANDARD_ORIGIN = 1, 4  # Two of those flags.
_MRC2014 = range(20140, 21000)  # Values of `nversion`.
_BYTES, _COLOURS = 0, 16  # Values of `mode`.


def read(path: Path, dataset: None) -> Stored:
    """Open a map, with its axes in the order that the header gives."""
    with mrcfile.open(path, header_only=True, permissive=True) as file:
        header, gzipped = file.header, isinstance(file, GzipMrcFile)
        attributes = unpack_attributes([b"" if file.extended_header is None else file.extended_header.tobytes()])
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_STAMP_AT).tolist()
    imod_flags = flags if stamp == _IMOD_STAMP else None
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    spatial = "".join(" xyz"[axis] for axis in order) if sorted(order) == [1, 2, 3] else "zyx"
    shape = data_shape_from_header(header)
    axes = f"t{spatial}"[-len(shape) :]
    if header.mode == _COLOURS:
        shape, axes = (*shape, 3), f"{axes}c"
    is_unsigned = header.mode == _COLOURS or (header.mode == _BYTES and not _has_signed_bytes(header, imod_flags))
    dtype = "u1" if is_unsigned else data_dtype_from_header(header)
    array: Any = Mapped(path, header.nbytes + int(header.nsymbt), shape, dtype, gzipped=gzipped)
    if array.dtype == "i1" and imod_flags is not None:  # IMOD's bytes are 0 to 255. It takes off 128 to store them.
        array = scaled(array, 1, 128)
    # A program that changes a result's voxels may keep its extended header, which then no longer describes them.
    if attributes.pop("summary", None) != [int(header.mode), float(header.dmax), float(header.dmean)]:
        return Stored(array, axes, _geometry(header, spatial, imod_flags))
    array = Converted(array, attributes.pop("dtype"))
    return Stored(array, axes.replace("t", "c"), _geometry(header, spatial, imod_flags), attributes)


def _has_signed_bytes(header: Any, imod_flags: int | None) -> bool:
    """Tell whether the bytes are signed.

    The standard says so, but most older programs wrote unsigned ones in the same mode.
    """
    if imod_flags is not None:
        return bool(imod_flags & _SIGNED_BYTES)
    if header.dmax > 127:
        return bool(-header.dmin > header.dmax - 128)
    return int(header.nversion) in _MRC2014 or bool(header.dmin < 0)


def _geometry(header: Any, spatial: str, imod_flags: int | None) -> Geometry:
    """Read the geometry.

    The origin is the header's if it has one, and else that of the first section, row and column.
    """
    steps = [abs(float(header.cella[axis])) / max(int(header[f"m{axis}"]), 1) for axis in "zyx"]
    unit = None if steps == [1, 1, 1] else "angstrom"  # Most programs leave 1 Å if they know no size.
    origin = np.array([float(header.origin[axis]) for axis in "zyx"]) * (bytes(header.map)[:3] == b"MAP")
    if imod_flags is not None and not imod_flags & _STANDARD_ORIGIN and int(header.nversion) not in _MRC2014:
        origin = -origin
    geometry = axis_aligned("zyx", steps, [unit] * 3, origin.tolist() if origin.any() else None)
    geometry = replace(geometry, direction=_cell_edges(header))
    if not origin.any():
        starts = dict(zip(spatial, (header.nzstart, header.nystart, header.nxstart), strict=True))
        geometry = geometry.shifted(starts[axis] for axis in "zyx")
    return geometry if unit or geometry.origin else Geometry()


def _cell_edges(header: Any) -> tuple[Vector, Vector, Vector] | None:
    """Return the directions of z, y and x in a crystal's skewed cell. x stays, and y stays in the x,y plane."""
    angles = np.array(header.cellb.tolist())
    if not ((angles > 0) & (angles < 180)).all() or np.allclose(angles, 90):
        return None
    alpha, beta, gamma = np.cos(np.radians(angles)).round(9)
    products = np.array([[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]])  # Of each pair of x, y and z.
    if np.linalg.det(products) <= 0:
        return None
    z, y, x = map(vector, np.linalg.cholesky(products)[::-1, ::-1])
    return z, y, x
