"""The planes of an image, over which other volumes are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .colours import Colouring, Paint
from .cuts import Cut, Placed
from .figure import Column, panel, unknown_key


@dataclass(frozen=True)
class CutVoxels:
    """A volume's voxels in each cut: the values by channel, row and column, and which of them are known."""

    values: Sequence[np.ndarray]
    known: Sequence[np.ndarray]

    @classmethod
    def read(cls, placed: Placed, cuts: Sequence[Cut]) -> "CutVoxels":
        """Read these cuts of a volume, and nothing else."""
        return cls(*zip(*(cut.read(placed) for cut in cuts), strict=True))

    @property
    def sample(self) -> np.ndarray:
        """The known values, by channel and voxel."""
        return np.concatenate([values[:, known] for values, known in zip(self.values, self.known, strict=True)], axis=1)


class Canvas:
    """Draws the columns of a figure. `em` is the height of its letters in pixels."""

    def __init__(self, cuts: Sequence[Cut], image: CutVoxels, colouring: Colouring, em: int):
        self._cuts, self._legend, self._em = cuts, colouring.legend, em
        self._image = [colouring.paint(values) for values in image.values]

    def bare(self, title: str) -> Column:
        """Draw the image alone."""
        panels = [panel(cut, image, em=self._em) for cut, image in zip(self._cuts, self._image, strict=True)]
        return Column(title, panels, self._legend)

    def overlaid(
        self, title: str, planes: CutVoxels, colouring: Colouring, unknown: str = "unknown", strength: float = 1
    ) -> Column:
        """Draw planes over the image, with their usual opacity times `strength`. The legend calls gaps `unknown`."""
        paints = (_strengthened(colouring.paint(values), strength) for values in planes.values)
        panels = [panel(*each, self._em) for each in zip(self._cuts, self._image, paints, planes.known, strict=True)]
        hatching = [] if all(known.all() for known in planes.known) else [unknown_key(unknown)]
        return Column(title, panels, [*colouring.legend, *hatching])


def _strengthened(paint: Paint, strength: float) -> Paint:
    """Scale a paint's opacity. A trace is left even at 0, since only regions that are not clear get outlines."""
    return replace(paint, opacity=np.minimum(paint.opacity * max(strength, 1e-6), 1))
