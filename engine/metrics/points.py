"""Matches found points with true ones, one to one."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from ..errors import InputError

MOST_PAIRS = 50_000_000
_ONE = 1 + 1e-9  # A pair at exactly the distance matches, however it is rounded.


def match_points(found: np.ndarray, true: np.ndarray, distance: Sequence[float] | np.ndarray) -> np.ndarray:
    """Pair as many points as can be, and return for each found one the row of its true one, or -1.

    Two points may pair if they lie within the ellipsoid whose z,y,x radii in voxels are `distance`.
    """
    if not (len(found) and len(true)):
        return np.full(len(found), -1)
    first, second = KDTree(found / distance), KDTree(true / distance)
    if first.count_neighbors(second, _ONE) > MOST_PAIRS:
        raise InputError(f"Over {MOST_PAIRS:,} pairs of points lie within the distance. Give a smaller --distance.")
    pairs = first.sparse_distance_matrix(second, _ONE, output_type="ndarray")
    graph = csr_matrix((np.ones(len(pairs), bool), (pairs["i"], pairs["j"])), shape=(len(found), len(true)))
    return maximum_bipartite_matching(graph, "column")
