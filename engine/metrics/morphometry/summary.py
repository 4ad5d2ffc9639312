"""The summary of a table of measurements: a row for each volume, or for each of its classes, and a total."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .columns import Table
from .tables import TOTAL, joined

_SIZES = ("volume_um3", "area_um2", "voxels")  # In the order of preference.


def summarise(tables: Mapping[str, Table]) -> list[dict[str, Any]]:
    """Summarise the table of each named volume, and then all of them. A lone volume has the name "", and no total."""
    size = next(name for name in _SIZES if all(name in table for table in tables.values()))
    rows_of = _object_rows if "id" in next(iter(tables.values())) else _class_rows
    if "" in tables:
        return rows_of(tables[""], size)
    named = [*tables.items(), (TOTAL, joined(list(tables.values())))]
    return [{"file": name} | row for name, table in named for row in rows_of(table, size)]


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
