"""What a prediction of classes holds: labels or probabilities, and the class that each channel stands for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...datasets.labels import Labels, as_ids, is_among, is_coloured, listed
from ...datasets.predictions import FEW, computed_region, distinct, is_mask, is_shaded, recorded, value_counts
from ...datasets.unknown_values import unknown_values
from ...datasets.volume import Volume
from ..errors import InputError
from .comparison import Comparison

MOST_CLASSES = 1024
_FEW_SHADES = 6  # Fewer byte values than this are no scale of probabilities, however they are scattered.


def true_values(comparison: Comparison) -> set:
    """Find the truth's known values. If the mask leaves only one, those outside it count too, to show which it is."""
    for mask in dict.fromkeys((comparison.mask, None)):
        values = value_counts(comparison.truth, MOST_CLASSES, mask).keys() - set(comparison.ignore)
        if len(values) > 1:
            break
    return values


def holds_labels(
    prediction: Volume, true: set, threshold: float | None = None, is_named: bool = True, is_predicted: bool = False
) -> bool:
    """Tell whether a prediction holds label values, and not probabilities or a mask of the higher of two classes.

    `true` are the classes that are expected, or none for `segment`. A prediction that fits both readings is refused,
    unless a `threshold` is given for it, or the user has said that there are no other classes, as `is_named` tells.
    If it `is_predicted` by a task whose output is continuous, its floats or bytes are never labels.
    """
    if prediction.attributes.get("task") == "labels":  # As `infer --labels` records.
        return True
    kind = prediction.dtype.kind
    if prediction.shape[0] > 1 or (is_predicted and (kind == "f" or prediction.dtype == np.uint8)):
        return False
    if kind == "b" and len(true) <= 2:
        return False
    # Floats are seldom labels, and are not worth a search beyond the part of a large volume that is to be segmented.
    values = distinct(prediction.crop(computed_region(prediction)) if kind == "f" and not true else prediction, FEW)
    if any(value % 1 != 0 for value in values):
        return False
    if values <= true or len(true) > 2:
        return True
    if not is_mask(values):
        if prediction.dtype != np.uint8:
            return len(values) <= FEW
        if (verdict := _bytes_are_labels(prediction, values, true, threshold)) is not None:
            return verdict
    is_plain = true <= {0, 1} or (is_mask(values) and is_mask(true)) or len(true - {0}) == 2 or values == {0}
    if is_named or is_plain or threshold is not None or 0 not in values:
        return False
    found, both = sorted(map(int, values)), ",".join(map(str, sorted({*map(int, values), *true})))
    raise InputError(
        f"{prediction.name} holds {listed(found)}, but the truth's class is {max(true)}. If it is a mask or "
        f"probabilities of that class, give --classes 0,{max(true)}. If it holds other classes, give --classes {both}."
    )


def _bytes_are_labels(prediction: Volume, values: set, true: set, threshold: float | None) -> bool | None:
    """Whether bytes of these `values` are labels rather than 255ths, or None if that is open."""
    if len(values) > FEW:
        if threshold is None and not is_shaded(prediction, is_fine=True):
            raise InputError(
                f"{prediction.name} looks like object ids, which need no segmenting and are scored with --task "
                "instances. If it holds probabilities in 255ths, give a --threshold."
            )
        return False
    if len(values) >= _FEW_SHADES and is_shaded(prediction, is_fine=False):
        return False
    if (values & true) - {0}:
        return True
    if threshold is not None and min(values) <= 255 * threshold < max(values):
        return False
    return True if not true or max(values) < 128 else None


def colours_as_labels(prediction: Volume) -> Volume:
    """Read a prediction that is painted in a few colours as one channel of labels, and leave any other as it is."""
    if not is_coloured(prediction) or prediction.attributes.keys() & {"task", "classes"}:
        return prediction
    labels = as_ids(prediction)
    return labels if len(distinct(labels, FEW)) <= FEW else prediction


def without_strays(labels: Volume) -> Volume:
    """Read predicted labels with 0 in place of the few stray greys that a black and white mask may have."""
    if labels.attributes.get("task") == "labels":  # `infer --labels` writes nothing but classes.
        return labels
    if not (strays := [value for value in unknown_values([Labels(labels)]) if value > 0]):
        return labels
    return replace(labels, fetch=lambda box: (voxels := labels.fetch(box)) * ~is_among(voxels, strays))


def recorded_classes(prediction: Volume) -> list[int] | None:
    """Return the classes that a prediction records. If two share one channel, it is the higher's, which comes last."""
    classes = recorded(prediction, "classes")
    return sorted(classes) if classes and prediction.shape[0] == 1 else classes


def channel_classes(prediction: Volume, true: set, named: Sequence[int] | None) -> list[int]:
    """Return the true value of each channel of probabilities. One channel gets two values, and stands for the second.

    `named` are the classes that the user gave or the prediction records. Without them, the `true` values must leave
    only one reading.
    """
    channels, count = prediction.shape[0], max(prediction.shape[0], 2)
    if named and len(named) == channels == 1:  # One channel, selected from several.
        (own,), classes = named, channel_classes(prediction, true, None)
        is_lower = own == classes[0] if own in classes else own == 0
        return classes[::-1] if is_lower else classes
    if named:
        if len(named) != count:
            raise InputError(
                f"{prediction.name} has {channels} channels, which cannot be the classes {list(named)}. "
                "Give --classes a value for each channel, or two values for one channel."
            )
        return list(named)
    for values in (true, true | {0}) if count == 2 else (true,):
        if len(values) == count:
            return sorted(values)
    if true <= set(range(count)):
        return list(range(count))
    raise InputError(
        f"{prediction.name} has {channels} channels, but the truth has {len(true)} values, starting "
        f"{sorted(true)[:8]}. Name the true value of each channel with --classes."
    )
