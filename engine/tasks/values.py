"""Regression: any real numbers for each voxel, such as a denoised image, another stain or a vector field."""

from collections.abc import Sequence

import numpy as np

from ...datasets.augment import like_axes
from ...datasets.box import Box
from ...datasets.examples import Example, sample_labels
from ...datasets.intensity.brightness import fit_relation
from ...datasets.symmetry import Symmetries, find_symmetries
from ...datasets.targets import Targets
from ..base.progress import log
from ..errors import InputError
from ..metrics.voxels import value_scores
from ..pictures.colours import Style, value_colours
from .common.task import Task, TaskData
from .common.validation import Validation, ValidationData, averaged

SMALLEST, LARGEST = 1e-33, 1e36
"""The limits of the targets' size, which leave float32 room for the network's errors."""


class ValueTargets(Targets):
    """The target is the label itself."""

    interpolated = True

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        mask = known[None, *inner.slices]
        return np.where(mask, labels[:, *inner.slices], 0), mask


class Values(Task):
    """The labels are the numbers to predict, in any unit and any number of channels."""

    is_probability = False
    score_titles = {"rmse": "root mean square error; lower is better"}  # noqa: RUF012
    scored_as = "values"
    picture = Style(value_colours)

    def targets(self, data: TaskData) -> ValueTargets:
        return ValueTargets(data.examples[0].labels.volume.shape[0])

    def target_moments(self, examples: Sequence[Example]) -> tuple[float, float]:
        sample = sample_labels(examples)
        if (size := np.abs(sample).max()) and not SMALLEST <= size <= LARGEST:
            raise InputError(
                f"The targets reach {size:.3g}, but a model's output must be between {SMALLEST:g} and {LARGEST:g} in "
                "size. Store them in another unit."
            )
        return float(sample.mean()), float(sample.std()) or 1.0

    def relation_to_image(self, examples: Sequence[Example]) -> dict[str, list[float]]:
        def block(example: Example, anchor: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            box = Box.of((1, 1, 1), anchor).grow((1, 32, 32)).intersect(example.labels.volume.box)
            return example.image.read(box.shift(example.offset)), *example.labels.read(box)

        count = -(-32 // len(examples))
        return fit_relation(block(each, anchor) for each in examples for anchor in each.index.spread(count))

    def symmetries(self, data: TaskData, targets: Targets) -> Symmetries:
        """Measure what each move does to the channels, since they may be the components of a vector."""
        scalars, asked = Symmetries.of_scalars(targets.channels), data.settings["augment"] or ()
        found = find_symmetries(data.examples, data.spacing, like_axes(data.spacing))
        if found.is_directional:
            log.info("The targets have a direction, so their channels turn with the voxels.")
            return found
        if data.resumes_0_3 and asked:
            return scalars
        # Where the labels show nothing, a user who asks for a move knows better.
        flips = scalars.flips if "flip" in asked and not any(found.flips) else found.flips
        return Symmetries(flips, scalars.swaps if "transpose" in asked and len(found.swaps) == 1 else found.swaps)

    def augmentations(self, data: TaskData, symmetries: Symmetries | None, depth: int) -> tuple[str, ...]:
        """Allow only exact moves. The target may be in the image's own units, so the image must keep its look."""
        assert symmetries
        if axes := " or ".join(axis for axis, rule in zip("zyx", symmetries.flips, strict=True) if not rule):
            log.info(f"The labels do not show what a flip along {axes} does to the targets, so none is made.")
        return ("flip",) * any(symmetries.flips) + ("transpose",) * (len(symmetries.swaps) > 1)

    def validate(self, data: ValidationData) -> Validation:
        scores = [value_scores(part.comparison(is_probability=False)) for part in data.parts]
        return Validation("rmse", averaged(scores))


TASK = Values()
