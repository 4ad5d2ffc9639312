"""OME-Zarr 0.4 results, with a multiscale pyramid."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from ...engine.base.files import write_atomically
from ...engine.base.pool import run_in_threads
from ...engine.base.progress import advance
from ..box import Box, Triple, triple
from ..formats.omezarr import group_attributes
from ..formats.stored import reading
from .disk import DISK_THREADS
from .layout import Layout
from .metadata import zarr_attributes
from .multiscale import CHUNK, PyramidWriter
from .pyramid import coarser, level_factors
from .writer import Piece, sum_of, voxel_sum
from .zarr_chunks import Channel, ChunkedArray, foreign_files

COMPRESSOR: dict[str, Any] = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}


def zarr_headers(layout: Layout, name: str, chunks: Sequence[Triple]) -> dict[str, bytes]:
    """Return the metadata files of the group and of each level, given the z,y,x shape of each level's chunks."""
    rank, factors = len(layout.shape), level_factors(layout)
    files: dict[str, Any] = {}
    group = zarr.create_group(files, zarr_format=2, attributes=zarr_attributes(layout, name, factors, rank == 4))
    for level, (factor, chunk) in enumerate(zip(factors, chunks, strict=True)):
        group.create_array(
            str(level),
            shape=(*layout.stored_shape[:-3], *triple(-(-np.array(layout.box.shape) // factor))),
            dtype=layout.dtype,
            chunks=(1, 1, *chunk)[-len(layout.axes) :],
            compressors=COMPRESSOR,
            chunk_key_encoding={"name": "v2", "separator": "/"},
            fill_value=0,
        )
    return {file: content.to_bytes() for file, content in files.items()}


class ZarrWriter(PyramidWriter):
    """Builds the store in the scratch folder. Level 1 is usually written with the blocks, and the others at the end."""

    header = ".zattrs"
    frame_suffix = ".zarr"

    def existing(self) -> Mapping[str, Any] | None:
        if not self.target.exists() or (self.target.is_dir() and not any(self.target.iterdir())):
            return None
        with reading(str(self.target)):
            return group_attributes(self.target)

    def check_replaceable(self) -> None:
        with reading(str(self.target)):
            foreign = next(foreign_files(self.target), None)
        if foreign:
            raise self.irreplaceable("data" if foreign == self.target else foreign.relative_to(self.target))

    def create(self) -> None:
        self._describe(triple(self.layout.chunks(CHUNK)[-3:]))

    def reopen(self) -> bool:
        try:
            finest = triple(json.loads((self.scratch / "0/.zarray").read_bytes())["chunks"][-3:])
        except (OSError, ValueError, LookupError, TypeError):
            return False
        if not all(0 < side <= 3 * usual for side, usual in zip(finest, CHUNK, strict=True)):
            return False
        self._describe(finest)
        return True

    def join(self, frames: Sequence[Path]) -> None:
        def copy(source: ChunkedArray, target: ChunkedArray, time: int, channel: Channel, cell: Box) -> None:
            target.save((time, *channel), cell, source.read(channel, cell.intersect(target.box)))

        self._describe(self.frame(frames[0]).chunk_shape())
        boxes = [coarser(self.layout.wanted, triple(factor)) for factor in level_factors(self.layout)]
        for time, frame in enumerate(map(self.frame, frames)):
            for source, target, box in zip(frame._levels, self._levels, boxes, strict=True):
                chunks = product([source], [target], [time], self._channels, target.cells(box))
                run_in_threads(copy, chunks, DISK_THREADS)
                target.sync_folders([(time, *channel) for channel in self._channels], box)
            advance("Joining frames", time + 1, len(frames))

    def _describe(self, finest: Triple) -> None:
        """Write the metadata of the group and of each level, given the shape of the finest level's chunks."""
        factors = enumerate(level_factors(self.layout))
        chunks = [
            triple(finest // each) if level < 2 and not (finest % each).any() else CHUNK for level, each in factors
        ]
        for name, content in zarr_headers(self.layout, self.target.stem, chunks).items():
            path = self.scratch / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)

    def chunk_shape(self) -> Triple:
        return self._levels[0].sides

    def write(self, box: Box, voxels: np.ndarray) -> None:
        finest = self._levels[0]

        def write_chunk(channel: Channel, cell: Box) -> None:
            part, inside = cell.intersect(box), cell.intersect(finest.box)
            chunk = given = voxels[channel][part.relative_to(box).slices]
            if part != inside:
                stored = finest.salvage(channel, cell)
                chunk = np.zeros(inside.shape, finest.dtype) if stored is None else stored
                chunk[part.relative_to(cell).slices] = given
            finest.save(channel, cell, chunk)
            if self._is_tied:
                self._levels[1].save(channel, coarser(cell, self.steps[1]), self.downsampled(chunk, self.steps[1]))

        self._check_owner()
        run_in_threads(write_chunk, product(self._channels, finest.cells(box)), DISK_THREADS)
        finest.sync_folders(self._channels, box)
        if self._is_tied:
            self._levels[1].sync_folders(self._channels, coarser(box, self.steps[1]))

    def pieces(self, box: Box) -> Iterator[Piece]:
        return self._levels[0].pieces(self._channels, box)

    def repair(self, box: Box) -> None:
        if not self._is_tied:
            return
        finest, second = self._levels[:2]
        for channel, cell in product(self._channels, finest.cells(box)):
            place = coarser(cell, self.steps[1])
            fine, coarse = finest.salvage(channel, cell), second.salvage(channel, place)
            if fine is None:
                second.path(channel, place).unlink(missing_ok=True)
                continue
            wanted = self.downsampled(fine, self.steps[1])
            if coarse is None or not np.array_equal(coarse, wanted):
                second.save(channel, place, wanted)

    def level_cells(self, number: int, box: Box) -> list[Box]:
        return self._levels[number].cells(box)

    @property
    def first_derived(self) -> int:
        return 1 + self._is_tied

    @property
    def _channels(self) -> list[Channel]:
        return list(np.ndindex(self.layout.shape[:-3]))

    @cached_property
    def _levels(self) -> list[ChunkedArray]:
        """The array of each level, with the chunks that the first run gave it."""
        folders = [self.scratch / str(number) for number in range(len(self.steps))]
        arrays = {folder: zarr.open_array(folder, mode="r", zarr_format=2) for folder in folders}
        return [
            ChunkedArray(folder, Box.of(array.shape[-3:]), triple(array.chunks[-3:]), array.dtype, array.compressors[0])
            for folder, array in arrays.items()
        ]

    @cached_property
    def _is_tied(self) -> bool:
        """Whether each chunk of level 1 comes from one of level 0. Then it is written with that, from memory."""
        sides = [level.sides for level in self._levels]
        return len(sides) > 1 and triple(np.multiply(sides[1], self.steps[1])) == sides[0]

    def _check_owner(self) -> None:
        self.check_owner(group_attributes(self.scratch).get("znn_job"), self.folder.parent)

    def level_sum(self, number: int, cell: Box) -> int:
        return sum_of(self._levels[number].pieces(self._channels, cell))

    def derive(self, number: int, cell: Box) -> int:
        fine, coarse, step = self._levels[number - 1], self._levels[number], self.steps[number]
        source = self.source_of(number, cell)
        self._check_owner()
        checksum = 0
        for index, channel in enumerate(self._channels):
            chunk = np.ascontiguousarray(self.downsampled(fine.read(channel, source), step), coarse.dtype)
            coarse.save(channel, cell, chunk)
            checksum += voxel_sum(chunk, Box.of(chunk.shape, cell.start), index)
        coarse.sync_folders(self._channels, cell)
        return checksum % 2**64
