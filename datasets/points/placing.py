"""Places a table's points among an image's voxels.

Few tables say what their unit is, and some leave their axes open. So each possible reading is tried against the image.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from os import PathLike
from typing import Any

import numpy as np

from ...engine.base.progress import log
from ...engine.errors import InputError
from ..box import Box, sizes_text
from ..volume import Volume
from .tables import PointTable, read_table

_UNITS = {"µm": 1e3, "nm": 1.0, "mm": 1e6}  # What a calibrated table may be in, with the length in nm.
_INSIDE = 0.8  # A reading is possible if it puts this share of the points in the image.
_SAMPLED = 64  # The points at which the image is looked at.
_STANDS_OUT = 5.0  # Points lie on objects if the image there differs from their surroundings by this many errors.
_FILLS = 0.6  # Points fill an image if they span this share of its height or width.


@dataclass(frozen=True, eq=False)
class _Reading:
    """One thing that a table's numbers may mean."""

    meaning: str  # For messages.
    points: np.ndarray
    is_usual: bool  # It holds unless the image speaks against it.


def open_points(source: Any, image: Volume | None) -> np.ndarray:
    """Return the z,y,x voxels of the points in a file, or in an array with a row of z,y,x or y,x for each.

    The `image` is the one that was clicked on, or any volume with its voxels. Without one, only voxels can be read.
    """
    if isinstance(source, str | PathLike):
        table = read_table(source)
    else:
        rows = np.asarray(source, float)
        if not np.isfinite(rows).all():
            raise InputError("The array of points holds NaN or infinity. Remove those rows.")
        columns = dict(zip("zyx"[-rows.shape[1] :], rows.T, strict=True))
        table = PointTable("the points", columns, dict.fromkeys(columns, 0.0), range(1, len(rows) + 1))
    if not table.lines:
        return np.zeros((0, 3))
    if len(kinds := np.unique(table.columns.get("kind", ()))) > 1:
        log.warning(f"{table.name} has {len(kinds)} types of point, which count as one. To part them, use a file each.")
    readings = _distinct(_napari_readings(table, image) if "axis-0" in table.columns else _named_readings(table, image))
    if image is None:
        if len(readings) > 1 or not (readings and readings[0].is_usual):
            raise InputError(f"The numbers in {table.name} may not be voxels. Give the --image that they belong to.")
        return readings[0].points
    reading = _choose(table, readings, image)
    for row in np.flatnonzero(~_is_inside(reading.points, image))[:1]:
        raise _outside(table, reading, row, image)
    if len(readings) > 1:
        log.info(f"Reading {table.name} as {reading.meaning}.")
    return reading.points.clip(0, np.subtract(image.box.shape, 1))


def _napari_readings(table: PointTable, image: Volume | None) -> Iterator[_Reading]:
    """napari has a column for each axis of the array that it showed, which may include channels and time."""
    columns = [table.columns[role] for role in sorted(table.columns) if role.startswith("axis-")]
    stored = image.axes if image else "zyx"
    spatial, flat = "".join(axis for axis in stored if axis in "zyx"), len(columns) == 2
    orders = {"zyx", spatial, stored, "czyx", "zcyx", "tzyx", "tczyx", "tzcyx"}
    orders |= {"yx", "cyx", spatial.replace("z", "")} if flat or (image and image.shape[1] == 1) else set()
    for order in sorted((each for each in orders if len(each) == len(columns)), key=lambda each: (each != "zyx", each)):
        named = dict(zip(order, columns, strict=True))
        if np.ptp(named.get("t", 0)) or (np.max(named.get("c", 0)) >= (image.shape[0] if image else 1)):
            continue
        depths = [("", named["z"])] if "z" in named else _sections(table, image)
        for (unit, sides), (_, z) in product(_scales(image), depths):
            points = np.column_stack([z, named["y"], named["x"]]) / sides
            yield _Reading(f"{','.join(order)} in {unit}", points, unit == "voxels")


def _named_readings(table: PointTable, image: Volume | None) -> Iterator[_Reading]:
    """Columns that name their axes are in the unit that they name, or else in voxels or the image's unit."""
    columns = table.columns
    plane = np.column_stack([columns["y"], columns["x"]])
    # Clicks fall on whole or half pixels. Calibrated ones do too if the pixel's side is a multiple of a half.
    is_whole = {unit: _is_on_grid(plane / sides[1:]) for unit, sides in _scales(image)}
    is_plain = is_whole.pop("voxels") and not any(
        is_whole[unit] and sides[2] > 1 for unit, sides in _scales(image) if unit in is_whole
    )
    has_z = "z" in columns and not {"slice", "z-pos"} & columns.keys()
    for unit, usual in [("its header says", np.ones(3))] if "x" in table.units else _scales(image):
        sides = [_side(table, axis, image) or side for axis, side in zip("zyx", usual, strict=True)]
        if has_z:
            depths = [("", columns["z"] / sides[0])]
            if "z" not in table.units and not (columns["z"] % 1).any() and unit != "voxels":
                size = image and image.geometry.spacing[0]
                in_unit = [("", columns["z"] * table.units["x"] / size)] if size and table.units.get("x") else depths
                depths = [*[each for each in in_unit if _is_on_grid(each[1])], (", with z in sections", columns["z"])]
            elif "z" not in table.units and table.units.get("x"):
                depths = [("", columns["z"] / _side(table, "z", image, like="x"))]
        else:
            depths = _sections(table, image)
        for note, z in depths:
            points = np.column_stack([z, plane / sides[1:]])
            yield _Reading(f"{unit}{note}", points, "x" in table.units or (unit == "voxels" and is_plain))


def _scales(image: Volume | None) -> list[tuple[str, np.ndarray]]:
    """List the units that a table may be in, each with the z,y,x sides of a voxel in it."""
    scales = [("voxels", np.ones(3))]
    if image and all(image.geometry.spacing[1:]):
        for unit, length in (_UNITS if image.geometry.has_unit else {"the image's unit": 1.0}).items():
            scales.append((unit, np.array([side / length if side else 1 for side in image.geometry.spacing])))
    return scales


def _side(table: PointTable, axis: str, image: Volume | None, like: str = "") -> float:
    """Return a voxel's side in the unit that the header names for this axis or the one it is `like`, or else 0."""
    if (length := table.units.get(like or axis)) is None:
        return 0.0
    if not length:
        return 1.0
    if image and image.geometry.has_unit and (side := image.geometry.spacing["zyx".index(axis)]):
        return side / length
    if axis == "z" and not np.any(table.columns.get("z", 0)):
        return 1.0
    lacking = f"{image.name} has no voxel size. Give it with --voxel-size" if image else "needs an --image"
    raise InputError(f"{table.name} gives {axis} as a length, but {lacking}.")


def _sections(table: PointTable, image: Volume | None) -> list[tuple[str, np.ndarray]]:
    """List the z that ImageJ's columns may stand for. They count from 1."""
    columns, (channels, depth) = table.columns, image.shape[:2] if image else (1, 1)
    role: str | None = next((each for each in ("z-pos", "slice") if each in columns), None)
    role = role or ("frame" if "frame" in columns and depth > 1 else None)  # ImageJ takes many a stack for frames.
    for other, noun in ("frame", "time points"), ("file", "images"):
        if other != role and len(np.unique(columns.get(other, ()))) > 1:
            raise InputError(f"{table.name} has points of several {noun}. Save those of each in a file of their own.")
    if role is None:
        if depth > 1:
            assert image
            raise InputError(
                f"{table.name} does not say which of the {depth} sections of {image.name} each point is in. Add a "
                "column z or Slice. In Fiji, tick Stack position under Analyze > Set Measurements."
            )
        return [("", np.zeros(len(table.lines)))]
    for row in np.flatnonzero(columns[role] < 1)[:1]:
        raise InputError(
            f"Line {table.lines[row]} of {table.name} has the {role} {columns[role][row]:g}, but those count from 1. "
            "If yours count from 0, name the column z."
        )
    z = columns[role] - 1
    counts_channels = role == "slice" and channels > 1 and "channel" not in columns  # As Cell Counter's slice does.
    return [("", z), *[(", with a slice for each channel", z // channels)] * counts_channels]


def _is_on_grid(voxels: np.ndarray) -> bool:
    return bool(np.abs(2 * voxels - np.round(2 * voxels)).max() < 0.02)


def _distinct(readings: Iterator[_Reading]) -> list[_Reading]:
    """Leave out each reading that puts all points within a voxel of where an earlier one does."""
    kept: list[_Reading] = []
    for reading in readings:
        if not any(np.abs(reading.points - other.points).max() < 1 for other in kept):
            kept.append(reading)
    return kept


def _is_inside(points: np.ndarray, image: Volume) -> np.ndarray:
    """Tell which points lie in the image. In a section, ImageJ's fractions run up to the far edge of the last pixel."""
    return np.all((points >= -0.5) & (points < np.subtract(image.box.shape, (0.5, 0, 0))), axis=1)


def _choose(table: PointTable, readings: Sequence[_Reading], image: Volume) -> _Reading:
    """Return the reading that the image bears out, or refuse to guess."""
    if not readings:
        raise InputError(f"{table.name} has more axes than {image.name}. Keep one time point, as the columns z,y,x.")
    possible = [each for each in readings if _is_inside(each.points, image).mean() >= _INSIDE]
    spans = [(np.ptp(each.points, axis=0) / image.box.shape)[1:].max() for each in possible]
    if len(possible) == 1 and possible[0].is_usual:
        return possible[0]
    values = [_values_at(each.points, image) for each in possible]
    contrasts = [_contrast(each.points, own, image) for each, own in zip(possible, values, strict=True)]
    for verdicts in (
        [_has_recorded_values(table, own) for own in values],
        [contrast > max(_STANDS_OUT, max(contrasts) / 2) for contrast in contrasts],
        [each.is_usual for each in possible],
        [span > max(spans) / 2 and max(spans) > _FILLS for span in spans],
    ):
        if sum(verdicts) == 1:
            return possible[int(np.argmax(verdicts))]
    if readings[0] not in possible and max(spans, default=0) < _FILLS / 4:
        raise _outside(table, readings[0], int(_is_inside(readings[0].points, image).argmin()), image)
    meanings = [each.meaning for each in possible] + ["a unit of length"] * (len(possible) == 1)
    raise InputError(
        f"{table.name} may be in {' or in '.join(meanings)}, and {image.name} ({image.geometry}) does not settle it. "
        "Name the axes and their unit in the header, as z_px,y_px,x_px or X_um,Y_um,Slice."
    )


def _outside(table: PointTable, reading: _Reading, row: int, image: Volume) -> InputError:
    return InputError(
        f"Line {table.lines[row]} of {table.name} is at z,y,x {','.join(f'{each:g}' for each in reading.points[row])}, "
        f"outside {image.name}, which is {sizes_text(image.box.shape)}. Check the image, the order of the axes, the "
        "unit, and that z counts from 0."
    )


def sampled(rows: np.ndarray) -> np.ndarray:
    """Return a few of the rows, taken at even steps."""
    return rows[:: max(-(-len(rows) // _SAMPLED), 1)]


def _values_at(points: np.ndarray, image: Volume) -> np.ndarray:
    """Read the channels at a sample of the points, with a row for each."""
    voxels = np.floor(sampled(points) + 0.05).clip(0, np.subtract(image.box.shape, 1))
    return np.array([each.ravel() for each in image.read_each(Box.of((1, 1, 1), voxel) for voxel in voxels)], float)


def _has_recorded_values(table: PointTable, values: np.ndarray) -> bool:
    """Tell whether most pixels have the value that Fiji noted beside each click."""
    with suppress(KeyError, ValueError):
        noted = np.char.replace(sampled(table.columns["value"]), ",", ".").astype(float)
        return np.ptp(noted) > 0 and np.isclose(values, noted[:, None], rtol=0, atol=1e-3).any(axis=1).mean() > 0.6
    return False


def _contrast(points: np.ndarray, values: np.ndarray, image: Volume) -> float:
    """Return how far the `values` at the points differ from those at random places among them, in standard errors."""
    others = _values_at(np.random.default_rng(0).uniform(points.min(0), points.max(0), (_SAMPLED, 3)), image)
    error = np.concatenate([values, others]).std(0) * np.sqrt(1 / len(values) + 1 / len(others))
    return float(np.max(np.abs(values.mean(0) - others.mean(0)) / np.maximum(error, 1e-30)))
