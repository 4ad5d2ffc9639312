"""The surface of an object as a mesh of triangles, by scikit-image's marching cubes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ....datasets.box import Box
from ...base.files import drafting
from ...errors import InputError
from .blocks import BLOCK, LabelledRegion
from .columns import Space

_LEVEL = 0.49  # At exactly 0.5, voxels that meet at an edge would be a tie, which can leave holes.


def marching_cubes() -> Callable[..., tuple]:
    """Return scikit-image's function, or say how to install it."""
    try:
        from skimage.measure import marching_cubes
    except ModuleNotFoundError:
        raise InputError("Meshes need scikit-image. In znn's folder, run: pip install '.[meshes]'") from None
    return marching_cubes


def write_mesh(path: Path, labelled: LabelledRegion, value: int, bounds: Box, space: Space) -> None:
    """Save the closed surface of the voxels that have this value as a Wavefront OBJ file. They lie within `bounds`."""
    indices, triangles = _mesh(labelled, value, bounds)
    points = (indices @ space.steps.T + space.affine[:, -1])[:, ::-1]
    if np.linalg.det(space.steps) < 0:  # A mirrored world would turn the surface inside out.
        triangles = triangles[:, ::-1]
    with drafting(path, durable=False) as draft, draft.open("w") as file:
        file.write(f"# x y z in {space.unit()}\n")
        np.savetxt(file, points, "v %.9g %.9g %.9g")
        np.savetxt(file, triangles + 1, "f %d %d %d")


def _mesh(labelled: LabelledRegion, value: int, bounds: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the z,y,x indices of a mesh's vertices, and the three vertices of each triangle."""
    corners = []
    for cubes in bounds.grow((1, 1, 1), (0, 0, 0)).blocks(BLOCK):
        ids, measured = labelled.read(cubes.grow((0, 0, 0), (1, 1, 1)))
        inside = (ids == value) & measured
        if inside.any() and not inside.all():
            vertices, faces, *_ = marching_cubes()(inside, _LEVEL)
            # Vertices lie halfway between voxels. Counted in halves, those that two blocks share are equal.
            corners.append((np.rint(2 * vertices).astype(np.int64) + 2 * np.array(cubes.start))[faces.ravel()])
    first, shape = 2 * np.subtract(bounds.start, 1), 2 * np.add(bounds.shape, 2)
    places, triangles = np.unique(np.ravel_multi_index((np.concatenate(corners) - first).T, shape), return_inverse=True)
    return (np.transpose(np.unravel_index(places, shape)) + first) / 2, triangles.reshape(-1, 3)
