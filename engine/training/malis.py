"""MALIS: weigh each affinity by the pairs of voxels whose connection it decides.

Two voxels are joined at a threshold if the weakest edge on their best path is above it. Kruskal's algorithm meets that
edge when it first unites their components, so one pass counts every pair (Turaga et al. 2009). The constrained form
(Funke et al. 2018) makes two passes, each with the other kind of edge set to its true value.
"""

import numpy as np

from ..analysis.edges import NEAREST, Offsets, ends
from ..kernels.compiler import jit


def malis_weights(
    affinities: np.ndarray,
    ids: np.ndarray,
    offsets: Offsets = NEAREST,
    mask: np.ndarray | None = None,
    constrained: bool = True,
    background: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Weights (up, down), float32 and shaped as `affinities` (c,z,y,x), for the loss up * L(y, 1) + down * L(y, 0).

    Only the order of the affinities matters, so logits serve as well. `ids` and `mask` are z,y,x. Edges that leave the
    patch or touch a voxel outside `mask` get no weight. Voxels of id 0 are in no pair, unless `background` asks that
    they be kept apart from the objects.

    In Turaga's form all weights sum to 1. In the constrained form `up` and `down` each sum to 1/2. A patch with no
    pairs of a kind has zeros for it.
    """
    voxels = np.arange(ids.size).reshape(ids.shape)
    sides = [ends(ids.shape, offset) for offset in offsets]
    edges = np.concatenate([voxels[here].ravel() + c * ids.size for c, (here, _) in enumerate(sides)])
    second = np.concatenate([voxels[there].ravel() for _, there in sides])
    if mask is not None:
        known = (mask.ravel()[edges % ids.size] != 0) & (mask.ravel()[second] != 0)
        edges, second = edges[known], second[known]
    order = np.argsort(-affinities.ravel()[edges])
    edges, second = edges[order], second[order]
    first = edges % ids.size
    labels = np.where(ids.ravel() == 0, 0, np.unique(ids.ravel(), return_inverse=True)[1] + 1)

    def count(chosen: np.ndarray) -> np.ndarray:
        """Pairs of one object and of two, for each affinity, when the edges are taken in the order `chosen`."""
        pairs = np.zeros((2, len(chosen)))
        size = ((labels > 0) | background).astype(np.int64)
        after, head = np.full(ids.size, -1), np.where(size, voxels.ravel(), -1)
        _kruskal(first[chosen], second[chosen], labels, voxels.flatten(), size, size.copy(), head, after, pairs)
        weights = np.zeros((2, affinities.size))
        weights[:, edges[chosen]] = pairs
        return weights

    if constrained:
        inside = (labels[first] == labels[second]) & (labels[first] > 0)
        # With the inner edges first, parts of one object that meet only outside the patch push nothing up.
        up = count(np.flatnonzero(inside))[0]
        down = count(np.argsort(~inside, kind="stable"))[1]
        up, down = (weights / max(2 * weights.sum(), 1) for weights in (up, down))
    else:
        both = count(np.arange(len(edges)))
        up, down = both / max(both.sum(), 1)
    return up.reshape(affinities.shape).astype(np.float32), down.reshape(affinities.shape).astype(np.float32)


@jit
def _root(parent: np.ndarray, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@jit
def _kruskal(
    first: np.ndarray,
    second: np.ndarray,
    labels: np.ndarray,
    parent: np.ndarray,
    size: np.ndarray,
    count: np.ndarray,
    head: np.ndarray,
    after: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Unite the ends of each edge in turn, and write the pairs that it joins to `pairs` (same object, different).

    A component's histogram of labels is a linked list in rising order of label: it starts at `head[root]`, runs
    through `after`, and its entry i stands for `count[i]` voxels of `labels[i]`.
    """
    for edge in range(len(first)):
        a, b = _root(parent, first[edge]), _root(parent, second[edge])
        if a == b:
            continue
        if size[a] < size[b]:
            a, b = b, a
        equal, before, i, j = 0, -1, head[a], head[b]
        while j >= 0:
            while i >= 0 and labels[i] < labels[j]:
                before, i = i, after[i]
            following = after[j]
            if i >= 0 and labels[i] == labels[j]:
                equal += count[i] * count[j]
                if labels[i] > 0:
                    pairs[0, edge] += count[i] * count[j]
                count[i] += count[j]
            else:
                if before < 0:
                    head[a] = j
                else:
                    after[before] = j
                after[j], before = i, j
            j = following
        pairs[1, edge] = size[a] * size[b] - equal
        parent[b] = a
        size[a] += size[b]
