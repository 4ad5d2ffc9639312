"""The settings with which a watershed and agglomeration of affinities do best on the validation data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

from ....datasets.edges import NEAREST, Offsets
from ....datasets.sections import is_sectioned
from ....datasets.volume import open_volume
from ...base.memory import BASE_BYTES
from ...errors import InputError
from ...metrics.contingency import ContingencyTable
from ...metrics.instances import instance_scores
from ...parallel.executor import Executor
from ...segmentation.blockwise import Fragments, block_bytes
from ...segmentation.fragments import (
    Watershed,
    background_share,
    joins_sections,
    overlap_offsets,
    voxel_affinities,
    with_overlap,
)
from ...segmentation.graph import GraphTooLarge
from ...segmentation.settings import HAS_BACKGROUND, MOST_SMOOTHING, THRESHOLD, agglomeration
from .shapes import typical_size
from .validation import LEVELS, ScoredPart, Scores, Validation, ValidationData, averaged, best_level, peak_level

MIN_SIZES = (0, 10, 20, 40, 80, 150, 300, 600, 1200)  # Candidates for min_size, in voxels.
PEAK_SHARES = (0.85, 0.7, 0.55, 0)  # Candidates for min_peak, as shares of the surest voxel of all.
# A network that is sure of true objects is also fairly sure of false ones. So the first candidate is higher if it can
# be: it allows this many times the doubt (1 minus the peak) of a typical true object, and at least LEAST_DOUBT.
DOUBT_FACTOR = 15
LEAST_DOUBT = 0.02
MERGE_WEIGHT = 1.25  # A small block shows fewer false merges than a large volume suffers.
# Sections that are scored one by one show no errors along z. So where they are joined by overlap, the threshold starts
# from this, and each unit that it moves must gain a bit of VOI.
OVERLAP_THRESHOLD = 0.55
SPECK = 0.05  # On a background, an object with less than this share of the typical volume is usually false.


def validate_affinities(data: ValidationData) -> Validation:
    """Segment predicted affinities with the kept settings and with tuned ones, and return the better result."""
    with TemporaryDirectory(prefix="znn-") as folder:
        try:
            results = [_given(data, {**(data.kept or {}), **data.forced}, folder)] if data.kept or not data.tune else []
            results += [_tuned(data, folder)] if data.tune else []
        except GraphTooLarge:
            raise InputError("The prediction is still noise, with too many fragments to merge.") from None
    name = results[-1].name
    return (min if name == "voi" else max)((replace(each, name=name) for each in results), key=lambda each: each.score)


def tuning_bytes(shape: Sequence[int], offsets: Offsets) -> int:
    """Return the memory within which affinities of a z,y,x shape are cut into fragments and merged.

    It holds several times the fragments of a trained network, and depends on no machine, so neither does a score.
    """
    voxels = prod(shape)
    return max(block_bytes(shape, len(offsets), offsets), min(600 * voxels, 200_000_000), 20 * voxels)


def _given(data: ValidationData, recorded: Mapping[str, Any], folder: str) -> Validation:
    """Score `segment` on predictions that record these settings."""
    volume = replace(open_volume(data.parts[0].prediction, voxel_size=data.spacing), attributes=recorded)
    settings = agglomeration(volume, {"offsets": data.offsets or NEAREST})
    assert isinstance(settings.method, Watershed)
    scorer = _mean_scorer(data, settings.method, bool(recorded.get("overlap")), settings.threshold, folder)
    scores = scorer(threshold=settings.threshold, min_size=settings.min_size, min_peak=settings.min_peak)
    return Validation("f1" if settings.method.background else "voi", scores, dict(recorded))


def _tuned(data: ValidationData, folder: str) -> Validation:
    """Find the best settings. Objects that fill the volume are judged by VOI, and objects on a background by F1."""
    parts, offsets = data.parts, data.offsets or NEAREST
    overlap = "overlap" in data.forced or (bool((data.kept or {}).get("overlap")) and not joins_sections(offsets))
    sections = "sections" in data.forced or not (overlap or joins_sections(offsets))
    flat, background, peaks = is_sectioned(data.spacing) or sections or overlap, 0.0, [0.0]
    share = np.sum([background_share((part.truth == 0) & part.known) * part.known.size for part in parts])
    if share >= HAS_BACKGROUND * sum(part.known.sum() for part in parts):
        inside = [voxel_affinities(part.prediction, offsets, flat) for part in parts]
        background = best_level(inside, [part.truth != 0 for part in parts], parts)
        peaks = _min_peaks(inside, parts)
    sizes = np.concatenate([_true_sizes(part) for part in parts])
    typical = typical_size(sizes) if len(sizes) else 1.0
    # Blobs do best with one seed each, and tangled cells with many.
    smoothing = float(np.clip(np.cbrt(typical) / 8, 1, MOST_SMOOTHING).round(2)) if background else 1.0
    method = Watershed(overlap_offsets(offsets) if overlap else offsets, background, smoothing, flat, sections)
    scores = _mean_scorer(data, method, overlap, LEVELS[0], folder)
    best = _best_f1(scores, len(sizes), typical, peaks, overlap) if background else _best_voi(scores, overlap)
    fixed = {"background": background, "smoothing": smoothing, "flat": flat}
    fixed |= {"sections": True} if sections else {"overlap": True} if overlap else {}
    return Validation("f1" if background else "voi", scores(**best), best | fixed)


def _mean_scorer(
    data: ValidationData, method: Watershed, overlap: bool, floor: float, folder: str
) -> Callable[..., Scores]:
    """Make a function that averages `_scorer` over the parts, for thresholds from `floor` on.

    Sections that are joined by `overlap` are scored one by one, as their labels need not use the same ids.
    """
    parts = data.parts
    if overlap:
        parts = [replace(part, prediction=with_overlap(part.prediction, data.offsets or NEAREST)) for part in parts]
    scorers = [_scorer(part, method, overlap, floor, data.threads, Path(mkdtemp(dir=folder))) for part in parts]
    return lambda **settings: averaged([scorer(**settings) for scorer in scorers])


def _true_sizes(part: ScoredPart) -> np.ndarray:
    """Count the known voxels of each true object."""
    ids = ContingencyTable.of(part.truth, part.truth, part.known)
    return ids.count[ids.truth != 0]


def _min_peaks(inside: Sequence[np.ndarray], parts: Sequence[ScoredPart]) -> list[float]:
    """List the candidates for the least peak, highest first, from each voxel's mean affinity in each part."""
    voxel_peaks = []  # For each voxel of a true object, that object's peak.
    for values, part in zip(inside, parts, strict=True):
        is_true = (part.truth != 0) & part.known
        ids, owners = np.unique(part.truth[is_true], return_inverse=True)
        peaks = np.zeros(len(ids), values.dtype)
        np.maximum.at(peaks, owners, values[is_true])
        voxel_peaks.append(peaks[owners])
    true_peaks, highest = np.concatenate(voxel_peaks), max(float(values.max()) for values in inside)
    doubt = 1 - float(np.median(true_peaks)) if len(true_peaks) else 1
    strict = round(1 - max(DOUBT_FACTOR * doubt, LEAST_DOUBT), 3)
    usual = [round(highest * share, 3) for share in PEAK_SHARES]
    return [strict, *usual] if strict > usual[0] else usual


def _best_voi(scores: Callable[..., Scores], overlap: bool) -> dict[str, Any]:
    """Choose the threshold by VOI. That hardly sees small objects, so F1 has a say in the least size."""

    def merit(f1_weight: float, **settings: float) -> float:
        found = {name: score or 0 for name, score in scores(**settings).items()}
        return f1_weight * found["f1"] - found["voi_split"] - MERGE_WEIGHT * found["voi_merge"]

    threshold = peak_level([merit(0, threshold=level) - abs(level - OVERLAP_THRESHOLD) * overlap for level in LEVELS])
    min_size = max(MIN_SIZES, key=lambda size: merit(0.2, threshold=threshold, min_size=size))
    return {"threshold": threshold, "min_size": min_size}


def _best_f1(
    scores: Callable[..., Scores], objects: int, typical: float, peaks: list[float], overlap: bool
) -> dict[str, Any]:
    """Choose settings by F1. That is coarse for few objects, so each step from the usual must earn half a match."""
    candidates: dict[str, list[float]] = {
        "min_size": [round(typical * SPECK / 2**halvings) for halvings in range(7)] + [0],
        "min_peak": peaks,
    }
    best = {name: values[0] for name, values in candidates.items()}

    def matches(**changed: float) -> float:
        return (scores(**best | changed)["f1"] or 0) * objects

    usual = OVERLAP_THRESHOLD if overlap else THRESHOLD
    best["threshold"] = peak_level([matches(threshold=t) - abs(t - usual) / 0.2 for t in LEVELS])
    for name, values in candidates.items():
        best[name] = values[np.argmax([matches(**{name: value}) - n / 2 for n, value in enumerate(values)])]
    return best


def _scorer(
    part: ScoredPart, method: Watershed, by_section: bool, floor: float, threads: int | None, folder: Path
) -> Callable[..., Mapping[str, Any]]:
    """Make a function that scores the arguments of `FragmentGraph.objects` without another look at the voxels."""
    volume, shape = open_volume(part.prediction), part.truth.shape
    executor = Executor(threads, BASE_BYTES + tuning_bytes(shape, method.offsets))
    executor.block_bytes = block_bytes(shape, len(method.offsets), method.offsets)
    fragments = Fragments(volume, method, executor.map_unordered, folder)
    graph = fragments.graph(floor, executor.memory)
    table = ContingencyTable.of(part.truth, fragments.read(volume.box), part.known)
    section = table.places // prod(shape[1:]) * by_section  # No fragment leaves its section if they are scored apart.
    truth = (np.unique(table.truth, return_inverse=True)[1] * shape[0] + section + 1) * (table.truth != 0)

    def score(**settings: Any) -> Mapping[str, Any]:
        found = graph.objects(**settings)[table.found].astype(np.int64)
        found = (found * shape[0] + section) * (found != 0)
        return instance_scores(replace(table, truth=truth, found=found).summed())

    return score
