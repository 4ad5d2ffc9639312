"""DICOM: one file, or a folder of them with any names. Each series is a volume, sorted by its frames' positions."""

from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...engine.errors import InputError
from ..geometry import Geometry
from .dicom_files import files_below, is_dicom_file
from .dicom_frames import Frame, frames_of
from .planes import Planes, Window, chosen
from .stored import Stored, reading
from .units import axis_aligned
from .values import scaled

_SAME_DIRECTION = 1e-3  # The most by which the cosines of one stack's frames differ.
_SAME_POSITION = 1e-3  # mm
_UNEVEN = 0.15  # The share of a step by which a section may be off the even grid, as rounded positions are.
_LPS_MM_TO_RAS_NM = np.array([-1e6, -1e6, 1e6])


def _series(path: Path) -> dict[str, list[Frame]]:
    """Group the frames into stacks, named by series number. Several under one number are `N_1`, `N_2` and so on."""
    frames: dict[tuple, Frame] = {}
    for file in filter(is_dicom_file, files_below(path)) if path.is_dir() else [path]:
        with reading(str(file)):
            frames |= {(frame.kind, frame.identity): frame for frame in frames_of(file.absolute())}
    kinds: dict[tuple, list[list[Frame]]] = defaultdict(list)
    for frame in sorted(frames.values(), key=lambda frame: (frame.series_number, frame.kind, frame.order)):
        stacks = kinds[frame.series_number, frame.kind, len(frame.orientation)]
        stack = next((stack for stack in stacks if _are_parallel(stack[0], frame)), None)
        if stack is None:
            stacks.append(stack := [])
        stack.append(frame)
    numbered: dict[int, list[list[Frame]]] = defaultdict(list)
    for (number, *_), stacks in kinds.items():
        numbered[number] += stacks
    return {
        f"{number}_{place}" if len(stacks) > 1 else str(number): stack
        for number, stacks in numbered.items()
        for place, stack in enumerate(stacks, 1)
    }


def _are_parallel(one: Frame, other: Frame) -> bool:
    return all(abs(a - b) < _SAME_DIRECTION for a, b in zip(one.orientation, other.orientation, strict=True))


def _shapes(series: dict[str, list[Frame]]) -> dict[str, tuple[int, ...]]:
    return {name: (len(frames), *frames[0].pixels.shape[:2]) for name, frames in series.items()}


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the series, each with its number of frames and their y,x shape."""
    return _shapes(_series(path))


def read(path: Path, dataset: str | None) -> Stored:
    """Open the series with the number `dataset`, or else the only one, with each frame's rescaling applied."""
    series = _series(path)
    name = chosen(path, dataset, _shapes(series))
    frames, what = series[name], f"Series {name} of {path}"
    if frames[0].refusal:
        raise InputError(f"{what} {frames[0].refusal}")
    files = list(dict.fromkeys(frame.pixels for frame in frames))
    for pixels in files:
        with reading(str(pixels.path)):
            pixels.check()
    sections = _by_position(what, frames) if frames[0].position else _by_number(what, frames)
    kinds = {(frame.pixels.dtype, frame.rescale) for frame in frames}
    dtype = np.result_type(*(scaled(np.empty(0, dtype), *rescale).dtype for dtype, rescale in kinds))

    def plane(place: tuple[int, ...], window: Window) -> np.ndarray:
        frame = sections[place[1]][place[0]]
        with reading(str(frame.pixels.path)):
            return scaled(frame.pixels.decoded(frame.index), *frame.rescale)[window]

    array = Planes((len(sections[0]), len(sections), *files[0].shape), dtype, 2, plane, decoded_whole=True)
    geometry = _geometry(what, [section[0] for section in sections])
    return Stored(array, "tzyxc", geometry, dataset=name, files=[pixels.path for pixels in files])


def _normal(frame: Frame) -> np.ndarray:
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    return normal / np.linalg.norm(normal)


def _by_position(what: str, frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames of each section, in the order of time. Sections go along the normal of their plane."""
    heights = (np.array([frame.position for frame in frames]) @ _normal(frames[0])).tolist()
    sections: list[list[Frame]] = []
    last = -np.inf
    for height, frame in sorted(zip(heights, frames, strict=True), key=lambda pair: pair[0]):
        if height - last > _SAME_POSITION:
            sections.append([])
        sections[-1].append(frame)
        last = height
    usual = Counter(map(len, sections)).most_common(1)[0][0]
    if odd := next((section for section in sections if len(section) != usual), None):
        raise InputError(
            f"{what} has {len(odd)} pictures at the position of {odd[0].pixels.path.name}, but {usual} at others. "
            "Put back the files that are missing, or move those of another acquisition away."
        )
    return [sorted(section, key=lambda frame: frame.order) for section in sections]


def _by_number(what: str, frames: list[Frame]) -> list[list[Frame]]:
    """Return frames that have no positions as the times of one section if they are a film, and else as sections."""
    ordered = sorted(frames, key=lambda frame: frame.order[-2:])
    for one, other in pairwise(ordered):
        if one.pixels is not other.pixels and other.order[-2] - one.order[-2] != 1:
            raise InputError(
                f"{what} states no positions, and the instance numbers of {one.pixels.path.name} and "
                f"{other.pixels.path.name} do not follow each other. Put back what is missing, or name one file."
            )
    return [ordered] if frames[0].is_film else [[frame] for frame in ordered]


def _geometry(what: str, sections: list[Frame]) -> Geometry:
    """Place the volume by its first and last sections. With a tilted gantry, z is not at right angles to them."""
    first = sections[0]
    if not first.position or not all(first.spacing[1:]):
        return axis_aligned("zyx", first.spacing, ["mm"] * 3)
    positions = np.array([frame.position for frame in sections])
    step = _normal(first) * (first.spacing[0] or 1)
    if len(sections) > 1:
        step = (positions[-1] - positions[0]) / (len(sections) - 1)
        _check_even(what, sections, positions, step)
    y, x = np.multiply(first.orientation[3:], first.spacing[1]), np.multiply(first.orientation[:3], first.spacing[2])
    affine = np.eye(4)
    affine[:3] = (np.array([step, y, x, positions[0]]) * _LPS_MM_TO_RAS_NM).T[::-1]
    sides = np.linalg.norm(step), *first.spacing[1:]
    return Geometry.from_affine(affine, [float(f"{side * 1e6:.7g}") for side in sides])


def _check_even(what: str, sections: list[Frame], positions: np.ndarray, step: np.ndarray) -> None:
    """Refuse sections that no one voxel size describes, and name the two whose distance is the least usual."""
    even = positions[0] + np.outer(range(len(positions)), step)
    if np.linalg.norm(positions - even, axis=1).max() > _UNEVEN * np.linalg.norm(step):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = int(np.abs(gaps - usual).argmax())
        one, other = (frame.pixels.path.name for frame in sections[worst : worst + 2])
        raise InputError(
            f"{what} has uneven sections: {one} and {other} are {gaps[worst]:.4g} mm apart, and others {usual:.4g} "
            "mm. If files are missing, put them back. If it was scanned so, resample it in Slicer or with dcm2niix."
        )
