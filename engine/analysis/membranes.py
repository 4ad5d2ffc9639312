"""The Rand F-score of a membrane map, section by section, as in the ISBI 2012 challenge."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..progress import log
from .basins import connected
from .comparison import Comparison
from .instances import rand_f
from .nearest import filled
from .overlap import Overlap
from .reading import as_probabilities

THRESHOLDS = tuple(np.arange(1, 10) / 10)
LARGEST_SECTION = 1 << 27  # Voxels. Thinning takes about 40 bytes for each.


def membrane_scores(
    comparison: Comparison, classes: Sequence[int] | None, membrane: int | None, thresholds: Sequence[float]
) -> dict[str, Any]:
    """The mean score of the sections at the best of `thresholds`, and the voxel error at 0.5.

    The prediction is the probability of the higher of two true values. `membrane` is the one that marks membranes.
    """
    prediction, (_, height, width) = comparison.prediction, comparison.box.shape
    if prediction.shape[0] > 2 or len(classes or ()) > 2:
        raise InputError(f"{prediction.name} is not a map of two classes. Select the interior with --channels.")
    if height * width > LARGEST_SECTION:
        raise InputError(f"Sections of over {LARGEST_SECTION} voxels are too large. Score a crop, with --offset.")
    lower = min(classes or [0])
    membrane = lower if membrane is None else membrane
    channel = int(np.argmax(classes or [0, 1])) if prediction.shape[0] == 2 else 0
    comparison = replace(comparison.with_true_labels(), prediction=as_probabilities(prediction))
    sections, wrong, inside, count = [], 0, 0, 0
    for _, predicted, truth, known in comparison.blocks((max(1, (1 << 22) // (height * width)), height, width)):
        interior = predicted[channel] if membrane == lower else 1 - predicted[channel]
        cells = (truth[0] != membrane) & known
        wrong, inside, count = (
            wrong + (((interior > 0.5) != cells) & known).sum(),
            inside + cells.sum(),
            count + known.sum(),
        )
        sections += [section_scores(p, c, thresholds) for p, c in zip(interior, cells, strict=True) if c.any()]
    if inside in (0, count):
        raise InputError(
            f"{comparison.truth.name} must have both membranes, of value {membrane}, and cells. "
            "Give the membranes' value with --membrane, or score objects with --task instances."
        )
    if inside < count / 2:
        log.warning("Most of the truth is %s, which was read as membrane. If that is wrong, give --membrane.", membrane)
    if wrong > count / 2:
        log.warning("Most voxels are wrong. The prediction should be the probability of the higher true value.")
    means = np.mean(sections, axis=0)
    return {
        "rand_f": float(means.max()),
        "threshold": float(thresholds[means.argmax()]),
        "voxel_error": float(wrong / count),
        "sections": len(sections),
        "voxels": int(count),
    }


def section_scores(interior: np.ndarray, cells: np.ndarray, thresholds: Sequence[float]) -> list[float]:
    """The score over true interiors, after each predicted border voxel has joined its nearest predicted cell."""
    truth = _components(cells)
    return [rand_f(Overlap.of(truth, filled(_components(interior > level)), cells)) for level in thresholds]


def _components(section: np.ndarray) -> np.ndarray:
    return connected(section[None], flat=True)[0]
