"""Pyramids whose chunks tensorstore writes. They get their headers last, so nothing opens an unfinished one."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...engine.base.pool import prefetch, run_in_threads
from ..box import Box, Triple, triple
from ..stores.access import DamagedError, Files, open_tensor, requesting
from ..stores.url import Location
from .multiscale import CHUNK, PyramidWriter
from .writer import Piece, sum_of, voxel_sum
from .zarr_chunks import CACHES

TRANSFERS = 8  # The chunks or headers that are read back, copied, written or removed at once.
_LEVEL_FILE = re.compile(r"(\d+)/(\.zarray|\.zattrs|\d+(/\d+)+|(_?-?\d+--?\d+){3})")


class Draft(NamedTuple):
    """What is recorded of an unfinished result, for workers and later runs."""

    stamp: str  # Its `znn_job`.
    chunk: Triple  # The z,y,x shape of the chunks of level 0.
    is_staged: bool  # Whether its chunks collect beside their final place, and not in it.


class TensorWriter(PyramidWriter):
    """A format defines `headers`, `level_spec` and `parsed`. Nothing is kept open, so that workers can be sent this."""

    usual_chunk = CHUNK  # It divides `CHUNK`.

    @abstractmethod
    def headers(self, chunk: Triple) -> dict[str, bytes]:
        """Return the content of each header by its name, given the chunk shape of level 0."""

    @abstractmethod
    def level_spec(self, number: int, chunk: Triple) -> tuple[str, dict[str, Any]]:
        """Return the folder of a level's array within the result, and tensorstore's whole description of it."""

    @abstractmethod
    def parsed(self, header: dict[str, Any]) -> tuple[Mapping[str, Any], int]:
        """Return the attributes in a result's `header`, and its number of levels."""

    def arranged(self, tensor: Any) -> Any:
        """Return a level's array with the axes of the layout."""
        return tensor

    @property
    def side(self) -> Location:
        """The folder that holds the record of the draft, and its chunks if they are staged."""
        return self.folder

    def draft(self) -> Draft | None:
        """Read the record of the unfinished result, if there is a legible one."""
        content = Files(self.side).read("draft.json")
        with suppress(ValueError, TypeError):
            stamp, chunk, is_staged = json.loads(content or b"")
            return Draft(stamp, triple(chunk), is_staged) if min(chunk) > 0 else None
        return None

    def existing(self) -> Mapping[str, Any] | None:
        if (header := self._header()) is not None:
            return header[0]
        return {} if self.occupants() else None

    def occupants(self) -> list[str]:
        """Return the files in the result's place that are no part of an unfinished result."""
        return [self.target.name] if self.target.is_file() else Files(self.place).names()

    def check_replaceable(self) -> None:
        attributes, levels = self._header() or ({}, 0)
        if "znn_job" not in attributes:
            raise self.irreplaceable("data")
        if foreign := [name for name in self.occupants() if not self.is_own(name, levels)]:
            raise self.irreplaceable(foreign[0])

    def is_own(self, name: str, levels: float = np.inf) -> bool:
        """Tell whether a file's name is one that a result with this many levels may have."""
        match = _LEVEL_FILE.fullmatch(name)
        return int(match[1]) < levels if match else name in (self.header, ".zgroup") or name.endswith(CACHES)

    def create(self) -> None:
        self.begin(is_staged=True)

    def begin(self, is_staged: bool, chunk: Triple | None = None) -> None:
        """Record the draft as this job's."""
        self.scratch.mkdir(exist_ok=True)
        draft = Draft(
            self.layout.attributes["znn_job"], chunk or triple(self.layout.chunks(self.usual_chunk)[-3:]), is_staged
        )
        Files(self.side).write("draft.json", json.dumps(draft).encode())

    def reopen(self) -> bool:
        if draft := self.draft():
            self.begin(draft.is_staged, draft.chunk)
        return draft is not None

    def chunk_shape(self) -> Triple:
        return self.own_draft().chunk

    def write(self, box: Box, voxels: np.ndarray) -> None:
        self._put(self._level(0, self.own_draft()), box, voxels)

    def pieces(self, box: Box) -> Iterator[Piece]:
        return self._pieces(0, box)

    def level_cells(self, number: int, box: Box) -> list[Box]:
        return list(box.snap(CHUNK).blocks(CHUNK))

    def level_sum(self, number: int, cell: Box) -> int:
        return sum_of(self._pieces(number, cell))

    def derive(self, number: int, cell: Box) -> int:
        draft, source = self.own_draft(), self.source_of(number, cell)
        fine = self._get(self._level(number - 1, draft), source).reshape(-1, *source.shape)
        coarse = np.array([self.downsampled(each, self.steps[number]) for each in fine], self.layout.dtype)
        box = Box.of(coarse.shape[1:], cell.start)
        self._put(self._level(number, draft), box, coarse.reshape(*self.layout.shape[:-3], *box.shape))
        return voxel_sum(coarse, box)

    def publish(self) -> None:
        self.write_headers(self.scratch, self.own_draft().chunk)
        super().publish()

    def write_headers(self, folder: Location, chunk: Triple) -> None:
        """Write the headers, and last the one that makes the folder a result."""
        files, headers = Files(folder), self.headers(chunk)
        last = headers.pop(self.header)
        run_in_threads(files.write, headers.items(), TRANSFERS)
        files.write(self.header, last)

    def own_draft(self) -> Draft:
        """Read the record of the draft, which must be this job's."""
        draft = self.draft()
        self.check_owner(draft and draft.stamp, self.side)
        assert draft
        return draft

    def _header(self) -> tuple[Mapping[str, Any], int] | None:
        content = None if self.target.is_file() else Files(self.place).read(self.header)
        try:
            return None if content is None else self.parsed(json.loads(content))
        except (ValueError, LookupError, TypeError, AttributeError):
            return {}, 0

    def _level(self, number: int, draft: Draft) -> Any:
        name, spec = self.level_spec(number, draft.chunk)
        root = self.side / self.scratch.name if draft.is_staged else self.place
        return self.arranged(open_tensor(root / name, spec, open=True, assume_metadata=True))

    def _get(self, level: Any, box: Box) -> np.ndarray:
        with requesting(self.place):
            return level[..., *box.slices].read().result()

    def _put(self, level: Any, box: Box, voxels: np.ndarray | int) -> None:
        """Write whole chunks. For part of one, tensorstore would need conditional writes, which some servers lack."""
        cells = box.snap(_chunk(level)).intersect(Box.of(level.shape[-3:]))
        if cells != box:
            given, voxels = voxels, self._get(level, cells)
            voxels[..., *box.relative_to(cells).slices] = given
        with requesting(self.place, "write"):
            level[..., *cells.slices].write(voxels, can_reference_source_data_indefinitely=True).result()

    def _pieces(self, number: int, box: Box) -> Iterator[Piece]:
        """Yield what a level holds in a box, chunk by chunk. Damaged chunks are removed."""
        level = self._level(number, self.own_draft())
        whole, sides = Box.of(level.shape[-3:]), _chunk(level)

        def read(cell: Box) -> list[Piece]:
            part = cell.intersect(box).intersect(whole)
            try:
                channels = self._get(level, part).reshape(-1, *part.shape)
            except DamagedError:
                self._put(level, cell.intersect(whole), 0)
                return [(0, part, None)]
            return [(channel, part, voxels) for channel, voxels in enumerate(channels)]

        for pieces in prefetch(read, box.intersect(whole).snap(sides).blocks(sides), TRANSFERS):
            yield from pieces


def _chunk(level: Any) -> Triple:
    return triple(level.chunk_layout.read_chunk.shape[-3:])
