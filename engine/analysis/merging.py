"""Agglomeration on a graph of fragments.

The libraries that do this either need the whole volume in memory (waterz) or have no wheel for Linux on Arm
(bioimage-cpp, higra). The tests hold this one to waterz, with `SHAPE_WEIGHT` at 0.
"""

import heapq

import numpy as np

from ..kernels.compiler import jit

# A contact's depth is the smaller object's voxels for each face of the contact. The odds of a merge are divided by
# (depth / PLAIN_DEPTH) ** SHAPE_WEIGHT: a leak between two large objects needs more evidence than a sliver does.
SHAPE_WEIGHT = 0.2
PLAIN_DEPTH = 10.0
GREATEST_DEPTH = 3000.0  # Or the halves of a long, thin object would never merge.


def merge_history(
    sizes: np.ndarray, first: np.ndarray, second: np.ndarray, squares: np.ndarray, count: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the two neighbours of highest score, again and again, while any have an affinity above 0.

    Nodes have `sizes` in voxels. Contact i joins nodes `first[i]` and `second[i]` by `count[i]` affinities, `faces[i]`
    of them between nearest voxels, whose squares sum to `squares[i]`. No pair has two contacts. The score is the root
    mean square, which finds more true merges than the mean does, adjusted for shape.

    Returns, for each node, the one that took it in (or itself) and the lowest score of any merge until then. So one
    history serves every threshold: see `cut`.
    """
    parent, level = np.arange(len(sizes), dtype=np.int32), np.zeros(len(sizes))
    ends = np.stack([first, second], axis=1, dtype=np.int32)
    sums = np.stack([squares, count, faces], axis=1, dtype=float)
    _agglomerate(ends.ravel(), sums, sizes.astype(float), SHAPE_WEIGHT, parent, level)
    return parent, level


def cut(parent: np.ndarray, level: np.ndarray, threshold: float) -> np.ndarray:
    """For each node, the root of its object when merging stops at the first score of `threshold` or less."""
    roots = np.where(level > threshold, parent, np.arange(len(parent)))
    while not np.array_equal(higher := roots[roots], roots):
        roots = higher
    return roots


@jit
def _pair(a: int, b: int) -> np.int64:
    return np.int64(min(a, b)) << 32 | max(a, b)


@jit
def _score(ends: np.ndarray, sums: np.ndarray, sizes: np.ndarray, weight: float, contact: int) -> float:
    affinity = min(np.sqrt(sums[contact, 0] / sums[contact, 1]), 1.0)
    depth = min(sizes[ends[2 * contact]], sizes[ends[2 * contact + 1]]) / sums[contact, 2]
    return affinity / (affinity + (1 - affinity) * (min(depth, GREATEST_DEPTH) / PLAIN_DEPTH) ** weight)


@jit
def _agglomerate(
    ends: np.ndarray, sums: np.ndarray, sizes: np.ndarray, weight: float, parent: np.ndarray, level: np.ndarray
) -> None:
    """Contact c has the ends 2c and 2c + 1, and each node has a linked list of the ends that it holds.

    A merge walks the shorter list only. Growth only lowers a score, so that is put right when the contact comes up.
    """
    head, after, degree = np.full(len(parent), -1, np.int32), np.empty_like(ends), np.zeros_like(parent)
    for end, node in enumerate(ends):
        after[end], head[node] = head[node], end
        degree[node] += 1
    contact_of = {_pair(ends[2 * c], ends[2 * c + 1]): c for c in range(len(sums))}
    queue = [(-_score(ends, sums, sizes, weight, c), c) for c in range(len(sums))]
    heapq.heapify(queue)
    queued = np.zeros(len(sums))  # The score of each contact's one valid entry in the queue, or -1 once it is gone.
    for entry, contact in queue:
        queued[contact] = -entry
    lowest = 1.0
    while queue and queue[0][0] < 0:
        entry, contact = heapq.heappop(queue)
        if queued[contact] != -entry:
            continue
        score = queued[contact] = _score(ends, sums, sizes, weight, contact)
        if score < -entry:
            heapq.heappush(queue, (-score, contact))
            continue
        keeper, taken = ends[2 * contact], ends[2 * contact + 1]
        if degree[keeper] < degree[taken]:
            keeper, taken = taken, keeper
        lowest = min(lowest, score)
        parent[taken], level[taken], queued[contact] = keeper, lowest, -1
        degree[keeper] += degree[taken]
        sizes[keeper] += sizes[taken]
        following = head[taken]
        while following >= 0:
            end, following = following, after[following]
            contact, neighbour = end // 2, ends[end ^ 1]
            if queued[contact] < 0:
                continue
            del contact_of[_pair(taken, neighbour)]
            twin = contact_of.setdefault(_pair(keeper, neighbour), contact)
            if twin == contact:
                ends[end], after[end], head[keeper] = keeper, head[keeper], end
                continue
            for column in range(3):
                sums[twin, column] += sums[contact, column]
            queued[contact], score = -1, _score(ends, sums, sizes, weight, twin)
            if score > queued[twin]:
                queued[twin] = score
                heapq.heappush(queue, (-score, twin))
