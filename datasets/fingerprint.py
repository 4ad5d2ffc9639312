"""Telling whether a volume is still the one that a result or a training run was made from."""

import re
import time
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from ..engine.errors import InputError
from .digests import files_digest, unfolded
from .stores.access import StoreError
from .stores.url import on_disk
from .volume import Volume

_PATIENCE = 100  # A watch spends at most one part in this many of a run's time on looking at files.


def matches(stored: str, current: str) -> bool:
    """Tell whether two texts with fingerprints in them stand for the same voxels."""
    return stored in (current, shortened(current))


def shortened(text: str) -> str:
    """Return a text with each fingerprint `A+B` in it cut to A, which is all that znn 0.3 stored."""
    return re.sub(r"(?<=[0-9a-f]{32})\+[0-9a-f]{32}", "", text)


class Watch:
    """Notices when the files of a command's inputs change while it runs. Make one as soon as they are open."""

    def __init__(self, volumes: Mapping[str, Volume | None]):
        """The keys are the inputs' names in the identity of a job, such as "input" and "--mask"."""
        self.volumes = dict(volumes)
        self._seen = {name: files_digest(volume.files) for name, volume in volumes.items() if volume}
        self._fingerprints: dict[str, str] = {}
        self._inside: dict[str, str] = {}  # As `_seen`, with all that is in each folder.
        self._out: str | PathLike | None = None
        self._next_look = 0.0
        self.changed: str | None = None  # The name of the input that was seen to change.

    def hold(self, name: str, limit: int) -> Volume:
        """Read an input of at most `limit` bytes into memory and return it. Later changes to its files do no harm."""
        volume = self.volumes[name]
        assert volume and volume.nbytes <= limit
        self.volumes[name] = loaded = volume.loaded(limit)
        self.check(is_final=True)
        del self._seen[name]
        return loaded

    def fingerprints(self, out: str | PathLike | None) -> dict[str, str | None]:
        """Return each input's fingerprint by its name, or None for an input that is absent."""
        self._out = out
        for name, volume in self.volumes.items():
            if volume and name in self._seen and any(map(Path.is_dir, on_disk(volume.files))):
                self._inside[name] = files_digest(unfolded(volume.files))
            if volume:
                self._fingerprints[name] = volume.fingerprint(out)
        return {name: self._fingerprints.get(name) for name in self.volumes}

    def check(self, has_workers: bool = False, is_final: bool = False) -> None:
        """Raise an `InputError` if an input has changed. Unless the look `is_final`, it may be put off.

        Files may change while the voxels stay, as when an HDF5 file gains a dataset. Where the voxels have a hash, that
        decides, but not if the command `has_workers`: they open the files anew, and may have read something else.
        """
        began = time.monotonic()
        if self.changed is None and (is_final or began >= self._next_look):
            self.changed = next((name for name in self._seen if self._has_changed(name, has_workers)), None)
            self._next_look = began + _PATIENCE * (time.monotonic() - began)
        if self.changed and (volume := self.volumes[self.changed]):
            raise InputError(
                f"{volume.name} changed while it was being read, so the result would mix two versions of it. "
                "Repeat the command when nothing is writing to it."
            )

    def _has_changed(self, name: str, has_workers: bool) -> bool:
        volume = self.volumes[name]
        assert volume
        try:
            seen = files_digest(volume.files)
            inside = files_digest(unfolded(volume.files)) if name in self._inside else None
            if (seen, inside) == (self._seen[name], self._inside.get(name)):
                return False
            if has_workers or name not in self._fingerprints or not volume.is_hashed(self._out):
                return True
            if volume.fingerprint(self._out) != self._fingerprints[name]:
                return True
        except StoreError:  # A server that does not answer says nothing of a change, and no work is dropped for it.
            raise
        except (OSError, ValueError):  # A file is gone or cannot be read any more.
            return True
        self._seen[name] = seen
        if inside:
            self._inside[name] = inside
        return False
