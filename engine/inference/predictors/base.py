"""The protocol that every way of predicting a tile follows."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ....datasets.box import Box, Triple
from ....datasets.volume import Volume
from ...base.files import drafting


@dataclass(frozen=True)
class TileWork:
    """The work for one box, in two halves, so that another thread can read while the kernels run."""

    read: Callable[[], Any]
    compute: Callable[[Any], Any]  # From what was read to the c,z,y,x prediction.


@dataclass(frozen=True)
class Cost:
    """The estimated time and memory for predicting one box."""

    seconds: float
    nbytes: int  # The size of the runtime's buffers.
    voxels: int  # How many are read from the image.
    held: float = 1  # The share of the box's planes that those buffers hold at a time.
    fft: bool = False  # Whether any layer is convolved by FFT.
    weight_bytes: int = 0  # The part of `nbytes` that holds the transformed weights.
    is_checkpointed: bool = False  # Whether the work on the box is saved as it goes, so that it may take long.


class Tileable(Protocol):
    """What the choice of tiles needs to know of a prediction."""

    shape: Triple  # The z,y,x shape of the whole prediction.
    grain: Triple  # Tiles whose sides are multiples of this many voxels waste least.
    halo: Triple  # The voxels beyond a tile on which it depends, both sides together.

    def cost(self, box: Box) -> Cost:
        """Estimate the time and memory for a box, without computing it."""


class TilePredictor(Tileable, Protocol):
    """Runs a network on any box of one volume. A voxel's value does not depend on the box in which it is asked for."""

    def task(self, image: Volume, box: Box, folder: Path) -> TileWork:
        """Return the work for a box of the normalised `image`. `folder` is scratch space that outlives a kill."""

    def report(self) -> None:
        """Log the runtime's profile."""


def layers_of(box: Box, depth: int) -> list[Box]:
    """Return the parts of a box between multiples of `depth` along z."""
    return [part.intersect(box) for part in box.snap((depth, 1, 1)).blocks((depth, *box.shape[1:]))]


def checksum(voxels: np.ndarray | list, value: int = 0) -> int:
    """Return the CRC of an array or of lists of arrays. It goes by sections, so that nothing large is copied."""
    if isinstance(voxels, np.ndarray) and (voxels.flags.c_contiguous or voxels.ndim == 2):
        return zlib.crc32(np.ascontiguousarray(voxels).data, value)
    for part in voxels:
        value = checksum(part, value)
    return value


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Replace an `.npz` file in scratch space, in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path, durable=False) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)
