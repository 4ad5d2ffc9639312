"""A folder with a numbered file for each section, or for each frame of a time-lapse."""

import re
from dataclasses import replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.errors import InputError
from ..geometry import ROUNDING, Geometry
from . import format_by_suffix, read_stored
from .mapped import Mapped
from .stored import Stored, reading

_SEPARATE = "If the files are separate pictures, give them as a pattern in quotes, such as '{}'."
_TIME_WORD = re.compile(r"(?<![a-z])(t|tp|time|timepoint)_?$", re.IGNORECASE)  # What comes before a frame's number.


class _Sections:
    """Sections as one array. An array that is None would hold its file open, and is opened again for each read."""

    def __init__(self, paths: list[Path], arrays: list[Any], first: Any):
        self.paths, self.arrays, self.shape, self.dtype = paths, arrays, (len(paths), *first.shape), first.dtype
        if chunks := getattr(first, "chunks", None):
            self.chunks = (1, *chunks)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        windows = []
        for path, array in zip(self.paths[index[0]], self.arrays[index[0]], strict=True):
            with reading(str(path)):
                windows.append((read_stored(path).array if array is None else array)[index[1:]])
        return np.stack(windows)


def read(path: Path, dataset: None) -> Stored:
    """Check every file's header at once, so that a bad one does not turn up hours into the work."""
    kinds = {file: format_by_suffix(file) for file in path.iterdir() if file.name[0] != "."}
    modules = {file: kind.module for file, kind in kinds.items() if kind and kind.is_section}
    files = list(modules)
    if not files:
        raise InputError(f"{path} is a folder without TIFF, PNG or JPEG sections. Name a volume in it.")
    if len(files) == 1 and not re.search(r"\d", files[0].name):  # As in a training run's folder.
        raise InputError(f"{path} is a folder without numbered sections: it has only {files[0].name}. Name a volume.")
    first = read_stored(min(files))
    outer = "t" if is_over_time(files) else "z"
    axes = (first.axes or "?").replace("z", "?") if first.array.shape[0] == 1 else first.axes or "z"
    if outer == "z" and "z" in axes:
        raise InputError(f"{min(files)} is a stack, so {path} is not a folder of sections. Name one file in it.")
    files = _in_order(path, files)
    # A format may have to see all files at once, to give them one type. Its arrays hold no file open.
    if read_alike := getattr(import_module(f".{modules[files[0]]}", __package__), "read_alike", None):
        pictures = read_alike(files)
        first, axes = pictures[0], pictures[0].axes or axes
    else:
        first = read_stored(files[0])
    arrays, geometries = [], []
    for file, section in zip(files, pictures if read_alike else map(read_stored, files), strict=True):
        array, model = section.array, first.array
        if (array.shape, array.dtype.name) != (model.shape, model.dtype.name):
            raise InputError(
                f"{file} is {array.shape} {array.dtype.name}, but {files[0].name} is {model.shape} "
                f"{model.dtype.name}. All sections must have one size and type. {_SEPARATE.format(path / '*')}"
            )
        arrays.append(array if read_alike or isinstance(array, Mapped) else None)
        geometries.append(section.geometry)
    stack = _Sections(files, arrays, first.array)
    geometry = _stacked(geometries) if outer == "z" else geometries[0]
    return Stored(stack, outer + axes, geometry, files=files, has_alpha=first.has_alpha)


def _stacked(geometries: list[Geometry]) -> Geometry:
    """Take the pixel size that the sections agree on. Their distance is the one stated, or that of their positions."""
    known = [geometry for geometry in geometries if any(geometry.spacing)]
    if not known or not np.allclose([each.sides for each in known], known[0].sides, 100 * ROUNDING, 0):
        return Geometry()
    geometry = replace(known[0], origin=geometries[0].origin)
    steps = np.diff([each.origin[0] if each.origin else np.nan for each in geometries])
    if not geometry.spacing[0] and steps.size and steps[0] and np.allclose(steps, steps[0], 100 * ROUNDING, 0):
        direction = ((-1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)) if steps[0] < 0 else None
        return replace(
            geometry, spacing=(float(f"{abs(steps.mean()):.7g}"), *geometry.spacing[1:]), direction=direction
        )
    return geometry


def name_form(file: Path) -> str:
    """Return what the names of one numbered series have in common."""
    return re.sub(r"\d+", "#", file.name.lower())


def section_numbers(files: list[Path]) -> list[int]:
    """Return the first number that varies in the names of one series, or 0 for each if none does."""
    return [int(match[0]) for match in _varying(files)] or [0] * len(files)


def is_over_time(files: list[Path]) -> bool:
    """Tell whether the names say that their numbers count time, as in `t000.tif` and `embryo_T12.tif`."""
    return any(_TIME_WORD.search(match.string[: match.start()]) for match in _varying(files)[:1])


def _varying(files: list[Path]) -> tuple[re.Match, ...]:
    fields = zip(*(re.finditer(r"\d+", file.name) for file in files), strict=False)
    return next((field for field in fields if len({int(match[0]) for match in field}) > 1), ())


def _in_order(folder: Path, files: list[Path]) -> list[Path]:
    """Sort by the first number in the names that varies, which must rise in even steps."""
    forms = set(map(name_form, files))
    if len(forms) > 1:
        raise InputError(
            f"{folder} mixes files named {' and '.join(sorted(forms)[:3])}, so the order of its sections is not "
            f"clear. Keep one numbered series in the folder. {_SEPARATE.format(folder / '*')}"
        )
    if len(files) == 1:
        return files
    ordered = sorted(zip(section_numbers(files), files, strict=True))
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
                f"Put it back, or copy a neighbour in its place. {_SEPARATE.format(folder / '*')}"
            )
    return [file for _, file in ordered]
