"""The axes of a bare array that has the layout of a model's own input tensor, as a package's test input has."""

from os import PathLike, fspath

import numpy as np

from ...datasets.volume import stored_array
from ..base.shared_options import VolumeLike
from ..networks.model import Model


def declared_axes(model: Model, source: VolumeLike) -> str | None:
    """Return the value of `--axes` for a NumPy array or `.npy` file that fits the model's `input_axes`, if it does."""
    axes = model.details.get("input_axes")
    if not isinstance(axes, str):
        return None
    is_file = isinstance(source, str | PathLike) and fspath(source).lower().endswith(".npy")
    if not (is_file or (isinstance(source, np.ndarray) and {"n", "c"} <= set(axes))):  # Others may be z,y,x.
        return None
    shape = stored_array(source).array.shape
    sides = dict(zip(axes, shape, strict=False))
    if len(shape) != len(axes) or sides.get("c", 1) != model.image_channels:
        return None
    batch = sides.get("n", 1)
    if batch == 1:
        return axes.replace("n", "1")
    return None if "z" in axes or batch == model.image_channels else axes.replace("n", "z")
