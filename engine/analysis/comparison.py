"""A prediction laid over its truth, and read with it block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...datasets.box import Box, Triple
from ...datasets.labels import as_ids
from ...datasets.selection import region_of
from ...datasets.volume import Volume
from ..errors import InputError
from ..progress import advance
from .overlap import Overlap
from .reading import recorded, stream_block


@dataclass(frozen=True)
class Comparison:
    prediction: Volume
    truth: Volume
    mask: Volume | None = None  # Shaped as the truth, and 0 where that is unknown.
    ignore: Sequence[float] = ()  # True values that mean unknown.
    offset: Triple = (0, 0, 0)  # Where the truth's first voxel lies in the prediction.

    @property
    def box(self) -> Box:
        """What is scored, in the prediction's coordinates."""
        return self.truth.box.shift(self.offset).intersect(computed_region(self.prediction))

    def with_true_labels(self) -> "Comparison":
        return replace(self, truth=as_ids(self.truth))

    def blocks(self, shape: Triple | None = None) -> Iterator[tuple[Box, np.ndarray, np.ndarray, np.ndarray]]:
        """Each block that has known voxels: its box, the c,z,y,x prediction and truth, and z,y,x `known`."""
        boxes, is_empty = list(self.box.blocks(shape or stream_block(self.box))), True
        for done, box in enumerate(boxes, 1):
            inner = box.shift(-step for step in self.offset)
            truth = self.truth.read(inner)
            known = np.ones(box.shape, bool) if self.mask is None else (self.mask.read(inner) != 0).all(axis=0)
            for value in self.ignore:
                known &= (truth != value).any(axis=0)
            if known.any():
                is_empty = False
                yield box, self.prediction.read(box), truth, known
            if self.truth.path:
                advance("Scoring", done, len(boxes))
        if is_empty:
            raise InputError(f"No voxel of {self.truth.name} is left to score. Check --mask and --ignore.")

    def overlap(self) -> Overlap:
        """The table of two volumes of labels."""
        shape = self.prediction.shape[1:]
        return Overlap.total(
            Overlap.of(truth[0], found[0], known, box, shape) for box, found, truth, known in self.blocks()
        )


def computed_region(prediction: Volume) -> Box:
    """The part of a prediction that holds results."""
    region = recorded(prediction, "region")
    if region is None:
        return prediction.box
    if np.size(region) != 6:
        raise InputError(f"The attribute 'region' of {prediction.name} must be a start and a stop, each z,y,x.")
    return Box.spanning(map(range, *np.reshape(region, (2, 3)))).intersect(prediction.box)


def within(prediction: Volume, roi: str | Box | None) -> Volume:
    """A prediction of which only the part in `roi` counts as computed."""
    if roi is None:
        return prediction
    region = region_of(roi, prediction.box).intersect(computed_region(prediction))
    if not region.size:
        raise InputError(f"{prediction.name} was computed only at {computed_region(prediction)}, away from --roi.")
    return replace(prediction, attributes={**prediction.attributes, "region": [region.start, region.stop]})


def compare(
    prediction: Volume, truth: Volume, mask: Volume | None, ignore: Sequence[float], offset: Triple | None
) -> Comparison:
    """Check that the volumes belong together."""
    if mask is not None and mask.box != truth.box:
        raise InputError(
            f"The mask {mask.name} is {mask.box.shape} in z,y,x, but the truth is {truth.box.shape}. They must agree."
        )
    if offset is None and prediction.box != truth.box:
        raise InputError(
            f"The prediction {prediction.name} is {prediction.box.shape} in z,y,x, but the truth {truth.name} is "
            f"{truth.box.shape}. If the truth is a crop, give its corner with --offset Z,Y,X; if its axes are in "
            "another order, name them with --truth-axes."
        )
    comparison = Comparison(prediction, truth, mask, ignore, offset or (0, 0, 0))
    if not prediction.box.contains(placed := truth.box.shift(comparison.offset)):
        raise InputError(f"The truth would lie at {placed}, outside the prediction ({prediction.box}). Check --offset.")
    if not comparison.box.size:
        raise InputError(f"{prediction.name} was computed only at {computed_region(prediction)}, away from the truth.")
    return comparison
