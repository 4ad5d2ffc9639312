"""A prediction laid over its truth, and read with it block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...datasets.box import Box, Triple
from ...datasets.labels import Labels, as_ids, is_coloured, is_set
from ...datasets.placement import Grid
from ...datasets.placement.masks import both
from ...datasets.placement.overlay import filled, overlay
from ...datasets.predictions import computed_region, recorded, stream_block
from ...datasets.unknown_values import unknown_values
from ...datasets.volume import Volume
from ..base.progress import advance
from ..errors import InputError
from .contingency import ContingencyTable


class NothingToScore(InputError):
    """The truth is unknown everywhere, as in a frame that nobody has labelled."""


@dataclass(frozen=True)
class Comparison:
    """A prediction and its truth on one grid, with what tells the known voxels from the unknown."""

    prediction: Volume
    truth: Volume
    mask: Volume | None = None  # One channel over the truth, and 0 where that is unknown.
    ignore: Sequence[float] = ()  # True values that mean unknown.
    offset: Triple = (0, 0, 0)  # Where the truth's first voxel lies in the prediction.
    voxel_size: Sequence[float] | None = None  # The z,y,x sides in nm, by whichever file states them.
    is_probability: bool = False  # Whether the prediction's task says that it holds probabilities.

    @property
    def box(self) -> Box:
        """The box that is scored, in the prediction's coordinates."""
        return self.truth.box.shift(self.offset).intersect(computed_region(self.prediction))

    def with_true_labels(self) -> "Comparison":
        """Return the comparison with its truth read as whole numbers."""
        return replace(self, truth=as_ids(self.truth))

    def blocks(self, shape: Triple | None = None) -> Iterator[tuple[Box, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each block that has known voxels: its box, the c,z,y,x prediction and truth, and z,y,x `known`."""
        boxes, is_empty = list(self.box.blocks(shape or stream_block(self.box))), True
        for done, box in enumerate(boxes, 1):
            inner = box.shift(-step for step in self.offset)
            truth = self.truth.read(inner)
            known = np.ones(box.shape, bool) if self.mask is None else is_set(self.mask.read(inner)[0])
            for value in self.ignore:
                known &= (truth != value).any(axis=0)
            if known.any():
                is_empty = False
                yield box, self.prediction.read(box), truth, known
            if self.truth.path:
                advance("Scoring", done, len(boxes))
        if is_empty:
            raise NothingToScore(f"No voxel of {self.truth.name} is left to score. Check --mask and --ignore.")

    def contingency_table(self) -> ContingencyTable:
        """Count the contingency table of the known voxels. Both volumes must hold labels."""
        shape = self.prediction.shape[1:]
        return ContingencyTable.total(
            ContingencyTable.of(truth[0], found[0], known, box, shape) for box, found, truth, known in self.blocks()
        )


def compare(
    prediction: Volume,
    truth: Volume,
    mask: Volume | None,
    ignore: Sequence[float],
    offset: Triple | None,
    discrete: bool,
    classes: Sequence[int] | None,
) -> Comparison:
    """Lay the truth and its mask over the prediction. A `discrete` truth holds labels, of these `classes` if given."""
    labels = Labels(filled(truth), mask, tuple(ignore))
    if discrete and is_coloured(truth):
        labels = replace(labels, volume=as_ids(labels.volume))
    labels, start = overlay(labels, Grid.of(prediction), offset, discrete, "--offset")
    if discrete and labels.volume.shape[0] == 1:
        ignore = [*ignore, *unknown_values([labels], classes or recorded(prediction, "classes") or ())]
    box = labels.volume.box.shift(start)
    known = both(labels.mask, prediction.unmasked and prediction.unmasked.crop(box))
    voxel_size = prediction.voxel_size or truth.voxel_size
    comparison = Comparison(filled(prediction), labels.volume, known, ignore, start, voxel_size)
    if not comparison.box.size:
        raise InputError(f"{prediction.name} was computed only at {computed_region(prediction)}, away from the truth.")
    return comparison
