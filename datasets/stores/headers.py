"""The small JSON files that describe a folder of chunks, and the search for arrays by them."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...engine.errors import InputError
from .access import Chunks, DeniedError, Files, denial
from .url import Location, Url

HEADERS = ("zarr.json", ".zarray", ".zattrs", ".zgroup", "attributes.json", "info")
_LISTING_SECONDS = 30  # A bucket lists every chunk, and a large one has billions.


class _Requests:
    """Asks for every header that a remote folder may have, all at once, because each answer takes a round trip."""

    def __init__(self, folder: Url, anonymous: bool = False):
        self.anonymous, self._files = anonymous, Files(folder, anonymous)
        self._answers = {name: self._files.request(name) for name in HEADERS}

    def content(self, name: str) -> bytes | None:
        """Return a header, or None if there is none. A refusal says so only where files that do not exist get one."""
        try:
            return self._answers[name]()
        except DeniedError:
            if self._hides_absence:
                return None
            raise

    @cached_property
    def is_closed(self) -> bool:
        """Whether the server refuses to show anything of the folder."""
        return all(map(_is_refused, self._answers.values()))

    @cached_property
    def _hides_absence(self) -> bool:
        """Whether a file that does not exist is refused, as it is in a bucket that the user may not list."""
        return _is_refused(self._files.request("znn-no-such-file"))


def _is_refused(answer: Callable[[], object]) -> bool:
    try:
        answer()
    except DeniedError:
        return True
    return False


def ask(folders: Iterable[Location]) -> None:
    """Start the requests for the headers of remote folders that will be looked at soon."""
    for folder in folders:
        if isinstance(folder, Url) and folder not in folder.requests:
            folder.requests[folder] = _Requests(folder)


def _answered(folder: Url) -> _Requests:
    """Return a folder's headers. A public bucket refuses stale credentials, so it is then asked without any."""
    ask([folder])
    own = folder.requests[folder]
    if folder.scheme == "s3" and not own.anonymous and own.is_closed:
        folder.requests[folder] = _Requests(folder, anonymous=True)
    return folder.requests[folder]


def _content(file: Location) -> bytes | None:
    if isinstance(file, Url):
        return _answered(file.parent).content(file.name)
    return file.read_bytes() if file.is_file() else None


def has_header(file: Location, keys: Sequence[str] = ()) -> bool:
    """Tell whether a header exists, and mentions one of the `keys` if there are any. It need not be valid JSON.

    A remote one must have a name in `HEADERS`.
    """
    if keys:
        content = _content(file) or b""
        return any(f'"{key}"'.encode() in content for key in keys)
    return _content(file) is not None if isinstance(file, Url) else file.exists()


def read_header(file: Location) -> dict[str, Any]:
    """Return a header's JSON, which is empty if there is no such file."""
    content = _content(file)
    return {} if content is None else json.loads(content)


def check_access(folder: Url) -> None:
    """Raise a `DeniedError` if a folder seems to have no header only because the server refuses to show any."""
    if _answered(folder).is_closed:
        raise denial(folder)


def current_contents(files: Iterable[Url]) -> list[bytes]:
    """Read remote headers again, to see whether they have changed. One that is gone is empty."""
    answers = [Files(file.parent, _answered(file.parent).anonymous).request(file.name) for file in files]
    return [wait() or b"" for wait in answers]


def open_chunks(folder: Location, spec: dict[str, Any], is_reversed: bool = False) -> Chunks:
    """Open the array in a folder, with the credentials that opened its header."""
    return Chunks(folder, spec, isinstance(folder, Url) and _answered(folder).anonymous, is_reversed)


def described_folders(root: Url) -> list[Url]:
    """Return the folders at and below a URL that have a header, in the order of their names."""
    if not root.is_bucket:
        raise InputError(f"There is no array at {root}, and a web server cannot be searched. Give an array's address.")
    files = (name.rpartition("/") for name in Files(root, _answered(root).anonymous).names(_LISTING_SECONDS))
    return [root / name for name in sorted({folder for folder, _, name in files if name in HEADERS})]


def find_volumes(root: Location, shape_of: Callable[[Any], tuple[int, ...] | None]) -> dict[str, tuple[int, ...]]:
    """List the images in a folder and below it by name. `shape_of` gives a folder's shape, or None if it is a group."""
    shapes: dict[Location, tuple[int, ...]] = {}
    if (shape := shape_of(root)) is not None:
        shapes[root] = shape
    elif isinstance(root, Url):
        ask(folders := described_folders(root))
        for folder in folders:
            if not shapes.keys() & set(folder.parents) and (shape := shape_of(folder)) is not None:
                shapes[folder] = shape
    else:
        seen, waiting = set(), [root]
        while waiting:
            path = waiting.pop()
            if (shape := shape_of(path)) is not None:
                shapes[path] = shape
            elif path.resolve() not in seen:  # Symbolic links may lead in a circle.
                seen.add(path.resolve())
                waiting += sorted(filter(Path.is_dir, path.iterdir()), reverse=True)
    return {name_in(root, folder): shape for folder, shape in shapes.items() if len(shape) >= 2}


def name_in(group: Location, folder: Location) -> str:
    """Return the name of a folder inside a group, with slashes, or "." for the group itself."""
    return "/".join(folder.parts[len(group.parts) :]) or "."


def files_of(array: Location, headers: Iterable[Location]) -> list[Location]:
    """Return `Stored.files` for an array's folder and the headers that may describe it from outside."""
    own = [array / name for name in HEADERS] if isinstance(array, Url) else [array]
    return list(dict.fromkeys(filter(has_header, [*own, *headers])))
