"""Counting from clicks: the network predicts a heat map with a Gaussian at each point, whose peaks are the objects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...datasets.box import Box, sizes_text
from ...datasets.points.drawing import heat_map
from ...datasets.points.width import SIGMAS_IN_RADIUS
from ...datasets.predictions import as_probabilities, stream_block
from ...datasets.symmetry import Symmetries
from ...datasets.targets import Targets
from ...datasets.volume import Volume, open_volume
from ..errors import InputError
from ..metrics.instances import matching_scores
from ..metrics.points import match_points
from ..pictures.colours import Style, heat_colours
from ..segmentation.peaks import PeakSettings
from ..segmentation.settings import checked_number
from .common.objects import ObjectTargets
from .common.task import Task, TaskData
from .common.validation import LEVELS, ScoredPart, Validation, ValidationData, averaged

THRESHOLD = 0.3
"""The height that a peak needs until validation finds a better one."""
LUCK = 2
"""A threshold that saves no more mistakes than this, or than the root of their number, may owe that to chance."""
WIDEST = 64
"""The largest sigma that a heat map may record, in voxels."""


class HeatTargets(ObjectTargets):
    """The labels are the heat map already, since a warp would lose single voxels."""

    interpolated = True

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        mask = known[None, *inner.slices]
        return labels[:, *inner.slices] * mask, mask


class Points(Task):
    """The labels are one click on each object."""

    has_points = True
    makes_objects = True
    scored_as = "points"
    losses = ("binomial", "square")
    score_titles = {"f1": "F1 of matched points; higher is better"}  # noqa: RUF012
    scoring_bytes = 40
    picture = Style(heat_colours)

    def targets(self, data: TaskData) -> HeatTargets:
        sigma = self.fixed_settings(data)["sigma"]
        count = sum(example.labels.volume.attributes["points"] for example in data.examples)
        text = f"{count:,} clicked, each drawn with a sigma of {sizes_text(sigma)} voxels, half an object's radius"
        data.choices.settle("Points", lambda: (sigma, text), sigma)
        return HeatTargets(1)

    def fixed_settings(self, data: TaskData) -> dict[str, Any]:
        return {"sigma": data.examples[0].labels.volume.attributes["sigma"]}

    def default_loss(self, targets: Targets) -> tuple[str, ...]:
        return ("binomial",)

    def symmetries(self, data: TaskData, targets: Targets) -> Symmetries:
        return Symmetries.of_scalars(1)

    def augmentations(self, data: TaskData, symmetries: Symmetries | None, depth: int) -> tuple[str, ...]:
        return tuple(name for name in super().augmentations(data, symmetries, depth) if name != "empty")

    def validate(self, data: ValidationData) -> Validation:
        sigma = data.examples[0].labels.volume.attributes["sigma"]
        kept = (data.kept or {}).get("threshold", THRESHOLD)
        counts = np.array([_counts(part, sigma, [*LEVELS, kept]) for part in data.parts])
        true, found, matched = counts.sum(axis=0)[:-1].T
        threshold = _best_threshold(found + true - 2 * matched, kept) if data.tune else kept
        chosen = counts[:, [*LEVELS, kept].index(threshold)].sum(axis=0).tolist()
        return Validation("f1", averaged([matching_scores(*chosen)]), {"sigma": sigma, "threshold": threshold})

    def postprocess(self, prediction: Volume, given: Mapping[str, Any]) -> PeakSettings:
        for name in given.keys() & {"offsets", "only", "min_size", "min_peak", "smoothing", "split", "background"}:
            raise InputError(f"--{name.replace('only', 'class').replace('_', '-')} does not apply to points.")
        sigma = np.asarray(prediction.attributes.get("sigma", ()))
        is_recorded = sigma.shape == (3,) and sigma.dtype.kind in "fi" and ((sigma > 0) & (sigma <= WIDEST)).all()
        if prediction.shape[0] != 1 or not is_recorded:
            raise InputError(
                f"{prediction.name} is not a heat map of one channel that records its sigma. Predict it with a model "
                "that learnt from points. For an array from `predict`, give model=."
            )
        sigma = np.where([bool(given.get("sections")), False, False], 0.25, sigma)
        threshold = checked_number({**prediction.attributes, **given}, "threshold", THRESHOLD)
        heat = as_probabilities(replace(prediction, attributes={**prediction.attributes, "task": self.name}))
        return PeakSettings(heat, tuple(sigma.tolist()), threshold)


def _best_threshold(mistakes: np.ndarray, usual: float) -> float:
    """Choose among `LEVELS`, from the mistakes at each. The `usual` one stays unless another is plainly better."""
    fewest, distances = mistakes.min(), np.abs(LEVELS - usual)
    if mistakes[distances.argmin()] <= fewest + max(LUCK, np.sqrt(fewest)):
        return usual
    best = LEVELS[mistakes <= fewest + np.sqrt(fewest) / 2]
    return float(best[len(best) // 2])


def _counts(part: ScoredPart, sigma: list[float], levels: list[float]) -> list[tuple[int, int, int]]:
    """Count the true, found and matched points of a part at each threshold.

    A peak that has no partner is left out if it is near a point that lies beyond the part or its mask.
    """
    settings = PeakSettings(open_volume(part.prediction, "czyx"), tuple(sigma), min(levels))
    box = settings.volume.box
    peaks = np.concatenate([settings.peaks(block) for block in box.blocks(stream_block(box))])
    peaks = peaks[part.known[*peaks[:, :3].astype(int).T]]
    true, voxels = np.argwhere((part.truth == 1) & part.known), tuple(peaks[:, :3].astype(int).T)
    own, near = heat_map(true, sigma, "", settings.volume).read()[0], np.exp(-(SIGMAS_IN_RADIUS**2) / 2)
    is_excused = (part.truth[voxels] >= near) & (part.truth[voxels] > own[voxels])
    counts = []
    for level in levels:
        is_kept = peaks[:, 3] > level
        is_matched = match_points(peaks[is_kept, :3], true, np.multiply(sigma, SIGMAS_IN_RADIUS)) >= 0
        counts.append((len(true), int((is_matched | ~is_excused[is_kept]).sum()), int(is_matched.sum())))
    return counts


TASK = Points()
