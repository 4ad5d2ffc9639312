"""The hashes that a volume's fingerprint is made of. Run folders and results store them, so they must not change."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from stat import S_ISREG

import numpy as np

from .stores.headers import current_contents
from .stores.url import Location, Url, on_disk

_SAMPLE_BYTES = 4096
_SAMPLES_OF_ONE_FILE = 32
_FILES_SAMPLED = 256


def by_voxels(header: str, slabs: Iterable[np.ndarray]) -> str:
    """Hash a description of a volume and all its voxels."""
    digest = hashlib.sha256(header.encode())
    for slab in slabs:
        digest.update(np.ascontiguousarray(slab).data)
    return digest.hexdigest()[:32]


def by_files(header: str, path: Path, files: Sequence[Location]) -> str:
    """Return `A+B` for the volume at `path`, whose voxels and header are in `files`.

    A covers its description, and the sizes and times of its own files. B is the `files_digest` of all of them, which
    adds the files behind its links.
    """
    own = [each for each in on_disk(files) if each.is_dir()] or (on_disk(files) if path.is_dir() else [path])
    times = "".join(f"{status.st_size} {status.st_mtime_ns} " for status in map(Path.stat, unfolded(own)))
    return f"{hashlib.sha256((header + times).encode()).hexdigest()[:32]}+{files_digest(unfolded(files))}"


def unfolded(paths: Iterable[Location]) -> list[Path]:
    """Return the paths on disk, with each folder replaced by all that lies below it."""
    return [inner for path in on_disk(paths) for inner in (sorted(path.rglob("*")) if path.is_dir() else [path])]


def files_digest(paths: Sequence[Location]) -> str:
    """Hash the sizes and times of files, and samples of their bytes: files from one archive can share size and time.

    Remote files are headers, and are hashed whole.
    """
    files = [(path, status) for path in on_disk(paths) if S_ISREG((status := path.stat()).st_mode)]
    digest = hashlib.sha256(str([(status.st_size, status.st_mtime_ns) for _, status in files]).encode())
    digest.update(b"".join(current_contents(path for path in paths if isinstance(path, Url))))
    for path, status in files[:: len(files) // _FILES_SAMPLED + 1]:
        count = max(_SAMPLES_OF_ONE_FILE // len(files), 1)
        with path.open("rb", buffering=0) as file:
            for number in range(count):
                file.seek(status.st_size * (2 * number + 1) // (2 * count))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
