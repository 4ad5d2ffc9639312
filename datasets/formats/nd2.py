"""Nikon ND2. Each stage position is a volume."""

from itertools import product
from math import prod
from pathlib import Path
from threading import Lock
from typing import Any

import nd2
import numpy as np

from ...engine.base.progress import log
from ..geometry import Geometry
from .planes import Planes, Window, chosen, part_name
from .stored import Stored
from .units import axis_aligned, seconds

_FRAME_AXES = ("C", "Y", "X", "S")  # Those within a frame, of which S counts colours. All others count frames.


def _positions(sizes: dict[str, int]) -> dict[str, dict[str, int]]:
    """Return the name of each volume, with its index along P and along any other loop that is not time or z."""
    further = [axis for axis in sizes if axis not in ("P", "T", "Z", *_FRAME_AXES)]
    names = {}
    for position, *rest in product(*(range(sizes.get(axis, 1)) for axis in ("P", *further))):
        indices = dict(zip(further, rest, strict=True))
        names[part_name(position, indices)] = {"P": position, **indices}
    return names


def _shape(sizes: dict[str, int]) -> tuple[int, ...]:
    t, z, c, y, x, colours = (sizes.get(axis, 1) for axis in ("T", "Z", *_FRAME_AXES))
    return t, z, c * colours, y, x


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the stage positions by their numbers, with their t,z,c,y,x shapes."""
    with nd2.ND2File(path) as file:
        sizes = dict(file.sizes)
    return dict.fromkeys(_positions(sizes), _shape(sizes))


def read(path: Path, dataset: str | None) -> Stored:
    """Open the stage position with the number `dataset`, or else the only one."""
    with nd2.ND2File(path.absolute()) as file:
        sizes, dtype, attributes, geometry = dict(file.sizes), file.dtype, file.attributes, _geometry(file)
        is_packed = file.is_legacy or attributes.compressionType is not None
        period = next((loop.parameters.periodMs for loop in file.experiment if loop.type == "TimeLoop"), None)
    positions, shape, lock = _positions(sizes), _shape(sizes), Lock()
    name = chosen(path, dataset, dict.fromkeys(positions, shape))
    loops = {axis: size for axis, size in sizes.items() if axis not in _FRAME_AXES}
    if attributes.compressionType == "lossy":
        raise ValueError("its frames have lossy compression, which only NIS-Elements unpacks")
    if (missing := prod(loops.values()) - attributes.sequenceCount) > 0:
        log.warning("%s lacks its last %d frames, as after a stopped acquisition. They are read as 0.", path, missing)

    def frame(place: tuple[int, ...], window: Window) -> np.ndarray:
        indices, number = positions[name] | dict(zip("TZ", place, strict=True)), 0
        for axis, size in loops.items():
            number = number * size + indices[axis]
        with lock, file:  # The file is mapped while it is open, so closing it keeps its pages from adding up.
            pixels = file.read_frame(number).reshape(sizes.get("C", 1), *shape[3:], -1)
            pixels = pixels[:, *window[1:], ::-1].copy()  # Colours are stored as blue, green, red.
        return pixels.transpose(0, 3, 1, 2).reshape(-1, *pixels.shape[1:3])[window[0]]

    array = Planes(shape, dtype, 2, frame, is_packed)
    return Stored(array, "tzcyx", geometry, dataset=name, interval=seconds(period, "ms"))


def _geometry(file: Any) -> Geometry:
    """Read the voxel size. The library gives 1 µm for an axis that was never calibrated."""
    if not file.metadata.channels:
        return Geometry()
    volume = file.metadata.channels[0].volume
    axes = zip(volume.axesCalibration, volume.axesCalibrated, volume.axesInterpretation, strict=True)
    return axis_aligned("xyz", [step * (is_known and kind == "distance") for step, is_known, kind in axes], ["um"] * 3)
