"""OME-Zarr 0.4 results, with a pyramid. Each chunk is replaced by renaming, so a kill tears none."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import zarr

from ...engine.errors import InputError
from ...engine.progress import advance
from ..box import Box, Triple, triple
from ..formats.omezarr import group_attributes
from ..formats.stored import reading
from .disk import opened, pages, side_by_side, sync, write_at
from .journal import Journal
from .layout import Spread, Writer

CHUNK = (64, 128, 128)
COMPRESSOR: dict[str, Any] = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
Channel = tuple[int, ...]  # Empty for object ids.
_TOP = 256  # The pyramid ends when no side is longer than this.


@dataclass(frozen=True)
class _Level:
    """One array of the pyramid, read and written a chunk at a time. Through zarr, that takes thrice the CPU time."""

    folder: Path
    box: Box
    sides: Triple  # Of a chunk.
    dtype: np.dtype
    codec: Any

    def cells(self, box: Box) -> list[Box]:
        return list(box.snap(self.sides).blocks(self.sides))

    def path(self, channel: Channel, cell: Box) -> Path:
        return self.folder.joinpath(*map(str, (*channel, *np.floor_divide(cell.start, self.sides))))

    def load(self, channel: Channel, cell: Box) -> np.ndarray:
        chunk, path = np.zeros(self.sides, self.dtype), self.path(channel, cell)
        if path.exists():
            self.codec.decode(path.read_bytes(), chunk)
        return chunk

    def save(self, channel: Channel, cell: Box, voxels: np.ndarray) -> None:
        """`voxels` start at the cell's corner, and may end at the volume's face. A chunk of zeros has no file."""
        path, chunk = self.path(channel, cell), np.ascontiguousarray(_extended(voxels, self.sides), self.dtype)
        if not chunk.view(np.uint8).max():
            path.unlink(missing_ok=True)
            return
        packed = np.frombuffer(self.codec.encode(chunk), np.uint8)
        data, draft = pages(len(packed)), path.with_name(f"{uuid4().hex}.partial")
        data[: len(packed)], data[len(packed) :] = packed, 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with opened(draft, os.O_WRONLY | os.O_CREAT) as handle:
            write_at(handle, data, 0)
            os.ftruncate(handle, len(packed))
            os.fsync(handle)
        draft.replace(path)


class ZarrWriter(Writer):
    @property
    def scratch(self) -> Path:
        return self.folder / "blocks"

    def existing(self) -> Mapping[str, Any] | None:
        if not self.target.exists() or (self.target.is_dir() and not any(self.target.iterdir())):
            return None
        with reading(str(self.target)):
            attributes = group_attributes(self.target)
        if "znn_job" in attributes and all(each.name[0] in ".0123456789" for each in self.target.iterdir()):
            return attributes
        raise InputError(
            f"{self.target} exists and holds data that znn did not write, so not even --overwrite replaces it. "
            "Choose another output."
        )

    def room(self) -> int:
        return self.layout.wanted_bytes * 4 // 3

    def create(self) -> None:
        layout = self.layout
        size, unit = (layout.voxel_size, {"unit": "nanometer"}) if layout.voxel_size else ((1.0, 1.0, 1.0), {})
        axes = [{"name": "c", "type": "channel"}, *({"name": axis, "type": "space"} | unit for axis in "zyx")]
        group, levels, rank = zarr.create_group(self.scratch, zarr_format=2), [], len(layout.shape)
        finest = np.array(layout.chunks(CHUNK)[-3:])
        for level, factor in enumerate(self._factors()):
            is_tied = level < 2 and not (finest % factor).any()
            group.create_array(
                str(level),
                shape=(*layout.shape[:-3], *triple(-(-np.array(layout.box.shape) // factor))),
                dtype=layout.dtype,
                chunks=(1, *(triple(finest // factor) if is_tied else CHUNK))[-rank:],
                compressors=COMPRESSOR,
                chunk_key_encoding={"name": "v2", "separator": "/"},
                fill_value=0,
            )
            shift = (factor - 1) / 2 * size if self._is_averaged else np.zeros(3)
            steps = [
                {"type": "scale", "scale": [1.0, *(factor * size).tolist()][-rank:]},
                {"type": "translation", "translation": [0.0, *shift.tolist()][-rank:]},
            ]
            levels.append({"path": str(level), "coordinateTransformations": steps})
        multiscale: Any = {"version": "0.4", "name": self.target.stem, "axes": axes[-rank:], "datasets": levels}
        group.attrs.update({**layout.attributes, "multiscales": [multiscale]})
        for path in (*self.scratch.rglob("*"), self.scratch):
            sync(path)

    def restamp(self) -> None:
        zarr.open_group(self.scratch, mode="r+").attrs["znn_job"] = self.layout.attributes["znn_job"]
        sync(self.scratch / ".zattrs")

    def grain(self) -> Triple:
        return self._levels[0].sides

    def write(self, box: Box, voxels: np.ndarray) -> None:
        finest = self._levels[0]

        def write_chunk(channel: Channel, cell: Box) -> None:
            part, inside = cell.intersect(box), cell.intersect(finest.box)
            chunk = given = voxels[channel][part.relative_to(box).slices]
            if part != inside:
                chunk = finest.load(channel, cell)[inside.relative_to(cell).slices]
                chunk[part.relative_to(cell).slices] = given
            finest.save(channel, cell, chunk)
            if self._is_tied:
                self._levels[1].save(channel, _coarser(cell, self._steps[1]), self._shrunk(chunk, self._steps[1]))

        self._check_owner()
        side_by_side(write_chunk, product(self._channels, finest.cells(box)))
        self._sync(finest, box)
        if self._is_tied:
            self._sync(self._levels[1], _coarser(box, self._steps[1]))

    def complete(self, spread: Spread) -> None:
        for number, factor in list(enumerate(self._factors()))[1 + self._is_tied :]:
            journal = Journal(self.folder / f"log{number}")
            cells = self._levels[number].cells(_coarser(self.layout.wanted, triple(factor)))
            pending = [cell for cell in cells if not journal.covers(cell)]
            for done, (cell, _) in enumerate(spread(partial(self._derive, number), pending), 1):
                journal.record(cell)
                advance(f"Building level {number} of the pyramid", done, len(pending))

    def publish(self) -> None:
        for torn in self.scratch.rglob("*.partial"):  # The drafts of chunks whose writer was killed.
            torn.unlink(missing_ok=True)
        if self.target.exists():
            self.target.replace(self.folder / "replaced")
        self.scratch.replace(self.target)

    @property
    def _is_averaged(self) -> bool:
        """Object ids, which have no channel axis, are picked and never averaged."""
        return len(self.layout.shape) == 4

    @property
    def _channels(self) -> list[Channel]:
        return list(np.ndindex(self.layout.shape[:-3]))

    @cached_property
    def _levels(self) -> list[_Level]:
        """As the first run made them."""
        folders = [self.scratch / str(number) for number in range(len(self._steps))]
        arrays = {folder: zarr.open_array(folder, mode="r", zarr_format=2) for folder in folders}
        return [
            _Level(folder, Box.of(array.shape[-3:]), triple(array.chunks[-3:]), array.dtype, array.compressors[0])
            for folder, array in arrays.items()
        ]

    @cached_property
    def _steps(self) -> list[Triple]:
        """From the level before each, to it."""
        return [(1, 1, 1), *(triple(coarse // fine) for fine, coarse in pairwise(self._factors()))]

    @cached_property
    def _is_tied(self) -> bool:
        """Whether each chunk of level 1 comes from one of level 0. Then it is written with that, from memory."""
        return len(self._levels) > 1 and triple(np.multiply(self._levels[1].sides, self._steps[1])) == self.grain()

    def _check_owner(self) -> None:
        """A worker can outlive its command."""
        if group_attributes(self.scratch).get("znn_job") != self.layout.attributes["znn_job"]:
            raise InputError(f"Another command has taken over {self.target}.")

    def _sync(self, level: _Level, box: Box) -> None:
        """Put the names of a box's chunks on the disk, so that no power cut leaves a log ahead of them."""
        paths = (level.path(channel, cell) for channel, cell in product(self._channels, level.cells(box)))
        folders = {folder for path in paths for folder in path.parents if folder.is_relative_to(level.folder)}
        for folder in filter(Path.exists, folders):
            sync(folder)

    def _factors(self) -> Iterator[np.ndarray]:
        """Each level halves the axes with the finest voxels, so that the voxels tend to cubes."""
        factor, shape = np.ones(3, int), np.array(self.layout.box.shape)
        yield factor
        while (shape / factor).max() > _TOP:
            size = np.where(shape > factor, factor * (self.layout.voxel_size or 1), np.inf)
            factor = factor * np.where(size < 2 * size.min(), 2, 1)
            yield factor

    def _derive(self, number: int, cell: Box) -> None:
        """Make a level's chunks at one place from the level before."""
        fine, coarse, step = self._levels[number - 1], self._levels[number], self._steps[number]
        source = Box.of(np.multiply(cell.shape, step), np.multiply(cell.start, step)).intersect(fine.box)
        voxels = np.empty(source.shape, fine.dtype)
        self._check_owner()
        for channel in self._channels:
            for each in fine.cells(source):
                part = each.intersect(source)
                voxels[part.relative_to(source).slices] = fine.load(channel, each)[part.relative_to(each).slices]
            coarse.save(channel, cell, self._shrunk(voxels, step))
        self._sync(coarse, cell)

    def _shrunk(self, voxels: np.ndarray, step: Triple) -> np.ndarray:
        return _averaged(voxels, step) if self._is_averaged else voxels[:: step[0], :: step[1], :: step[2]]


def _coarser(box: Box, step: Triple) -> Box:
    cells = box.snap(step)
    return Box(triple(np.floor_divide(cells.start, step)), triple(np.floor_divide(cells.stop, step)))


def _extended(voxels: np.ndarray, shape: Iterable[int], mode: Any = "constant") -> np.ndarray:
    missing = np.subtract(triple(shape), voxels.shape)
    return np.pad(voxels, [(0, count) for count in missing], mode) if missing.any() else voxels


def _averaged(voxels: np.ndarray, step: Triple) -> np.ndarray:
    """The mean of each pair along the axes whose step is 2. An odd one out pairs with itself."""
    is_rounded = voxels.dtype.kind != "f"
    voxels = _extended(voxels, Box.of(voxels.shape).snap(step).shape, "edge")
    for axis in (axis for axis in range(3) if step[axis] == 2):
        first, second = (voxels[(slice(None),) * axis + (slice(start, None, 2),)] for start in (0, 1))
        voxels = np.add(first, second, dtype=np.result_type(first, np.float32))
    voxels = voxels / np.float32(np.prod(step))
    return voxels.round() if is_rounded else voxels
