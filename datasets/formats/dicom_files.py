"""Finding DICOM files by their content, because scanners and archives seldom end their names in .dcm."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

_MARK, _MARK_AT = b"DICM", 128
_MOST_TRIED = 64  # The files that are opened to tell whether a folder is one of DICOM.


def is_dicom(path: Path, is_section: Callable[[Path], bool]) -> bool:
    """Tell whether a file is DICOM, or a folder has DICOM files in it or below it.

    A folder in which at least half of the files are pictures, by `is_section`, is a stack of those instead.
    """
    if not path.is_dir():
        return is_dicom_file(path)
    with os.scandir(path) as entries:
        pictures = [is_section(Path(entry.name)) for entry in entries if entry.name[0] != "." and entry.is_file()]
    if pictures and 2 * sum(pictures) >= len(pictures):
        return False
    return any(map(is_dicom_file, islice(files_below(path), _MOST_TRIED)))


def is_dicom_file(path: Path) -> bool:
    """Tell whether a file has DICOM's mark. Old files lack it, and count if they are named .dcm."""
    if path.suffix.lower() == ".dcm":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(_MARK_AT + len(_MARK))[_MARK_AT:] == _MARK


def files_below(folder: Path) -> Iterator[Path]:
    """Yield the files in a folder and its subfolders in the order of their names, without the hidden ones."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")
