"""Reads the files in which Fiji, napari and spreadsheets save points, without yet asking what their numbers mean."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from json import detect_encoding
from math import isfinite
from os import PathLike
from pathlib import Path
from xml.parsers import expat

import numpy as np

from ...engine.errors import InputError
from ..formats.units import nanometres
from ..stores.url import refuse_url

SUFFIXES = (".csv", ".tsv", ".txt", ".xls", ".xlsx", ".xml")
"""ImageJ 1 names its text tables .xls. A true workbook is recognised only to say how to save it."""
MAX_BYTES = 256 << 20
_TITLE_LINES = 30  # The header is sought among so many.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_VOXELS = ("px", "pixel", "pixels", "voxel", "voxels")
_AXIS = re.compile(r"(?:centroid|position|pos)?[ _.-]*([xyz])(?:[ _.([]+(\w+)[)\].]?)?")
_ROLES = {
    "slice": "slice", "z-pos": "z-pos", "frame": "frame", "t-pos": "frame", "t": "frame", "ch": "channel",
    "mean": "value", "value": "value", "type": "kind", "counter": "kind", "file": "file",
}  # fmt: skip
_MARKER = {"MarkerX": "x", "MarkerY": "y", "MarkerZ": "slice"}
_COMMENT = re.compile(r"#(?![A-Z\d#])")  # But not a spreadsheet's #N/A, or the number of a row.
_SUMMARY = {"Mean", "SD", "Min", "Max"}  # The rows that Fiji's Summarize adds.


@dataclass(frozen=True)
class PointTable:
    """The columns of a file of points, by their role: "x", "y", "z", "slice", "axis-0" and so on."""

    name: str
    columns: dict[str, np.ndarray]
    units: dict[str, float]  # For the columns that name a unit: its length in nm, or 0 for voxels.
    lines: Sequence[int]  # Where each point stands in the file, counted from 1.


def is_point_table(source: object) -> bool:
    """Tell whether a source is named as a file of points is."""
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() in SUFFIXES


def are_points(source: object) -> bool:
    """Tell whether a source is such a file, or an array with a row of z,y,x or y,x for each point."""
    return is_point_table(source) or (isinstance(source, np.ndarray) and source.shape[1:] in ((2,), (3,)))


def read_table(source: str | PathLike) -> PointTable:
    """Read a table with a header, or the XML of Fiji's Cell Counter."""
    refuse_url(source)
    name = str(source)
    try:
        with Path(source).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_BYTES >> 20} MB for a table of points.")
        if content.startswith(_WORKBOOKS):
            raise InputError(f"{name} is a workbook. Save it as CSV.")
        text = content.decode(detect_encoding(content), "replace")
        return _read_markers(name, text) if text.lstrip().startswith("<") else _read_rows(name, text)
    except (OSError, csv.Error, expat.ExpatError) as error:
        raise InputError(f"Cannot read the points in {name}: {getattr(error, 'strerror', error)}.") from None


def _read_rows(name: str, text: str) -> PointTable:
    for delimiter in ",;\t| ":
        rows = _rows(text, delimiter)
        for _, header in islice(rows, _TITLE_LINES):
            roles = {role for role, _ in map(_role, header)}
            if roles >= {"x", "y"} or roles >= {"axis-0", "axis-1"}:
                return _table(name, header, [row for row in rows if row[1] != header], delimiter)
    raise InputError(
        f"{name} has no header that names the axes, so their order is unknown. Put one such as z,y,x or X,Y,Slice "
        "above the points. z counts from 0, and Slice from 1."
    )


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty."""
    reader = csv.reader(StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row]))


def _role(heading: str) -> tuple[str | None, float | None]:
    """Return what a column holds, if that matters here, and the unit that its heading names, as `PointTable` has it."""
    heading = heading.lower().lstrip("# ").replace("\ufffd", "u")  # The µ of a file that is not in Unicode.
    if match := re.fullmatch(r"axis[ _.-](\d)", heading):
        return f"axis-{match[1]}", None
    if not (match := _AXIS.fullmatch(heading)):
        return _ROLES.get(heading), None
    if not match[2] or match[2] in _VOXELS:
        return match[1], 0.0 if match[2] else None
    return (match[1], unit) if (unit := nanometres(1, match[2])) else (_ROLES.get(heading), None)


def _table(name: str, header: list[str], rows: list[tuple[int, list[str]]], delimiter: str) -> PointTable:
    rows = [(line, row) for line, row in rows if not (_SUMMARY & set(row[:2]) or _COMMENT.match(row[0]))]
    for line, row in rows:
        if any(row[len(header) :]):
            raise InputError(f"Line {line} of {name} has more cells than the header. Write decimals with a point.")
    columns: dict[str, np.ndarray] = {}
    units: dict[str, float] = {}
    # Where an axis has several columns, one in voxels wins, and then one that names no unit.
    ranked = sorted(enumerate(map(_role, header)), key=lambda each: (each[1][1] != 0, each[1][1] is not None))
    for index, (role, unit) in ranked:
        if role is None or (role in columns and (unit != units.get(role) or role not in "zyx")):
            continue
        if role in columns:
            raise InputError(f"{name} has two columns for {role}. Remove one.")
        cells = [(line, row[index] if index < len(row) else "") for line, row in rows]
        if role in ("kind", "file", "value"):
            columns[role] = np.array([cell for _, cell in cells])
        else:
            columns[role] = _numbers(name, header[index], cells, delimiter)
        units |= {} if unit is None else {role: unit}
    return PointTable(name, columns, units, [line for line, _ in rows])


def _numbers(name: str, heading: str, cells: Sequence[tuple[int, str]], delimiter: str = ",") -> np.ndarray:
    """Read a column, with decimal points or commas. A comma that may as well part the thousands is refused."""
    may_be_thousands = delimiter == "," or any("." in cell for _, cell in cells)
    may_be_thousands &= all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) for _, cell in cells if "," in cell)
    numbers = np.empty(len(cells))
    for row, (line, cell) in enumerate(cells):
        try:
            numbers[row] = float(cell.replace(",", ".").replace("−", "-"))
            if not isfinite(numbers[row]) or (may_be_thousands and "," in cell):
                raise ValueError
        except ValueError:
            raise InputError(
                f"Line {line} of {name} has '{cell[:40]}' for {heading}. Write a plain number, such as 1234.5."
            ) from None
    return numbers


def _read_markers(name: str, text: str) -> PointTable:
    """Read Cell Counter's markers. Their x and y are pixels, whatever the calibration."""
    cells: dict[str, list[tuple[int, str]]] = {role: [] for role in _MARKER.values()}
    parser, pieces, kinds, kind = expat.ParserCreate(), list[str](), list[str](), [""]

    def end(tag: str) -> None:
        if tag in _MARKER:
            cells[_MARKER[tag]].append((parser.CurrentLineNumber, "".join(pieces)))
        elif tag == "Type":
            kind[0] = "".join(pieces)
        elif tag == "Marker":
            kinds.append(kind[0])

    parser.StartElementHandler, parser.EndElementHandler = lambda *_: pieces.clear(), end
    parser.CharacterDataHandler = pieces.append
    parser.Parse(text.lstrip(), True)
    if "<CellCounter_Marker_File" not in text or any(len(column) != len(kinds) for column in cells.values()):
        raise InputError(f"{name} is not as Cell Counter's Save Markers writes it. Save the points as CSV.")
    columns = {role: _numbers(name, tag, cells[role]) for tag, role in _MARKER.items()}
    return PointTable(name, columns | {"kind": np.array(kinds)}, {"x": 0, "y": 0}, [line for line, _ in cells["x"]])
