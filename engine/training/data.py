"""From a config's volumes to what training needs: the task, the examples, and the parts to score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...datasets import holdout
from ...datasets.box import sizes_text
from ...datasets.examples import Example, common_voxel_size, judge_spacing
from ...datasets.fingerprint import matches
from ...datasets.geometry import voxel_text
from ...datasets.intensity import DEFAULT_RULE, check_rule
from ...datasets.opening import opener
from ...datasets.resized import refuse_resized
from ...datasets.sections import SINGLE_PICTURES
from ...datasets.unknown_values import unknown_values
from ...datasets.volume import Volume
from ..base.progress import log
from ..errors import InputError
from ..tasks.common.task import Task, TaskData
from . import clicks, intensities, meaning, replay
from .config import HOLDOUT, Config, Labelled, make_config
from .frames import by_frame
from .parent import DataRecord, Parent, Scored, image_digest, open_parent
from .split import Split
from .volumes import READING, Opened, open_labelled, require_alike

THIN = 8
"""Volumes of fewer sections are treated as serial sections, this many times as thick as a voxel is wide."""


@dataclass(frozen=True)
class TrainingData:
    """A run's data, opened and checked."""

    config: Config  # With the settings that the parent and the labels have settled.
    inherited: tuple[str, ...]  # The names of those settings.
    parent: Parent | None
    task: Task
    values: tuple[int, ...]  # The label values, in the order of their channels.
    training: list[Example]
    validation: list[holdout.Part]
    rule: str
    intensities: dict[str, list[float]]
    contrast: str  # What was measured of the intensities, for the plan.
    voxel_size: tuple[float, ...] | None
    spacing: tuple[float, ...]  # The voxel's relative sides, known or judged.
    fingerprints: list[tuple[str, str]]  # The name and digest of each volume, to tell if the data changes.
    record: DataRecord
    replayed: int = 0  # So many of `training`, at its end, are the parent's own examples.

    def for_task(self, channels: int | None = None, resumes_0_3: bool = False) -> TaskData:
        """Return what the task sees of the data, for a network that comes with so many output channels."""
        offsets = self.parent.model.offsets if self.parent else None
        return TaskData(self.training, self.values, self.spacing, vars(self.config), channels, offsets, resumes_0_3)


def load_training_data(config: Config, resumed: Sequence[int] | None = None, as_0_3: bool = False) -> TrainingData:
    """Open and check all volumes. In a new run, a parent model settles what the config leaves open.

    For a run that resumes, `resumed` holds its classes, which may be none. `as_0_3` holds out what znn 0.3 did.
    """
    parent = open_parent(config)
    if parent and not (config.normalize or parent.model.normalize):
        raise InputError(f"{config.net} does not say how its input was normalised. Give that rule with --normalize.")
    if parent and parent.checkpoint:
        parent = replace(parent, record=_recalled(parent))
    if not parent or resumed is not None:
        return _settled(_Volumes(config, parent, resumed or ()), (), is_new=resumed is None, as_0_3=as_0_3)
    kept = meaning.kept_meaning(config, parent)
    data = _Volumes(config.replace(**kept), parent)
    shown = meaning.shown_meaning(config, parent, data.training)
    sized = {"voxel_size": parent.model.voxel_size} if parent.model.voxel_size and not data.voxel_size else {}
    for settings, origin in (kept | sized, f"As in {parent.name}"), (shown, "Judging by the labels"):
        if told := [f"{key} = {value}" for key, value in settings.items() if settings is shown or key not in shown]:
            log.info(f"{origin}: {', '.join(told)}.")
    if data.voxel_size and not _has_parents_voxels(data):
        log.warning(
            f"{parent.name} learnt from voxels of {voxel_text(parent.model.voxel_size or ())}. The new model is for "
            f"the images' voxel size, {voxel_text(data.voxel_size)}, and may need a longer run to adapt."
        )
    if shown or sized:
        data = _Volumes(config.replace(**kept | shown | sized), parent)
    return _settled(data, tuple(kept | shown | sized), is_new=True)


class _Volumes:
    """The volumes of a run, opened and indexed as one config reads them."""

    def __init__(self, config: Config, parent: Parent | None, classes: Sequence[int] = ()) -> None:
        """`classes` are label values that are known to be classes, however they look."""
        self.config, self.parent, self.task = config, parent, meaning.asked_task(config, parent)
        self.rule = check_rule(config.normalize or (parent and parent.model.normalize) or DEFAULT_RULE)
        self.opener: Callable[..., Volume] = opener()
        self.classes = classes or (parent and parent.model.classes) or ()
        self.sigma: Any = parent and parent.model.segmentation.get("sigma")  # Of heat maps, if the labels are points.
        own = by_frame(config.volumes, config)
        self.opened = self.open(config, [*own, *by_frame(config.validation, config)])
        require_alike([each.image for each in self.opened])
        require_alike([each.labels.volume for each in self.opened])
        self.voxel_size = common_voxel_size([each.image for each in self.opened])
        measured = [each.read(self.task, self.rule, config.dtype) for each in self.opened]
        learnt = measured[: len(own)]
        self.summary = intensities.summarise(learnt, self.task, parent.model if parent else None)
        self.contrast = intensities.describe(learnt, self.summary)
        self.examples = [intensities.at_trained_contrast(each, self.summary, config.dtype) for each in measured]
        self.training = list(self.examples[: len(own)])
        self.validation = list(self.examples[len(own) :])
        if not self.task or self.task.has_classes:
            refuse_resized(self.examples, self.classes)

    def open(self, config: Config, entries: Sequence[Labelled]) -> list[Opened]:
        """Open a config's volumes. Values such as -1, which together they show to be no label, are ignored."""
        stepped = self.parent.with_steps if self.parent else None
        opened = [open_labelled(entry, config, self.task, self.opener, stepped) for entry in entries]
        if self.task and self.task.has_points:
            self.sigma = self.sigma or clicks.choose_sigma(opened[: len(config.volumes)])
            return [clicks.with_heat_map(each, self.sigma) for each in opened]
        if self.task and not self.task.discrete:
            return opened
        unknown = unknown_values([each.labels for each in opened], self.classes)
        return [replace(each, labels=replace(each.labels, ignored=(*each.labels.ignored, *unknown))) for each in opened]

    def read(self, opened: Opened) -> Example:
        """Read a further volume as this run's own were read."""
        dtype = self.config.dtype
        return intensities.at_trained_contrast(opened.read(self.task, self.rule, dtype), self.summary, dtype)


def _settled(data: _Volumes, inherited: tuple[str, ...], is_new: bool, as_0_3: bool = False) -> TrainingData:
    """Settle the task, the classes and the spacing, and split the data into training and validation."""
    config, parent, counts = data.config, data.parent, meaning.count_values(data.training)
    corrections, learnt, earlier = _corrections(data, is_new)
    if parent and is_new:
        config = config.replace(corrections="yes" if corrections else "no")
    # 0 is background in a mask that was cut into its parts, and wherever unknown voxels are marked in another way.
    pairs = zip(data.opened, data.training, strict=False)
    has_background = all(each.labels is not example.labels or meaning.marks_unknown(example) for each, example in pairs)
    task = meaning.settle_task(config, data.task, counts, corrections, has_background)
    by_class = task.has_classes and not config.boundary
    values = meaning.settle_classes(counts, data.validation, parent) if by_class else tuple(sorted(counts))
    spacing = _spacing(data.training, data.voxel_size)

    split = Split(data.training, {id(opened.image): opened.source for opened in data.opened}, seek_rare=not as_0_3)
    for example in data.validation:
        split.score(holdout.scored(example, spacing), held_out=False)
    if not data.validation and parent and parent.task is task and config.holdout is None:
        _split_after(
            parent, split, partial(_reopened, data, values if by_class else None), corrections, spacing, by_class
        )
    elif not data.validation:
        config = config.replace(holdout=HOLDOUT if config.holdout is None else config.holdout)
        split.hold_out(split.training, config.holdout or 0, spacing, by_class)

    replayed = replay.for_replay(earlier, data.training, split.scored)
    trained = [each for each in data.training if any(each.image is other.image for other in split.training)]
    seen = {image_digest(example.image): meaning.count_painted(example) for example in data.training}
    before = parent.record.seen if parent and parent.task is task else {}
    record = DataRecord(
        zero=config.zero,
        ignore=config.ignore,
        boundary=bool(config.boundary),
        corrections=corrections,
        seen=seen | before if corrections else before | seen,
        scored=split.scored,
        learnt=replay.thinned([replay.record_of(each, split.sources[id(each.image)]) for each in trained] + learnt),
    )
    fingerprints = [
        (f"the {role} ({volume.name})", f"{volume.fingerprint()} {data.voxel_size} {each.offset}")
        for each in data.opened
        for role, volume in {"image": each.image, "label": each.labels.volume, "mask": each.labels.mask}.items()
        if volume
    ]
    fingerprints += [(f"the parent's {each.labels.volume.name}", each.labels.volume.fingerprint()) for each in earlier]
    return TrainingData(
        config, inherited, parent, task, values, split.training + replayed, split.parts, data.rule, data.summary,
        data.contrast, data.voxel_size, spacing, fingerprints, record, len(replayed),
    )  # fmt: skip


def _corrections(data: _Volumes, is_new: bool) -> tuple[bool, list[Scored], list[Example]]:
    """Tell whether the labels are corrections. If so, give the records of the parent's examples, and those at hand."""
    config, parent, task = data.config, data.parent, data.task
    asked = config.corrections
    if asked == "yes" and not (parent and task and task is parent.task and task.discrete):
        raise InputError("--corrections yes needs a model of classes or objects as --net, and the same task.")
    if not asked and not is_new:  # The run was relabelled, or begun by znn 0.3.
        return meaning.lacks_a_kind(config, parent, task, data.training), [], []
    signs = (sign(config, parent, task, data.training) for sign in (meaning.lacks_a_kind, meaning.is_slight))
    if not (parent and task and (asked == "yes" if asked else any(signs))):
        return False, [], []
    own = [opened.source["volumes"] for opened in data.opened]
    learnt = [each for each in parent.record.learnt if each.source.get("volumes") not in own]
    classes = parent.model.classes if task.has_classes and not config.boundary else None
    return True, learnt, replay.reopen_learnt(learnt, partial(_reopened, data, classes))


def _split_after(
    parent: Parent,
    split: Split,
    reopen: Callable[[Scored], Example | None],
    corrections: bool,
    spacing: Sequence[float],
    by_class: bool,
) -> None:
    """Score what the parent did, and a share of any new images. Corrections alone cannot judge a model."""
    if not corrections and meaning.is_relabelled(parent, split.training):
        parent = replace(parent, record=parent.record.model_copy(update={"scored": []}))
    unseen = split.inherit(parent, reopen, corrections, by_class)
    if corrections:
        if not split.parts:
            log.warning(
                f"The labels are corrections, which cannot judge a model, and those that judged {parent.name} are not "
                "at hand. So this run has no validation. For one, give --val-image, --val-label and --val-mask."
            )
    elif unseen or not split.parts:
        if not (unseen and parent.record.seen):
            log.warning(f"{parent.name} may have trained on the voxels that are now held out, which flatters a score.")
        split.hold_out(unseen or split.training, HOLDOUT, spacing, by_class)


def _reopened(data: _Volumes, classes: Sequence[int] | None, scored: Scored) -> Example | None:
    """Open an example of the parent's as the parent did, if it is still there and suits this run."""
    try:
        config = make_config(**_subset(scored.source, ("volumes", *READING)), net=data.config.net, out="")
        opened = data.open(config, by_frame(config.volumes, config))[0]
        require_alike([data.training[0].image, opened.image])
        require_alike([data.training[0].labels.volume, opened.labels.volume])
        if image_digest(opened.image) != scored.image or not _has_parents_voxels(data):
            return None
        example = data.read(opened)
    except InputError as error:
        log.debug(f"A volume of the parent cannot be used. {error}")
        return None
    if data.task and (before := data.task.target_moments([example])):
        (mean, spread), (new_mean, new_spread) = before, data.task.target_moments(data.training) or before
        if max(spread, new_spread, abs(mean - new_mean)) > 4 * min(spread, new_spread):
            return None
    if classes is not None and not example.index.counts().keys() <= set(classes):
        return None
    return example if example.index.inside(scored.box.shift(-side for side in example.offset)).any() else None


def _subset(settings: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}


def _has_parents_voxels(data: _Volumes) -> bool:
    before = data.parent.model.voxel_size if data.parent else None
    return not (before and data.voxel_size) or np.allclose(data.voxel_size, before, rtol=0.1, atol=0)


def _recalled(parent: Parent) -> DataRecord:
    """Rebuild the record of a parent from znn 0.3, which kept none, from the volumes that its checkpoint names."""
    keys = ("volumes", "validation", "holdout", "task", "boundary", "normalize", *READING)
    try:
        data = load_training_data(
            make_config(**_subset(parent.checkpoint.get("settings", {}), keys), out=""), as_0_3=True
        )
    except InputError:
        return parent.record
    record, before, now = data.record, parent.checkpoint.get("fingerprints", ()), data.fingerprints
    if len(before) == len(now) and all(matches(old[1], new[1]) for old, new in zip(before, now, strict=True)):
        return record
    return parent.record.model_copy(update={"scored": [each for each in record.scored if not each.held_out]})


def _spacing(examples: Sequence[Example], voxel_size: tuple[float, ...] | None) -> tuple[float, ...]:
    """Return the voxel's sides as multiples of the finest, from its size or else from the images."""
    spacing = np.array(voxel_size or np.median([judge_spacing(example) for example in examples[:9]], axis=0))
    if (depth := max(example.image.shape[1] for example in examples)) < THIN:
        spacing[0] = max(spacing[0], (THIN if depth > 1 else SINGLE_PICTURES) * spacing[1:].min())
    elif not voxel_size:
        log.info(
            f"The voxel size is unknown. Judging by the image, its sides are as {sizes_text(spacing)}. "
            "Say otherwise with --voxel-size Z,Y,X."
        )
    return tuple((spacing / spacing.min()).tolist())
