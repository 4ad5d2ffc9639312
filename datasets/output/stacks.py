"""The base class for formats that are written from front to back, once all blocks are there, such as TIFF."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.base.files import replace_file
from ...engine.errors import InputError
from ..formats import read_stored
from .hdf5_blocks import Hdf5Blocks
from .resuming import discard

_SLAB = 16 << 20  # Bytes read at a time.


class StackWriter(Hdf5Blocks):
    """Collects the blocks in a scratch HDF5 file, and converts that at the end. A format defines only `convert`."""

    _frames: Sequence[Path] = ()  # A time-lapse is converted straight from these.

    @abstractmethod
    def convert(self, path: Path) -> None:
        """Write the whole result to a new file, from `planes` and `layout`."""

    def existing(self) -> Mapping[str, Any] | None:
        if not self.target.exists():
            return None
        try:
            return read_stored(self.target).attributes
        except InputError:
            return {}

    def room(self) -> int:
        return (0 if self.layout.time else self.layout.wanted_bytes) + self.layout.frames * self.layout.nbytes

    def join(self, frames: Sequence[Path]) -> None:
        self._frames = frames

    def publish(self) -> None:
        path = self.folder / self.target.name
        self.convert(path)
        replace_file(path, self.target)

    def planes(self, channels: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the y,x planes of these channels: frame by frame, section by section, and channel by channel."""
        for blocks in map(self.frame, self._frames) if self._frames else [self]:
            yield from blocks._own_planes(channels)

    def _own_planes(self, channels: Sequence[int]) -> Iterator[np.ndarray]:
        whole = self.layout.box
        step = max(_SLAB * whole.shape[0] // self.layout.nbytes, 1)
        for slab in whole.blocks((step, *whole.shape[1:])):
            for some in [channels] if step > 1 else ([channel] for channel in channels):  # One plane may fill a slab.
                for section in self.read(slab, some).swapaxes(0, 1):
                    yield from section

    def value_range(self, least: int, most: int) -> tuple[int, int]:
        """Return bounds on an integer result, for a format that holds values from `least` to `most`.

        A result that goes beyond those is refused, and kept as the HDF5 file that its blocks were collected in.
        """
        limits = np.iinfo(self.layout.dtype)
        if least <= limits.min and limits.max <= most:
            return limits.min, limits.max
        lows, highs = zip(*((plane.min(), plane.max()) for plane in self.planes(self.channels)), strict=True)
        low, high = int(min(lows)), int(max(highs))
        if least <= low and high <= most:
            return low, high
        names = (Path(f"{self.target}{f'-{number}' * (number > 1)}.h5") for number in count(1))
        replace_file(self.scratch, kept := next(name for name in names if not lexists(name)))
        discard(self.folder)
        raise InputError(
            f"{self.address} would hold {low:,} to {high:,}, but its format holds {least:,} to {most:,}. The whole "
            f"result is kept as {kept}. Use that, and next time write .h5 or .tif."
        )
