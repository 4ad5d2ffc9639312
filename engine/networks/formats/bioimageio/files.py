"""The files of a package, in a folder or a zip. No name leads outside it, and no address is fetched."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from urllib.parse import unquote

from ....errors import InputError
from ..archive import check_name, inside, open_archive

NAMES = ("rdf.yaml", "bioimageio.yaml", "model.yaml")
"""Of the description, in order of preference. Each may follow a prefix and a dot."""
_URL = re.compile(r"[a-z][a-z0-9+.-]+://([^?#]*)", re.IGNORECASE)


def is_package(path: Path) -> bool:
    """Tell whether a path is a zip, a description, or a folder with a description. No file is opened."""
    if path.is_dir():
        return any((path / name).is_file() for name in NAMES) or (
            not (path / "zarr.json").exists() and any(path.glob("*.bioimageio.yaml"))
        )
    return path.suffix.lower() in (".zip", ".yaml", ".yml")


@dataclass(frozen=True)
class PackageFiles:
    """An open package. Files are named as in its `description`, relative to that."""

    description: str
    size_of: Callable[[str], int | None]  # In bytes, or None if there is no such file.
    content_of: Callable[[str], bytes]

    def has(self, source: str) -> bool:
        """Tell whether the package holds a file."""
        return self.size_of(local_name(source)) is not None

    def read(self, source: str, limit: int, digest: str | None = None) -> bytes:
        """Return a file of at most `limit` bytes, and check its SHA-256 `digest` if there is one."""
        name = local_name(source)
        if (size := self.size_of(name)) is None:
            if _URL.match(source):
                raise InputError(
                    f"It gives {name[:200]!r} as an address, and znn fetches nothing. Download {source[:300]!r} to lie "
                    f"beside {self.description}, or download the whole package."
                )
            raise InputError(f"It lacks its file {name[:200]!r}. Copy or download the whole package.")
        if size > limit:
            raise InputError(f"Its file {name[:200]!r} is over the limit of {limit:,} bytes. Give another model.")
        content = self.content_of(name)
        if digest and sha256(content).hexdigest() != digest.lower():
            raise InputError(f"Its file {name[:200]!r} does not have the sha256 that it lists. Download it again.")
        return content


def local_name(source: str) -> str:
    """Return the name in the package for a relative path, or for an address, which stands for a file of its name."""
    if address := _URL.match(source):
        source = unquote(posixpath.basename(address[1].removesuffix("/content")))  # Zenodo's addresses end so.
    check_name(source, "It")
    return posixpath.normpath(source)


@contextmanager
def open_package(path: Path) -> Iterator[PackageFiles]:
    """Open a zip, a folder, or the folder of a description. A zip may hold its files within one folder."""
    if path.is_file() and path.suffix.lower() == ".zip":
        with open_archive(path) as archive:
            names = [name for name in archive.sizes if not name.startswith("__MACOSX/")]
            tops = {name.partition("/")[0] for name in names}
            top = f"{tops.pop()}/" if len(tops) == 1 and all("/" in name for name in names) else ""
            yield PackageFiles(
                _description(name.removeprefix(top) for name in names),
                lambda name: archive.sizes.get(top + name),
                lambda name: archive.read(top + name),
            )
        return
    folder = path if path.is_dir() else path.parent

    def size_of(name: str) -> int | None:
        return file.stat().st_size if (file := inside(folder, name)).is_file() else None

    description = _description(each.name for each in folder.iterdir()) if path.is_dir() else path.name
    yield PackageFiles(description, size_of, lambda name: inside(folder, name).read_bytes())


def _description(names: Iterable[str]) -> str:
    """Choose the description among a package's files."""
    listed = sorted(name for name in names if "/" not in name and not name.startswith("."))
    found = [name for name in NAMES if name in listed]
    found += [name for ending in NAMES for name in listed if name.endswith(f".{ending}")]
    if not found:
        raise InputError(
            f"It has no {NAMES[0]} or {NAMES[1]}, so it is no bioimage.io package. If it holds another kind of model "
            "or an image, unzip it."
        )
    return found[0]
