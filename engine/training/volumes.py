"""Opening the images and labels that a config names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...datasets.box import Triple
from ...datasets.cases import open_case
from ...datasets.examples import Example, open_labels, stacked
from ...datasets.intensity import Intensities, measure, normalized
from ...datasets.labels import Labels, index_labels
from ...datasets.points.drawing import heat_map
from ...datasets.points.placing import open_points
from ...datasets.points.tables import are_points, is_point_table
from ...datasets.volume import Volume, open_volume
from ...datasets.voxel_size import in_nanometres
from ..errors import InputError
from ..inference.cases import takes_cases
from ..networks.loading import load_network
from ..networks.model import Model
from ..segmentation.components import as_objects
from ..tasks.common.task import Task
from .config import Config, Labelled
from .frames import as_addresses
from .parent_steps import through_steps

READING = ("axes", "voxel_size", "channels", "zero", "ignore")
"""The settings that bear on how a volume is read."""


@dataclass(frozen=True)
class Opened:
    """An image and its labels, before their voxels have been looked at."""

    image: Volume
    labels: Labels
    offset: Triple
    source: dict[str, Any]  # The settings that open it again, as plain data.
    points: np.ndarray | None = None  # If the labels are points. They are blank until `with_heat_map` draws them.

    def read(self, task: Task | None, rule: str, dtype: str) -> tuple[Example, Intensities]:
        """Index the labels and measure the image. Returns the example, and the statistics of its intensities."""
        image, labels = self.image, self.labels
        intensities = measure(image, rule, labels.volume.box.shift(self.offset))
        has_ids = bool(task and task.has_ids)
        if has_ids:
            ids = open_volume(labels.volume, voxel_size=image.voxel_size)
            if (objects := as_objects(ids, labels.ignored)) is not ids:
                labels = replace(labels, volume=objects)
        if self.points is None:
            anchors = index_labels(labels, discrete=not task or task.discrete, refuse_blurred=not has_ids)
        else:  # So that patches and the held-out block go where the points are.
            heat = labels.volume
            near = replace(heat, dtype=np.dtype(np.uint8), fetch=lambda box: (heat.fetch(box) > 0).view(np.uint8))
            anchors = index_labels(replace(labels, volume=near))
        return Example(image, labels, self.offset, anchors, normalized(image, intensities, dtype)), intensities


def open_labelled(
    entry: Labelled, config: Config, task: Task | None, opener: Callable[..., Volume], stepped: Model | None = None
) -> Opened:
    """Open one entry of `volumes` or `validation`, with a function like `open_volume`.

    If the run starts from a `stepped` model, the image and its labels are put through that model's steps.
    """
    sources = entry.image
    if isinstance(sources, dict):
        inputs = load_network(config.net).inputs
        if sources.keys() != inputs.keys():
            raise InputError(f"The images are named {list(sources)}, but the network's inputs are {list(inputs)}.")
        sources = [source for name in inputs for source in _as_list(sources[name])]
    voxel_size = config.voxel_size and in_nanometres(config.voxel_size)
    sources, discrete = _as_list(sources), not task or task.discrete
    if stepped and takes_cases(stepped) and len(sources) == 1:
        expected = None if config.channels else stepped.image_channels
        image = open_case(sources[0], config.axes, voxel_size, config.channels, expected, opener)
    else:
        image = stacked([opener(source, config.axes, voxel_size) for source in sources])
        image = open_volume(image, channels=config.channels)
    points = _open_points(entry, config, task, image, bool(stepped))
    name = entry.label if isinstance(entry.label, str) else "the points"
    labels, offset = open_labels(
        image,
        entry.label if points is None else heat_map(points[:0], (1, 1, 1), name, image),
        entry.mask,
        entry.offset,
        ignored={config.ignore, 0 if config.zero == "unlabelled" else None},
        discrete=discrete,
        axes=config.axes,
        opener=opener,
    )
    if stepped:
        (image, labels), offset = through_steps(stepped, image, labels, offset, config, discrete), (0, 0, 0)
    source = {"volumes": [as_addresses(entry).as_table()], **config.as_table(READING)}
    return Opened(image, labels, offset, source, points)


def _open_points(
    entry: Labelled, config: Config, task: Task | None, image: Volume, is_stepped: bool
) -> np.ndarray | None:
    """Return an entry's points, or None if the task does not learn from points."""
    if not (task and task.has_points):
        if is_point_table(entry.label):
            raise InputError(f"{entry.label} holds points, which only --task points learns from.")
        return None
    if not are_points(entry.label):
        raise InputError(
            "The task is points, so each label must be a table of points. `znn measure` makes one of the centres of "
            "objects. To learn from a volume of labels, give another --task."
        )
    if entry.offset or config.zero == "unlabelled" or config.ignore is not None:
        raise InputError(
            "--label-offset, --zero and --ignore do not apply to points. Click on the image itself, and give a --mask "
            "if you clicked only in a part of it."
        )
    if is_stepped:
        raise InputError(f"{config.net} has steps of its own, so it cannot learn from points. Leave --net out.")
    return open_points(entry.label, image)


def _as_list(sources: Any) -> list:
    return sources if isinstance(sources, list) else [sources]


def require_alike(volumes: Sequence[Volume]) -> None:
    """Refuse volumes that differ in their number of channels."""
    for volume in volumes:
        if volume.shape[0] != volumes[0].shape[0]:
            raise InputError(
                f"{volumes[0].name} has {volumes[0].shape[0]} channels, but {volume.name} has {volume.shape[0]}. "
                "All must have the same; --channels selects some of an image's."
            )
