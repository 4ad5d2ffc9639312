"""The measurements of many volumes as one table, and its summary: a row for each volume or class, and a total."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .columns import Table
from .tables import TOTAL, joined

PlacedTable = tuple[Mapping[str, Any], Table]  # One volume's table, after the cells that tell its file and frame.
_SIZES = ("volume_um3", "area_um2", "voxels")  # In the order of preference.


def with_places(tables: Sequence[PlacedTable]) -> Table:
    """Join the tables of many volumes, with the cells that tell them apart as the first columns."""
    placed = [
        {name: np.full(len(table["voxels"]), cell, object if name == "file" else None) for name, cell in place.items()}
        | table
        for place, table in tables
    ]
    columns = joined(placed)
    return {name: columns[name] for place, _ in tables for name in place} | columns


def summarise(tables: Sequence[PlacedTable]) -> list[dict[str, Any]]:
    """Summarise the table of each file or frame, and then all of them. A lone volume has no total."""
    size = next(name for name in _SIZES if all(name in table for _, table in tables))
    rows_of = _object_rows if "id" in tables[0][1] else _class_rows
    blank = {name: None for place, _ in tables for name in place}
    if blank:
        tables = [*tables, ({next(iter(blank)): TOTAL}, joined([table for _, table in tables]))]
    return [{**blank, **place, **row} for place, table in tables for row in rows_of(table, size)]


def _object_rows(table: Table, size: str) -> list[dict[str, Any]]:
    sizes = table[size]
    row = {"objects": len(sizes), "touching_border": int(table["touches_border"].sum())}
    row |= {"voxels": int(table["voxels"].sum()), size: sizes.sum().item()}
    spread: dict[str, Any] = {"mean": np.mean, "median": np.median, "min": np.min, "max": np.max}
    return [row | {f"{name}_{size}": take(sizes).item() if len(sizes) else None for name, take in spread.items()}]


def _class_rows(table: Table, size: str) -> list[dict[str, Any]]:
    classes, index = np.unique(table["class"], return_inverse=True)
    voxels, sizes = np.bincount(index, table["voxels"]).astype(int), np.bincount(index, table[size])
    columns = {"class": classes, size: sizes} | {"voxels": voxels, "share": sizes / (sizes.sum() or 1)}
    return [{name: column[row].item() for name, column in columns.items()} for row in range(len(classes))]
