"""Agglomeration by mean affinity, on a graph of fragments.

The libraries that do this either need the whole volume in memory (waterz) or have no wheel for Linux on Arm
(bioimage-cpp, higra). The tests hold this one to waterz.
"""

import heapq

import numpy as np

from ..kernels.compiler import jit


def merge_history(
    count: int, first: np.ndarray, second: np.ndarray, total: np.ndarray, area: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the two neighbours of highest mean affinity, again and again, while that is above 0.

    Edge i joins nodes `first[i]` and `second[i]`, of `count` in all, by `area[i]` affinities that sum to `total[i]`.
    No pair has two edges. Returns, for each node, the one that took it in (or itself) and the mean affinity at which
    that happened. These never rise on the way to a root, so one history serves every threshold: see `cut`.
    """
    parent, level = np.arange(count, dtype=np.int32), np.zeros(count)
    ends = np.stack([first, second], axis=1).astype(np.int32).ravel()
    _agglomerate(ends, total.astype(float), area.astype(float), parent, level)
    return parent, level


def cut(parent: np.ndarray, level: np.ndarray, threshold: float) -> np.ndarray:
    """For each node, the root of its object after all merges above `threshold`."""
    roots = np.where(level > threshold, parent, np.arange(len(parent)))
    while not np.array_equal(higher := roots[roots], roots):
        roots = higher
    return roots


@jit
def _pair(a: int, b: int) -> int:
    return np.int64(min(a, b)) << 32 | max(a, b)  # type: ignore[return-value]


@jit
def _agglomerate(ends: np.ndarray, total: np.ndarray, area: np.ndarray, parent: np.ndarray, level: np.ndarray) -> None:
    """Edge e has the ends 2e and 2e + 1, and each node has a linked list of the ends that it holds.

    A merge walks the shorter list only, so the whole takes O(E log E). An edge whose area is 0 is gone.
    """
    head, after, degree = np.full(len(parent), -1, np.int32), np.empty_like(ends), np.zeros_like(parent)
    for end, node in enumerate(ends):
        after[end], head[node] = head[node], end
        degree[node] += 1
    edge_of = {_pair(ends[2 * e], ends[2 * e + 1]): e for e in range(len(area))}
    queue = [(-total[e] / area[e], e) for e in range(len(area)) if total[e] > 0]
    heapq.heapify(queue)
    while queue:
        score, edge = heapq.heappop(queue)
        if area[edge] == 0 or score != -total[edge] / area[edge]:
            continue
        keeper, taken = ends[2 * edge], ends[2 * edge + 1]
        if degree[keeper] < degree[taken]:
            keeper, taken = taken, keeper
        parent[taken], level[taken], area[edge] = keeper, -score, 0
        degree[keeper] += degree[taken]
        following = head[taken]
        while following >= 0:
            end, following = following, after[following]
            edge, neighbour = end // 2, ends[end ^ 1]
            if area[edge] == 0:
                continue
            del edge_of[_pair(taken, neighbour)]
            twin = edge_of.setdefault(_pair(keeper, neighbour), edge)
            if twin == edge:
                ends[end], after[end], head[keeper] = keeper, head[keeper], end
                continue
            total[twin] += total[edge]
            area[twin] += area[edge]
            area[edge] = 0
            if total[twin] > 0:
                heapq.heappush(queue, (-total[twin] / area[twin], twin))
