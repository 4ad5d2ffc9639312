"""Telling a folder of separate volumes, such as unrelated 2D pictures, from a folder that is one volume."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..engine.base.progress import log
from .box import Box
from .formats import format_by_suffix, is_plain_folder
from .formats.sections import is_over_time, name_form, section_numbers
from .frames import located
from .volume import open_volume

_LOOKED_AT = 24  # The files, evenly spread over a folder, whose sizes are compared.
_FEWEST_ALIKE = 3  # Fewer files of one kind do not make the others strays.
_PAIRS, _MIDDLE, _BIN = 8, 512, 4  # So many neighbours are compared, in so many pixels a side, binned by this.
_UNRELATED = 0.1  # A mean correlation between neighbours that even thick sections exceed.
_STRUCTURED = 0.3  # A correlation between a picture's adjacent bins that noise does not reach.
_RUNS = 0.7  # In labels, more than this share of the pixels equal the next.


def volumes_in(folder: Path) -> list[Path]:
    """Return the files and stores in a folder that are volumes by their names, with numbers in numeric order."""
    if not (folder.is_dir() and is_plain_folder(folder)):
        return []
    files = (file for file in folder.iterdir() if file.name[0] != "." and format_by_suffix(file))
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda number: number[0].zfill(20), file.name), file.name))


def is_one_volume(files: list[Path]) -> bool:
    """Tell whether a folder's files are the sections or frames of one volume.

    They are if they form one numbered series of one size, unless neighbours show nothing in common. So they are if
    only a few files or numbers are out of line: those are more likely mistakes, which the reader of sections reports.
    """
    sections = [file for file in files if getattr(format_by_suffix(file), "is_section", False) and file.is_file()]
    if len(sections) < 2:
        return len(sections) == len(files)
    if not (series := _commonest(sections, list(map(name_form, sections)))):
        return False
    sample = series[:: -(-len(series) // _LOOKED_AT)]
    lengths = []
    for file in map(located, sample):
        if "znn_job" in file.stored.attributes:  # The results of separate pictures.
            return False
        lengths.append(file.lengths(None))
    is_flat = all(each and each.get("t", 1) == each.get("z", 1) == 1 for each in lengths)
    if not _commonest(sample, [(each.get("y"), each.get("x")) for each in lengths]):
        return False
    if not is_flat or is_over_time(series):
        return is_over_time(series)
    steps = [after - before for before, after in pairwise(sorted(section_numbers(series)))]
    if min(steps) == 0:  # Channels or tiles, which the reader of sections asks to have apart.
        return True
    is_scattered = len(steps) - steps.count(min(steps)) >= max(len(steps) / 4, _FEWEST_ALIKE)  # As a camera's are.
    return not (is_scattered or _look_unrelated(series))


def _look_unrelated(series: list[Path]) -> bool:
    """Tell whether pictures have structure, but no trace of it in the next. Labels and noise leave that open."""
    across, along = [], []
    for first, second in list(pairwise(series))[:: -(-(len(series) - 1) // _PAIRS)]:
        one, other = _binned_middle(first), _binned_middle(second)
        if one is None or other is None or one.shape != other.shape:
            return False
        across.append(np.corrcoef(one[:, 1:].ravel(), one[:, :-1].ravel())[0, 1])
        along.append(np.corrcoef(one.ravel(), other.ravel())[0, 1])
        if np.sum(along) > _UNRELATED * _PAIRS:  # A stack shows early, and its sections may be slow to decode.
            return False
    if len(along) < _FEWEST_ALIKE or not (np.mean(across) > _STRUCTURED and np.mean(along) < _UNRELATED):
        return False
    log.info(f"Neighbours in {series[0].parent} do not look alike, so they are separate pictures, not sections.")
    return True


def _binned_middle(file: Path) -> np.ndarray | None:
    """Return the middle of a picture, in grey and binned against noise. Return None if it is tiny, flat or labels."""
    volume = open_volume(file)
    sides = np.minimum(volume.box.shape[1:], _MIDDLE) // _BIN * _BIN
    pixels = volume.read(Box.of((1, *sides), (0, *(volume.box.shape[1:] - sides) // 2)))[:, 0].mean(0, dtype=float)
    if sides.min() < 8 * _BIN or not np.isfinite(pixels).all() or (pixels[:, 1:] == pixels[:, :-1]).mean() > _RUNS:
        return None
    return pixels.reshape(sides[0] // _BIN, _BIN, -1, _BIN).mean((1, 3))


def _commonest(files: list[Path], kinds: list) -> list[Path]:
    """Return the files of the commonest kind if no more than one, or a tenth, are of another. Otherwise return none."""
    ((kind, count),) = Counter(kinds).most_common(1)
    strays = len(files) - count
    if strays and (count < _FEWEST_ALIKE or strays > max(len(files) // 10, 1)):
        return []
    return [file for file, own in zip(files, kinds, strict=True) if own == kind]
