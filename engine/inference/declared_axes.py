"""The axes of a bare array that has the layout of a model's own input tensor, as a package's test input has."""

from os import PathLike, fspath

import numpy as np

from ...datasets.volume import stored_array
from ..base.shared_options import VolumeLike
from ..networks.model import Model


def declared_axes(model: Model, source: VolumeLike) -> str | None:
    """Return the value of `--axes` for a NumPy array or `.npy` file that fits the model's `input_axes`, if it does."""
    axes = model.details.get("input_axes")
    if not (isinstance(axes, str) and {"n", "c"} <= set(axes)):
        return None
    is_file = isinstance(source, str | PathLike) and fspath(source).lower().endswith(".npy")
    if not (is_file or isinstance(source, np.ndarray)):
        return None
    shape = stored_array(source).array.shape
    if len(shape) != len(axes) or shape[axes.index("c")] != model.image_channels:
        return None
    batch = shape[axes.index("n")]
    if batch == 1:
        return axes.replace("n", "1")
    return None if "z" in axes or batch == model.image_channels else axes.replace("n", "z")
