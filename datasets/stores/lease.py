"""The lock that keeps two commands, on any machines, from writing one result in a bucket."""

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from threading import Event, Thread
from typing import Self
from uuid import uuid4

import psutil

from ...engine.base import locks
from ...engine.base.progress import log
from ...engine.errors import InputError
from .access import Files, StoreError
from .url import Url

_NAME = "lock"
_RENEWALS = 12  # In the time for which a lease lasts.


class Lease:
    """A file in a bucket that its holder keeps rewriting. It reads: the machine, the command, and the time."""

    def __init__(self, folder: Url, locked: Path, busy: str):
        """The caller holds a lock on the path `locked`, so an earlier lease from that path and machine is dead."""
        self._folder, self._files, self._busy = folder, Files(folder), busy
        self._machine = sha256(f"{platform.node()} {psutil.boot_time()} {locked}".encode()).hexdigest().encode()
        self._holder = b"%s %s" % (self._machine, uuid4().hex.encode())

    def __enter__(self) -> Self:
        """Take the lease, or raise `InputError(busy)` if its holder is alive."""
        seen = self._files.read(_NAME)
        if seen and not seen.startswith(self._machine):
            log.info(
                "Waiting up to %.0f seconds, to see whether the command that holds %s is alive.",
                locks.LEASE_SECONDS,
                self._folder,
            )
            deadline, current = time.monotonic() + locks.LEASE_SECONDS, seen or None
            while current == seen and time.monotonic() < deadline:
                time.sleep(locks.LEASE_SECONDS / _RENEWALS / 4)
                current = self._files.read(_NAME)
            if current not in (seen, None):
                raise InputError(self._busy)
        if seen and self._files.read(_NAME) == seen:
            self._files.write(_NAME, None)
        self._files.create(_NAME, self._holder)
        if not self.is_held():
            raise InputError(self._busy)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(StoreError):
            if self.is_held():
                self._files.write(_NAME, None)

    def is_held(self) -> bool:
        """Ask the bucket whether the lease is still this command's."""
        return (self._files.read(_NAME) or b"").startswith(self._holder)

    @contextmanager
    def renewing(self, also: Callable[[], None]) -> Iterator[None]:
        """Renew the lease in a thread, and call `also` each time."""
        done = Event()

        def keep() -> None:
            while not done.wait(locks.LEASE_SECONDS / _RENEWALS):
                with suppress(StoreError):  # The command's own requests report a lasting fault.
                    if self.is_held():
                        self._files.write(_NAME, b"%s %d" % (self._holder, time.time_ns()))
                        also()

        (thread := Thread(target=keep, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
