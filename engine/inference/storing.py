"""The type in which a prediction is stored: its own, bytes for probabilities, or that of the image."""

import numpy as np

from ...datasets.box import Box
from ...datasets.volume import Volume
from ..base.options import Chosen
from .steps.scan import check_overflow

_STRETCH = 1 << 17  # The number of values that stay in the CPU's cache between passes.


def stored_type(image: Volume, options: Chosen, computed: np.dtype) -> np.dtype:
    """Return the type of an image's result, given that in which it is computed. Booleans are kept as bytes."""
    if options.uint8 or (options.keep_type and image.dtype.kind == "b"):
        return np.dtype(np.uint8)
    return image.dtype if options.keep_type else computed


def as_stored(voxels: np.ndarray, box: Box, image: Volume, options: Chosen) -> np.ndarray:
    """Check that a prediction is finite, and return it in its `stored_type`. A smaller type overwrites the floats."""
    if voxels.dtype.kind != "f":
        return voxels[0]  # Labels have no axis of channels.
    source, dtype = np.ascontiguousarray(voxels).reshape(-1), stored_type(image, options, voxels.dtype)
    target = source.view(dtype)[: len(source)] if dtype.itemsize <= source.itemsize else np.empty(len(source), dtype)
    for start in range(0, voxels.size, _STRETCH):
        part = check_overflow(source[start : start + _STRETCH], box)
        if dtype != source.dtype:
            target[start : start + _STRETCH] = part * 255 + 0.5 if options.uint8 else _within_range(part, dtype)
    return target.reshape(voxels.shape)


def _within_range(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Clip floats to the range of a type, and round them if that holds whole numbers."""
    if dtype.kind == "f":
        most = min(float(np.finfo(dtype).max), float(np.finfo(values.dtype).max))
        return values.clip(-most, most)
    limits = np.iinfo(dtype)
    most = np.nextafter(float(limits.max + 1), 0)  # The largest 64-bit integers are no floats, and would wrap.
    return np.rint(values, dtype=np.float64).clip(limits.min, np.floor(most))
