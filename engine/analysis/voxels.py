"""Scores taken voxel by voxel: of classes, and of real values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...datasets.box import Box
from ...datasets.volume import Volume
from ..errors import InputError
from .comparison import Comparison
from .overlap import Overlap
from .reading import FEW, as_labels, as_probabilities, distinct, likeliest

MOST_CLASSES = 1024
_STRETCH = 1 << 14  # Values that are summed at a time, in the cache.


def class_scores(
    comparison: Comparison, classes: Sequence[int] | None, threshold: float | None = None
) -> dict[str, Any]:
    """Voxel error, and Dice and IoU by class. `classes` are the label values that the channels stand for."""
    comparison = comparison.with_true_labels()
    prediction, truth = comparison.prediction, comparison.truth
    if classes and list(classes) == [1, 0]:  # ZNN's boundary maps: any label, and none.

        def binary(box: Box) -> np.ndarray:
            labels = truth.fetch(box)
            return np.where(np.isin(labels, comparison.ignore), labels, labels != 0)

        comparison = replace(comparison, truth=replace(truth, fetch=binary))
    present = set() if classes else distinct(comparison.truth, MOST_CLASSES) - set(comparison.ignore)
    if not classes and _holds_labels(prediction, present):
        found = as_labels(prediction, "Give a channel of probabilities for each class, or try --task values.")
    else:
        classes = classes or _channel_classes(prediction, present)
        found = _decided(prediction, classes, 0.5 if threshold is None else threshold)
    if threshold is not None and len(classes or ()) != 2:
        raise InputError("--threshold applies only to the probabilities of two classes. Leave it out.")
    overlap = replace(comparison, prediction=found).overlap()
    if classes and (strays := sorted(set(overlap.truth.tolist()) - set(classes))):
        raise InputError(
            f"{comparison.truth.name} has the value {strays[0]}, but the prediction's classes are {list(classes)}. "
            f"Leave it out with --ignore {strays[0]}, or name the true value of each class with --classes."
        )
    values = sorted(classes or {*overlap.truth.tolist(), *overlap.found.tolist()})
    if len(values) > MOST_CLASSES:
        raise InputError(f"There are over {MOST_CLASSES} classes. If they are objects, give --task instances.")
    table = {str(value): _one_class(overlap, value) for value in values}
    return {
        "voxel_error": float(overlap.count[overlap.truth != overlap.found].sum() / overlap.count.sum()),
        "mean_dice": mean([row["dice"] for value, row in table.items() if value != "0"]),
        "mean_iou": mean([row["iou"] for value, row in table.items() if value != "0"]),
        "classes": table,
        "voxels": int(overlap.count.sum()),
    }


def mean(scores: Sequence[float | None]) -> float | None:
    """The mean of the scores that apply."""
    known = [score for score in scores if score is not None]
    return float(np.mean(known)) if known else None


def _one_class(overlap: Overlap, value: int) -> dict[str, Any]:
    is_true, is_found = overlap.truth == value, overlap.found == value
    true, found, both = (int(overlap.count[rows].sum()) for rows in (is_true, is_found, is_true & is_found))
    return {
        "dice": 2 * both / (true + found) if true + found else None,
        "iou": both / (true + found - both) if true + found else None,
        "true_voxels": true,
        "found_voxels": found,
    }


def _holds_labels(prediction: Volume, present: set) -> bool:
    """Whether a prediction has label values, rather than probabilities or a mask of the higher of two classes."""
    if prediction.shape[0] > 1:
        return False
    values = distinct(prediction, FEW)
    if len(present) > 2 or values <= present:
        return True
    is_mask = values <= {0, 1} or values <= {0, 255}
    return not is_mask and len(values) <= FEW and all(value % 1 == 0 and value < 128 for value in values)


def _channel_classes(prediction: Volume, present: set) -> list[int]:
    """The label values of a prediction that does not record them, where only one reading is possible."""
    count = max(prediction.shape[0], 2)
    for values in (present, present | {0}) if count == 2 and present != {1} else (present,):
        if len(values) == count:
            return sorted(values)
    if present <= set(range(count)):
        return list(range(count))
    raise InputError(
        f"{prediction.name} has {prediction.shape[0]} channels, but the truth has {len(present)} values, starting "
        f"{sorted(present)[:8]}. Name the true value of each channel with --classes."
    )


def _decided(prediction: Volume, classes: Sequence[int], threshold: float) -> Volume:
    """The likeliest class of each voxel."""
    if len(classes) != max(prediction.shape[0], 2):
        raise InputError(
            f"{prediction.name} has {prediction.shape[0]} channels, which cannot be the classes {list(classes)}. "
            "Give --classes a value for each channel, or two values for one channel."
        )
    probabilities, values = as_probabilities(prediction), np.array(classes)
    return replace(
        prediction,
        shape=(1, *prediction.shape[1:]),
        dtype=values.dtype,
        fetch=lambda box: values.take(_chosen(probabilities.fetch(box), threshold))[None],
    )


def _chosen(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """The index of each voxel's class. Of two classes, the second is chosen above `threshold`."""
    if len(probabilities) <= 2:
        return (probabilities[-1] > threshold).view(np.uint8)
    return likeliest(probabilities)


def value_scores(comparison: Comparison) -> dict[str, Any]:
    """Errors of a regression, over all channels."""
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
    """The predicted and the true values, a stretch at a time and in float64."""
    for box, *blocks, known in comparison.blocks():
        both = [(block if known.all() else block[:, known]).ravel() for block in blocks]
        for volume, values in zip((comparison.prediction, comparison.truth), both, strict=True):
            if not np.isfinite(values).all():
                raise InputError(f"{volume.name} has NaN or infinite voxels at {box}. Leave them out with --mask.")
        for start in range(0, len(both[0]), _STRETCH):
            yield [values[start : start + _STRETCH].astype(float) for values in both]
