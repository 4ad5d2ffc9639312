"""The scratch HDF5 file that collects the blocks of an HDF5, TIFF or NIfTI result.

Every chunk of the region is given its place when the file is made, and none is compressed. Blocks then go straight
to those places. That changes nothing but their own voxels, so the file needs no journal to survive a kill. It also
keeps a full disk away from the HDF5 library, which can miss the error.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any
from zlib import crc32

import h5py
import numpy as np

from ...engine.base.files import sync
from ...engine.base.pool import run_in_threads
from ..box import Box, Triple
from ..formats.hdf5 import read_attributes
from .disk import DISK_THREADS, PAGE, opened, pages, read_at, read_into, write_at
from .metadata import hdf5_attributes
from .writer import Piece, Writer

_CHECKSUM_FILE = "seal"  # It has the spans of the scratch file that are not chunks, and their CRC.


class Hdf5Blocks(Writer):
    """Collects blocks in a scratch HDF5 file."""

    def create(self) -> None:
        layout = self.layout
        chunks = tuple(map(min, layout.chunks((16, 128, 128)), layout.shape))
        is_whole, options = layout.wanted == layout.box, {}
        if is_whole:
            options = {"dcpl": h5py.h5p.create(h5py.h5p.DATASET_CREATE), "fill_time": "never"}
            options["dcpl"].set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(self.scratch, "w", locking=False, alignment_threshold=PAGE, alignment_interval=PAGE) as file:
            array = file.create_dataset(self.dataset, layout.shape, layout.dtype, chunks=chunks, **options)
            if not is_whole:  # Writing one voxel places its chunk.
                cells = layout.wanted.snap(chunks[-3:])
                array[..., *map(slice, cells.start, cells.stop, chunks[-3:])] = 0
            array.attrs.update(hdf5_attributes(layout))
            file.flush()  # Closing would swallow an error.
        self._record_metadata()

    def reopen(self) -> bool:
        try:
            if (path := self.folder / _CHECKSUM_FILE).exists():
                recorded = json.loads(path.read_bytes())
                if self._metadata_crc(recorded["spans"]) != recorded["checksum"]:
                    return False
                path.unlink()
            with h5py.File(self.scratch, "r+", locking=False) as file:
                array, attributes = file[self.dataset], hdf5_attributes(self.layout)
                if read_attributes(array) != {name: np.asarray(value).tolist() for name, value in attributes.items()}:
                    array.attrs.clear()
                    array.attrs.update(attributes)
                file.flush()
            self._record_metadata()
        except Exception:  # The library raises all kinds over a damaged file.
            return False
        return bool(self._chunk_index[2].min() > 0)

    def _record_metadata(self) -> None:
        """Record a checksum of all in the file but its chunks. Damage there can hang the library, or go unnoticed."""
        vars(self).pop("_chunk_index", None)
        sides, _, places = self._chunk_index
        starts = np.sort(places, None)
        stops, size = starts + prod(sides) * self.layout.dtype.itemsize, self.scratch.stat().st_size
        gaps = np.stack([np.append(0, stops), np.append(starts, size)], 1)
        spans = gaps[gaps[:, 0] < gaps[:, 1]].tolist()
        sync(self.scratch)
        (self.folder / _CHECKSUM_FILE).write_text(json.dumps({"spans": spans, "checksum": self._metadata_crc(spans)}))

    def _metadata_crc(self, spans: list[list[int]]) -> int:
        checksum = crc32(str(self.scratch.stat().st_size).encode())
        with self.scratch.open("rb") as file:
            for start, stop in spans:
                checksum = crc32(read_at(file.fileno(), stop - start, start), checksum)
        return checksum

    def chunk_shape(self) -> Triple:
        return self._chunk_index[0]

    def write(self, box: Box, voxels: np.ndarray) -> None:
        channels = voxels.reshape(-1, *box.shape)

        def write_chunk(handle: int, channel: int, cell: Box, place: int) -> None:
            part, size = cell.intersect(box), cell.size * self.layout.dtype.itemsize
            data = pages(size)[: size + -size % self._unit]
            if part != cell.intersect(self.layout.wanted):
                read_into(handle, data.data, place)
            elif size < len(data):  # The rest of the chunk's last page may be the library's.
                read_into(handle, data[-PAGE:].data, place + len(data) - PAGE)
            chunk = data[:size].view(self.layout.dtype).reshape(cell.shape)
            if part == cell.intersect(self.layout.wanted) != cell:
                chunk[...] = 0
            chunk[part.relative_to(cell).slices] = channels[channel, *part.relative_to(box).slices]
            write_at(handle, data.data, place)

        self._each_chunk(write_chunk, box, self.channels)
        sync(self.scratch)

    def read(self, box: Box, channels: Sequence[int]) -> np.ndarray:
        """Return the c,z,y,x voxels of a box. Of each chunk, only the pages of the box's sections are read."""
        voxels = np.zeros((len(channels), *box.shape), self.layout.dtype)

        def read_chunk(handle: int, channel: int, cell: Box, place: int) -> None:
            part = cell.intersect(box)
            sections = Box.spanning((part.ranges[0], *cell.ranges[1:]))
            start = place + (part.start[0] - cell.start[0]) * prod(cell.shape[1:]) * self.layout.dtype.itemsize
            skipped, size = start % PAGE, sections.size * self.layout.dtype.itemsize
            data = pages(skipped + size)
            read_into(handle, data.data, start - skipped)
            stored = data[skipped : skipped + size].view(voxels.dtype).reshape(sections.shape)
            voxels[channels.index(channel), *part.relative_to(box).slices] = stored[part.relative_to(sections).slices]

        if (inside := box.intersect(self.layout.wanted)).size:
            self._each_chunk(read_chunk, inside, channels)
        return voxels

    def pieces(self, box: Box) -> Iterator[Piece]:
        depth, height, _ = self.chunk_shape()
        cells = box.snap(self.chunk_shape())
        for row in cells.blocks((depth, height, cells.shape[2])):
            for channel in self.channels:
                yield channel, row.intersect(box), self.read(row.intersect(box), [channel])[0]

    def _each_chunk(self, visit: Callable[[int, int, Box, int], None], box: Box, channels: Sequence[int]) -> None:
        """Call `visit(descriptor, channel, chunk's box, offset in the file)` for each chunk that a box meets."""
        sides, origin, places = self._chunk_index
        cells = [(cell, np.subtract(cell.start, origin) // sides) for cell in box.snap(sides).blocks(sides)]
        with opened(self.scratch, os.O_RDWR, self._unit == PAGE) as handle:
            calls = ((handle, c, cell, places[c, *index]) for c in channels for cell, index in cells)
            run_in_threads(visit, calls, DISK_THREADS)

    @cached_property
    def _unit(self) -> int:
        """The bytes to which a chunk's write is rounded: a page, unless chunks are so tiny that they share pages."""
        return 1 if (self._chunk_index[2] % PAGE).any() else PAGE

    @cached_property
    def _chunk_index(self) -> tuple[Triple, Triple, np.ndarray]:
        """The chunks' z,y,x shape, the corner of the first, and where each lies in the file, by c,z,y,x."""
        with h5py.File(self.scratch, "r", locking=False) as file:
            array = file[self.dataset]
            sides, cells = array.chunks[-3:], self.layout.wanted.snap(array.chunks[-3:])
            places = np.full((prod(array.shape[:-3]), *np.floor_divide(cells.shape, sides)), -1)

            def note(chunk: Any) -> None:
                channel, *start = (0, *chunk.chunk_offset)[-4:]
                places[channel, *np.subtract(start, cells.start) // sides] = chunk.byte_offset

            array.id.chunk_iter(note)
        return sides, cells.start, places
