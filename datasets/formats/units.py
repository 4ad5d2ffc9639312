"""Units of length and time, and a geometry from the numbers that a file gives for each axis."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..geometry import Geometry, vector

_NANOMETRES = {
    name: size
    for size, names in {
        1e-3: "pm picometer picometre",
        0.1: "å a angstrom ångström",
        1.0: "nm nanometer nanometre",
        1e3: "um µm μm µ μ micron micrometer micrometre",
        1e6: "mm millimeter millimetre",
        1e7: "cm centimeter centimetre",
        1e9: "m meter metre",
    }.items()
    for name in names.split()
}
_SECONDS = {
    name: size
    for size, names in {
        1e-9: "ns nanosecond",
        1e-6: "us µs μs usec microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second",
        60.0: "min minute",
        3600.0: "h hr hour",
        86400.0: "d day",
    }.items()
    for name in names.split()
}


def _unit_name(unit: object) -> str:
    """Return a unit in lower case. ImageJ writes letters beyond ASCII as Java escapes, such as `\\u00B5m`."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), str(unit).strip()).lower()


def _factor(unit: object) -> float | None:
    """Return the nanometres in a unit."""
    name = _unit_name(unit)
    return None if name in _SECONDS else _NANOMETRES.get(name.removesuffix("s"))


def seconds(interval: Any, unit: object) -> float | None:
    """Return an interval in seconds, or None if it is no number above 0 or in no known unit."""
    name = _unit_name(unit)
    with suppress(TypeError, ValueError, KeyError):
        if 0 < (found := float(interval) * _SECONDS[name if name in _SECONDS else name.removesuffix("s")]) < np.inf:
            return float(f"{found:.7g}")
    return None


def nanometres(size: float | None, unit: object) -> float | None:
    """Return a size in nm, or None if it is missing, 0 or in no known unit (pixels and inches among them)."""
    factor = _factor(unit)
    return float(f"{size * factor:.7g}") if size and factor and 0 < size < np.inf else None


def position(value: float, unit: object) -> float | None:
    """Return a coordinate in nm, or None if its unit is unknown. Unlike a size, it may be 0 or negative."""
    factor = _factor(unit)
    return value * factor if factor and np.isfinite(value) else None


def axis_aligned(
    axes: str, steps: Sequence[float], units: Sequence[object], starts: Sequence[float] | None = None
) -> Geometry:
    """Build a geometry from the step between voxels, its unit and the first voxel's place, along each of `axes`.

    Letters other than z, y and x are passed over. An axis with a negative step runs backwards. If no unit is known,
    the geometry keeps the bare numbers.
    """
    spatial = {axis: place for place, axis in enumerate(axes) if axis in "zyx"}
    has_unit = any(_factor(units[place]) for place in spatial.values())
    spacing: dict[str, float | None] = dict.fromkeys("zyx")
    origin, signs = dict.fromkeys("zyx", 0.0), dict.fromkeys("zyx", 1)
    for axis, place in spatial.items():
        unit = units[place] if has_unit else "nm"
        spacing[axis], signs[axis] = nanometres(abs(steps[place]), unit), -1 if steps[place] < 0 else 1
        origin[axis] = 0.0 if starts is None else position(starts[place], unit) or 0.0
    if not any(spacing.values()):
        return Geometry()
    z, y, x = map(vector, np.diag(list(signs.values())))
    return Geometry(
        (spacing["z"], spacing["y"], spacing["x"]),
        None if starts is None else vector(origin.values()),
        (z, y, x) if -1 in signs.values() else None,
        has_unit,
    )


def from_coordinates(coordinates: Mapping[str, tuple[Any, object]]) -> Geometry:
    """Build a geometry from each axis's array of coordinates and its unit, as netCDF and xarray keep them."""
    axes, steps, units, starts = "", [], [], []
    for axis, (places, unit) in coordinates.items():
        if places.ndim == 1 and len(places) > 1 and places.dtype.kind in "iuf":
            axes += axis
            starts.append(float(places[0]))
            steps.append((float(places[-1]) - starts[-1]) / (len(places) - 1))
            units.append(unit)
    geometry = axis_aligned(axes, steps, units, starts)
    return geometry if geometry.has_unit else Geometry()
