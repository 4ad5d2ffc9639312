"""Joining tables, and saving them as CSV files that Excel, R and pandas all read rightly."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...base.files import drafting
from .columns import Table

TOTAL = "total"  # In the column "file" of a summary, it stands for all files.
_ROWS = 1 << 12  # Rows that are formatted at a time.
_EXCELS_DIGITS = 15  # It rounds longer numbers, and so do R's doubles soon after.


def joined(tables: Sequence[Table]) -> Table:
    """Put tables one under another. A column that one of them lacks is NaN in its rows."""
    rows = [len(table["voxels"]) for table in tables]
    result = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = [table.get(name, np.full(count, np.nan)) for table, count in zip(tables, rows, strict=True)]
        result[name] = np.concatenate([part for part in parts if len(part)] or parts[:1])
    return result


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Make a table of rows that all have the same keys. None becomes NaN."""
    names = rows[0] if rows else ["voxels"]
    return {name: np.array([np.nan if row[name] is None else row[name] for row in rows]) for name in names}


def write_csv(path: Path, table: Mapping[str, np.ndarray]) -> None:
    """Replace `path` by a table in one step. Its only column of text is "file", and NaN is an empty cell."""
    table = _with_long_ids_as_text(table)
    files = {name: _file_cell(name) for name in dict.fromkeys(table.get("file", ()))}
    # Excel takes a file for UTF-8 only if it has a byte order mark, which some other readers stumble over.
    encoding = "utf-8" if all(map(str.isascii, files)) else "utf-8-sig"
    with drafting(path.resolve()) as draft, draft.open("w", encoding=encoding, errors="replace", newline="") as file:
        file.write(",".join(table) + "\n")
        for start in range(0, len(next(iter(table.values()))), _ROWS):
            part = {name: column[start : start + _ROWS] for name, column in table.items()}
            cells = [map(files.__getitem__, each) if name == "file" else _cells(each) for name, each in part.items()]
            file.writelines(",".join(row) + "\n" for row in zip(*cells, strict=True))


def _with_long_ids_as_text(table: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Add the column "id_text" if some id has more digits than a spreadsheet keeps."""
    if "id" not in table or not (table["id"] >= 10**_EXCELS_DIGITS).any():
        return table
    return {**table, "id_text": np.array([f"id{number}" for number in table["id"].tolist()], object)}


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype == bool:
        return np.where(column, "TRUE", "FALSE").tolist()
    if column.dtype.kind != "f":
        return list(map(str, column.tolist()))
    return ("%.10g," * len(column) % tuple(column.tolist())).replace("nan", "").split(",")[:-1]


def _file_cell(address: str) -> str:
    """Quote an address. One that could pass for a formula, number, date or missing value gets "./" before it."""
    is_plain = re.match(r"\w|[./]", address) and re.search(r"[./\\][^\W\d]", address) and address.upper() != "N/A"
    return '"{}"'.format((address if is_plain or address == TOTAL else os.path.join(".", address)).replace('"', '""'))
