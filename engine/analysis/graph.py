"""The graph of fragments, and the objects that it gives at a threshold."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .merging import cut, merge_history
from .overlap import group


class Contacts(NamedTuple):
    """The affinities between pairs of fragments, with first < second."""

    first: np.ndarray
    second: np.ndarray
    squares: np.ndarray  # Their sum of squares.
    edges: np.ndarray  # Their number.
    faces: np.ndarray  # The number that join nearest voxels.

    @classmethod
    def of(cls, one: np.ndarray, other: np.ndarray, affinities: np.ndarray, nearest: bool) -> "Contacts":
        """From the fragments at the ends of single edges."""
        edges = np.ones(len(one), np.int32)
        return cls.joined([cls(one, other, np.square(affinities, dtype=float), edges, edges * nearest)])

    @classmethod
    def joined(cls, parts: Sequence["Contacts"]) -> "Contacts":
        """One row for each pair."""
        one, other, *columns = map(np.concatenate, zip(*parts, strict=True))
        first, second = np.minimum(one, other), np.maximum(one, other)
        order, starts = group(first, second)
        sums = (np.add.reduceat(column[order], starts) for column in columns)
        return cls(first[order[starts]], second[order[starts]], *sums)

    def select(self, rows: np.ndarray) -> "Contacts":
        return Contacts(*(column[rows] for column in self))


class FragmentGraph:
    def __init__(self, sizes: np.ndarray, peaks: np.ndarray, contacts: Contacts) -> None:
        """Each fragment's voxels, and the value of its surest one. Fragment 0 stands for none."""
        self.sizes, self.peaks, self.contacts = sizes, peaks, contacts.select(contacts.faces > 0)

    @cached_property
    def history(self) -> tuple[np.ndarray, np.ndarray]:
        return merge_history(self.sizes, *self.contacts)

    def objects(self, threshold: float, min_size: int = 0, min_peak: float = 0) -> np.ndarray:
        """The object of each fragment, numbered from 1.

        Fragments merge while their score is above `threshold`. An object of fewer than `min_size` voxels then joins a
        neighbour, or becomes 0 if it has no affinity to any. One with no voxel as sure as `min_peak` becomes 0.
        """
        roots = cut(*self.history, threshold)
        is_small = np.bincount(roots, self.sizes, len(roots)) < min_size
        if is_small.any():
            roots = self._absorbed(roots, is_small)
        is_kept = ~is_small & (np.bincount(roots, self.peaks >= min_peak, len(roots)) > 0)
        return np.unique(np.where(is_kept[roots], roots, 0), return_inverse=True)[1].astype(np.uint32)

    def _absorbed(self, roots: np.ndarray, is_small: np.ndarray) -> np.ndarray:
        """Small objects join the large neighbour of highest affinity, layer by layer from the large ones."""
        contacts = self.contacts.select(self.contacts.squares > 0)
        while True:
            contacts = contacts._replace(first=roots[contacts.first], second=roots[contacts.second])
            contacts = contacts.select(is_small[contacts.first] | is_small[contacts.second])
            rim = Contacts.joined([contacts.select(is_small[contacts.first] != is_small[contacts.second])])
            if not len(rim.first):
                return roots
            small, large = np.where(is_small[rim.first], (rim.first, rim.second), (rim.second, rim.first))
            best = np.argsort(-rim.squares / rim.edges, kind="stable")
            best = best[np.unique(small[best], return_index=True)[1]]
            targets = np.arange(len(roots))
            targets[small[best]] = large[best]
            roots = targets[roots]
