"""Changing an HDF5 file in place, so that a kill leaves it as it was or as it is meant to be.

HDF5 has no journal, so the library gets an `InPlaceEdit` for a file. What it writes past the end of the old data
goes to the disk at once, where readers never look. The few sectors that it changes before that are held back. They
are then saved in a redo log, and copied into the file by one system call, which a kill does not cut short.
Only Linux is known to have such a call, so elsewhere the edit is made on a copy of the file.
"""

import io
import json
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ...engine.base.files import sync_descriptor, write_atomically
from .disk import read_at, write_at

CAN_EDIT_IN_PLACE = sys.platform == "linux"
_SECTOR = 512  # A disk writes this many bytes whole or not at all.
_MOST_SECTORS = 1024  # One system call fills no more buffers than this.
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LARGEST_METADATA = 8192  # Bytes. Only writes up to this size are likely to be read again by the library.


class CannotEditInPlace(Exception):
    """The file system or the size of a change rules out making it in place."""


class InPlaceEdit(io.RawIOBase):
    """A file object for h5py that leaves the first `kept` bytes of an open file alone until `commit`.

    The library copes badly with a failed write, so it never sees one. `check` raises the error afterwards.
    """

    def __init__(self, handle: int, kept: int):
        self._handle, self._kept, self._place = handle, kept, 0
        self._size = self._old_size = os.fstat(handle).st_size
        self._sectors: dict[int, bytearray] = {}  # By where each starts in the file.
        self._error: Exception | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = read_at(self._handle, len(view), self._place).ljust(len(view), b"\0")
        for start, inside, given in self._spans(len(view) if self._error else min(len(view), self._room_kept)):
            if start in self._sectors:
                view[given] = self._sectors[start][inside]
        self._place += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        held = min(len(view), self._room_kept)
        if len(self._sectors) + held // _SECTOR > 64 * _MOST_SECTORS:
            self._error = self._error or CannotEditInPlace()
        try:
            if not self._error:
                write_at(self._handle, view[held:], self._place + held)
        except OSError as error:
            self._error = error
        if self._error:
            held = len(view) if len(view) <= _LARGEST_METADATA else 0
        for start, inside, given in self._spans(held):
            if start not in self._sectors:
                self._sectors[start] = bytearray(read_at(self._handle, _SECTOR, start).ljust(_SECTOR, b"\0"))
            self._sectors[start][inside] = view[given]
        self._place += len(view)
        self._size = max(self._size, self._place)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._size = max(size or 0, self._kept)
        return self._size

    def check(self) -> None:
        """Raise the error of a write that failed, after giving back the space that the others took."""
        if self._error:
            os.ftruncate(self._handle, self._old_size)
            raise self._error
        os.ftruncate(self._handle, self._size)

    def commit(self, log: Path) -> None:
        """Make the changes that were held back. The redo `log` is only left if that is interrupted."""
        old = {start: read_at(self._handle, min(_SECTOR, self._kept - start), start) for start in self._sectors}
        new = {start: bytes(self._sectors[start][: len(sector)]) for start, sector in old.items()}
        starts = [start for start in sorted(old) if new[start] != old[start]]
        sync_descriptor(self._handle)
        header = json.dumps({"size": self._size, "sectors": [(start, len(old[start])) for start in starts]}).encode()
        before, after = (b"".join(sectors[start] for start in starts) for sectors in (old, new))
        with ExitStack() as stack:
            try:
                pages = stack.enter_context(mmap.mmap(self._handle, self._kept))
            except OSError as error:
                raise CannotEditInPlace from error
            if len(starts) > _MOST_SECTORS:
                raise CannotEditInPlace
            whole = stack.enter_context(memoryview(pages))
            places = [stack.enter_context(whole[start : start + len(old[start])]) for start in starts]
            write_atomically(log, header + b"\n" + before + after)
            source = stack.enter_context(log.open("rb")).fileno()
            # The old bytes go first, which changes nothing, but leaves the second call no page to wait for.
            for offset in 0, len(before):
                if os.preadv(source, places, len(header) + 1 + offset) != len(before):
                    raise OSError("the file system took only part of a change")
            pages.flush()
        sync_descriptor(self._handle)
        log.unlink()

    @property
    def _room_kept(self) -> int:
        """The number of kept bytes from the current place on."""
        return max(self._kept - self._place, 0)

    def _spans(self, length: int) -> Iterator[tuple[int, slice, slice]]:
        """For each sector in the next `length` bytes, yield its start, and where the overlap lies in it and in them."""
        first, last = self._place, self._place + length
        for start in range(first - first % _SECTOR, last if length else 0, _SECTOR):
            low, high = max(start, first), min(start + _SECTOR, last)
            yield start, slice(low - start, high - start), slice(low - first, high - first)


def end_of_data(handle: int) -> int:
    """Return the End of File Address in an HDF5 file's superblock. What lies past it, as after a kill, is unused."""
    start = 0
    while (superblock := read_at(handle, 128, start)) and not superblock.startswith(_SIGNATURE):
        start = max(2 * start, 512)  # A user block comes first.
    version = superblock[8]
    width, addresses = (superblock[13], 24 + 4 * version) if version < 2 else (superblock[9], 12)
    base, _, end = (int.from_bytes(superblock[addresses + i * width :][:width], "little") for i in range(3))
    return end - base + start


def redo(path: Path, log: Path) -> None:
    """Complete a change of which a power cut let only some sectors reach the disk. Any other file is left alone."""
    if not log.exists():
        return
    with suppress(ValueError, LookupError, TypeError, FileNotFoundError), path.open("r+b", buffering=0) as file:
        line, _, content = log.read_bytes().partition(b"\n")
        header, handle = json.loads(line), file.fileno()
        before, after = io.BytesIO(content), io.BytesIO(content[len(content) // 2 :])
        sectors = [(at, read_at(handle, n, at), before.read(n), after.read(n)) for at, n in header["sectors"]]
        is_ours = path.stat().st_size == header["size"] and all(now in known for _, now, *known in sectors)
        if is_ours and any(now == new for _, now, _, new in sectors):
            for start, _, _, new in sectors:
                write_at(handle, memoryview(new), start)
            sync_descriptor(handle)
    log.unlink()
