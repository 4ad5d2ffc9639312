"""Instance segmentation by affinities: the probability that two nearby voxels belong to one object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...datasets.box import Box, Triple, triple
from ...datasets.edges import NEAREST, binned_offsets
from ...datasets.predictions import FEW
from ...datasets.targets import HEAVIEST, RARE, choose
from ...datasets.volume import Volume
from ..errors import InputError
from ..pictures.colours import Style, affinity_colours
from ..segmentation.settings import LONGEST_OFFSET, SegmentSettings, agglomeration
from .common.objects import ObjectTargets, ObjectTask
from .common.task import TaskData
from .common.tuning import validate_affinities
from .common.validation import Validation, ValidationData

LONG_RANGE = 4
"""The reach of the long affinities, in the finest voxel sides."""


@dataclass(frozen=True)
class AffinityTargets(ObjectTargets):
    """A channel for each offset: 1 where voxel v and v + offset belong to one object."""

    offsets: tuple[Triple, ...] = ()
    only_visible = True  # The network cannot tell what an edge joins if its far end lies well outside the input.

    @property
    def reach(self) -> tuple[Sequence[int], Sequence[int]]:
        steps = np.array([(0, 0, 0), *self.offsets])
        return (-steps.min(0)).tolist(), steps.max(0).tolist()

    def binned(self, factor: Triple) -> "AffinityTargets":
        return replace(self, offsets=binned_offsets(self.offsets, factor))

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        """An edge is known if both its ends are. Its mask is 2, not 1, if it lies between two objects."""
        ids, solid = labels[0], labels[0] != 0
        target, mask = np.empty((self.channels, *inner.shape), bool), np.empty((self.channels, *inner.shape), np.uint8)
        here = inner.slices
        for c, offset in enumerate(self.offsets):
            there = inner.shift(offset).slices
            same, both = ids[here] == ids[there], solid[here] & solid[there]
            target[c] = same & both
            mask[c] = (known[here] & known[there]).view(np.uint8) * (1 + (both & ~same).view(np.uint8))
        return target, mask

    def count(self, target: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Count, for each channel, the edges within objects, those between objects, and all."""
        kinds = target & (mask > 0), mask > 1, mask
        return np.array([[np.count_nonzero(kind[c]) for kind in kinds] for c in range(self.channels)])

    def weigh(self, target: np.ndarray, mask: np.ndarray, balance: str, counts: np.ndarray | None) -> np.ndarray:
        weight = (mask > 0).astype(np.float32)
        if balance == "none":
            return weight
        for c, (within, between, edges) in enumerate(self.count(target, mask) if counts is None else counts):
            if balance != "auto" and 0 < within < edges:
                weight[c] *= choose(target[c], 1 - within / edges, within / edges)
            if balance == "auto" and 0 < between < within:  # One missed boundary merges two objects.
                weight[c] *= choose(mask[c] > 1, min(np.sqrt(within / between), HEAVIEST), 1)
            if balance == "auto" and 0 < within < RARE * edges:
                weight[c] *= choose(target[c], min(np.sqrt(RARE * edges / within), HEAVIEST), 1)
        return weight


class Affinities(ObjectTask):
    """Objects come from a watershed of the affinities, whose fragments are then agglomerated."""

    own_settings = ("offsets", "malis")
    losses = (*ObjectTask.losses, "binomial", "dice")
    picture = Style(affinity_colours)

    def is_default_for(self, values: Sequence[int]) -> bool:
        return len(values) >= FEW

    def targets(self, data: TaskData) -> AffinityTargets:
        """Take the user's offsets or the parent's, or else the nearest neighbours and a longer edge along each axis."""
        offsets = data.settings["offsets"] or data.parent_offsets or ("short" if data.channels == 3 else "long")
        if isinstance(offsets, str):
            reach = np.diag([-max(round(LONG_RANGE / side), 1) for side in data.spacing])
            offsets = NEAREST + tuple(triple(row) for row in reach if offsets == "long" and row.min() < -1)
            if data.channels != len(offsets) and self.is_sectionwise(data):
                offsets = tuple(offset for offset in offsets if not offset[0])
        if (0, 0, 0) in offsets or len(set(offsets)) < len(offsets) or np.abs(offsets).max() > LONGEST_OFFSET:
            raise InputError(
                "Each of the offsets must differ from the others and from 0,0,0, "
                f"and reach at most {LONGEST_OFFSET} voxels."
            )
        return AffinityTargets(len(offsets), tuple(map(triple, offsets)))

    def channel_meaning(self, targets: AffinityTargets) -> dict[str, Any]:
        return {"offsets": targets.offsets}

    def default_loss(self, targets: AffinityTargets) -> tuple[str, ...]:
        return ("binomial",)

    def validate(self, data: ValidationData) -> Validation:
        return validate_affinities(data)

    def postprocess(self, prediction: Volume, given: Mapping[str, Any]) -> SegmentSettings:
        return agglomeration(prediction, given)


TASK = Affinities()
