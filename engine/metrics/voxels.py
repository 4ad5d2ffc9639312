"""Scores taken voxel by voxel: of classes, and of real values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...datasets.box import Box
from ...datasets.predictions import as_labels, as_probabilities, is_mask, likeliest
from ...datasets.volume import Volume
from ..errors import InputError
from .comparison import Comparison
from .contingency import ContingencyTable
from .meaning import MOST_CLASSES, channel_classes, holds_labels, true_values
from .scores import Evaluation, OneClass

_STRETCH = 1 << 14  # Values that are summed at a time, in the cache.


def class_scores(comparison: Comparison, classes: Sequence[int] | None, threshold: float | None = None) -> Evaluation:
    """Find the voxel error, and each class's Dice and IoU. `classes` are the label values of the channels."""
    comparison, is_named = comparison.with_true_labels(), len(classes or ()) > 1
    prediction, true = comparison.prediction, set(classes) if classes and is_named else true_values(comparison)
    if has_labels := holds_labels(prediction, true, threshold, bool(classes), comparison.is_probability):
        found = as_labels(prediction, "Give a channel of probabilities for each class, or try --task values.")
        classes = classes if is_named else None
    else:
        classes = channel_classes(prediction, true, classes)
        found = _predicted_labels(prediction, classes, 0.5 if threshold is None else threshold)
    if threshold is not None and (has_labels or len(classes or ()) != 2):
        raise InputError("--threshold applies only to the probabilities of two classes. Leave it out.")
    table = replace(comparison, prediction=found).contingency_table()
    if classes and is_named and _means_any_label(classes, set(table.truth.tolist())):
        table = replace(table, truth=np.where(table.truth != 0, max(classes), 0)).summed()
    if classes and (strays := sorted(set(table.truth.tolist()) - set(classes))):
        raise InputError(
            f"{comparison.truth.name} has the value {strays[0]}, but the prediction's classes are {list(classes)}. "
            f"Leave it out with --ignore {strays[0]}, or name the true value of each class with --classes."
        )
    values = sorted({*(classes or ()), *table.truth.tolist(), *table.found.tolist()})
    if len(values) > MOST_CLASSES:
        raise InputError(f"There are over {MOST_CLASSES} classes. If they are objects, give --task instances.")
    by_class = {str(value): _one_class(table, value) for value in values}
    return {
        "voxel_error": float(table.count[table.truth != table.found].sum() / table.count.sum()),
        **class_means(by_class),
        "voxels": int(table.count.sum()),
    }


def class_means(by_class: dict[str, OneClass]) -> Evaluation:
    """Return the scores of the classes with their means, which leave out class 0."""
    return {
        "mean_dice": mean([row["dice"] for value, row in by_class.items() if value != "0"]),
        "mean_iou": mean([row["iou"] for value, row in by_class.items() if value != "0"]),
        "classes": by_class,
    }


def mean(scores: Sequence[float | None]) -> float | None:
    """Average the scores that are not None. If all are, so is the result."""
    known = [score for score in scores if score is not None]
    return float(np.mean(known)) if known else None


def _one_class(table: ContingencyTable, value: int) -> OneClass:
    is_true, is_found = table.truth == value, table.found == value
    return one_class(*(int(table.count[rows].sum()) for rows in (is_true, is_found, is_true & is_found)))


def one_class(true: int, found: int, both: int) -> OneClass:
    """Score a class from the numbers of its true voxels, of those found, and of those that are both."""
    return {
        "dice": 2 * both / (true + found) if true + found else None,
        "iou": both / (true + found - both) if true + found else None,
        "true_voxels": true,
        "found_voxels": found,
    }


def _means_any_label(classes: Sequence[int], true: set) -> bool:
    """Whether the higher class stands for every true value but 0: in ZNN's boundary maps, and between two masks."""
    return list(classes) == [1, 0] or (is_mask(set(classes)) and is_mask(true))


def _predicted_labels(prediction: Volume, classes: Sequence[int], threshold: float) -> Volume:
    """Label each voxel with its likeliest class. Of two, one is chosen where its probability is above `threshold`.

    That is the higher one, as in `segment`, unless the only channel is the lower's.
    """
    probabilities, values, channel = as_probabilities(prediction), np.array(classes), 0
    if prediction.shape[0] == 2:
        values, channel = np.sort(values), int(values.argmax())

    def fetch(box: Box) -> np.ndarray:
        voxels = probabilities.fetch(box)
        index = (voxels[channel] > threshold).view(np.uint8) if len(values) == 2 else likeliest(voxels)
        return values.take(index)[None]

    return replace(prediction, shape=(1, *prediction.shape[1:]), dtype=values.dtype, fetch=fetch)


def value_scores(comparison: Comparison) -> Evaluation:
    """Measure the errors of a regression, over all channels."""
    prediction, truth = comparison.prediction, comparison.truth
    if prediction.shape[0] != truth.shape[0]:
        raise InputError(
            f"{prediction.name} has {prediction.shape[0]} channels, but {truth.name} has {truth.shape[0]}. "
            "Select the ones to compare with --channels."
        )
    count, absolute, sums, moments, origin = 0, 0.0, np.zeros(2), np.zeros((2, 2)), None
    low, high = np.inf, -np.inf
    for found, true in _known_values(comparison):
        origin = true.mean() if origin is None else origin  # Sums about it do not cancel, however large the values.
        terms = np.stack([true - origin, found - true])
        count, absolute = count + len(true), absolute + np.abs(terms[1]).sum()
        sums, moments = sums + terms.sum(axis=1), moments + np.einsum("in,jn->ij", terms, terms)
        low, high = min(low, true.min()), max(high, true.max())
    means, moments = sums / count, moments / count
    square = float(moments[1, 1])
    (variance, cross), (_, error_variance) = moments - np.outer(means, means)
    spread = variance * (variance + 2 * cross + error_variance)
    return {
        "rmse": square**0.5,
        "mae": float(absolute / count),
        "bias": float(means[1]),
        "psnr": float(10 * np.log10((high - low) ** 2 / square)) if square and high > low else None,
        "r2": float(1 - square / variance) if high > low else None,
        "correlation": float((variance + cross) / spread**0.5) if spread > 1e-12 * variance**2 > 0 else None,
        "voxels": count // truth.shape[0],
    }


def _known_values(comparison: Comparison) -> Iterator[list[np.ndarray]]:
    """Yield the predicted and the true values, a stretch at a time and in float64."""
    for box, *blocks, known in comparison.blocks():
        both = [(block if known.all() else block[:, known]).ravel() for block in blocks]
        for volume, values in zip((comparison.prediction, comparison.truth), both, strict=True):
            if not np.isfinite(values).all():
                raise InputError(f"{volume.name} has NaN or infinite voxels at {box}. Leave them out with --mask.")
        for start in range(0, len(both[0]), _STRETCH):
            yield [values[start : start + _STRETCH].astype(float) for values in both]
