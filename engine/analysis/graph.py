"""The graph of fragments, and the objects that it gives at a threshold."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .merging import cut, merge_history
from .overlap import group


class Contacts(NamedTuple):
    """For pairs of fragments, first < second: the sum of the squared affinities between them, and their number.

    Squares let the strong part of a contact count for more, which finds more true merges than the plain mean does.
    """

    first: np.ndarray
    second: np.ndarray
    total: np.ndarray
    area: np.ndarray
    touching: np.ndarray  # Whether any of those joins nearest voxels.

    @classmethod
    def of(cls, one: np.ndarray, other: np.ndarray, affinities: np.ndarray, touching: bool) -> "Contacts":
        """A row for each edge."""
        count = len(one)
        return cls(one, other, np.square(affinities, dtype=float), np.ones(count, np.int64), np.full(count, touching))

    @classmethod
    def joined(cls, parts: Sequence["Contacts"]) -> "Contacts":
        """One row for each pair."""
        one, other, total, area, touching = map(np.concatenate, zip(*parts, strict=True))
        first, second = np.minimum(one, other), np.maximum(one, other)
        order, starts = group(first, second)
        sums = (np.add.reduceat(values[order], starts, dtype=values.dtype) for values in (total, area, touching))
        return cls(first[order[starts]], second[order[starts]], *sums)

    def select(self, rows: np.ndarray) -> "Contacts":
        return Contacts(*(column[rows] for column in self))


class FragmentGraph:
    def __init__(self, sizes: np.ndarray, contacts: Contacts) -> None:
        """`sizes` has the voxels of each fragment, after a 0 that stands for no fragment."""
        self.sizes, self.contacts = sizes, contacts.select(contacts.touching)

    @cached_property
    def history(self) -> tuple[np.ndarray, np.ndarray]:
        return merge_history(len(self.sizes), *self.contacts[:4])

    def objects(self, threshold: float, min_size: int) -> np.ndarray:
        """The object of each fragment, numbered from 1.

        Fragments merge while their root-mean-square affinity is above `threshold`. An object of fewer than `min_size`
        voxels then joins a neighbour, or becomes 0 if it has no affinity to any.
        """
        roots = cut(*self.history, threshold**2)
        is_small = np.bincount(roots, self.sizes, len(roots)) < min_size
        if is_small.any():
            roots = self._absorbed(roots, is_small)
        return np.unique(np.where(is_small[roots], 0, roots), return_inverse=True)[1].astype(np.uint32)

    def _absorbed(self, roots: np.ndarray, is_small: np.ndarray) -> np.ndarray:
        """Small objects join the large neighbour of highest affinity, layer by layer from the large ones."""
        contacts = self.contacts.select(self.contacts.total > 0)
        while True:
            contacts = contacts._replace(first=roots[contacts.first], second=roots[contacts.second])
            contacts = contacts.select(is_small[contacts.first] | is_small[contacts.second])
            rim = Contacts.joined([contacts.select(is_small[contacts.first] != is_small[contacts.second])])
            if not len(rim.first):
                return roots
            small, large = np.where(is_small[rim.first], (rim.first, rim.second), (rim.second, rim.first))
            best = np.argsort(-rim.total / rim.area, kind="stable")
            best = best[np.unique(small[best], return_index=True)[1]]
            targets = np.arange(len(roots))
            targets[small[best]] = large[best]
            roots = targets[roots]
