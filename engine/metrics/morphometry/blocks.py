"""One pass over a volume of ids, which gives the sums of every object."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, isqrt

import numpy as np

from ....datasets.box import Box, Triple
from ....datasets.labels import is_set
from ....datasets.volume import Volume
from ...base.progress import advance
from ...parallel.executor import Executor
from .crofton import CroftonStencil
from .sums import ObjectSums

BLOCK = (128, 256, 256)  # What is read at once. It is deep, since its margins make a file decode further chunks.
PIECE = 1 << 19  # About this many voxels are summed at once, which bounds the temporary arrays.


@dataclass(frozen=True)
class LabelledRegion:
    """One channel of ids, with the part that is to be measured and the image on the same voxels."""

    ids: Volume
    region: Box
    mask: Volume | None = None
    image: Volume | None = None
    is_classes: bool = False  # If so, 0 is a class like any other, and not the background.

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Read the z,y,x ids of any box, and which voxels are measured: those in the region and the mask."""
        inside = box.intersect(self.region)
        ids, measured = np.zeros(box.shape, self.ids.dtype), np.zeros(box.shape, bool)
        part = inside.relative_to(box).slices
        ids[part] = self.ids.read(inside)[0]
        measured[part] = is_set(self.mask.read(inside)[0]) if self.mask else True
        return ids, measured

    def blocks(self) -> list[Box]:
        """Cut the region into blocks. They depend on the files alone, and not on memory, threads or workers."""
        depth, height, width = BLOCK
        if any(each and each.by_section for each in (self.ids, self.image)):
            depth, (height, width) = max(depth * height * width // _area(self.region), 4), self.ids.box.shape[1:]
        while depth >= 4 * self.region.shape[0] and height < max(self.region.shape[1:]):
            depth, height, width = depth // 4, 2 * height, 2 * width
        shape = (depth, height, width)
        return [block.intersect(self.region) for block in self.region.snap(shape).blocks(shape)]


def sum_objects(labelled: LabelledRegion, stencil: CroftonStencil, executor: Executor) -> tuple[ObjectSums, int]:
    """Return the sums of every object, and the number of voxels that were measured, with the background's."""
    blocks, counts = labelled.blocks(), []
    image_bytes = labelled.image.shape[0] * labelled.image.dtype.itemsize if labelled.image else 0
    executor.block_bytes = max(block.size for block in blocks) * 3 * (labelled.ids.dtype.itemsize + image_bytes + 1)

    def in_order() -> Iterator[ObjectSums]:  # Sums of floats depend on their order.
        early: dict[Box, tuple[ObjectSums, int]] = {}
        with closing(executor.map_unordered(lambda block: _sum_block(labelled, stencil, block), blocks)) as arriving:
            for done, block in enumerate(blocks, 1):
                while block not in early:
                    early.update([next(arriving)])
                sums, count = early.pop(block)
                counts.append(count)
                advance(f"Measuring {labelled.ids.name}", done, len(blocks))
                yield sums

    return ObjectSums.total(in_order()), sum(counts)


def _sum_block(labelled: LabelledRegion, stencil: CroftonStencil, block: Box) -> tuple[ObjectSums, int]:
    """Return the sums of one block, and the number of its voxels that are measured."""
    grown = block.grow(*stencil.margins).intersect(labelled.region)
    held = replace(labelled, ids=_held(labelled.ids, grown), mask=labelled.mask and _held(labelled.mask, grown))
    image = labelled.image and _held(labelled.image, block)
    parts, measured = [ObjectSums.zeros(np.empty(0, held.ids.dtype), image.shape[0] if image else 0)], 0
    for piece in block.blocks(_piece_shape(block)):
        ids, counted = held.read(around := piece.grow(*stencil.margins))
        inner = piece.relative_to(around).slices
        measured += int(np.count_nonzero(counted[inner])) if held.mask else piece.size
        if not held.is_classes:
            counted &= ids > 0
        if counted[inner].any():
            intensities = image.read(piece) if image else np.empty((0, *piece.shape), np.uint16)
            parts.append(ObjectSums.of(piece, ids, counted, intensities, stencil))
    return ObjectSums.total(parts), measured


def _held(volume: Volume, box: Box) -> Volume:
    """Return a volume that serves any part of `box` from one reading of it, made when it is first needed."""
    voxels = cache(lambda: volume.read(box))
    return replace(volume, fetch=lambda part: voxels()[:, *part.relative_to(box).slices])


def _piece_shape(block: Box) -> Triple:
    """Choose pieces that are about as deep as they are high, so that their margins count for little."""
    width = min(block.shape[2], 512)
    depth = min(block.shape[0], isqrt(PIECE // width) + 1)
    height = PIECE // (depth * width) + 1
    deep, high = (max(round(side / wanted), 1) for side, wanted in zip(block.shape, (depth, height), strict=False))
    return ceil(block.shape[0] / deep), ceil(block.shape[1] / high), width  # Equal parts leave no thin remainder.


def _area(box: Box) -> int:
    return box.shape[1] * box.shape[2]
