"""Uncompressed voxels that lie in one piece inside a file."""

import gzip
import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from math import prod
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, Any, Literal
from weakref import finalize

import numpy as np

from ...engine.base.files import require_space

_MOST_MAPPED = 32 << 20  # Bytes of a file that count towards the memory in use.
_UNPACKING = Lock()  # So that threads share one unpacked copy.


class Mapped:
    """A plain array inside a file. It is mapped only while it is read, so it never adds up in memory.

    Gzip cannot seek, so the first read of a `gzipped` file unpacks it into a temporary one.
    """

    def __init__(
        self,
        path: Path,
        offset: int,
        shape: Sequence[int],
        dtype: Any,
        order: Literal["C", "F"] = "C",
        gzipped: bool = False,
    ):
        self.path, self.offset, self.order, self.gzipped = path, offset, order, gzipped
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        if min(offset, *self.shape, 0) < 0:
            raise ValueError("its header has a negative size")
        if not gzipped and path.stat().st_size < offset + prod(shape) * self.dtype.itemsize:
            raise EOFError("it is shorter than its header says")

    def open_packed(self) -> AbstractContextManager[Any]:
        """Open the stream that a `gzipped` array is unpacked from. `offset` counts from its start."""
        return gzip.open(self.path)

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        size = self.offset + prod(self.shape) * self.dtype.itemsize
        remedy = "unpack it with gunzip, or set TMPDIR to a larger disk"
        require_space(Path(gettempdir()), size, f"Unpacking {self.path} into {gettempdir()}", remedy)
        file = TemporaryFile()  # noqa: SIM115
        finalize(self, file.close)
        with self.open_packed() as packed:
            while file.tell() <= size and file.write(packed.read(1 << 20)):  # Reading on to the end checks the CRC.
                pass
        if file.tell() < size:
            raise EOFError("it is shorter than its header says")
        file.flush()
        return file

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with _UNPACKING if self.gzipped else self.path.open("rb") as plain:
            file: Any = self._unpacked if self.gzipped else plain
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        wanted: np.ndarray = np.ndarray(self.shape, self.dtype, pages, self.offset, order=self.order)[index]
        result = np.empty_like(wanted)
        pieces = [(wanted, result)]
        while pieces:
            source, target = pieces.pop()
            spans = [(side - 1) * step for side, step in zip(source.shape, source.strides, strict=True)]
            if max(spans) > _MOST_MAPPED:
                pieces += zip(
                    *(np.array_split(each, 2, np.argmax(spans))[::-1] for each in (source, target)), strict=True
                )
            else:
                target[...] = source
                if hasattr(mmap, "MADV_DONTNEED"):  # Windows takes the pages back when it needs them, or at the end.
                    pages.madvise(mmap.MADV_DONTNEED)
        return result
