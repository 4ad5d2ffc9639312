"""Instance segmentation by the signed distance from each voxel to the nearest border of an object.

A border voxel is one that shares a face with another id. Its distance is 1/2 whatever the voxel's shape, so objects
that touch have a valley between them even across thick sections. Distances are positive inside objects and negative
outside, are measured in the voxel's finest side, and are clipped at `FARTHEST`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...datasets.box import Box, Triple
from ...datasets.edges import NEAREST, ends
from ...datasets.examples import Example
from ...datasets.sections import is_sectioned
from ...datasets.volume import Volume
from ..errors import InputError
from ..pictures.colours import Style, signed_colours
from ..segmentation.settings import SegmentSettings, agglomeration
from .common.objects import ObjectTargets, ObjectTask
from .common.task import TaskData
from .common.tuning import validate_affinities
from .common.validation import Validation, ValidationData

FARTHEST = 8.0
"""The largest distance, in the finest voxel sides."""
UNTUNED = {"background": 0.5, "threshold": 0.62}
"""The settings of `segment` that suit exact distances. They are the affinities at distances of 0 and 1."""
ENOUGH = 0.25
"""The labels must settle the distance of this share of the labelled voxels that lie beside a border."""


@dataclass(frozen=True)
class DistanceTargets(ObjectTargets):
    """The signed distance, wherever no unknown voxel could hide a nearer border."""

    sides: tuple[float, ...]  # The voxel's z,y,x sides. With only y and x, each section is measured by itself.

    @property
    def reach(self) -> tuple[Sequence[int], Sequence[int]]:
        steps = [0, *(int((FARTHEST - 0.5) / side) + 1 for side in self.sides)][-3:]
        return steps, steps

    def binned(self, factor: Triple) -> "DistanceTargets":
        return replace(self, sides=tuple(np.multiply(self.sides, factor[-len(self.sides) :]).tolist()))

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        distance, is_settled = self.measure(labels[0], known, inner)
        return np.where(labels[:, *inner.slices] != 0, distance, -distance) * is_settled, is_settled[None]

    def measure(self, ids: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the unsigned z,y,x distances in `inner`, and which of them no unknown voxel could change."""
        is_border, may_be_border = np.zeros(ids.shape, bool), ~known
        for offset in NEAREST[-len(self.sides) :]:
            here, there = ends(ids.shape, offset)
            is_seen = known[here] & known[there]
            differs = (ids[here] != ids[there]) & is_seen
            for end in here, there:
                is_border[end] |= differs
                may_be_border[end] |= ~is_seen
        distance = self._distance_to(is_border, inner)
        return distance, known[inner.slices] & (distance <= self._distance_to(may_be_border, inner))

    def _distance_to(self, marked: np.ndarray, inner: Box) -> np.ndarray:
        """Return 1/2 plus the Euclidean distance to the nearest marked voxel, clipped, for the voxels of `inner`.

        It looks no further than the clipping, which makes it several times as fast as SciPy's transform.
        """
        squares = ~marked * np.float32((FARTHEST - 0.5) ** 2)
        for axis, side in enumerate((np.inf, *self.sides)[-3:]):
            lines, start, stop = np.moveaxis(squares, axis, 0), inner.start[axis], inner.stop[axis]
            least = lines[start:stop].copy(order="K")
            for step in range(1, self.reach[0][axis]):
                nearer = np.minimum(lines[start - step : stop - step], lines[start + step : stop + step])
                np.minimum(least, nearer + np.float32(step * side) ** 2, out=least)
            squares = np.moveaxis(least, 0, axis)
        return np.sqrt(squares) + np.float32(0.5)


class Distance(ObjectTask):
    """Objects come from a watershed of the distance, whose fragments merge unless a valley lies between them."""

    is_probability = False
    picture = Style(lambda _: signed_colours("distance inside a border", -FARTHEST, FARTHEST))

    def targets(self, data: TaskData) -> DistanceTargets:
        """Measure in 3D, or within each section if too few of the labelled serial sections adjoin."""
        for sides in data.spacing, *[data.spacing[1:]] * is_sectioned(data.spacing):
            if _settled_share(targets := DistanceTargets(1, sides), data.examples) >= ENOUGH:
                return targets
        raise InputError(
            "The labels show too few borders to measure distances from. Label all objects and the background in a "
            "block that is several sections thick, or use --task affinities, which also learns from scattered labels."
        )

    def target_moments(self, examples: Sequence[Example]) -> tuple[float, float]:
        return 0.0, FARTHEST / 2

    def validate(self, data: ValidationData) -> Validation:
        return validate_affinities(replace(data, predictions=[_affinities(each[0]) for each in data.predictions]))

    def postprocess(self, prediction: Volume, given: Mapping[str, Any]) -> SegmentSettings:
        if prediction.shape[0] != 1 or prediction.dtype.kind not in "fi":
            raise InputError(f"{prediction.name} is not one channel of signed distances. Give another --task.")
        for name in given.keys() & {"offsets", "only"}:
            raise InputError(f"--{name.replace('only', 'class')} does not apply to distances. Leave it out.")

        def fetch(box: Box) -> np.ndarray:
            outer = box.grow((1, 1, 1), (0, 0, 0)).intersect(prediction.box)
            return _affinities(prediction.read(outer)[0])[:, *box.relative_to(outer).slices]

        attributes = {**UNTUNED, **prediction.attributes, "task": "affinities", "offsets": NEAREST}
        affinities = replace(prediction, shape=(3, *prediction.shape[1:]), dtype=np.dtype(np.float32), fetch=fetch)
        return agglomeration(replace(affinities, attributes=attributes), given)


def _affinities(distance: np.ndarray) -> np.ndarray:
    """Turn z,y,x distances into nearest-neighbour affinities: 0.5 on an object's surface, and 0.73 two voxels in."""
    affinities = np.zeros((3, *distance.shape), np.float32)
    for channel, offset in zip(affinities, NEAREST, strict=True):
        here, there = ends(distance.shape, offset)
        channel[here] = 0.5 + 0.5 * np.tanh(np.add(distance[here], distance[there], dtype=np.float32) / 8)
    return affinities


def _settled_share(targets: DistanceTargets, examples: Sequence[Example]) -> float:
    """Estimate the share of the labelled voxels beside a border whose distance the labels settle."""
    settled = labelled = 0
    for example in examples[:: len(examples) // 5 + 1]:
        for anchor in example.index.spread(16):
            inner = Box.of((1, 1, 1), anchor).grow((2, 24, 24))
            outer = inner.grow(*targets.reach)
            ids, known = example.labels.read_padded(outer)
            distance, is_settled = targets.measure(ids[0], known, inner.relative_to(outer))
            is_beside = known[inner.relative_to(outer).slices] & (distance > 1) & (distance < 3)
            settled, labelled = settled + np.sum(is_beside & is_settled), labelled + np.sum(is_beside)
    return settled / max(labelled, 1)


TASK = Distance()
