"""What is to be written, and what every format's writer does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np

from ..box import Box, Triple, triple
from ..volume import VoxelSize


@dataclass(frozen=True, eq=False)
class Layout:
    shape: tuple[int, ...]  # c,z,y,x, or z,y,x for object ids.
    dtype: np.dtype
    block: Triple  # The result is computed and logged in blocks of this shape. It may change between runs.
    voxel_size: VoxelSize | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Numbers, text and lists of them. None is left out.
    affine: np.ndarray | None = None  # The input's `Volume.affine`, which a NIfTI result keeps.

    @property
    def box(self) -> Box:
        return Box.of(self.shape[-3:])

    @property
    def axes(self) -> str:
        return "czyx"[-len(self.shape) :]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize

    def chunks(self, most: Triple) -> tuple[int, ...]:
        """Chunks of one channel and at most `most` voxels, which cut a block into nearly equal parts."""
        block = Box.of(max(side, limit // 4) for side, limit in zip(self.block, most, strict=True))
        sides = triple(
            ceil(side / ceil(side / limit)) for side, limit in zip(block.intersect(self.box).shape, most, strict=True)
        )
        return (1, *sides)[-len(self.shape) :]


class Writer(ABC):
    """Builds one result in a scratch `folder`, and then moves it to `target`. Its constructor touches nothing."""

    def __init__(self, target: Path, dataset: str | None, folder: Path, layout: Layout):
        self.target, self.dataset, self.folder, self.layout = target, dataset, folder, layout

    @abstractmethod
    def existing(self) -> Mapping[str, Any] | None:
        """The attributes of what the result would replace, or None if there is nothing in its place."""

    @abstractmethod
    def room(self) -> int:
        """The bytes of disk that the work needs at its peak."""

    @abstractmethod
    def create(self) -> None:
        """Make the empty result."""

    @abstractmethod
    def write(self, box: Box, voxels: np.ndarray) -> None:
        """Store a block. A kill at any point of this must leave all other blocks as they were."""

    @abstractmethod
    def publish(self) -> None:
        """Put the whole result in place by renaming. After a kill, this may be called again."""
