"""What the readers of vendors' files share: an array that is read plane by plane, and names for a file's parts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from .stored import choose_dataset

Window = tuple[slice, ...]


class Planes:
    """An array whose first `outer` axes count the parts that a file keeps apart, such as its y,x planes."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        outer: int,
        read: Callable[[tuple[int, ...], Window], np.ndarray],
        decoded_whole: bool = False,
    ):
        """`read(place, window)` returns a window of the part at these outer indices, and is called from any thread."""
        self.shape, self.dtype, self.outer, self.read = tuple(shape), np.dtype(dtype), outer, read
        self.chunks = (1,) * outer + self.shape[outer:] if decoded_whole else None

    def __getitem__(self, index: Window) -> np.ndarray:
        wanted = [range(size)[part] for part, size in zip(index, self.shape, strict=True)]
        window = tuple(slice(part.start, part.stop) for part in wanted[self.outer :])
        voxels = np.empty(tuple(map(len, wanted)), self.dtype)
        for target, place in zip(np.ndindex(voxels.shape[: self.outer]), product(*wanted[: self.outer]), strict=True):
            voxels[target] = self.read(place, window)
        return voxels


def part_name(name: object, indices: Mapping[str, int]) -> str:
    """Name the part of an image at these indices of axes beyond t,c,z,y,x: tile 3 of `Scan` is `Scan_M3`."""
    return "".join([str(name), *(f"_{axis}{index}" for axis, index in indices.items())])


def chosen(path: Path, wanted: str | None, shapes: Mapping[str, Sequence[int]]) -> str:
    """Return the name of the volume that is asked for, or of the only one. Otherwise list what the file holds."""
    return wanted if wanted is not None and wanted in shapes else choose_dataset(path, wanted, shapes)
