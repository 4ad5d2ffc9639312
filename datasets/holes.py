"""Filling the holes of a mask, block by block. A hole is background with no 6-connected path to the volume's faces."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .box import Box, Triple
from .volume import Volume

BLOCK: Triple = (128, 128, 128)
_KEPT_BLOCKS = 16
_OUTSIDE = 0  # The node for all that lies beyond the volume. Every other is a part of one block's background.


def filled(mask: Volume, block: Triple = BLOCK) -> Volume:
    """Return what `scipy.ndimage.binary_fill_holes` makes of a boolean volume of one channel.

    The mask is read once now, and again as the result is read. The blocks' shape does not change the result.
    """
    return replace(mask, fetch=_Filled(mask, block), view=f"{mask.view} filled")


class _Filled:
    """Reads boxes of the filled mask. For each block it keeps only which parts of its background are open."""

    def __init__(self, mask: Volume, block: Triple):
        self._mask, self._block = mask, block
        self._open = self._open_parts()
        self._recent: dict[Box, np.ndarray] = {}

    def __call__(self, box: Box) -> np.ndarray:
        result = np.empty((1, *box.shape), bool)
        for block in box.snap(self._block).intersect(self._mask.box).blocks(self._block):
            shared = block.intersect(box)
            result[0, *shared.relative_to(box).slices] = self._filled(block)[shared.relative_to(block).slices]
        return result

    def _filled(self, block: Box) -> np.ndarray:
        if (voxels := self._recent.get(block)) is None:
            parts, count = self._parts(block)
            is_inside = np.ones(count + 1, bool)
            is_inside[self._open[block]] = False
            voxels = is_inside[parts]
            self._recent = dict([*self._recent.items(), (block, voxels)][-_KEPT_BLOCKS:])  # Threads share no change.
        return voxels

    def _parts(self, block: Box) -> tuple[np.ndarray, int]:
        """Number the connected parts of a block's background from 1. Return them with their count."""
        parts, count = ndimage.label(~self._mask.read(block)[0])
        return parts, count

    def _open_parts(self) -> dict[Box, np.ndarray]:
        """Join the parts that meet at the blocks' faces, and return by block those that are joined to the outside."""
        whole, count = self._mask.box, 1
        nodes: dict[Box, tuple[int, np.ndarray]] = {}  # The first node of each block, and its parts that touch a face.
        waiting: dict[tuple[int, ...], np.ndarray] = {}  # Far faces, by their axis and the start of the block beyond.
        links = []
        for block in whole.blocks(self._block):
            parts = self._parts(block)[0]
            faces = [parts.take(end, axis) for axis in range(3) for end in (0, -1)]
            touching = np.setdiff1d(np.concatenate(faces, None), [0])
            faces = [np.where(face, count + np.searchsorted(touching, face), -1) for face in faces]
            for axis, (near, far) in enumerate(zip(faces[::2], faces[1::2], strict=True)):
                links.append(_links(near, waiting.pop((axis, *block.start), _OUTSIDE)))
                if block.stop[axis] == whole.stop[axis]:
                    links.append(_links(far, _OUTSIDE))
                else:
                    waiting[axis, *block.start[:axis], block.stop[axis], *block.start[axis + 1 :]] = far
            nodes[block] = count, touching
            count += len(touching)
        first, second = np.concatenate(links, axis=1)
        graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
        components = connected_components(graph, directed=False)[1]
        is_open = components == components[_OUTSIDE]
        return {block: parts[is_open[start : start + len(parts)]] for block, (start, parts) in nodes.items()}


def _links(face: np.ndarray, opposite: np.ndarray | int) -> np.ndarray:
    """Return the distinct pairs of nodes that meet across a face, as two rows. The mask itself is -1."""
    keys = ((face << 32) + opposite)[(face >= 0) & (opposite >= 0)]
    return np.array(np.divmod(np.unique(keys), 1 << 32))
