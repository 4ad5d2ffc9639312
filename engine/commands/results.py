"""What `measure` and `show` have in common: telling what a result holds, and checking where their own file goes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from ...datasets.box import Box
from ...datasets.predictions import as_probabilities, likeliest
from ...datasets.stores.url import refuse_url
from ...datasets.volume import Volume
from ..base.shared_options import PathName
from ..errors import InputError
from ..metrics.meaning import channel_classes, recorded_classes
from ..tasks import find_task

Content = Literal["instances", "classes", "probabilities", "channels", "values"]
"""Object ids, a class map, class probabilities, other channels from which objects are made, or a restored image."""


def recorded_content(result: Volume) -> Content | None:
    """Return what a result's attributes say that it holds, if they do."""
    name = result.attributes.get("task")
    if task := find_task(name):
        return "probabilities" if task.has_classes else "channels" if task.makes_objects else "values"
    return "instances" if str(name) == "instances" else "classes" if str(name) == "labels" else None


def classes_of(probabilities: Volume) -> list[int]:
    """Return the class of each channel. One channel has two, and is the probability of the second."""
    named = recorded_classes(probabilities)
    if named and len(named) == 1:  # One channel, selected from several.
        return [0 if named[0] else 1, *named]
    return channel_classes(probabilities, set(), named)


def winning_classes(prediction: Volume) -> Volume:
    """Read class probabilities as a class map, with the value of the likeliest class in each voxel."""
    probabilities, classes = as_probabilities(prediction), np.array(classes_of(prediction))

    def fetch(box: Box) -> np.ndarray:
        voxels = probabilities.fetch(box)
        return classes.take(likeliest(voxels) if len(voxels) > 1 else voxels[0] > 0.5)[None]

    shape, attributes = (1, *prediction.shape[1:]), {**prediction.attributes, "classes": classes.tolist()}
    return replace(prediction, shape=shape, dtype=classes.dtype, fetch=fetch, attributes=attributes)


def check_output(out: PathName, suffixes: str | tuple[str, ...], may_replace: bool) -> Path:
    """Refuse a file that has the wrong ending, exists or cannot be written. Otherwise make its folder."""
    refuse_url(out)
    path, suffixes = Path(out).expanduser(), (suffixes,) if isinstance(suffixes, str) else suffixes
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"The output must be a file that ends in {' or '.join(suffixes)}, which {out} is not.")
    if path.exists() and not may_replace:
        raise InputError(f"{out} exists. Choose another name, or give --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {out}. Choose a folder that you may write to.")
    return path
