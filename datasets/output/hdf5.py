"""HDF5 results.

Every chunk of the region is given its place when the file is made, and none is compressed. Blocks then go straight
to those places. That changes nothing but their own voxels, so the file needs no journal to survive a kill. It also
keeps a full disk away from the HDF5 library, which can miss the error.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...engine.errors import InputError
from ..box import Box, Triple
from ..formats.hdf5 import read_attributes
from ..formats.stored import reading
from .disk import PAGE, opened, pages, side_by_side, sync, write_at
from .layout import Writer

LARGEST_SHARED_FILE = 4 << 30  # A dataset joins an existing file on a copy, if that has at most this many bytes.


class Hdf5Blocks(Writer):
    """Collects blocks in a scratch HDF5 file."""

    @property
    def scratch(self) -> Path:
        return self.folder / "blocks"

    @property
    def name(self) -> str:
        return self.dataset or "main"

    def create(self) -> None:
        layout = self.layout
        chunks = tuple(map(min, layout.chunks((16, 128, 128)), layout.shape))
        is_whole, options = layout.wanted == layout.box, {}
        if is_whole:
            options = {"dcpl": h5py.h5p.create(h5py.h5p.DATASET_CREATE), "fill_time": "never"}
            options["dcpl"].set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(self.scratch, "w", alignment_threshold=PAGE, alignment_interval=PAGE) as file:
            array = file.create_dataset(self.name, layout.shape, layout.dtype, chunks=chunks, **options)
            if not is_whole:  # Writing one voxel places its chunk.
                cells = layout.wanted.snap(chunks[-3:])
                array[..., *map(slice, cells.start, cells.stop, chunks[-3:])] = 0
            array.attrs.update(layout.attributes)
            tags = [{"key": axis, "typeFlags": 1 if axis == "c" else 2} for axis in layout.axes]
            array.attrs["axistags"] = json.dumps({"axes": [tag | {"resolution": 0, "description": ""} for tag in tags]})
            if layout.voxel_size:
                array.attrs["element_size_um"] = np.divide(layout.voxel_size, 1000)
                array.attrs["resolution"] = layout.voxel_size
            file.flush()  # Closing would swallow an error.
        sync(self.scratch)

    def restamp(self) -> None:
        with h5py.File(self.scratch, "r+") as file:
            file[self.name].attrs.modify("znn_job", self.layout.attributes["znn_job"])
            file.flush()
        sync(self.scratch)

    def grain(self) -> Triple:
        return self._places[0]

    def write(self, box: Box, voxels: np.ndarray) -> None:
        channels = voxels.reshape(-1, *box.shape)

        def write_chunk(handle: int, channel: int, cell: Box, place: int) -> None:
            part, size = cell.intersect(box), cell.size * self._item
            data = pages(size)[: size + -size % self._unit]
            if part != cell.intersect(self.layout.wanted):
                os.preadv(handle, [data.data], place)
            elif size < len(data):  # The rest of the chunk's last page may be the library's.
                os.preadv(handle, [data[-PAGE:].data], place + len(data) - PAGE)
            chunk = data[:size].view(self.layout.dtype).reshape(cell.shape)
            if part == cell.intersect(self.layout.wanted) != cell:
                chunk[...] = 0
            chunk[part.relative_to(cell).slices] = channels[channel, *part.relative_to(box).slices]
            write_at(handle, data, place)

        self._each_chunk(write_chunk, box, range(len(channels)))
        sync(self.scratch)

    def read(self, box: Box, channels: Sequence[int]) -> np.ndarray:
        """The c,z,y,x voxels of a box. Of each chunk, only the pages of the box's sections are read."""
        voxels = np.zeros((len(channels), *box.shape), self.layout.dtype)

        def read_chunk(handle: int, channel: int, cell: Box, place: int) -> None:
            part = cell.intersect(box)
            sections = Box.spanning((part.ranges[0], *cell.ranges[1:]))
            start = place + (part.start[0] - cell.start[0]) * prod(cell.shape[1:]) * self._item
            skipped, size = start % PAGE, sections.size * self._item
            data = pages(skipped + size)
            os.preadv(handle, [data.data], start - skipped)
            stored = data[skipped : skipped + size].view(voxels.dtype).reshape(sections.shape)
            voxels[channels.index(channel), *part.relative_to(box).slices] = stored[part.relative_to(sections).slices]

        if (inside := box.intersect(self.layout.wanted)).size:
            self._each_chunk(read_chunk, inside, channels)
        return voxels

    def _each_chunk(self, visit: Callable[[int, int, Box, int], None], box: Box, channels: Sequence[int]) -> None:
        sides, origin, places = self._places
        cells = [(cell, np.subtract(cell.start, origin) // sides) for cell in box.snap(sides).blocks(sides)]
        with opened(self.scratch, os.O_RDWR, self._unit == PAGE) as handle:
            side_by_side(visit, ((handle, c, cell, places[c, *index]) for c in channels for cell, index in cells))

    @property
    def _item(self) -> int:
        return np.dtype(self.layout.dtype).itemsize

    @cached_property
    def _unit(self) -> int:
        """Chunks are written in whole pages if each starts one, so that no two share one. Tiny chunks do not."""
        return 1 if (self._places[2] % PAGE).any() else PAGE

    @cached_property
    def _places(self) -> tuple[Triple, Triple, np.ndarray]:
        """The chunks' z,y,x shape, the corner of the first, and where each lies in the file, by c,z,y,x."""
        with h5py.File(self.scratch, "r") as file:
            array = file[self.name]
            sides, cells = array.chunks[-3:], self.layout.wanted.snap(array.chunks[-3:])
            places = np.full((prod(array.shape[:-3]), *np.floor_divide(cells.shape, sides)), -1)

            def note(chunk: Any) -> None:
                channel, *start = (0, *chunk.chunk_offset)[-4:]
                places[channel, *np.subtract(start, cells.start) // sides] = chunk.byte_offset

            array.id.chunk_iter(note)
        return sides, cells.start, places


class Hdf5Writer(Hdf5Blocks):
    @contextmanager
    def _target(self) -> Iterator[h5py.File]:
        """The existing file, locked against writers. Readers may stay: they keep the file that they opened."""
        with reading(str(self.target)), self.target.open("rb") as held:
            fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not h5py.is_hdf5(self.target):
                raise InputError(f"{self.target} exists, and is not an HDF5 file. Remove it or choose another output.")
            file = h5py.File(self.target, "r")
        with file:
            yield file

    def _has_content(self) -> bool:
        return self.target.exists() and self.target.stat().st_size > 0

    def _bytes_to_keep(self) -> int:
        """The size of the existing file, or 0 if it holds nothing but the dataset to replace."""
        if not self._has_content():
            return 0
        with self._target() as file:
            is_alone = set(file) <= {self.name} and not file.attrs and not file.userblock_size
        return 0 if is_alone else self.target.stat().st_size

    def existing(self) -> Mapping[str, Any] | None:
        if not self._has_content():
            return None
        with self._target() as file:
            steps = self.name.split("/")
            for depth in range(1, len(steps) + 1):
                name = "/".join(steps[:depth])
                if name not in file:
                    return None
                if not isinstance(file.get(name), h5py.Dataset if name == self.name else h5py.Group) or (
                    isinstance(file.get(name, getlink=True), h5py.ExternalLink)
                ):
                    raise InputError(f"/{name} in {self.target} is in the way of the result. Name another dataset.")
            return read_attributes(file[self.name])

    def is_same(self, dataset: str) -> bool:
        """Whether the result would replace this dataset of the target, under whatever name."""
        with self._target() as file:
            return self.name in file and file[self.name] == file[dataset]

    def room(self) -> int:
        kept = self._bytes_to_keep()
        if kept > LARGEST_SHARED_FILE:
            raise InputError(
                f"{self.target} has {kept / 1e9:.1f} GB of other data. HDF5 cannot be added to safely in place, and "
                "that is too much to copy. Write to a new file."
            )
        return self.layout.wanted_bytes + (kept + self.layout.wanted_bytes if kept else 0)

    def publish(self) -> None:
        if not self._bytes_to_keep():
            self.scratch.replace(self.target)
            return
        merged = self.folder / "merged"
        with self._target():
            shutil.copy(self.target, merged)
            with h5py.File(merged, "r+") as file, h5py.File(self.scratch, "r") as blocks:
                if self.name in file:
                    del file[self.name]
                file.copy(blocks[self.name], self.name)
                file.flush()
            sync(merged)
            merged.replace(self.target)
