"""Where a result differs from its truth: misses, false objects, splits and merges, or voxels of the wrong class."""

from dataclasses import dataclass

import numpy as np

from ..metrics.contingency import ContingencyTable
from ..metrics.instances import MATCHING_IOU
from .colours import Colouring, category_colours, rgb

_NAMES = ("matched", "poorly outlined", "false", "missed", "split", "merged")  # A later one is painted over an earlier.
_MATCHED, _POOR, _FALSE, _MISSED, _SPLIT, _MERGED = range(1, 7)
_COLOURS = rgb("#00c08b", "#ffffff", "#f040c0", "#2f8fff", "#f0e442", "#ff5a00")
_OPACITIES = (0.1, 0.3, 0.55, 0.55, 0.55, 0.55)
_BULK = 0.8  # A part with this share of a split or merged object counts as right, so that the small parts stand out.


@dataclass(frozen=True)
class _Verdicts:
    """The category of each id of one labelling."""

    ids: np.ndarray  # In rising order.
    categories: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, categories: np.ndarray) -> "_Verdicts":
        """Give each id the highest category of its rows in a contingency table."""
        distinct, index = np.unique(ids, return_inverse=True)
        highest = np.zeros(len(distinct), np.int64)
        np.maximum.at(highest, index, categories)
        return cls(distinct, highest * (distinct != 0))

    def look_up(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the category of each voxel, and a small number that stands for its id."""
        index = np.searchsorted(self.ids, ids).clip(0, len(self.ids) - 1)
        return self.categories[index], index


class ObjectMistakes:
    """Judges objects by their contingency table.

    An object is a part of the one that holds most of it. A true object with several parts is split, and a found one
    is a merge. One that lies mostly on the other's background is missed or false. The rest are matched as `znn eval`
    matches them, or else poorly outlined.
    """

    def __init__(self, table: ContingencyTable):
        true_size, found_size = table.sizes()
        in_both = (table.truth != 0) & (table.found != 0)
        is_match = in_both & (table.count >= MATCHING_IOU * (true_size + found_size - table.count))
        verdicts, wholes = [], []
        for own, other, size, whole_size, absent, joined in (
            (table.truth, table.found, true_size, found_size, _MISSED, _MERGED),
            (table.found, table.truth, found_size, true_size, _FALSE, _SPLIT),
        ):
            is_most = 2 * table.count > size
            whole, parts = np.unique(other[is_most & in_both], return_counts=True)
            wholes.append(whole[parts > 1])
            is_joined = is_most & in_both & np.isin(other, wholes[-1]) & (table.count < _BULK * whole_size)
            categories = np.select([is_joined, is_most & (other == 0), is_match], [joined, absent, _MATCHED])
            verdicts.append(_Verdicts.of(own, categories))
        for each, explained in zip(verdicts, wholes[::-1], strict=True):
            each.categories[(each.categories == 0) & (each.ids != 0) & ~np.isin(each.ids, explained)] = _POOR
        self._true, self._found = verdicts
        self._partners = len(self._true.ids) + np.arange(len(self._found.ids))
        self._partners[self._found.look_up(table.found[is_match])[1]] = self._true.look_up(table.truth[is_match])[1]
        true, found = (np.bincount(each.categories, minlength=_MERGED + 1).tolist() for each in verdicts)
        numbers = (true[_MATCHED], true[_POOR], found[_FALSE], true[_MISSED], len(wholes[1]), len(wholes[0]))
        self.counts = dict(zip(_NAMES, numbers, strict=True))

    def categories(self, truth: np.ndarray, found: np.ndarray) -> np.ndarray:
        """Return two planes for a plane of true ids and one of found ids: the category, and the regions to outline."""
        (true, true_index), (own, own_index) = self._true.look_up(truth), self._found.look_up(found)
        true = np.where(true == _MATCHED, 0, true)  # A match is drawn as it was found.
        return np.where(true > own, [true, -1 - true_index], [own, own_index])

    def renumbered(self, truth: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return true and found ids anew, so that objects that match have one number, and thereby one colour."""
        true_index, own_index = self._true.look_up(truth)[1], self._found.look_up(found)[1]

        def numbers(ids: np.ndarray, judged: np.ndarray, index: np.ndarray) -> np.ndarray:
            # An id is not in the table if it lies where the other volume is unknown.
            unjudged = len(self._true.ids) + len(self._found.ids) + ids.astype(np.uint32).astype(np.int64)
            return (np.where(judged == ids, index, unjudged) + 1) * (ids > 0)

        own = numbers(found, self._found.ids[own_index], self._partners[own_index])
        return numbers(truth, self._true.ids[true_index], true_index), own

    def colouring(self, is_counted: bool) -> Colouring:
        """Return the colours of the `categories`. If it `is_counted`, the legend says how many there are of each."""
        labels = [f"{name} ({count:,})" if is_counted else name for name, count in self.counts.items()]
        return category_colours(_COLOURS, _OPACITIES, labels)


def voxel_categories(truth: np.ndarray, found: np.ndarray, background: int) -> np.ndarray:
    """Compare two planes of classes voxel by voxel. Returns two planes as `ObjectMistakes.categories` does."""
    is_true, is_found = truth != background, found != background
    categories = np.select([truth == found, ~is_true, ~is_found], [is_true * _MATCHED, _FALSE, _MISSED], _MERGED)
    return np.stack([categories, np.zeros_like(categories)])


def voxel_colouring(classes: int) -> Colouring:
    """Return the colours of the `voxel_categories` among so many classes."""
    labels = ("right", "", "false", "missed", "", "wrong class" * (classes > 2))
    return category_colours(_COLOURS, (0.25, 0, 0.8, 0.8, 0, 0.8), labels)
