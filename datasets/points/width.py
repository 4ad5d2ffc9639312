"""How wide a heat map is: half the radius of the objects under the points, or less where points are crowded."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from ..box import Box
from ..volume import Volume
from .placing import sampled

SIGMAS_IN_RADIUS = 2
"""An object's radius is this many sigmas. A peak that lies within it of a point has found that point."""
_LONGEST = 96  # The largest radius that is sought, in pixels.
_RATIO = 1.4  # The image at each radius is compared with that so many times nearer and farther.
_CROWDED, _APART = 0.2, 3.5  # All but this share of the points must be this many sigmas from any other.
_LEAST = np.array([0.25, 1, 1])  # The smallest sigma in voxels. Along z it keeps each point to its section.


def measure_sigma(clicked: Sequence[tuple[Volume, np.ndarray]]) -> list[float]:
    """Return the z,y,x sigma in voxels for some images, each with its points. At least one has a point."""
    clicked = [(image, np.unique(np.rint(points), axis=0)) for image, points in clicked if len(points)]
    sides = clicked[0][0].geometry.sides
    sides = sides / sides[2] if all(clicked[0][0].geometry.spacing[1:]) else np.ones(3)
    across, along = _profiles(clicked, sides[1])
    radius = _edge(across)
    # Along z, the object ends where the image has changed as much as it has at that radius.
    change, reached = (np.linalg.norm(each - each[:, :1], axis=0) for each in (across, along))
    depth = np.interp(change[: int(radius) + 1].max(), np.maximum.accumulate(reached), np.arange(len(reached)))
    thickness = sides[0] if all(clicked[0][0].geometry.spacing) else 1
    sigma = np.array([min(depth, max(2 * radius / thickness, 1)), radius / sides[1], radius]) / SIGMAS_IN_RADIUS
    sigma = np.maximum(sigma, _LEAST)
    gaps = np.concatenate([KDTree(points / sigma).query(points / sigma, [2])[0] for _, points in clicked])
    shrink = min(np.quantile(gaps, _CROWDED, method="lower") / _APART, 1)
    return np.maximum(sigma * shrink, _LEAST).round(2).tolist()


def _profiles(clicked: Sequence[tuple[Volume, np.ndarray]], aspect: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean at each distance from a sample of the points: in their section, and along z.

    `aspect` is a pixel's height over its width. Each channel is in units of its deviation round the point.
    """
    reach = min(_LONGEST, max(max(image.shape[2:]) for image, _ in clicked) // 2 + 2)
    depth = min(reach, max(image.shape[1] for image, _ in clicked) // 2)
    steps = np.arange(-reach, reach + 1)
    rings = np.rint(np.hypot(steps[:, None] * aspect, steps)).astype(int).ravel()
    across = along = np.zeros(())
    for number, *point in sampled(np.concatenate([np.insert(each, 0, n, 1) for n, (_, each) in enumerate(clicked)])):
        image, voxel = clicked[int(number)][0], Box.of((1, 1, 1), point)
        plane = np.nan_to_num(image.read(voxel.grow((0, reach, reach))).astype(float)).reshape(image.shape[0], -1)
        line = np.nan_to_num(image.read(voxel.grow((depth, 0, 0))).astype(float))[..., 0, 0]
        scale = np.maximum(plane.std(axis=1, keepdims=True), 1e-30)
        sums = np.array([np.bincount(rings, channel) for channel in plane])
        across = across + (sums / np.maximum(np.bincount(rings), 1))[:, : reach + 1] / scale
        along = along + (line[:, depth:] + line[:, depth::-1]) / 2 / scale
    return across, along


def _edge(profile: np.ndarray) -> float:
    """Return the radius in pixels of the first strong step in a profile, which is by channel and distance."""
    distances = np.arange(profile.shape[1])
    radii = np.geomspace(1.5, max(distances[-1] / _RATIO, 2), 64)
    steps = [
        np.interp(radii * _RATIO, distances, each) - np.interp(radii / _RATIO, distances, each) for each in profile
    ]
    strength = np.linalg.norm(steps, axis=0)
    is_top = strength >= np.append(strength[1:], 0)
    return float(radii[np.argmax(is_top & (strength >= 0.6 * strength.max()))])
