"""The part of a volume that is wanted: a region of interest, and a mask."""

import re

import numpy as np

from ..engine.errors import InputError
from .box import Box
from .geometry import Geometry
from .placement import Grid
from .placement.masks import mask_on
from .volume import Source, Volume, open_volume


def region_of(roi: str | Box | None, whole: Box) -> Box:
    """Return the box that `Z0:Z1,Y0:Y1,X0:X1` names. An end that is left out is the volume's."""
    if roi is None:
        return whole
    if not isinstance(roi, Box):
        parts = str(roi).split(",")
        parts = [":", *parts] if len(parts) == 2 and whole.shape[0] == 1 else parts  # A 2D picture needs no z.
        axes = [re.fullmatch(r"\s*(\d{0,15})\s*:\s*(\d{0,15})\s*", part) for part in parts]
        ends = [axis.groups() for axis in axes if axis]
        if len(ends) != 3 or len(axes) != 3:
            raise InputError(f"--roi takes Z0:Z1,Y0:Y1,X0:X1 in voxels, such as 10:50,:,0:512, not '{roi}'.")
        roi = Box.spanning(range(int(a or 0), int(b or side)) for (a, b), side in zip(ends, whole.stop, strict=True))
    if not roi.size or not whole.contains(roi):
        raise InputError(f"--roi is {roi}, which is empty or reaches outside the volume ({whole}). Correct it.")
    return roi


def open_mask(source: Source, whole: Box, geometry: Geometry | None = None) -> Volume:
    """Open a mask as one channel of booleans over the voxels in `whole`, which have this geometry."""
    return mask_on(open_volume(source, expected_channels=1), Grid("the volume", whole, geometry or Geometry()))


def bounds(wanted: np.ndarray, box: Box) -> Box:
    """Return the smallest part of `box` that holds all that its z,y,x booleans want.

    It is empty if they want nothing.
    """
    rows = np.asarray(wanted.any(2))
    lines = [np.flatnonzero(line) for line in (rows.any(1), rows.any(0), wanted.any((0, 1)))]
    return Box.spanning(range(line[0], line[-1] + 1) if len(line) else range(0) for line in lines).shift(box.start)
