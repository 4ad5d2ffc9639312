"""What is to be written: a result's shape, geometry and blocks."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from math import ceil, log, prod
from typing import Any

import numpy as np

from ..box import Box, Triple, triple
from ..frames import TimeAxis
from ..geometry import Geometry


@dataclass(frozen=True, eq=False)
class Layout:
    """The shape, type and metadata of a result, and the grid of blocks in which it is computed."""

    shape: tuple[int, ...]  # c,z,y,x, or z,y,x for object ids.
    dtype: np.dtype
    block: Triple  # The result is computed and logged in blocks of this shape. It may change between runs.
    _: KW_ONLY
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Numbers, text and lists of them. None is left out.
    region: Box | None = None  # The part that is computed, if not all. The rest is 0.
    origin: Triple = (0, 0, 0)  # Where one of the blocks starts.
    share: float = 1  # Roughly how much of the region a mask leaves.
    geometry: Geometry = field(default_factory=Geometry)
    time: TimeAxis | None = None  # If the result is a time-lapse. `shape` then is that of one frame.

    @property
    def frames(self) -> int:
        """The number of frames, which is 1 without a time axis."""
        return self.time.frames if self.time else 1

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape, with any time axis first."""
        return (self.frames, *self.shape) if self.time else self.shape

    @property
    def box(self) -> Box:
        """The whole z,y,x extent of the result."""
        return Box.of(self.shape[-3:])

    @property
    def axes(self) -> str:
        """A letter for each axis of `stored_shape`."""
        return "t" * bool(self.time) + "czyx"[-len(self.shape) :]

    @property
    def nbytes(self) -> int:
        """The bytes of the whole result or of one frame, uncompressed."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def wanted(self) -> Box:
        """The part of the result that is computed."""
        return self.region or self.box

    @property
    def wanted_bytes(self) -> int:
        """The bytes of the voxels that are computed in all frames, allowing for a mask."""
        return int(self.frames * self.nbytes * self.wanted.size // self.box.size * self.share)

    def blocks(self) -> Iterator[Box]:
        """Yield the cells of the grid, with x fastest, cut to the region."""
        return (cell.intersect(self.wanted) for cell in self.cells(self.wanted).blocks(self.block))

    def cells(self, box: Box) -> Box:
        """Return the smallest box of whole cells of the grid that holds `box`."""
        return box.snap(self.block, self.origin)

    def on_chunks(self, chunk: Triple) -> "Layout":
        """Return this layout with its blocks fitted to whole chunks of the given z,y,x shape."""
        cells = self.wanted.snap(chunk)
        axes = zip(self.block, chunk, self.wanted.shape, cells.shape, strict=True)
        block = triple(whole if side >= length else max(side // step, 1) * step for side, step, length, whole in axes)
        return replace(self, block=block, origin=cells.start)

    def chunks(self, usual: Triple) -> tuple[int, ...]:
        """Return a chunk shape of one channel and about the `usual` sides, which if possible divides a block.

        Blocks of a few sections get chunks as thin, and wider. A deeper chunk would be rewritten by each of its blocks.
        """
        is_thin = self.block[0] < min(usual[0] // 4, self.wanted.shape[0])
        if is_thin:
            usual = triple(np.clip(self.block, usual, np.multiply(usual, 2)))
        depth, *section = map(_chunk_side, self.block, self.box.shape, usual)
        return (1, self.block[0] if is_thin else depth, *section)[-len(self.shape) :]


def _chunk_side(block: int, length: int, usual: int) -> int:
    """Return a chunk's side along one axis, in voxels. An even one is preferred, because a pyramid can halve it."""
    side = min(max(block, usual // 4), length)
    divisors = [part for part in range(usual // 4, usual * 3 // 2 + 1) if side % part == 0 and side < length]
    share = ceil(side / ceil(side / usual))
    return min(divisors, key=lambda part: (part % 2, abs(log(part / usual))), default=share + share % 2 * (share > 1))
