"""Reading the files of a model from elsewhere, in a zip or a folder, without trusting their names or sizes."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, FileIO
from pathlib import Path, PureWindowsPath

from ...errors import InputError

MAX_DIRECTORY_BYTES = 4 << 20
"""The size of a zip's table of contents. This leaves room for some 40,000 files."""
MAX_UNPACKED_BYTES = 16 << 30
MAX_RATIO = 100
"""How many times its own size a zip may unpack to. Weights hardly shrink, and a zip bomb shrinks 1,000 times."""
SMALL_BYTES = 64 << 20
"""A zip that unpacks to no more than this may have any ratio, as one with blank test images does."""
_ENCRYPTED = 1  # A bit of a member's flags.


class Archive:
    """The files in a zip, which is checked as a whole before any of them is read. Nothing is unpacked to disk."""

    def __init__(self, path: Path, file: zipfile.ZipFile):
        self.path, self._file = path, file
        self.sizes = {member.filename: member.file_size for member in file.infolist() if not member.is_dir()}
        for member in file.infolist():
            check_name(member.filename, path)
            # Python cannot bound what the other methods unpack in one step.
            if member.flag_bits & _ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{path} is encrypted, or packed by an unusual method. Pack it again as a plain zip.")
        limit = min(max(MAX_RATIO * path.stat().st_size, SMALL_BYTES), MAX_UNPACKED_BYTES)
        if (total := sum(self.sizes.values())) > limit:
            raise InputError(
                f"{path} would unpack to {total:,} bytes, and the limit for a file of its size is {limit:,}. "
                "It may be a zip bomb. Give another model."
            )

    def read(self, name: str, limit: int = MAX_UNPACKED_BYTES) -> bytes:
        """Return the content of a member of at most `limit` bytes, once its checksum is verified."""
        if name not in self.sizes:
            raise InputError(f"{self.path} lacks its part {name[:200]!r}. Copy or download it again.")
        if self.sizes[name] > limit:
            raise InputError(f"{self.path}: its part {name[:200]!r} is over the limit of {limit:,} bytes.")
        with _refusing_damage(self.path), self._file.open(name) as member:
            content = member.read(self.sizes[name])  # With no size, a member that lies about its own is fully unpacked.
            if len(content) < self.sizes[name]:
                raise EOFError
        return content


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Open a zip. One that is damaged, over a limit, or has a path that leads out of it is refused."""
    with _refusing_damage(path):
        raw = _BoundedFile(path)
    with raw:
        with _refusing_damage(path):
            file = zipfile.ZipFile(raw)
        raw.is_listed = True
        yield Archive(path, file)


def inside(folder: Path, name: str) -> Path:
    """Return `folder / name`, unless that name or a link on its way leads out of the folder. It need not exist."""
    check_name(name, folder)
    path, root = folder / name, folder.resolve()
    # A download from Hugging Face is a folder of links into the `blobs` beside its `snapshots`.
    roots = [root, *(each.with_name("blobs") for each in root.parents if each.name == "snapshots")]
    if path.exists() and not any(map(path.resolve().is_relative_to, roots)):
        raise InputError(f"{path} is a link that leads out of {folder}. If you trust it, put a copy in its place.")
    return path


class _BoundedFile(BufferedReader):
    """A file that gives little at a time until `is_listed`, since `zipfile` takes a table of contents of any size."""

    is_listed = False

    def __init__(self, path: Path):
        super().__init__(FileIO(path))

    def read(self, size: int | None = -1) -> bytes:
        if not self.is_listed and (size or 0) > MAX_DIRECTORY_BYTES:
            raise zipfile.BadZipFile(f"its list of files is over the limit of {MAX_DIRECTORY_BYTES >> 20} MB")
        return super().read(size)


def check_name(name: str, owner: Path | str) -> None:
    """Refuse a name that goes up a folder, or of which any part is absolute. `owner` is for the message."""
    parsed = PureWindowsPath(name)  # It splits at both kinds of slash, and knows drives.
    is_anchored = parsed.anchor or any(PureWindowsPath(part).anchor for part in name.split("/"))  # As in `a/D:b`.
    if is_anchored or ".." in parsed.parts or "\0" in name:
        raise InputError(f"{owner} names the path {name[:200]!r}, which leads out of it. Give another model.")


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, OverflowError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)[:200] or "it ends too soon"
        raise InputError(f"Cannot read {path}: {cause}. Copy or download it again.") from error
