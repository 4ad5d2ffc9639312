"""The whole geometry of a result, kept in one attribute because no format has room for all of it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..geometry import ROUNDING, Geometry, NiftiForms, vector
from .stored import Stored

ATTRIBUTE = "znn_geometry"


def recorded(geometry: Geometry, shape: Sequence[int]) -> dict[str, str]:
    """Return the attribute for a volume of this z,y,x shape."""
    return {ATTRIBUTE: json.dumps({"shape": list(shape), "geometry": asdict(geometry)})}


def whole_geometry(stored: Stored) -> Geometry:
    """Return the geometry in the attribute, or the format's own if there is none or the file has been edited."""
    header, attributes = stored.geometry, stored.attributes
    if ATTRIBUTE not in attributes:
        if "znn_job" in attributes and not (header.nifti or any(header.origin or ())):
            return replace(header, origin=None)  # znn 0.3 wrote an origin of 0 whatever its input had.
        is_cremi = bool({"resolution", "voxel_size", "offset"} & attributes.keys())
        return replace(header, from_corner=header.from_corner or is_cremi)
    lengths = dict(zip(stored.axes or "", stored.array.shape, strict=False))
    try:
        record = json.loads(attributes[ATTRIBUTE])
        geometry = _parsed(record["geometry"])
        is_current = record["shape"] == [lengths.get(axis, 1) for axis in "zyx"] and _agrees(geometry, header)
    except (TypeError, ValueError, KeyError, RecursionError):
        return header
    if is_current and geometry.nifti and header.nifti:  # The header has as much, but for the size that it replaced.
        return replace(header, stated=geometry.stated)
    return geometry if is_current else header


def _parsed(fields: dict[str, Any]) -> Geometry:
    z, y, x = (side and float(side) for side in fields["spacing"])
    origin, direction, forms, stated = (fields[key] for key in ("origin", "direction", "nifti", "stated"))
    if direction:
        first, second, third = map(vector, direction)
        direction = first, second, third
    if forms:
        qform = forms["qform"] and _parsed(forms["qform"])
        forms = NiftiForms(int(forms["sform_code"]), int(forms["qform_code"]), qform, str(forms["unit"]))
    has_unit, from_corner = bool(fields["has_unit"]), bool(fields["from_corner"])
    geometry = Geometry(
        (z, y, x), origin and vector(origin), direction, has_unit, forms, from_corner, stated and _parsed(stated)
    )
    if not np.isfinite(geometry.affine).all() or min(geometry.sides) < 0 or not np.linalg.det(geometry.affine):
        raise ValueError("The geometry has no volume.")
    return geometry


def _agrees(geometry: Geometry, header: Geometry) -> bool:
    """Tell whether all that the header says is what was written for this geometry."""
    is_bare = header.nifti and header.nifti.unit == "unknown" and not geometry.has_unit
    if header.has_unit and not is_bare:
        for own, read in zip(geometry.spacing, header.spacing, strict=True):
            is_filled_in = own is None and any(geometry.spacing)  # Formats give an axis of unknown size one unit.
            if read and not is_filled_in and not (own and geometry.has_unit and np.isclose(own, read, ROUNDING, 0)):
                return False
    if header.direction and not np.allclose(header.direction, geometry.direction or np.eye(3), atol=ROUNDING):
        return False
    written, found = (np.divide(each.offset, each.sides) for each in (geometry, header))
    return header.origin is None or np.allclose(written, found, rtol=ROUNDING, atol=0.01)
