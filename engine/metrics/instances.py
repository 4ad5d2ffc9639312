"""Scores of objects: variation of information, adapted Rand error, matched objects, and the worst mistakes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...datasets.predictions import as_labels
from ...datasets.volume import open_volume
from ..base.progress import log
from ..segmentation.components import as_objects
from .comparison import Comparison
from .contingency import ContingencyTable
from .meaning import without_strays
from .scores import Evaluation, Mistake, Piece

MATCHING_IOU = 0.5
WORST = 5  # The number of splits that are listed, and of merges.
PIECES = 3  # The number of pieces that are listed for each.


def object_scores(comparison: Comparison) -> Evaluation:
    """Score a volume of ids, and list its worst mistakes. A mask stands for its connected components."""
    prediction, comparison = comparison.prediction, comparison.with_true_labels()
    found = as_labels(prediction, "Make ids of it with `znn segment`.")
    if prediction.attributes.get("task") != "instances":  # What `segment` wrote is ids, even if it has just one.
        found = as_objects(open_volume(without_strays(found), voxel_size=comparison.voxel_size))
    truth = as_objects(open_volume(comparison.truth, voxel_size=comparison.voxel_size), comparison.ignore)
    table = replace(comparison, prediction=found, truth=truth).contingency_table()
    if not table.truth.any():
        log.warning("%s has no objects where it is scored.", comparison.truth.name)
    inside = table.select(table.truth != 0)
    split, merge = _information(inside)
    return {
        **instance_scores(table),
        "voxels": int(table.count.sum()),
        "truth_zero_voxels": int(table.count[table.truth == 0].sum()),
        "worst_splits": _worst(inside, inside.truth, inside.found, split, prediction.shape[1:]),
        "worst_merges": _worst(inside, inside.found, inside.truth, merge, prediction.shape[1:]),
    }


def instance_scores(table: ContingencyTable) -> Evaluation:
    """Score a contingency table. Truth 0 is left out of VOI and the Rand error, but objects on it count against F1."""
    inside = table.select(table.truth != 0)
    scores: Evaluation = {"voi": None, "voi_split": None, "voi_merge": None, "rand_error": None}
    if len(inside.count):
        split, merge = (float(bits.sum()) for bits in _information(inside))
        scores = {"voi": split + merge, "voi_split": split, "voi_merge": merge, "rand_error": 1 - rand_f(inside)}
    return scores | _matches(table)


def rand_f(table: ContingencyTable) -> float:
    """Return the Rand F-score, which is that of the claims "these two distinct voxels are in one object"."""
    both, true, found = (float(table.count @ (sizes - 1.0)) for sizes in (table.count, *table.sizes()))
    return 2 * both / (true + found) if true + found else 1.0


def _information(table: ContingencyTable) -> list[np.ndarray]:
    """Return each row's share, in bits, of H(found | truth) and of H(truth | found)."""
    return [table.count / table.count.sum() * np.log2(sizes / table.count) for sizes in table.sizes()]


def _matches(table: ContingencyTable) -> Evaluation:
    """Match true and found objects one to one by their IoU, and count the matches."""
    true, found = (len(np.unique(ids[ids != 0])) for ids in (table.truth, table.found))
    union = np.add(*table.sizes()) - table.count
    hits = table.select((table.count >= MATCHING_IOU * union) & (table.truth != 0) & (table.found != 0))
    # An object cut exactly in half meets the bound twice, but is matched once.
    matched = len(np.unique(hits.truth)) + len(np.unique(hits.found)) - len(hits.count)
    return matching_scores(true, found, matched)


def matching_scores(true: int, found: int, matched: int) -> Evaluation:
    """Return F1, precision and recall, with the numbers of objects that they come from."""
    return {
        "f1": 2 * matched / (true + found) if true + found else None,
        "precision": matched / found if found else None,
        "recall": matched / true if true else None,
        "matched_objects": matched,
        "true_objects": true,
        "found_objects": found,
    }


def _worst(
    table: ContingencyTable, whole: np.ndarray, part: np.ndarray, bits: np.ndarray, shape: Sequence[int]
) -> list[Mistake]:
    """List the ids in the column `whole` whose rows add the most `bits`, each with its largest pieces from `part`."""

    def pieces(rows: np.ndarray) -> list[Piece]:
        largest = rows[np.argsort(-table.count[rows], kind="stable")[:PIECES]]
        return [{"id": int(part[n]), "voxels": int(table.count[n]), "at": table.voxel(n, shape)} for n in largest]

    ids, index = np.unique(whole, return_inverse=True)
    totals = np.bincount(index, bits)
    return [
        {"id": int(ids[n]), "bits": float(totals[n]), "pieces": pieces(np.flatnonzero(index == n))}
        for n in np.argsort(-totals, kind="stable")[:WORST]
        if totals[n] > 0
    ]
