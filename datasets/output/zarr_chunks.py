"""The chunk files of a Zarr store. Each is replaced by renaming, so a kill tears none."""

import errno
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.base.files import drafting, sync
from ..box import Box, Triple
from ..formats.omezarr import group_attributes
from .disk import opened, pages, write_at
from .pyramid import padded
from .writer import Piece

Channel = tuple[int, ...]  # A chunk's index along the channel axis. It is empty for object ids.
CACHES = (".DS_Store", "Thumbs.db", ".zmetadata")  # Other programs leave these in a store, and make them again.


@dataclass(frozen=True)
class ChunkedArray:
    """A Zarr array that is read and written a chunk at a time, in a third of the CPU time that zarr takes."""

    folder: Path
    box: Box
    sides: Triple  # The z,y,x shape of a chunk.
    dtype: np.dtype
    codec: Any

    def cells(self, box: Box) -> list[Box]:
        """Return the boxes of the chunks that a box meets."""
        return list(box.snap(self.sides).blocks(self.sides))

    def path(self, channel: Channel, cell: Box) -> Path:
        """Return the file of a chunk."""
        return self.folder.joinpath(*map(str, (*channel, *np.floor_divide(cell.start, self.sides))))

    def read(self, channel: Channel, box: Box) -> np.ndarray:
        """Return the z,y,x voxels of a box, or raise an `OSError` if a chunk's file is damaged."""
        voxels = np.empty(box.shape, self.dtype)
        for cell in self.cells(box):
            chunk, path, part = np.zeros(self.sides, self.dtype), self.path(channel, cell), cell.intersect(box)
            if path.exists() and not self._decode(path, chunk):
                raise OSError(errno.EIO, f"{path} is damaged")
            voxels[part.relative_to(box).slices] = chunk[part.relative_to(cell).slices]
        return voxels

    def salvage(self, channel: Channel, cell: Box) -> np.ndarray | None:
        """Return a chunk, cut at the volume's faces, or None if it has no file. A damaged file is removed."""
        path = self.path(channel, cell)
        if path.exists() and self._decode(path, chunk := np.zeros(self.sides, self.dtype)):
            return chunk[cell.intersect(self.box).relative_to(cell).slices]
        path.unlink(missing_ok=True)
        return None

    def pieces(self, channels: list[Channel], box: Box) -> Iterator[Piece]:
        """Yield what is stored in a box, chunk by chunk. Damaged chunks are removed."""
        for (number, channel), cell in product(enumerate(channels), self.cells(box)):
            chunk, part = self.salvage(channel, cell), cell.intersect(box).intersect(self.box)
            yield number, part, None if chunk is None else chunk[part.relative_to(cell).slices]

    def sync_folders(self, channels: list[Channel], box: Box) -> None:
        """Put the names of a box's chunks on the disk, so that no power cut leaves a journal ahead of them."""
        paths = (self.path(channel, cell) for channel, cell in product(channels, self.cells(box)))
        folders = {folder for path in paths for folder in path.parents if folder.is_relative_to(self.folder)}
        for folder in filter(Path.exists, folders):
            sync(folder)

    def _decode(self, path: Path, chunk: np.ndarray) -> bool:
        packed = path.read_bytes()
        # Blosc trusts the two sizes in its header, and would read past the end of a truncated chunk.
        if [int.from_bytes(packed[at : at + 4], "little") for at in (4, 12)] != [chunk.nbytes, len(packed)]:
            return False
        try:
            self.codec.decode(packed, chunk)
        except (RuntimeError, ValueError):
            return False
        return True

    def save(self, channel: Channel, cell: Box, voxels: np.ndarray) -> None:
        """Write a chunk, whose `voxels` may end early at the volume's face. A chunk of zeros has no file."""
        path, chunk = self.path(channel, cell), np.ascontiguousarray(padded(voxels, self.sides), self.dtype)
        if not chunk.view(np.uint8).max():
            path.unlink(missing_ok=True)
            return
        packed = np.frombuffer(self.codec.encode(chunk), np.uint8)
        data = pages(len(packed))
        data[: len(packed)], data[len(packed) :] = packed, 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path, durable=False) as draft, opened(draft, os.O_WRONLY | os.O_CREAT) as handle:
            write_at(handle, data.data, 0)
            os.ftruncate(handle, len(packed))
            os.fsync(handle)


def foreign_files(store: Path) -> Iterator[Path]:
    """Yield what a store holds besides the metadata and chunks of a result, or the store itself if it is no result."""
    attributes = group_attributes(store)
    if "znn_job" not in attributes:
        yield store
    levels = [level["path"] for level in attributes["multiscales"][0]["datasets"]]
    arrays = {name: store / name / ".zarray" for name in map(str, range(len(levels)))}
    metadata = {name: json.loads(path.read_bytes()) for name, path in arrays.items() if path.exists()}
    for path in store.rglob("*"):
        level, *index = path.relative_to(store).parts
        if path.name in CACHES or (path.name in (".zgroup", ".zattrs", ".zarray") and len(index) <= 1):
            continue
        shape, chunks = (metadata.get(level, {}).get(key, ()) for key in ("shape", "chunks"))
        is_on_grid = all(
            re.fullmatch("0|[1-9][0-9]*", step) and int(step) * side < length
            for step, side, length in zip(index, chunks, shape, strict=False)
        )
        is_deep_enough = len(index) < len(shape) if path.is_dir() else 0 < len(index) == len(shape)
        if not (is_on_grid and is_deep_enough) or path.is_symlink():
            yield path
