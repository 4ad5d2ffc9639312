"""From a config's volumes to what training needs: the task, the examples, and the parts to score."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...datasets import holdout
from ...datasets.box import sizes_text
from ...datasets.examples import Example, common_voxel_size, judge_spacing, place, stacked
from ...datasets.intensity import DEFAULT_RULE, check_rule, measure, normalized
from ...datasets.labels import Labels, as_ids, listed, survey
from ...datasets.opening import opener
from ...datasets.volume import Volume, open_volume
from ...datasets.voxel_size import in_nanometres
from ..errors import InputError
from ..networks.loading import load_network
from ..networks.model import Model
from ..progress import log
from .config import Config, Labelled

MANY_IDS = 24
MAX_CLASSES = 256
THIN = 8
"""Volumes of fewer sections are treated as serial sections, this many times as thick as a voxel is wide."""
FLAT = 1000
"""The relative thickness that stands for 2D images."""


@dataclass(frozen=True)
class Material:
    task: str
    values: tuple[int, ...]  # The label values, in the order of their channels.
    training: list[Example]
    validation: list[holdout.Part]
    rule: str
    intensities: dict[str, list[float]]
    voxel_size: tuple[float, ...] | None
    spacing: tuple[float, ...]  # The voxel's relative sides, known or judged.
    fingerprints: list[tuple[str, str]]  # The name and digest of each volume, to tell if the data changes.


def gather(config: Config, start: Model | None) -> Material:
    """Open and check all volumes. A model to fine-tune, `start`, settles what the config leaves open."""
    if start and not (config.normalize or start.normalize):
        raise InputError(f"{config.net} does not say how its input was normalised. Give that rule with --normalize.")
    rule = check_rule(config.normalize or (start and start.normalize) or DEFAULT_RULE)
    task = config.task or _implied_task(config) or (start.task if start else None)
    open_lightly = opener()
    opened = [_open(entry, config, task, open_lightly) for entry in (*config.volumes, *config.validation)]
    _require_alike([image for image, *_ in opened])
    _require_alike([labels.volume for _, labels, _ in opened])
    voxel_size = common_voxel_size([image for image, *_ in opened])

    examples, summaries, fingerprints = [], [], []
    for image, labels, offset in opened:
        intensities = measure(image, rule)
        anchors = survey(labels, discrete=task != "values", refuse_blurred=task != "affinities")
        examples.append(Example(image, labels, offset, anchors, normalized(image, intensities, config.dtype)))
        summaries.append(intensities.summary)
        for role, volume in {"image": image, "label": labels.volume, "mask": labels.mask}.items():
            if volume:
                fingerprints.append((f"the {role} ({volume.name})", f"{volume.fingerprint()} {voxel_size} {offset}"))
    training, own = examples[: len(config.volumes)], examples[len(config.volumes) :]
    counts: Counter = sum((Counter(example.survey.counts()) for example in training), Counter())
    task = _settle_task(config, task, counts)
    by_class = task == "classes" and not config.boundary
    values = _classes(counts, own, start) if by_class else tuple(sorted(counts))
    spacing = _spacing(training, voxel_size)
    if own:
        validation = [holdout.scored(example, spacing) for example in own]
    else:
        training, validation = holdout.split(training, config.holdout, spacing, by_class)
    typical = {key: np.median([each[key] for each in summaries], axis=0).tolist() for key in summaries[0]}
    return Material(task, values, training, validation, rule, typical, voxel_size, spacing, fingerprints)


def _implied_task(config: Config) -> str | None:
    return "affinities" if config.offsets or config.malis else "classes" if config.boundary else None


def _open(
    entry: Labelled, config: Config, task: str | None, open_lightly: Callable[..., Volume]
) -> tuple[Volume, Labels, Any]:
    sources = entry.image
    if isinstance(sources, dict):
        inputs = load_network(config.net).inputs
        if sources.keys() != inputs.keys():
            raise InputError(f"The images are named {list(sources)}, but the network's inputs are {list(inputs)}.")
        sources = [source for name in inputs for source in _as_list(sources[name])]
    voxel_size = config.voxel_size and in_nanometres(config.voxel_size)
    image = stacked([open_lightly(source, config.axes, voxel_size) for source in _as_list(sources)])
    image = open_volume(image, channels=config.channels)
    spatial = config.axes and config.axes.lower().replace("c", "")
    label = open_lightly(entry.label, config.axes if task == "values" else spatial)
    mask = None if entry.mask is None else open_lightly(entry.mask, spatial)
    ignored = {config.ignore, 0 if config.zero == "unlabelled" else None}
    labels = Labels(label if task == "values" else as_ids(label), mask, tuple(v for v in ignored if v is not None))
    return image, labels, place(image, labels, entry.offset)


def _as_list(sources: Any) -> list:
    return sources if isinstance(sources, list) else [sources]


def _require_alike(volumes: Sequence[Volume]) -> None:
    for volume in volumes:
        if volume.shape[0] != volumes[0].shape[0]:
            raise InputError(
                f"{volumes[0].name} has {volumes[0].shape[0]} channels, but {volume.name} has {volume.shape[0]}. "
                "All must have the same; --channels selects some of an image's."
            )


def _settle_task(config: Config, task: str | None, counts: Counter) -> str:
    """Infer only what is plain, and ask for the rest at once."""
    if task == "values":
        return task
    values = sorted(counts)
    if values == [0] or (len(values) == 1 and task != "affinities"):
        raise InputError(f"Every labelled voxel is {values[0]}, so there is nothing to learn. Check the labels.")
    task = task or ("classes" if len(values) == 2 else "affinities" if len(values) >= MANY_IDS else None)
    questions = [] if task else ["Add --task classes if they are kinds, or --task affinities if separate objects."]
    settled = config.zero or config.boundary or all(entry.mask is not None for entry in config.volumes)
    if len(values) > 2 and counts.most_common(1)[0][0] == 0 and not settled:
        questions.append(
            f"{counts[0] / counts.total():.0%} of the voxels are 0, which may be background or never painted: "
            "add --zero background or --zero unlabelled."
        )
    if questions or not task:
        raise InputError(" ".join([f"The labels hold {len(values)} values ({listed(values)}).", *questions]))
    return task


def _classes(counts: Counter, validation: Sequence[Example], start: Model | None) -> tuple[int, ...]:
    values = sorted(counts)
    if start and start.classes and set(values) <= set(start.classes):
        values = list(start.classes)
    elif start and start.classes == (1, 0) and len(values) == 2:  # ZNN's models have the higher value first.
        values.reverse()
    if len(values) > MAX_CLASSES:
        raise InputError(
            f"The labels hold {len(values)} values ({listed(values)}), over the limit of {MAX_CLASSES} classes. "
            "If they are objects, use --task affinities."
        )
    for example in validation:
        if extra := sorted(example.survey.counts().keys() - set(values)):
            raise InputError(
                f"{example.labels.volume.name} has the values {listed(extra)}, which no training volume has. "
                "Label them there too, or leave one out with --ignore."
            )
    return tuple(values)


def _spacing(examples: Sequence[Example], voxel_size: tuple[float, ...] | None) -> tuple[float, ...]:
    spacing = np.array(voxel_size or np.median([judge_spacing(example) for example in examples[:9]], axis=0))
    if (depth := max(example.image.shape[1] for example in examples)) < THIN:
        spacing[0] = max(spacing[0], (THIN if depth > 1 else FLAT) * spacing[1:].min())
    elif not voxel_size:
        log.info(
            f"The voxel size is unknown. Judging by the image, its sides are as {sizes_text(spacing)}. "
            "Say otherwise with --voxel-size Z,Y,X."
        )
    return tuple((spacing / spacing.min()).tolist())
