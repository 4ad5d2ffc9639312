"""A folder with a numbered file for each section."""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...engine.errors import InputError
from . import format_named, read_stored
from .stored import Mapped, Stored, reading


class _Sections:
    """Every file's header is checked at once, so that a bad one does not turn up hours into the work."""

    def __init__(self, paths: list[Path], first: Stored):
        self.paths, self.shape, self.dtype = paths, (len(paths), *first.array.shape), first.array.dtype
        if chunks := getattr(first.array, "chunks", None):
            self.chunks = (1, *chunks)
        self.plain: dict[Path, Mapped] = {}  # These hold no file open, so their headers need be read only once.
        for path in paths:
            section = read_stored(path).array
            if (section.shape, section.dtype.name) != (self.shape[1:], self.dtype.name):
                raise InputError(
                    f"{path} is {section.shape} {section.dtype.name}, but {min(paths).name} is {self.shape[1:]} "
                    f"{self.dtype.name}. All sections must have one size and type."
                )
            if isinstance(section, Mapped):
                self.plain[path] = section

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        windows = []
        for path in self.paths[index[0]]:
            with reading(str(path)):
                windows.append((self.plain.get(path) or read_stored(path).array)[index[1:]])
        return np.stack(windows)


def read(path: Path, dataset: None) -> Stored:
    files = [file for file in path.iterdir() if format_named(file) in ("tiff", "picture") and file.name[0] != "."]
    if not files:
        raise InputError(f"{path} is a folder without TIFF, PNG or JPEG sections. Name a volume in it.")
    if len(files) == 1 and not re.search(r"\d", files[0].name):  # As in a training run's folder.
        raise InputError(f"{path} is a folder without numbered sections: it has only {files[0].name}. Name a volume.")
    first = read_stored(min(files))
    axes = (first.axes or "?").replace("z", "?") if first.array.shape[0] == 1 else first.axes or "z"
    if "z" in axes:
        raise InputError(f"{min(files)} is a stack, so {path} is not a folder of sections. Name one file in it.")
    files = _in_order(path, files)
    return Stored(_Sections(files, first), f"z{axes}", files=files)


def _in_order(folder: Path, files: list[Path]) -> list[Path]:
    """Sort by the first number in the names that varies, which must rise in even steps."""
    forms = {re.sub(r"\d+", "#", file.name.lower()) for file in files}
    if len(forms) > 1:
        raise InputError(
            f"{folder} mixes files named {' and '.join(sorted(forms)[:3])}, so the order of its sections is not "
            "clear. Keep one numbered series in the folder."
        )
    if len(files) == 1:
        return files
    fields = zip(*(map(int, re.findall(r"\d+", file.name)) for file in files), strict=True)
    numbers = next((field for field in fields if len(set(field)) > 1), [0] * len(files))
    ordered = sorted(zip(numbers, files, strict=True))
    step = min(after - before for (before, _), (after, _) in pairwise(ordered))
    for (before, one), (after, other) in pairwise(ordered):
        if before == after:
            raise InputError(
                f"{one.name} and {other.name} in {folder} both seem to be section {before}. If they are channels, "
                "tiles or times, give each series a folder of its own."
            )
        if after - before != step:
            raise InputError(
                f"{folder} has a gap: section {before + step} is missing between {one.name} and {other.name}. "
                "Put it back, or copy a neighbour in its place."
            )
    return [file for _, file in ordered]
