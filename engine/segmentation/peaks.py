"""The peaks of a heat map, found block by block. Each block sees enough round it that blocks change nothing."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ...datasets.box import Box, Triple, triple
from ...datasets.predictions import computed_region
from ...datasets.volume import Volume

_SMOOTHING = 1 / 3  # In sigmas of the heat map.
_WINDOW = 1.5  # A peak is the highest voxel within this many sigmas along each axis.


@dataclass(frozen=True)
class PeakSettings:
    """Everything that decides how one heat map becomes points."""

    volume: Volume  # One channel in [0, 1].
    sigma: tuple[float, ...]  # Of the Gaussians that the network learnt, in voxels along z, y and x.
    threshold: float  # The heat map must be above this at a peak.

    @property
    def margin(self) -> Triple:
        """The voxels round a block that bear on its peaks: the smoothing's reach, and a window for each comparison."""
        return triple(self._blur + 2 * self._window)

    @property
    def _window(self) -> np.ndarray:
        return np.floor(np.multiply(self.sigma, _WINDOW) + 0.5).astype(int)

    @property
    def _blur(self) -> np.ndarray:
        return np.floor(np.multiply(self.sigma, 3 * _SMOOTHING) + 0.5).astype(int)

    def peaks(self, block: Box) -> np.ndarray:
        """Return a row of z, y, x and height for each peak in a block. Of equal voxels, the first is the peak."""
        outer = block.grow(self.margin).intersect(computed_region(self.volume))
        heat, inner, size = self.volume.read(outer)[0], block.relative_to(outer).slices, 2 * self._window + 1
        is_peak = heat[inner] > self.threshold
        if is_peak.any():
            smooth = ndimage.gaussian_filter(heat, np.multiply(self.sigma, _SMOOTHING), radius=self._blur.tolist())
            is_top = smooth == ndimage.maximum_filter(smooth, size)
            order = np.where(is_top, np.arange(heat.size, dtype=np.uint32).reshape(heat.shape), np.uint32(heat.size))
            is_peak &= (is_top & (order == ndimage.minimum_filter(order, size)))[inner]
        return np.column_stack([np.argwhere(is_peak) + block.start, heat[inner][is_peak]])
