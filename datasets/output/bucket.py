"""Results in a bucket, where nothing can be renamed.

A new result's chunks go straight to their place. One that replaces another collects in `OUT.partial`, and is copied
over it at the end. `OUT.partial` also holds a lease and a copy of the journal, so that any machine can resume.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ...engine.base.files import write_atomically
from ...engine.base.pool import run_in_threads
from ..box import Triple
from ..formats import split_address
from ..stores.access import Files, StoreError
from ..stores.lease import Lease
from ..stores.url import Url
from .identity import digest
from .layout import Layout
from .multiscale import CHUNK
from .omezarr import zarr_headers
from .resuming import discard
from .tensors import TRANSFERS, TensorWriter


class BucketWriter(TensorWriter):
    """Keeps its journal and the command's scratch files in the user's cache, where `target` stands for the result."""

    place: Url

    def __init__(self, address: str | PathLike, layout: Layout):
        url = split_address(address)[0]
        cache = Path(os.environ.get("ZNN_CACHE") or user_cache_path("znn"))
        super().__init__(cache / "unfinished" / digest(str(url)), layout)
        assert isinstance(url, Url)
        self.address, self.place = str(url), url

    @property
    def side(self) -> Url:
        return replace(self.place, parts=(*self.place.parts[:-1], f"{self.place.name}.partial"))

    def room(self) -> int:
        super().room()  # The format may refuse the result.
        return 0

    @contextmanager
    def claimed(self, busy: str) -> Iterator[None]:
        with Lease(self.side, self.folder, busy) as lease:
            self._fetch_journal()
            try:
                with lease.renewing(self._send_journal):
                    yield
            finally:
                with suppress(StoreError):  # The next run does this, and the error that ended this one says more.
                    leave = self._send_journal if self._journal.exists() else self._clear
                    if lease.is_held():
                        leave()

    def occupants(self) -> list[str]:
        names = Files(self.place).names()
        is_draft = self.header not in names and self.draft()
        return [name for name in names if not (is_draft and self.is_own(name))]

    def create(self) -> None:
        self._clear()
        self.begin(is_staged=self._is_taken())

    def reopen(self) -> bool:
        draft = self.draft()
        return bool(draft and (draft.is_staged or not self._is_taken())) and super().reopen()

    def publish(self) -> None:
        draft, files, staged = self.own_draft(), Files(self.place), Files(self.side / self.scratch.name)
        if draft.is_staged:
            files.write(self.header, None)
            self._remove_own_files()
            run_in_threads(staged.copy, ((name, files) for name in staged.names()), TRANSFERS)
        self.write_headers(self.place, draft.chunk)

    @property
    def _journal(self) -> Path:
        return self.folder / "log"

    def _is_taken(self) -> bool:
        return Files(self.place).read(self.header) is not None

    def _fetch_journal(self) -> None:
        """Take the bucket's copy of the journal, unless this machine's is the same one, carried further."""
        if self.draft() is None:
            return discard(self.folder)
        copy = Files(self.side).read("log")
        if copy and not (self._journal.exists() and self._journal.read_bytes().startswith(copy)):
            if not (self._journal.exists() and self._journal.read_bytes().startswith(copy.partition(b"\n")[0])):
                discard(self.folder)  # Its scratch files are another job's.
            self.scratch.mkdir(parents=True, exist_ok=True)
            write_atomically(self._journal, copy)

    def _send_journal(self) -> None:
        with suppress(FileNotFoundError):
            Files(self.side).write("log", self._journal.read_bytes())

    def _clear(self) -> None:
        """Remove all that an unfinished result has left in the bucket. Its record goes last."""
        if self.draft() is not None:
            side = Files(self.side)
            side.write("log", None)
            if not self._is_taken():
                self._remove_own_files()
            _remove(staged := Files(self.side / self.scratch.name), staged.names())
            side.write("draft.json", None)

    def _remove_own_files(self) -> None:
        files = Files(self.place)
        names = list(filter(self.is_own, files.names()))
        headers = [name for name in names if name.endswith(".zarray")]
        _remove(files, headers)  # First, or a level would open with holes in it.
        _remove(files, list({*names} - {*headers}))


def _remove(files: Files, names: list[str]) -> None:
    run_in_threads(files.write, ((name, None) for name in names), TRANSFERS)


class BucketZarrWriter(BucketWriter):
    """Writes OME-Zarr to a bucket."""

    header = ".zattrs"

    def headers(self, chunk: Triple) -> dict[str, bytes]:
        return zarr_headers(self.layout, self.place.stem, [chunk, *[CHUNK] * (len(self.steps) - 1)])

    def level_spec(self, number: int, chunk: Triple) -> tuple[str, dict[str, Any]]:
        return str(number), {"driver": "zarr", "metadata": json.loads(self.headers(chunk)[f"{number}/.zarray"])}

    def parsed(self, header: dict[str, Any]) -> tuple[dict[str, Any], int]:
        return header, len(header["multiscales"][0]["datasets"])
