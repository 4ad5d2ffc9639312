"""Labels that are points: the checks on them, and the heat maps that a network learns in their place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...datasets.points.drawing import heat_map
from ...datasets.points.width import measure_sigma
from ..base.progress import log
from ..errors import InputError
from .volumes import Opened

_PATCHY = 0.25  # Points that span less than this share of their image's area were perhaps clicked in a part of it.
_MANY = 10  # Fewer points say nothing of that.


def choose_sigma(training: Sequence[Opened]) -> list[float]:
    """Measure the z,y,x sigma in voxels of a run's heat maps."""
    clicked = [(each.image, each.points) for each in training if each.points is not None and len(each.points)]
    if not clicked:
        raise InputError("The labels hold no point, so there is nothing to learn. Check them.")
    return measure_sigma(clicked)


def with_heat_map(opened: Opened, sigma: Sequence[float]) -> Opened:
    """Draw the points of an image as its labels."""
    image, labels, points = opened.image, opened.labels, opened.points
    assert points is not None
    if len(points) >= _MANY and not labels.mask and np.prod((np.ptp(points, axis=0) / image.box.shape)[1:]) < _PATCHY:
        log.warning(
            f"The points of {labels.volume.name} lie in a small part of {image.name}, and the rest counts as empty. "
            "If it has objects too, give a --mask of where you clicked."
        )
    return replace(opened, labels=replace(labels, volume=heat_map(points, sigma, labels.volume.name, image)))
