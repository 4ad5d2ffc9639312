"""The two ways to cut one block into fragments: a watershed of affinities, and components of probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.measure import label
from skimage.segmentation import watershed

from .edges import NEAREST, Offsets, ends

SEED_SMOOTHING = 1.0  # Voxels.
THIN = 7  # A gap narrower than this many voxels is a border between objects, and a wider one is background.


@dataclass(frozen=True)
class Watershed:
    """Basins of the affinities, small enough that few of them cross a true border."""

    offsets: Offsets
    background: float  # A voxel with no nearest affinity above this belongs to no object.
    flat: bool  # Keep each fragment within a section.
    sections: bool  # Keep each object within a section.

    def fragments(self, affinities: np.ndarray) -> np.ndarray:
        inside, strongest = voxel_affinities(affinities, self.offsets, self.flat)
        is_object = strongest > self.background
        if self.flat:
            return _stacked([_basins(*planes) for planes in zip(inside, is_object, strict=True)])
        return _basins(inside, is_object)

    def affinities(self, affinities: np.ndarray) -> np.ndarray:
        return affinities


@dataclass(frozen=True)
class Components:
    """Connected voxels of one class."""

    threshold: float
    channels: Sequence[int]  # Those that stand for objects.
    sections: bool
    offsets = NEAREST

    @property
    def flat(self) -> bool:
        return self.sections

    def fragments(self, probabilities: np.ndarray) -> np.ndarray:
        """Each voxel's class, counted from 1. `connected` then tells its components apart."""
        chosen = probabilities[list(self.channels)]
        return np.where(chosen.max(axis=0) > self.threshold, chosen.argmax(axis=0) + 1, 0)

    def affinities(self, probabilities: np.ndarray) -> np.ndarray:
        classes = self.fragments(probabilities)
        return np.stack([classes == np.roll(classes, 1, axis) for axis in range(3)])


Method = Watershed | Components


def connected(ids: np.ndarray, flat: bool) -> np.ndarray:
    """Ids from 1 for the parts of equal value that share faces, within each section if `flat`. 0 stays."""
    return _stacked([label(plane, connectivity=1) for plane in ids]) if flat else label(ids, connectivity=1)


def voxel_affinities(affinities: np.ndarray, offsets: Offsets, flat: bool) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the greatest of the nearest edges that meet at each voxel. Edges out of the array do not count."""
    total, count, strongest = np.zeros((3, *affinities.shape[1:]), np.float32)
    for channel, offset in zip(affinities, offsets, strict=True):
        if is_nearest(offset) and not (flat and offset[0]):
            here, there = ends(channel.shape, offset)
            for end in (here, there):
                total[end] += channel[here]
                count[end] += 1
                np.maximum(strongest[end], channel[here], out=strongest[end])
    return total / np.maximum(count, 1), strongest


def is_nearest(offset: Sequence[int]) -> bool:
    return sum(map(abs, offset)) == 1


def background_share(is_empty: np.ndarray) -> float:
    """The share of z,y,x voxels that lie in empty space too wide to be a border between objects."""
    return float(ndimage.minimum_filter(is_empty, (1, THIN, THIN)).mean())


def _basins(inside: np.ndarray, is_object: np.ndarray) -> np.ndarray:
    smooth = ndimage.gaussian_filter(inside, SEED_SMOOTHING) * is_object
    seeds = ndimage.label((smooth == ndimage.maximum_filter(smooth, 3)) & is_object)[0]
    return watershed(-inside, seeds, mask=is_object)


def _stacked(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Sections of ids, with no id in two of them."""
    ids = np.stack(planes)
    counts = ids.max(axis=(1, 2), keepdims=True)
    return np.where(ids, ids + counts.cumsum(axis=0) - counts, 0)
