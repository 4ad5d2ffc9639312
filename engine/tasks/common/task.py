"""The class that every task extends. docs/new-task.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ....datasets.edges import Offsets
from ....datasets.examples import Example
from ....datasets.sections import is_sectioned
from ....datasets.symmetry import Symmetries
from ....datasets.targets import Targets
from ....datasets.volume import Volume
from ...base.choices import Choices
from ...errors import InputError
from ...pictures.colours import Style
from ...segmentation.peaks import PeakSettings
from ...segmentation.settings import SegmentSettings
from .validation import Validation, ValidationData


@dataclass(frozen=True)
class TaskData:
    """What a task may look at when it makes its choices for a run."""

    examples: Sequence[Example]  # The images and labels to train on.
    values: tuple[int, ...]  # The label values. Classes are in the order of their channels.
    spacing: tuple[float, ...]  # The voxel's z,y,x sides, as multiples of the finest.
    settings: Mapping[str, Any]  # The settings of `train`, by name. None means that the user left the choice open.
    channels: int | None = None  # The output channels of the user's network or the parent's. None for a preset.
    parent_offsets: Offsets | None = None  # The affinities that the parent predicts.
    resumes_0_3: bool = False  # A run that znn 0.3 began goes on with the symmetries that it had.
    choices: Choices = field(default_factory=Choices)  # For what is measured: the plan prints it, and a run keeps it.


class Task(ABC):
    """One kind of thing that a network can learn: how it is trained, scored, turned into objects and drawn."""

    has_classes = False
    """Whether each label value is a class, which means the same in every volume."""
    has_ids = False
    """Whether each label value but 0 is a separate object. With neither this nor classes, labels are real numbers."""
    has_points = False
    """Whether the labels are points, which reach the task as a heat map: see `datasets/points`."""
    is_probability = True
    """Whether the predicted channels lie in [0, 1]."""
    own_settings: tuple[str, ...] = ()
    """The settings of `train` that only this task takes. Giving one chooses the task."""
    losses: tuple[str, ...] = ("square", "square-square")
    """The losses that a user may ask for."""
    score_titles: Mapping[str, str]
    """The report's title for each name that `validate` may give its leading score."""
    scoring_bytes = 20
    """The memory that `validate` takes for each voxel."""
    scored_as: Literal["classes", "instances", "points", "values"]
    """The scores that `znn eval` gives by default. For instances, it segments the prediction first."""
    makes_objects = False
    """Whether `postprocess` turns a prediction into objects."""
    picture: Style
    """How the truth and the prediction are coloured."""

    @property
    def name(self) -> str:
        """The name of the task's module, which `--task` takes and which models and predictions record."""
        return type(self).__module__.rpartition(".")[2]

    @property
    def discrete(self) -> bool:
        """Whether the labels are whole numbers, from which the targets are derived."""
        return self.has_classes or self.has_ids

    def is_default_for(self, values: Sequence[int]) -> bool:
        """Whether labels with these distinct values plainly ask for this task, so that `--task` is not needed."""
        return False

    @abstractmethod
    def targets(self, data: TaskData) -> Targets:
        """Choose what the network is to give for a patch of labels."""

    def channel_meaning(self, targets: Any) -> dict[str, Any]:
        """Return the fields of `Model` that say what the channels of these targets are."""
        return {}

    def fixed_settings(self, data: TaskData) -> dict[str, Any]:
        """Return the settings for `segment` that follow from the labels, so that a run with no validation has them."""
        return {}

    def default_loss(self, targets: Any) -> tuple[str, ...]:
        """Return the names of the losses whose sum is minimised, unless the user names others."""
        return ("square",)

    def head(self, targets: Any, loss: tuple[str, ...]) -> str | None:
        """Return "sigmoid" or "softmax" for the network to end in, or None for a linear output."""
        return "sigmoid" if self.is_probability else None

    def target_moments(self, examples: Sequence[Example]) -> tuple[float, float] | None:
        """Return the mean and the spread to which a linear output near 0 ± 1 is scaled, or None for no scaling."""
        return None

    def relation_to_image(self, examples: Sequence[Example]) -> dict[str, list[float]]:
        """Return how the targets follow the image's brightness, as `fit_relation` does, or nothing if they do not."""
        return {}

    def is_sectionwise(self, data: TaskData) -> bool:
        """Whether the labels cannot show what continues along z, so that each object must stay in one section."""
        return False

    def symmetries(self, data: TaskData, targets: Any) -> Symmetries | None:
        """Find the flips and transpositions that the labels allow, and how each changes the channels.

        None allows all of them. That is right for any target that is derived from the labels after they have moved.
        """
        return None

    def augmentations(self, data: TaskData, symmetries: Symmetries | None, depth: int) -> tuple[str, ...]:
        """Return the default augmentations for patches of `depth` sections."""
        sections = ("misalign", "missing") if is_sectioned(data.spacing) and depth > 1 else ()
        warps, looks = ("rotate", "scale", "elastic"), ("intensity", "gamma", "fading", "noise", "blur")
        counts = data.examples[0].index.counts()
        has_background = counts[min(counts)] > sum(counts.values()) / 2
        return ("flip", "transpose", *warps, *looks, *sections, *["empty"] * has_background)

    @abstractmethod
    def validate(self, data: ValidationData) -> Validation:
        """Score predictions as `znn eval` would, and find the settings with which `znn segment` does best."""

    def segmenting_bytes(self, shape: Sequence[int], offsets: Offsets | None) -> int:
        """Return the memory in which `validate` segments a part of this z,y,x shape, beside `scoring_bytes`."""
        return 0

    def postprocess(self, prediction: Volume, given: Mapping[str, Any]) -> SegmentSettings | PeakSettings:
        """Choose how `znn segment` turns a prediction into objects. `given` holds the options that the user gave."""
        raise InputError(
            f"{prediction.name} is '{self.name}', which gives no objects. If its channels are probabilities of classes "
            "or affinities, say so with --task."
        )
