"""Addresses with `*` in them, which stand for many volumes."""

import glob
import re
from fnmatch import fnmatchcase
from os import PathLike, fspath
from pathlib import Path

from ..engine.base.files import WINDOWS
from ..engine.errors import InputError
from .formats import dataset_names, split_address
from .stores.headers import described_folders
from .stores.url import Location, Url, is_url, public, split_url


def expand(address: str | PathLike) -> dict[str, str]:
    """Return every volume that an address matches, by the text that its wildcards stand for, joined by `_`.

    A wildcard may be in the path or in the dataset, and spans no slash. A plain address comes back under "".
    """
    address = public(fspath(address))
    if "*" not in address:
        return {"": address}
    path, dataset = split_address(address)
    found = [file for file in _found(path) if not file.endswith(".partial")]  # An unfinished result is no volume.
    if dataset:
        places = {file: split_url(file)[0] if is_url(file) else Path(file) for file in found}
        names = {file: dataset_names(place) if "*" in dataset else [dataset] for file, place in places.items()}
        found = [f"{file}:/{name}" for file in found for name in names[file]]
    pattern = "([^/]*)".join(map(re.escape, (f"{path}:/{dataset}" if dataset else str(path)).split("*")))
    case = re.IGNORECASE if WINDOWS and "*" not in (dataset or "") else re.NOFLAG  # As Windows compares file names.
    matches = [match for each in found if (match := re.fullmatch(pattern, each, case))]
    volumes = {"_".join(match.groups()): match.string for match in matches}
    if not volumes:
        raise InputError(f"No volume matches {address}. Check the pattern.")
    if len(volumes) < len(matches):
        raise InputError(f"The wildcards in {address} stand for the same text in two volumes. Use fewer of them.")
    return volumes


def _found(pattern: Location) -> list[str]:
    """Return the files and folders that a pattern matches, in order. In a bucket, those that hold an array."""
    if not isinstance(pattern, Url):
        return sorted(glob.glob(_escaped(str(pattern))))
    if "*" not in "".join(pattern.parts):
        return [str(pattern)]
    root = next(folder for folder in pattern.parents if "*" not in "".join(folder.parts))
    folders = {each for folder in described_folders(root) for each in (folder, *folder.parents)}
    names = (str(each) for each in folders if len(each.parts) == len(pattern.parts))
    return sorted(name for name in names if fnmatchcase(name, _escaped(str(pattern))))


def _escaped(pattern: str) -> str:
    return "*".join(map(glob.escape, pattern.split("*")))
