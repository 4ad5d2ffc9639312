"""The settings with which `segment` makes the best objects of class probabilities.

They start from what all the labels show of their objects. Validation, which may hold only a few, moves each of them
only as far as the matches that it gains can pay for.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ....datasets.sections import SINGLE_PICTURES, is_sectioned
from ...base.progress import log
from ...metrics.contingency import ContingencyTable
from ...metrics.instances import instance_scores
from ...metrics.membranes import THRESHOLDS, section_scores
from ...segmentation.fragments import Components
from ...segmentation.morphology import connected
from ...segmentation.settings import MOST_CLASS_SMOOTHING, checked_number
from .shapes import Shapes, are_outlined, are_round_and_alike, labelled_blocks, measure_shapes, object_ids
from .validation import Validation, ValidationData, best_level

SMOOTHING = 1 / 6  # The sigma, as a share of the objects' radius.
PEAK_SHARES = (0, 0.6, 0.8, 0.88, 0.94, 0.98)  # Candidates for min_peak, as shares of a typical true object's peak.
SIZE_FACTORS = (0, 1 / 16, 1 / 4, 1 / 2, 1, 1.5, 2.2, 3.3)  # For min_size, as multiples of what the labels suggest.
START = 4  # The search starts from the candidates at this index.
STEP_COST = 0.5  # The matched objects that a step to the next candidate must gain.
PULL = 0.6  # With one object in validation, a threshold must gain this much Dice for each unit that it lies from 1/2.
PREDICTED_BLOCKS = 2  # To see the whole objects under brush strokes.
UNPAINTED = 1 / 8  # People paint the large objects. One that is half as wide has this share of the volume.


def with_object_settings(result: Validation, data: ValidationData) -> Validation:
    """Add the settings for `segment` to a validation of classes. Those that `result` has stay unless others gain."""
    classes = data.classes or ()
    if len(classes) == 2 and _are_cells(data, classes):
        return _between_membranes(result, data, classes)
    if not data.tune or len(classes) < 2:
        return result
    return replace(result, segmentation=_Search(data, classes).best(result.segmentation))


def _are_cells(data: ValidationData, classes: Sequence[int]) -> bool:
    """Whether the higher of two classes fills most of the volume. Where there is no label, the prediction says."""
    higher = [
        np.where(part.known, part.truth != min(classes), _higher(part.prediction, classes) > 0.5) for part in data.parts
    ]
    return sum(map(np.count_nonzero, higher)) > sum(part.known.size for part in data.parts) / 2


def _higher(prediction: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    return prediction[min(int(np.argmax(classes)), len(prediction) - 1)]


def _between_membranes(result: Validation, data: ValidationData, classes: Sequence[int]) -> Validation:
    """Choose the threshold for cells by the Rand F-score of each section. A kept one wins a tie."""
    kept = result.segmentation
    levels = [checked_number(kept, "threshold", 0.5)] if "threshold" in kept or not data.tune else []
    levels += THRESHOLDS if data.tune else []
    scores = [
        section_scores(values, cells, levels)
        for part in data.parts
        for values, cells in zip(
            _higher(part.prediction, classes), (part.truth != min(classes)) & part.known, strict=True
        )
        if cells.any()
    ]
    if not scores:
        return result
    rand, settings = np.mean(scores, axis=0), {"sections": is_sectioned(data.spacing)} if data.tune else {}
    threshold = {"threshold": float(levels[int(rand.argmax())])}
    return Validation(result.name, result.scores | {"rand_f": float(rand.max())}, settings | kept | threshold)


class _Search:
    """Finds the settings for the objects of all classes but the lowest, which is the background."""

    def __init__(self, data: ValidationData, classes: Sequence[int]) -> None:
        self.data, self.classes, count = data, np.sort(classes), len(data.parts[0].prediction)
        channels = tuple(c for c in range(count) if count == 1 or classes[c] != min(classes))
        z, _, x = data.spacing or (1, 1, 1)
        self.method = Components(
            0.5, channels, "sections" in data.forced, thickness=min(round(z / x, 3), SINGLE_PICTURES)
        )
        self.blocks = labelled_blocks(data.examples, min(classes), is_sectioned(data.spacing))
        labels, known = next(self._labels())
        self.is_outlined = are_outlined(labels, known)
        self.is_round = len(classes) == 2 and are_round_and_alike(next(self._objects())[1], self.method)
        self.method = replace(self.method, split=self.is_round)
        self.truths = [object_ids(self._ranked(part.truth, part.known), self.method) for part in data.parts]
        self.count = sum(int(truth.max()) for truth in self.truths)
        self._matcher = cache(self._make_matcher)

    def best(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tuned settings, or the `kept` ones if validation has nothing against them."""
        shapes = measure_shapes(self._objects()) or Shapes(0, 0, 0)
        sigma = min(round(SMOOTHING * shapes.radius, 1), MOST_CLASS_SMOOTHING) * (SMOOTHING * shapes.radius >= 1)
        min_size = shapes.min_size * (1 if self.is_outlined else UNPAINTED)
        best: dict[str, Any] = {"smoothing": sigma, "split": self.is_round, "thickness": self.method.thickness}
        best["threshold"] = self._threshold(replace(self.method, smoothing=sigma, split=False))

        def settled(settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
            matches, peak = self._matcher(self._method(settings))
            peaks = [round(peak * share, 3) for share in PEAK_SHARES]
            sizes = [round(min_size * factor) for factor in SIZE_FACTORS]
            merits = [
                (matches(size, least) - STEP_COST * (abs(i - START) + abs(j - START)), size, least)
                for i, size in enumerate(sizes)
                for j, least in enumerate(peaks)
            ]
            merit, size, least = max(merits)
            return merit, settings | {"min_size": size, "min_peak": least}

        merit, best = settled(best)
        changes: list[dict[str, Any]] = [
            {"smoothing": 0 if sigma else 1},
            {"smoothing": min(2 * sigma, MOST_CLASS_SMOOTHING)},
        ]
        for change in changes + [{"split": False}] * self.is_round:
            gained, settings = settled(best | change)
            merit, best = (gained, settings) if gained > merit + STEP_COST else (merit, best)
        if "threshold" in kept and self._matches(kept) + STEP_COST * ("min_peak" in kept) >= self._matches(best):
            return dict(kept)
        names = ("threshold", "smoothing", "min_size", "min_peak")
        options = [f"--{name.replace('_', '-')} {best[name]:.7g}" for name in names] + ["--split"] * best["split"]
        log.info(
            f"From {shapes.count:,} {'labelled' if self.is_outlined else 'painted and predicted'} objects of about "
            f"{shapes.radius:.0f} pixels in radius, and {self.count:,} in validation, `znn segment` gets "
            f"{' '.join(options)}."
        )
        return best | dict(self.data.forced)

    def _ranked(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Number the classes of some labels from 0, which the background and unknown voxels share."""
        if len(self.classes) == 2:  # With --boundary, the higher class is any id.
            return ((values != self.classes[0]) & known).view(np.uint8)
        return np.searchsorted(self.classes, values).astype(np.uint8) * known

    def _labels(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of ranked training labels with their known voxels, or the validation's if there are none."""
        for example, box in self.blocks:
            values, known = example.labels.read(box)
            yield self._ranked(values[0], known), known
        for part in () if self.blocks else self.data.parts:
            yield self._ranked(part.truth, part.known), part.known

    def _objects(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of classes and of true objects. Brush strokes stand for the predicted objects under them."""
        if self.is_outlined or not (self.blocks and self.data.predict):
            yield from ((labels, object_ids(labels, self.method)) for labels, _ in self._labels())
            return
        for part, (labels, known) in zip(self.blocks[:PREDICTED_BLOCKS], self._labels(), strict=False):
            classes = replace(self.method, split=False).objects(self.data.predict(part))[0]
            ids = object_ids(classes, self.method)
            painted, wrong = (
                np.bincount(ids[each], minlength=ids.max() + 1) for each in (labels > 0, known & (labels == 0))
            )
            yield classes, ids * (painted > wrong)[ids]

    def _threshold(self, method: Components) -> float:
        """Choose the threshold between two classes by Dice. Among more, a voxel needs a probability over 1/2."""
        sizes = np.concatenate([np.bincount(ids[ids > 0]) for ids in self.truths]).astype(float)
        if len(self.classes) > 2 or not sizes.any():
            return 0.5
        maps = [method.objects(part.prediction)[1] for part in self.data.parts]
        # Dice rests on the large objects, so its noise is that of fewer than there are.
        noise = np.linalg.norm(sizes) / sizes.sum()
        level = best_level(maps, [ids > 0 for ids in self.truths], self.data.parts, PULL * noise)
        return level if self.is_outlined else max(level, 0.5)  # Strokes hardly show objects that spread too far.

    def _method(self, settings: Mapping[str, Any]) -> Components:
        threshold = checked_number(settings, "threshold", 0.5)
        smoothing = checked_number(settings, "smoothing", 0, MOST_CLASS_SMOOTHING)
        return replace(self.method, threshold=threshold, smoothing=smoothing, split=bool(settings.get("split")))

    def _matches(self, settings: Mapping[str, Any]) -> float:
        least = checked_number(settings, "min_size", 0, np.inf), checked_number(settings, "min_peak", 0)
        return self._matcher(self._method(settings))[0](*least)

    def _make_matcher(self, method: Components) -> tuple[Callable[[float, float], float], float]:
        """Segment the parts. Returns F1 times the true objects, for a least size and peak, and a typical true peak.

        Found objects are cut to the known voxels, as the true ones are, but keep their whole size and peak.
        """
        found, true_peaks = [], []
        for part, truth in zip(self.data.parts, self.truths, strict=True):
            ids, inside = method.objects(part.prediction)
            ids = connected(ids, method.sections)
            pieces = ids if part.known.all() else connected(ids * part.known, method.sections)
            table = ContingencyTable.of(truth, pieces, part.known)
            owners, peaks, is_found = ids.ravel()[table.places], np.zeros(ids.max() + 1, np.float32), ids > 0
            np.maximum.at(peaks, ids[is_found], inside[is_found])
            sizes = np.bincount(ids[is_found], minlength=len(peaks)).astype(float)
            for axis in range(is_sectioned(method.sides), 3):  # An object that the part's face cuts may be of any size.
                sizes[ids.take([0, -1], axis)] = np.inf
            found.append((table, sizes[owners], peaks[owners]))
            hits = (table.truth > 0) & (owners > 0)
            true_peaks.append([part.truth.ravel()[table.places[hits]], peaks[owners[hits]], table.count[hits]])

        def matches(min_size: float, min_peak: float) -> float:
            kept = (replace(t, found=t.found * ((size >= min_size) & (peak >= min_peak))) for t, size, peak in found)
            scores: list[Any] = [instance_scores(table.summed()) for table in kept]
            matched, objects = (sum(each[name] for each in scores) for name in ("matched_objects", "found_objects"))
            return 2 * matched * self.count / max(self.count + objects, 1)

        kinds, peaks, voxels = map(np.concatenate, zip(*true_peaks, strict=True))
        medians = [
            np.quantile(peaks[kinds == kind], 0.5, weights=voxels[kinds == kind], method="inverted_cdf")
            for kind in np.unique(kinds)
        ]
        return matches, float(min(medians, default=0))
