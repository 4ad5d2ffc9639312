"""What the labels mean: the task, the classes and the value 0, from the settings, the parent and the labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...datasets.examples import Example
from ...datasets.labels import listed
from ...datasets.points.tables import is_point_table
from ...datasets.predictions import FEW
from ...datasets.unknown_values import UNPAINTED
from ..errors import InputError
from ..tasks import all_tasks, get_task
from ..tasks.common.task import Task
from .config import Config
from .losses import ON_LOGITS
from .parent import Parent, image_digest
from .parts import predict_near_labels

MAX_CLASSES = 256
MOSTLY = 0.9
"""Labels that cover this share of their volumes leave no room for a kind of voxel that they lack."""
SLIGHT = 0.1
"""Labels may be corrections if they have under this share of the voxels of their volumes and of the parent's labels."""


def count_values(examples: Sequence[Example]) -> Counter:
    """Count the labelled voxels of each value."""
    return sum((Counter(example.index.counts()) for example in examples), Counter())


def count_painted(example: Example) -> tuple[float, float]:
    """Count the labelled voxels, and those among them that are not 0."""
    weights = example.index.weights
    return float(weights.sum()), float(weights[example.index.values != 0].sum())


def marks_unknown(example: Example) -> bool:
    """Whether a mask or the value -1 says which voxels were not painted, so that 0 need not."""
    labels = example.labels
    has_marks = labels.ignored == (UNPAINTED,) and round(example.index.weights.sum()) < labels.volume.box.size
    return labels.mask is not None or has_marks


def asked_task(config: Config, parent: Parent | None) -> Task | None:
    """Return the task that the settings name or imply, or else the parent's, or None if the labels must tell."""
    if config.task:
        return get_task(config.task)
    if any(is_point_table(entry.label) for entry in config.volumes):
        return next(task for task in all_tasks() if task.has_points)
    implied = (task for task in all_tasks() if any(getattr(config, key) for key in task.own_settings))
    return next(implied, None) or (get_task(parent.model.task) if parent and parent.model.task else None)


def refuse_misplaced(config: Config, task: Task, is_new: bool) -> None:
    """Refuse settings that do not suit the task. Those that merely have no effect are refused if the run `is_new`."""
    for owner in all_tasks():
        for key in owner.own_settings:
            if getattr(config, key) and key not in task.own_settings:
                raise InputError(
                    f"The setting '{key}' is for --task {owner.name}, but the task is {task.name}. Leave it out."
                )
    for loss in config.loss or ():
        if loss not in task.losses:
            raise InputError(f"The {loss} loss does not suit --task {task.name}. Leave --loss out, or use square.")
    if set(ON_LOGITS) <= set(config.loss or ()):
        raise InputError("A network ends in either a sigmoid or a softmax. Choose the binomial or the softmax loss.")
    if is_new and config.balance in ("global", "patch") and not task.is_probability:
        raise InputError(f"--balance weighs classes and affinities, but the task is {task.name}. Leave it out.")


def kept_meaning(config: Config, parent: Parent) -> dict[str, Any]:
    """Return the settings that carry over from a parent of the same task, where the config leaves them open."""
    if asked_task(config, parent) is not parent.task:
        return {}
    record = parent.record
    kept = {"zero": record.zero, "ignore": record.ignore, "boundary": record.boundary or None}
    return {key: value for key, value in kept.items() if value is not None and getattr(config, key) is None}


def shown_meaning(config: Config, parent: Parent, training: Sequence[Example]) -> dict[str, Any]:
    """Find the settings that the labels show to differ from the parent's, or that it does not record.

    `config` is as the user gave it, and `training` was read with `kept_meaning`.
    """
    model, record, counts = parent.model, parent.record, count_values(training)
    task = asked_task(config, parent)
    if not (task and task is parent.task and task.discrete):
        return {}
    classes = set(model.classes or ())
    is_ids = len(counts) >= FEW or (len(counts) > 2 and model.classes == (1, 0) and not config.task)
    is_binary = model.classes == (1, 0) or (len(classes) == 2 and model.network.output_channels == 1)
    shown: dict[str, Any] = {"boundary": True} if is_ids and is_binary and config.boundary is None else {}
    if not (shown or config.task or config.ignore is not None or record.seen or parent.checkpoint):
        _question_extra_value(parent, counts)
    if config.zero or 0 not in counts or all(map(marks_unknown, training)):
        return shown
    if classes and set(counts) - classes == {0} and len(counts) > 1:
        return shown | {"zero": "unlabelled"}
    if len(counts) > 1 and _is_left_unpainted(config, parent, task, training):
        return shown | {"zero": "unlabelled"}
    had_background = (0 in classes and set(counts) <= classes) or model.segmentation.get("background")
    return shown | ({"zero": "background"} if had_background and len(counts) > 2 and not record.zero else {})


def _question_extra_value(parent: Parent, counts: Counter) -> None:
    """Ask what a value such as 255 is, for a parent that does not record which value it ignored."""
    classes = parent.model.classes or ()
    extra = set(counts) - {0, *classes}
    if len(extra) == 1 and set(counts) >= set(classes) > set() and (value := extra.pop()) > max(classes) + 1:
        raise InputError(
            f"The labels hold the value {value}, which is no class of {parent.name}. Add --ignore {value} if it "
            "means unknown, or --task classes if it is a new class."
        )


def _is_left_unpainted(config: Config, parent: Parent, task: Task, training: Sequence[Example]) -> bool:
    """Whether most objects lie under the label 0, as when only a few were corrected. A doubt is refused."""
    seen = parent.record.seen
    known, painted = np.sum([count_painted(example) for example in training], axis=0)
    earlier = [seen.get(image_digest(example.image)) for example in training]
    if all(earlier):
        known_before, painted_before = np.sum(earlier, axis=0)  # type: ignore[arg-type]
        if known >= MOSTLY * known_before:
            if task.has_classes and painted < painted_before / 3:  # It may as well be a rarer class.
                raise InputError(
                    f"Only {painted / painted_before:.0%} as many voxels are painted as {parent.name} learnt from in "
                    "the same image. Add --zero unlabelled if these are corrections, or --zero background if not."
                )
            return task.has_ids and painted < painted_before / 2
    usual = np.sum(list(seen.values()) or [(1, 1)], axis=0)
    if painted / known > usual[1] / usual[0] / 3:
        return False
    on_painted, on_zero = _object_shares(config, parent, training)
    if on_painted > max(0.5, on_zero) and on_zero * (known - painted) > 2 * painted:
        raise InputError(
            f"Only {painted / known:.1%} of the voxels are painted, but {parent.name} finds objects in {on_zero:.0%} "
            "of the rest. Add --zero unlabelled if only some objects were painted, or --zero background if all were."
        )
    return False


def _object_shares(config: Config, parent: Parent, training: Sequence[Example]) -> tuple[float, float]:
    """Estimate the shares of the painted voxels, and of those labelled 0, that the parent puts in an object."""
    model, totals = parent.model, np.zeros((2, 2))
    if model.network.input_channels != training[0].image.shape[0]:
        return 0, 0
    for prediction, labels in predict_near_labels(model, training, config):
        if model.classes and len(prediction) > 1:
            found = prediction.argmax(axis=0) != np.argmin(model.classes)
        else:
            found = prediction.max(axis=0) > 0.5
        totals += [(found[chosen].sum(), chosen.sum()) for chosen in (labels[0] != 0, labels[0] == 0)]
    on_painted, on_zero = totals[:, 0] / np.maximum(totals[:, 1], 1)
    return on_painted, on_zero


def is_relabelled(parent: Parent, training: Sequence[Example]) -> bool:
    """Whether an image of the parent's now has twice or half the share of painted voxels, as for another structure."""
    for example in training:
        if before := parent.record.seen.get(image_digest(example.image)):
            shares = [painted / known for known, painted in (before, count_painted(example))]
            if max(shares) > 2 * min(shares):
                return True
    return False


def lacks_a_kind(config: Config, parent: Parent | None, task: Task | None, examples: Sequence[Example]) -> bool:
    """Whether the labels leave voxels unknown, and lack a class or the background, which the parent has learnt."""
    if not (parent and task and task is parent.task and task.discrete):
        return False
    model, record, counts = parent.model, parent.record, count_values(examples)
    if counts.total() >= MOSTLY * sum(example.labels.volume.box.size for example in examples):
        return False
    if task.has_classes:
        return len({value > 0 for value in counts}) == 1 if config.boundary else set(counts) < set(model.classes or ())
    newly_sparse = config.zero == "unlabelled" and (record.zero != "unlabelled" or record.corrections)
    return 0 not in counts and bool(model.segmentation.get("background") or newly_sparse)


def is_slight(config: Config, parent: Parent | None, task: Task | None, examples: Sequence[Example]) -> bool:
    """Whether the labels are scattered, hold no new class, and are far fewer than those that the parent learnt from."""
    if not (parent and task and task is parent.task and task.discrete):
        return False
    counts, before = count_values(examples), sum(known for known, _ in parent.record.seen.values())
    if task.has_classes and not config.boundary and not set(counts) <= set(parent.model.classes or ()):
        return False
    for example in examples:  # Whole sections can judge and teach a model by themselves.
        by_section = np.bincount(example.index.positions[:, 0], example.index.weights)
        if by_section.max() > np.prod(example.labels.volume.box.shape[1:]) / 2:
            return False
    return counts.total() < SLIGHT * min(before, sum(example.labels.volume.box.size for example in examples))


def settle_task(
    config: Config, task: Task | None, counts: Counter, are_corrections: bool, has_background: bool
) -> Task:
    """Choose the task if the labels make it plain, or ask. `has_background` says that 0 is known to be background."""
    if task and (are_corrections or not task.discrete):
        return task
    values = sorted(counts)
    if values == [0] or (len(values) == 1 and not (task and task.has_ids)):
        raise InputError(f"Every labelled voxel is {values[0]}, so there is nothing to learn. Check the labels.")
    if config.boundary and values[0] > 0:
        raise InputError("No labelled voxel is 0, so there is no boundary to learn. Check the labels and --zero.")
    task = task or next((each for each in all_tasks() if each.is_default_for(values)), None)
    questions = [] if task else ["Add --task classes if they are kinds, or --task affinities if separate objects."]
    settled = config.zero or config.boundary or has_background
    if len(values) > 2 and counts.most_common(1)[0][0] == 0 and not settled:
        questions.append(
            f"{counts[0] / counts.total():.0%} of the voxels are 0, which may be background or never painted: "
            "add --zero background or --zero unlabelled."
        )
    if questions or not task:
        raise InputError(" ".join([f"The labels hold {len(values)} values ({listed(values)}).", *questions]))
    return task


def settle_classes(counts: Counter, validation: Sequence[Example], parent: Parent | None) -> tuple[int, ...]:
    """Return the label values in the order of their channels, which is the parent's if it has them all."""
    values, before = sorted(counts), parent.model.classes if parent else None
    if before and set(values) <= set(before):
        values = list(before)
    elif before and len(before) == len(values) == 2 and before[0] > before[1]:  # ZNN has the higher value first.
        values.reverse()
    if len(values) > MAX_CLASSES:
        raise InputError(
            f"The labels hold {len(values)} values ({listed(values)}), over the limit of {MAX_CLASSES} classes. "
            "If they are objects, use --task affinities."
        )
    for example in validation:
        if extra := sorted(example.index.counts().keys() - set(values)):
            raise InputError(
                f"{example.labels.volume.name} has the values {listed(extra)}, which no training volume has. "
                "Label them there too, or leave one out with --ignore."
            )
    return tuple(values)
