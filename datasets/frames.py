"""The time axis of a file, and how one of its frames is named: `FILE@t=3`."""

import re
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any

import numpy as np

from ..engine.base.shared_options import VolumeLike
from .axes import named_axes
from .formats import arrays, read_stored, split_address
from .formats.stored import Stored
from .stores.url import Location, public

FRAME = "@t="
_PICKED = re.compile(rf"(.+){FRAME}([0-9]{{1,9}})", re.DOTALL)


@dataclass(frozen=True)
class TimeAxis:
    """The frames of a time-lapse."""

    frames: int
    interval: float | None = None  # The seconds from one frame to the next, if known.

    def seconds(self, frame: int) -> float | None:
        """Return the time from the first frame to this one, if it is known."""
        return self.interval and float(f"{frame * self.interval:.12g}")


@dataclass(frozen=True, eq=False)
class Located(PathLike[str]):
    """An open file or array, or one frame of it. It stands for its address, and spares `open_volume` opening that."""

    name: str  # The address of the whole file, less any secret.
    path: Location | None
    stored: Stored
    frame: int | None = None
    axes: str | None = None  # If they have been settled by comparing it with another file, they win over all others.
    mask: Any = None  # That of a NumPy masked array.

    def __fspath__(self) -> str:
        return self.name + frame_suffix(self.frame)

    def lengths(self, axes: str | None) -> dict[str, int]:
        """Return the length of each axis that the file or the user's `axes` name, in stored order."""
        shape = self.stored.array.shape
        return dict(zip(named_axes(self.name, shape, self.stored.axes, self.axes or axes) or "", shape, strict=False))

    def time_axis(self, axes: str | None) -> TimeAxis | None:
        """Return the file's time axis if that has several frames. `axes` are the user's, if any."""
        frames = int(self.lengths(axes).get("t", 1))
        is_files_own = self.lengths(axes) == replace(self, axes=None).lengths(None)
        return TimeAxis(frames, self.stored.interval if is_files_own else None) if frames > 1 else None

    def at(self, frame: int) -> "Located":
        """Return one frame, counted from 0."""
        return replace(self, frame=frame)


def located(source: VolumeLike) -> Located:
    """Open an address or an array as it is stored, before its axes are settled."""
    if isinstance(source, Located):
        return source
    if not isinstance(source, str | PathLike):
        mask = source.mask if isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source) else None
        return Located("the array", *arrays.adopt(source), mask=mask)
    address, frame = split_frame(fspath(source))
    path, dataset = split_address(address)
    return Located(public(address), path, read_stored(path, dataset), frame)


def beside_frame(address: str, frame: int | None) -> Located:
    """Open what goes with one frame of another file: the same frame if it is a whole time-lapse, and else itself."""
    file = located(address)
    return file.at(frame) if frame is not None and file.frame is None and file.time_axis(None) else file


def split_frame(address: str) -> tuple[str, int | None]:
    """Split `FILE@t=3` into the file's address and the frame, which is None if the address picks none."""
    match = _PICKED.fullmatch(address)
    return (match[1], int(match[2])) if match else (address, None)


def frame_suffix(frame: int | None) -> str:
    """Return what is added to a file's address to pick a frame."""
    return "" if frame is None else f"{FRAME}{frame}"
