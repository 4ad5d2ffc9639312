"""For files such as PNG, of which a section can only be decoded whole: do that once, and keep it on disk a while."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from weakref import finalize

import numpy as np

from .box import Box
from .volume import Volume

_SLABS_KEPT = 2  # Times the deepest box read. Test-time flips read a slab from each end of the volume.


def spooled(volume: Volume, folder: Path | None = None) -> Volume:
    """Return the same volume, quick to read in many boxes of one slab. Use it from one thread at a time."""
    if not volume.by_section:
        return volume
    return replace(volume, fetch=_Spool(volume, folder).fetch, by_section=False, is_remote=False)


class _Spool:
    def __init__(self, volume: Volume, folder: Path | None):
        self.volume, self.capacity = volume, 0
        self.slots: dict[int, int] = {}  # Where each section lies in the file, the least recently read first.
        self.file = TemporaryFile(dir=folder)  # noqa: SIM115
        finalize(self, self.file.close)

    def fetch(self, box: Box) -> np.ndarray:
        volume = self.volume
        if box.shape[1:] == volume.shape[2:]:
            return volume.fetch(box)
        self.capacity = max(self.capacity, _SLABS_KEPT * box.shape[0])
        voxels = np.empty((volume.shape[0], *box.shape), volume.dtype)
        for i, z in enumerate(box.ranges[0]):
            self.slots[z] = self.slots.pop(z) if z in self.slots else self._store(z)
            section = np.memmap(self.file, volume.dtype, "r", self.slots[z], (volume.shape[0], *volume.shape[2:]))
            voxels[:, i] = section[:, *box.slices[1:]]
        return voxels

    def _store(self, z: int) -> int:
        section = np.ascontiguousarray(self.volume.fetch(Box.of((1, *self.volume.shape[2:]), (z, 0, 0))))
        is_full = len(self.slots) >= self.capacity
        offset = self.slots.pop(next(iter(self.slots))) if is_full else len(self.slots) * section.nbytes
        self.file.seek(offset)
        self.file.write(section.data)
        self.file.flush()
        return offset
