"""What a network should give for some labels, and how much each of its outputs counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .box import Box, Triple
from .labels import Labels

RARE = 0.1
"""Under 'auto' balance, a class with less than this share of a patch weighs more."""
HEAVIEST = 5.0


@dataclass(frozen=True)
class Targets:
    """Regression: the target is the label. Subclasses derive theirs.

    `encode` takes c,z,y,x labels and the z,y,x mask of the known ones, and gives a target and its mask for the
    box `inner`. Round that box there must be a margin of `reach`.
    """

    channels: int

    @property
    def reach(self) -> tuple[Sequence[int], Sequence[int]]:
        return (0, 0, 0), (0, 0, 0)

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        mask = known[None, *inner.slices]
        return np.where(mask, labels[:, *inner.slices], 0), mask

    def count(self, target: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The known voxels of each kind, on which balance depends."""
        return np.zeros(0)

    def weigh(self, target: np.ndarray, mask: np.ndarray, balance: str, counts: np.ndarray | None) -> np.ndarray:
        """Weights, 0 outside the mask. `counts` are the whole volume's under 'global' balance, and else None."""
        return mask

    def count_all(self, labels: Labels) -> np.ndarray:
        """`count` for a whole volume."""
        total = np.zeros(())
        for box in labels.volume.box.blocks((32, 256, 256)):
            values, known = labels.read(box)
            margins = list(zip(*self.reach, strict=True))
            padded = np.pad(values, [(0, 0), *margins]), np.pad(known, margins)
            total = total + self.count(*self.encode(*padded, Box.of(box.shape, self.reach[0])))
        return total


@dataclass(frozen=True)
class Classes(Targets):
    """A channel for each of `values`, or one for the higher of two. With no values, ZNN's [label > 0, label = 0]."""

    values: tuple[int, ...] = ()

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
                weight *= _choose(plane, factor, 1)
        return weight


@dataclass(frozen=True)
class Affinities(Targets):
    """1 where voxel v and v + offset belong to one object. An edge is known if both its ends are."""

    offsets: tuple[Triple, ...] = ()

    @property
    def reach(self) -> tuple[Sequence[int], Sequence[int]]:
        steps = np.array([(0, 0, 0), *self.offsets])
        return (-steps.min(0)).tolist(), steps.max(0).tolist()

    def encode(self, labels: np.ndarray, known: np.ndarray, inner: Box) -> tuple[np.ndarray, np.ndarray]:
        """The mask is 2, not 1, for an edge between two objects."""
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
        """For each channel: the edges within objects, those between objects, and all."""
        kinds = target & (mask > 0), mask > 1, mask
        return np.array([[np.count_nonzero(kind[c]) for kind in kinds] for c in range(self.channels)])

    def weigh(self, target: np.ndarray, mask: np.ndarray, balance: str, counts: np.ndarray | None) -> np.ndarray:
        weight = (mask > 0).astype(np.float32)
        if balance == "none":
            return weight
        for c, (within, between, edges) in enumerate(self.count(target, mask) if counts is None else counts):
            if balance != "auto" and 0 < within < edges:
                weight[c] *= _choose(target[c], 1 - within / edges, within / edges)
            if balance == "auto" and 0 < between < within:  # One missed boundary merges two objects.
                weight[c] *= _choose(mask[c] > 1, min(np.sqrt(within / between), HEAVIEST), 1)
            if balance == "auto" and 0 < within < RARE * edges:
                weight[c] *= _choose(target[c], min(np.sqrt(RARE * edges / within), HEAVIEST), 1)
        return weight


def _one_hot(target: np.ndarray) -> list[np.ndarray]:
    return [~target[0], target[0]] if len(target) == 1 else list(target)


def _choose(condition: np.ndarray, yes: float, no: float) -> np.ndarray:
    """As `numpy.where`, but several times faster."""
    return condition * np.float32(yes - no) + np.float32(no)
