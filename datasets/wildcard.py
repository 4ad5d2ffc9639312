"""Addresses with `*` in them, which stand for many volumes."""

import glob
import re
from os import PathLike, fspath
from pathlib import Path

from ..engine.base.files import WINDOWS
from ..engine.errors import InputError
from .formats import dataset_names, split_address


def expand(address: str | PathLike) -> dict[str, str]:
    """Return every volume that an address matches, by the text that its wildcards stand for, joined by `_`.

    A wildcard may be in the path or in the dataset, and spans no slash. A plain address comes back under "".
    """
    if "*" not in fspath(address):
        return {"": fspath(address)}
    path, dataset = split_address(address)
    found = sorted(glob.glob("*".join(map(glob.escape, str(path).split("*")))))
    found = [file for file in found if not file.endswith(".partial")]  # An unfinished result is no volume.
    if dataset:
        names = {file: dataset_names(Path(file)) if "*" in dataset else [dataset] for file in found}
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
