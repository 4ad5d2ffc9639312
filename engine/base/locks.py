"""The lock that keeps two commands from writing one result or run folder, and the lock on an HDF5 file."""

import ctypes
import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ..errors import InputError
from .files import LOCK_VIOLATION, NO_FLOCK
from .progress import log

LEASE_SECONDS = 60.0  # A lease that has not been renewed for this long belongs to a command that has died.


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Hold the lock file `path`, or raise `InputError(busy)` if another command does. No file is left afterwards.

    The system drops the lock when its process dies. A file system without `flock` gets a lease in `PATH.lease`
    instead, which a thread renews. A dead holder's lease is taken at once on its own machine, and from another machine
    after `LEASE_SECONDS`.
    """
    try:
        lock = _acquire(path)
    except Timeout:
        raise InputError(busy) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses, and there `release` removes the file.
            path.unlink()
        lock.release()


def lock_as_hdf5_does(file: IO[bytes], exclusive: bool = False) -> None:
    """Take a reader's shared lock or a writer's exclusive one until the file is closed, or raise `BlockingIOError`.

    A file system that has no such locks goes without.
    """
    if sys.platform == "win32":
        import msvcrt

        handle, whole = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_uint32(0xFFFFFFFF)
        from_start, flags = ctypes.create_string_buffer(32), 1 | 2 * exclusive  # LOCKFILE_FAIL_IMMEDIATELY is 1.
        is_locked = ctypes.WinDLL("kernel32", use_last_error=True).LockFileEx(
            handle, flags, 0, whole, whole, from_start
        )
        if not is_locked and ctypes.get_last_error() == LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "The file is locked")
    else:
        import fcntl

        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise


def _acquire(path: Path) -> BaseFileLock:
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return _acquire_lease(path.with_name(f"{path.name}.lease"))
    return lock


def _acquire_lease(path: Path) -> BaseFileLock:
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 60)
    try:
        lease.acquire(timeout=LEASE_SECONDS / 30)
    except Timeout:
        log.info("Waiting up to %.0f seconds, to see whether the command that holds %s is alive.", LEASE_SECONDS, path)
        seen = _renewed_at(path)
        lease.acquire(timeout=LEASE_SECONDS * 1.1, cancel_check=lambda: _renewed_at(path) not in (seen, None))
    return lease


def _renewed_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
