"""Surface area by the Cauchy-Crofton formula, with directions and weights that suit the shape of the voxels.

The number of an object's voxels whose neighbour at some offset lies outside it is proportional to its surface as
projected along that offset. A weighted sum over offsets therefore gives the area, if the weighted projections of a
plane add up to the same whichever way it faces. With the three nearest neighbours alone, that is counting faces. The
usual 13 do well for cubic voxels, but leave wide gaps between their directions when sections are thick.

Longer offsets fill those gaps, but cut across curves and edges, and so find too little. How much they miss shows in the
difference between a step and a multiple of it, which is 0 for a plane and never negative. Such differences are added.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import permutations, product
from math import gcd, prod
from typing import Any

import numpy as np
from scipy.optimize import linprog

_REACHES = (0, 0.35, 0.7, 1, 2)  # The steps to choose from along each axis, in the voxel's longest sides.
_FARTHEST = 64  # The longest step, in voxels.
_NORMALS = 100  # The number of directions in which each fitted shape is turned.
_RADIUS = 2.5  # Of the small ball and cylinder that are fitted, in longest sides.
# For planes, long cylinders, small cylinders and small balls: the relative error that is free, and the cost of more.
_TOLERANCES, _PENALTIES = (0.04, 0.01, 0.008, 0.006), (0.3, 1, 1, 1)
_AIM = 1.004  # Voxels blunt an edge that runs along their grid, so the errors that they add are mostly negative.
_OFFSET_COST = 0.0002  # For each offset of a term with a share of 1, times its squared length in longest sides.
_WHOLE = 1 << 20  # The weights add up to this in size. They are whole numbers, so that their sums are exact.


@dataclass(frozen=True)
class CroftonStencil:
    """The neighbours to compare each voxel with. A surface is `unit` times the weights of those outside its object."""

    offsets: np.ndarray  # (n, 3) in voxels along z, y and x, with one of each opposite pair. None is negative along z.
    weights: np.ndarray
    unit: float

    @property
    def margins(self) -> tuple[list[int], list[int]]:
        """The z,y,x voxels that the offsets reach before a box, and after it."""
        return (-self.offsets.min(0, initial=0)).tolist(), self.offsets.max(0, initial=0).tolist()


@cache
def crofton_stencil(sides: tuple[float, ...]) -> CroftonStencil:
    """Fit the stencil for voxels of these z,y,x sides. For the y,x sides of pixels, it gives perimeters."""
    rank, relative = len(sides), np.round(np.divide(sides, max(sides)), 6)
    terms = [[(orbit, 1)] for orbit in _orbits(relative)]
    for [(orbit, _)] in terms[:]:
        if np.abs(orbit).max() == 1 and (times := _multiple(orbit[0] * relative)) > 1:
            terms.append([(orbit, 1), (orbit * times, -1)])
    steps = np.abs([orbit[0] * relative for [(orbit, _), *_] in terms])  # Errors peak along the offsets themselves.
    normals = np.concatenate([_spread_normals(rank), steps / np.linalg.norm(steps, axis=1, keepdims=True)])
    estimates = [sum(sign * _estimates(orbit * relative, normals) for orbit, sign in term) for term in terms]
    costs = [_OFFSET_COST * np.square(term[-1][0] * relative).sum() for term in terms]
    shares = _fit_shares(np.stack(estimates, -1), costs)

    weight_of: dict[tuple, float] = defaultdict(float)
    for term, share in zip(terms, shares, strict=True):
        for orbit, sign in term if share > 1e-6 else ():
            for offset in orbit:
                weight_of[tuple(offset)] += sign * share / len(orbit) / np.linalg.norm(offset * relative)
    offsets, weights = np.pad(list(weight_of), [(0, 0), (3 - rank, 0)]), np.array([*weight_of.values()])
    unit = np.abs(weights).sum() / _WHOLE
    area = (4 if rank == 3 else np.pi) * prod(sides) / max(sides)  # Cauchy's ratio of a surface to its mean shadow.
    return CroftonStencil(offsets, np.rint(weights / unit).astype(np.int32), unit * area)


def _multiple(step: np.ndarray) -> int:
    """Return the number of these steps that reach about two longest sides."""
    return min(round(2.2 / float(np.linalg.norm(step))), _FARTHEST)


def _estimates(steps: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return what one orbit's steps estimate for each fitted shape and each of its directions, where the truth is 1.

    For a small shape, that follows from the share of it that still overlaps it after a step.
    """
    length = float(np.linalg.norm(steps[0]))
    along = np.abs(normals @ steps.T)
    across = np.sqrt(np.maximum(length**2 - along**2, 0))

    def disc_overlap(distance: Any) -> Any:
        half = distance / (2 * _RADIUS)
        return (np.arccos(half) - half * np.sqrt(1 - half**2)) * 2 / np.pi

    if normals.shape[1] == 2:  # Lines stand for planes and long cylinders, and a disc for both small shapes.
        shapes = [along * np.pi / 2] * 2 + [(1 - disc_overlap(length)) * _RADIUS * np.pi / 2] * 2
    else:  # The small cylinder is four radii long.
        cylinder = (1 - disc_overlap(across) * (1 - along / (4 * _RADIUS))) * _RADIUS * 8 / 5
        shapes = [along * 2, across * 4 / np.pi, cylinder, length * (1 - (length / _RADIUS) ** 2 / 12)]
    return np.mean(np.broadcast_arrays(*shapes), axis=-1) / length


def _orbits(sides: np.ndarray) -> list[np.ndarray]:
    """List the offsets to choose from, in sets that share a weight because the voxel's symmetries exchange them."""
    steps = [sorted({1, *(min(round(reach / side), _FARTHEST) for reach in _REACHES)}) for side in sides]
    orders = [order for order in permutations(range(len(sides))) if (sides[list(order)] == sides).all()]
    orbits = set()
    for offset in product(*steps):
        if divisor := gcd(*offset):
            turned = ([offset[axis] // divisor for axis in order] for order in orders)
            mirrored = {each for steps in turned for each in product(*((step, -step) for step in steps))}
            orbits.add(tuple(sorted(each for each in mirrored if each > (0,) * len(sides))))
    return [np.array(orbit) for orbit in sorted(orbits)]


def _spread_normals(rank: int) -> np.ndarray:
    """Return unit vectors spread over the first octant, which stands for its mirror images."""
    number = np.arange(_NORMALS) + 0.5
    turn, height = number * (np.sqrt(5) - 1) / 2 % 1 * np.pi / 2, number / _NORMALS * (rank - 2)
    normals = np.stack([height, *(np.sqrt(1 - height**2) * [np.sin(turn), np.cos(turn)])], 1)
    return normals[:, -rank:]


def _fit_shares(estimates: np.ndarray, costs: list[float]) -> np.ndarray:
    """Find each term's share by a linear program, from its `estimates` by shape, direction and term.

    The last unknowns are each shape's worst error.
    """
    shapes, directions, terms = estimates.shape
    worst, estimates = np.repeat(np.eye(shapes), directions, axis=0), estimates.reshape(-1, terms)
    rows, limits = np.block([[estimates, -worst], [-estimates, -worst]]), np.repeat([_AIM, -_AIM], len(worst))
    bounds = [(least, None) for least in (*[0] * terms, *_TOLERANCES)]
    return linprog([*costs, *_PENALTIES], rows, limits, bounds=bounds).x[:terms]
