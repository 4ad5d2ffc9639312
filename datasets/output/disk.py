"""Getting bytes onto the disk, past the system's cache.

A block is synced at once and not read again soon, so caching it only evicts something useful. Filling the cache also
takes ten times the CPU time of the write itself, and that time is the network's.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

PAGE = 4096  # Past the cache, a transfer's address, length and place in the file must be multiples of this.
DISK_THREADS = 4  # The threads that handle a block's chunks. While some wait for the disk, others copy and compress.
_MOST_AT_ONCE = 1 << 30  # Bytes. macOS refuses a write of 2 GiB or more.
_SEEKING: dict[int, Lock] = defaultdict(Lock)  # Windows must seek before a transfer, so threads take turns on a file.


def pages(size: int) -> np.ndarray:
    """Return an uninitialised array of at least `size` bytes, in whole pages."""
    raw = np.empty(size + -size % PAGE + PAGE, np.uint8)
    return raw[-raw.ctypes.data % PAGE :][: len(raw) - PAGE]


@contextmanager
def opened(path: Path, flags: int, uncached: bool = True) -> Iterator[int]:
    """Yield a file's descriptor. It is `uncached` only on Linux, and there on file systems that allow that."""
    flags |= getattr(os, "O_BINARY", 0)  # Windows would translate line ends.
    try:
        handle = os.open(path, flags | uncached * getattr(os, "O_DIRECT", 0), 0o666)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        handle = os.open(path, flags, 0o666)
    try:
        yield handle
    finally:
        os.close(handle)


def read_at(handle: int, size: int, place: int) -> bytes:
    """Return `size` bytes from an offset, or fewer at the end of the file. Threads may share the descriptor."""
    if hasattr(os, "pread"):
        return os.pread(handle, size, place)
    with _SEEKING[handle]:
        os.lseek(handle, place, os.SEEK_SET)
        return os.read(handle, size)


def read_into(handle: int, data: memoryview, place: int) -> None:
    """Fill a buffer of bytes from an offset, as far as the file reaches. Threads may share the descriptor."""
    if hasattr(os, "preadv"):
        os.preadv(handle, [data], place)
    else:
        content = read_at(handle, len(data), place)
        data[: len(content)] = content


def write_at(handle: int, data: memoryview, place: int) -> None:
    """Write all bytes at an offset. A disk that fills up takes some, and fails only when it is offered the rest."""
    done = 0
    while done < len(data):
        part = data[done : done + _MOST_AT_ONCE]
        if hasattr(os, "pwrite"):
            done += os.pwrite(handle, part, place + done)
        else:
            with _SEEKING[handle]:
                os.lseek(handle, place + done, os.SEEK_SET)
                done += os.write(handle, part)
