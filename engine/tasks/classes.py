"""Semantic segmentation: the probability that each voxel belongs to each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...datasets.box import Box
from ...datasets.directions import directional_classes
from ...datasets.labels import listed
from ...datasets.laterality import lateral_pairs
from ...datasets.sections import SINGLE_PICTURES
from ...datasets.symmetry import UNMOVED, Symmetries
from ...datasets.targets import EVEN, HEAVIEST, RARE, Targets, choose
from ...datasets.volume import Volume
from ..metrics.voxels import class_scores
from ..pictures.colours import Style, class_colours
from ..segmentation.settings import SegmentSettings, connected_components
from .common.class_objects import with_object_settings
from .common.task import Task, TaskData
from .common.validation import Validation, ValidationData, averaged


@dataclass(frozen=True)
class ClassTargets(Targets):
    """One channel for each of `values`, or one for the higher of two. With none, ZNN's [label > 0, label = 0]."""

    values: tuple[int, ...] = ()

    @property
    def background(self) -> int:
        return min(self.values, default=0)

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        own = labels[0][inner.slices]
        planes = [own == value for value in self.values[-self.channels :]] or [own > 0, own <= 0][: self.channels]
        return np.stack(planes), known[None, *inner.slices]

    def count(self, target: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.array([np.count_nonzero(plane & mask[0]) for plane in _one_hot(target)])

    def weigh(self, target: np.ndarray, mask: np.ndarray, balance: str, counts: np.ndarray | None) -> np.ndarray:
        if balance == "none":
            return mask
        counts = self.count(target, mask) if counts is None else counts
        shares, present = np.maximum(counts, 1) / max(counts.sum(), 1), np.count_nonzero(counts)
        if balance == "auto":
            factors = np.sqrt(RARE / shares).clip(1, HEAVIEST)
        else:
            factors = 1 / (shares * max(present, 1)) if balance == "global" else 1 - shares
        weight = mask.astype(np.float32)
        for plane, factor, count in zip(_one_hot(target), factors, counts, strict=True):
            if present > 1 and count and factor != 1:
                weight *= choose(plane, factor, 1)
        return weight

    def chances(self, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Divide a fixed share of the patches evenly among the classes."""
        kinds = np.unique(values if self.values else values > 0, return_inverse=True)[1]
        totals = np.bincount(kinds, shares)
        return shares * (1 - EVEN + EVEN / len(totals) / totals[kinds])


class Classes(Task):
    """Each label value is a class. Objects are the connected components of a class."""

    has_classes = True
    own_settings = ("boundary", "all_symmetries", "strokes")
    losses = (*Task.losses, "binomial", "softmax", "dice")
    score_titles = {"mean_dice": "mean Dice; higher is better"}  # noqa: RUF012
    scoring_bytes = 30
    scored_as = "classes"
    makes_objects = True
    picture = Style(class_colours)

    def is_default_for(self, values: Sequence[int]) -> bool:
        return len(values) == 2

    def targets(self, data: TaskData) -> ClassTargets:
        """Two classes take one channel, unless the network, the loss or `--boundary` asks for two."""
        boundary, loss = data.settings["boundary"], data.settings["loss"] or ()
        values = () if boundary else data.values
        paired = data.channels == 2 if data.channels else boundary
        return ClassTargets(len(values) if len(values) > 2 else 2 if paired or "softmax" in loss else 1, values)

    def channel_meaning(self, targets: ClassTargets) -> dict[str, Any]:
        return {"classes": targets.values or ((1, 0) if targets.channels == 2 else (0, 1))}

    def default_loss(self, targets: ClassTargets) -> tuple[str, ...]:
        entropy = "softmax" if targets.channels > 1 else "binomial"
        return (entropy, "dice") if len(targets.values) > 2 else (entropy,)

    def head(self, targets: ClassTargets, loss: tuple[str, ...]) -> str:
        return "softmax" if targets.channels > 1 and "binomial" not in loss else "sigmoid"

    def is_sectionwise(self, data: TaskData) -> bool:
        return data.spacing[0] >= SINGLE_PICTURES

    def symmetries(self, data: TaskData, targets: ClassTargets) -> Symmetries | None:
        """Let classes that differ in direction change places under a move, and keep left and right classes apart."""
        if data.resumes_0_3 or not targets.values or data.settings["all_symmetries"]:
            return None
        found = data.choices.settle("Symmetry", lambda: _measure_symmetries(data, targets), None)
        return Symmetries.restore(found) if found else None

    def augmentations(self, data: TaskData, symmetries: Symmetries | None, depth: int) -> tuple[str, ...]:
        """Leave out rotation by free angles if classes differ in direction."""
        names = super().augmentations(data, symmetries, depth)
        return tuple(name for name in names if name != "rotate" or not symmetries or symmetries.rotates)

    def validate(self, data: ValidationData) -> Validation:
        """Score by the mean Dice. A thorough validation also finds the settings for `segment`."""
        scores = averaged([class_scores(part.comparison(is_probability=True), data.classes) for part in data.parts])
        result = Validation("mean_dice", scores, {**(data.kept or {}), **data.forced})
        return with_object_settings(result, data) if data.thorough else result

    def postprocess(self, prediction: Volume, given: Mapping[str, Any]) -> SegmentSettings:
        return connected_components(prediction, given)


def _measure_symmetries(data: TaskData, targets: ClassTargets) -> tuple[dict[str, Any] | None, str]:
    """Return the description of the moves that the classes allow, or None for all, with the reason."""
    pairs = lateral_pairs(data.examples, data.spacing)
    lateral = {value for pair in pairs for value in pair[1:]}
    directional, found = directional_classes(data.examples, targets.values, data.spacing, lateral)
    reasons = [f"classes {listed(directional)} differ only in direction"] if directional else []
    reasons += [f"classes {a} and {b} are a left and a right along {'zyx'[axis]}" for axis, a, b in pairs[:3]]
    if not reasons:
        return None, ""
    if pairs:
        flips = [None if axis in {pair[0] for pair in pairs} else rule for axis, rule in enumerate(found.flips)]
        found = replace(found, flips=tuple(flips), swaps={UNMOVED: found.swaps[UNMOVED]})
    if targets.channels == 1:  # One channel for two classes has no other to change places with.
        alone = {found.swaps[UNMOVED]: (1,), None: None}.get
        swaps = {order: (1,) for order, rule in found.swaps.items() if alone(rule)}
        found = replace(found, flips=tuple(map(alone, found.flips)), swaps=swaps)
    effects = ["flips and transpositions exchange them"] * found.is_directional
    if fixed := " or ".join(axis for axis, rule in zip("zyx", found.flips, strict=True) if not rule):
        effects.append(f"there is no flip along {fixed}")
    effect = ", and ".join(effects) or "patches keep their direction"
    return found.describe(), f"{'; '.join(reasons)}, so {effect} (--all-symmetries overrides this)"


def _one_hot(target: np.ndarray) -> list[np.ndarray]:
    return [~target[0], target[0]] if len(target) == 1 else list(target)


TASK = Classes()
