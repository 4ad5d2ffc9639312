"""`evaluate`: scores a prediction against the truth."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack, cast

import numpy as np

from ...datasets.labels import is_coloured
from ...datasets.placement.masks import both
from ...datasets.points.tables import is_point_table
from ...datasets.predictions import FEW, distinct, recorded_mask, sums_to_one, within
from ...datasets.selection import open_mask
from ...datasets.series import Member, Partner, map_members, series_files
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen, checked
from ..base.progress import log
from ..base.shared_options import PathName, VolumeLike
from ..errors import InputError
from ..metrics.comparison import Comparison, NothingToScore, compare
from ..metrics.instances import object_scores
from ..metrics.meaning import colours_as_labels, recorded_classes
from ..metrics.membranes import membrane_scores
from ..metrics.scores import Evaluation
from ..metrics.totals import total_scores
from ..metrics.voxels import class_scores, value_scores
from ..tasks import find_task
from .options import EvaluateOptions, Scoring

# For each way of scoring, which it takes of the options that do not apply to all.
_SCORINGS = {
    "classes": ("classes", "threshold"),
    "membranes": ("classes", "threshold", "membrane"),
    "instances": ("threshold",),
    "values": (),
}


@checked
def evaluate(
    prediction: VolumeLike | Sequence[PathName],
    truth: VolumeLike,
    task: Scoring = None,
    **options: Unpack[EvaluateOptions],
) -> Evaluation:
    """Score a prediction against the truth, block by block. Each is an address, an array or an open volume.

    `task` says which scores: by default, those that suit what the prediction records or the data makes plain.
    The keywords are the flags of `znn eval`. Voxels count unless they are outside `roi`, `mask` is 0 there or their
    true value is in `ignore`. `threshold` is the probability above which the higher of two classes wins (0.5). For
    membranes it replaces the search, and for instances it is passed to `segment`, if the prediction needs that first.
    Points match within `distance`. A table of them needs no `task`, and an array of them needs "points".

    Returns plain data, with None for a score that does not apply. For a time-lapse, a pattern, a folder of pictures or
    a list of files, the scores are the total, and `volumes` lists those of each.
    """
    chosen = Chosen(EvaluateOptions, options)
    partners = {
        "truth": Partner(truth, chosen.truth_axes),
        "--mask": Partner(chosen.mask, chosen.truth_axes, may_be_shared=True),
    }

    def score(member: Member) -> Evaluation:
        given = cast(EvaluateOptions, options | {"mask": member.partners["--mask"]})
        try:
            return cast(
                Evaluation, member.place | _evaluate_volume(member.source, member.partners["truth"], task, given)
            )
        except NothingToScore:
            if not member.time:
                raise
            log.info("Frames in which the truth is unknown are left out.")
            return {}

    files = series_files(prediction, partners, chosen.axes)
    rows = [row for file in files for row in map_members(score, file.members()) if row]
    if not rows:
        raise InputError("No voxel of any frame is left to score. Check --mask and --ignore.")
    return total_scores(rows) if files[0].name or "frame" in rows[0] else rows[0]


def _evaluate_volume(
    prediction: VolumeLike, truth: VolumeLike, task: str | None, options: EvaluateOptions
) -> Evaluation:
    """Score one volume. `options` holds only those that the user gave."""
    chosen = Chosen(EvaluateOptions, options)
    if task == "points" or (not task and (is_point_table(prediction) or is_point_table(truth))):
        return _score_points(prediction, truth, options)
    classes, threshold = chosen.classes and list(chosen.classes), chosen.threshold
    if classes and len(set(classes)) < len(classes):
        raise InputError(f"--classes takes a different value for each channel, not {classes}.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold must lie between 0 and 1, not {threshold}.")
    comparison = _open_comparison(prediction, truth, task != "values", chosen)
    predicted = comparison.prediction
    made_by = find_task(predicted.attributes.get("task"))
    scoring = task or (made_by.scored_as if made_by else _guess_scoring(comparison, bool(classes)))
    if scoring == "points":
        return _score_points(prediction, truth, options)
    for name in ("classes", "threshold", "membrane", "distance", "image"):
        if name in options and name not in _SCORINGS[scoring]:
            raise InputError(f"--{name} does not apply to {scoring}. Leave it out, or give another --task.")
    if scoring in ("classes", "membranes") and made_by and made_by.scored_as == "instances":
        raise InputError(f"{predicted.name} holds {made_by.name}. Score it with --task instances.")
    classes = classes or recorded_classes(predicted)
    if scoring == "classes":
        scores = class_scores(comparison, classes, threshold)
    elif scoring == "membranes":
        scores = membrane_scores(comparison, classes, chosen.membrane, threshold)
    elif scoring == "instances":
        scores = _score_objects(comparison, threshold, bool(made_by and made_by.makes_objects))
    else:
        scores = value_scores(comparison)
    return {"task": scoring, **scores}


def _score_points(prediction: VolumeLike, truth: VolumeLike, options: EvaluateOptions) -> Evaluation:
    from .counting import score_points  # Other scores need none of its libraries.

    return score_points(prediction, truth, options)


def _open_comparison(prediction: VolumeLike, truth: VolumeLike, may_be_labels: bool, chosen: Chosen) -> Comparison:
    """Open the prediction, the truth and their masks, and lay them over each other."""
    true = open_volume(truth, chosen.truth_axes, expected_channels=1 if may_be_labels else None)
    found = open_volume(prediction, chosen.axes, channels=chosen.channels)
    mask = None if chosen.mask is None else open_volume(chosen.mask, chosen.truth_axes, expected_channels=1)
    if made_with := recorded_mask(found, is_needed=mask is None):
        found = replace(found, unmasked=both(found.unmasked, open_mask(made_with, found.box, found.geometry)))
    if may_be_labels and is_coloured(true) and not chosen.classes:
        found = colours_as_labels(found)
    task = find_task(found.attributes.get("task"))
    discrete = may_be_labels and (task is None or task.discrete)
    comparison = compare(within(found, chosen.roi), true, mask, chosen.ignore, chosen.offset, discrete, chosen.classes)
    return replace(comparison, is_probability=bool(task and task.is_probability))


def _guess_scoring(comparison: Comparison, has_classes: bool) -> str:
    """Choose the scores for a prediction that records no model's task, if its values leave no doubt."""
    prediction, truth = comparison.prediction, comparison.truth
    if (recorded := str(prediction.attributes.get("task"))) in _SCORINGS:  # `segment` records "instances".
        return recorded
    if has_classes or "classes" in prediction.attributes:
        return "classes"
    true = distinct(truth, FEW) - set(comparison.ignore)
    found = distinct(prediction, FEW) if prediction.shape[0] == 1 else set()
    may_be_ids = all(value % 1 == 0 for value in true | found) and len(found) > 2 and prediction.dtype != np.uint8
    if may_be_ids and min(len(true), len(found)) >= FEW:
        return "instances"
    if (len(true) <= 2 and not may_be_ids) or (len(true) == prediction.shape[0] and _may_be_probabilities(prediction)):
        return "classes"
    raise InputError(
        f"It is not plain how to score {prediction.name} against {truth.name}. Give --task {'|'.join(_SCORINGS)}."
    )


def _may_be_probabilities(prediction: Volume) -> bool:
    """Tell whether several channels are floats, or else bytes that are no colour picture."""
    if prediction.dtype == np.uint8:
        return "znn_job" in prediction.attributes or sums_to_one(prediction)
    return prediction.dtype.kind == "f"


def _score_objects(comparison: Comparison, threshold: float | None, needs_segmenting: bool) -> Evaluation:
    prediction = comparison.prediction
    if not needs_segmenting:
        if threshold is not None:
            raise InputError(f"--threshold does not apply to the ids in {prediction.name}. Give it to `znn segment`.")
        return object_scores(comparison)
    from .segment import segment  # Other scores need none of its libraries.

    log.info("%s holds no ids, so it is segmented first, as `znn segment` would.", prediction.name)
    with TemporaryDirectory(prefix="znn-") as folder:
        segment(prediction, objects := Path(folder, "objects.h5"), threshold=threshold)
        return object_scores(replace(comparison, prediction=open_volume(objects)))
