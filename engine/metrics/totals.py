"""The scores of many volumes, taken together."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from ..errors import InputError
from .instances import matching_scores
from .scores import Evaluation
from .voxels import class_means, one_class

_PLACE = ("file", "frame", "time_s")
_BY_VOXEL = ("voxel_error", "mae", "bias")  # Means over voxels, so each volume weighs as many as it has.


def total_scores(rows: Sequence[Evaluation]) -> Evaluation:
    """Return the total of each volume's scores, with these as its `volumes`.

    Counts are added. Dice, IoU, F1, precision, recall and the errors of voxels are those of all volumes pooled, so a
    nearly empty one does not weigh as much as a full one. Any other score is the mean over the volumes that have it.
    """
    if len(tasks := sorted({row["task"] for row in rows})) > 1:
        raise InputError(f"Some of these volumes are scored as {' and some as '.join(tasks)}. Choose one with --task.")
    tables = cast(Sequence[Mapping[str, Any]], rows)
    total: dict[str, Any] = {"task": tasks[0]}
    for name in (
        name for name, value in rows[0].items() if name not in _PLACE and isinstance(value, int | float | None)
    ):
        values = [row[name] for row in tables if row.get(name) is not None]
        weights = [row["voxels"] for row in rows] if name in (*_BY_VOXEL, "rmse") else None
        if not values or isinstance(values[0], int):
            total[name] = sum(values) if values else None
        elif name == "rmse":
            total[name] = float(np.average(np.square(values), weights=weights) ** 0.5)
        else:
            total[name] = float(np.average(values, weights=weights))
    if "matched_objects" in total:
        total |= matching_scores(total["true_objects"], total["found_objects"], total["matched_objects"])
    if "classes" in rows[0]:
        total |= _pooled_classes(rows)
    return cast(Evaluation, total | {"volumes": list(rows)})


def _pooled_classes(rows: Sequence[Evaluation]) -> Evaluation:
    counts: dict[str, np.ndarray] = {}
    for value, scores in (item for row in rows for item in row["classes"].items()):
        true, found = scores["true_voxels"], scores["found_voxels"]
        both = round((scores["dice"] or 0) * (true + found) / 2)
        counts[value] = counts.get(value, 0) + np.array([true, found, both])
    return class_means({value: one_class(*counts[value].tolist()) for value in sorted(counts, key=float)})
