"""Finds the task of a volume that is to be segmented, even if another tool wrote it and it records none."""

from dataclasses import replace

import numpy as np

from ....datasets.edges import Offsets
from ....datasets.labels import listed
from ....datasets.predictions import FEW, distinct, sums_to_one
from ....datasets.volume import Volume
from ...base.progress import log
from ...errors import InputError
from .. import find_task, get_task
from .task import Task


def task_of(prediction: Volume, offsets: Offsets | None) -> Task:
    """Return the task that a prediction records, or else the one that its channels and the given `offsets` show."""
    name = prediction.attributes.get("task")
    if not name:
        return get_task("affinities" if offsets or "offsets" in prediction.attributes else _guess(prediction))
    if (task := find_task(name)) and task.makes_objects:
        return task
    raise InputError(f"{prediction.name} is '{name}', which gives no objects. Give --task to segment it even so.")


def _guess(prediction: Volume) -> str:
    count = prediction.shape[0]
    if count == 1 or "classes" in prediction.attributes:
        return "classes"
    if sums_to_one(prediction):
        log.info("The channels of %s sum to 1, so they are read as classes.", prediction.name)
        return "classes"
    if count == 3:
        log.info("%s is read as affinities along z, y and x. If it is not, give --task or --offsets.", prediction.name)
        return "affinities"
    raise InputError(
        f"{prediction.name} does not say what its {count} channels are. Give --task classes, or for affinities the "
        "--offsets of the channels, or select the three along z, y and x with --channels."
        + " For an array from `predict`, give model=."
        * (prediction.path is None)
    )


def labels_as_channels(labels: Volume) -> Volume:
    """Read labels of a few classes as a one-hot prediction. Negative values, never painted, get no channel."""
    values = labels.attributes["classes"] if labels.attributes.get("task") == "labels" else distinct(labels, FEW)
    classes = sorted(int(value) for value in values if value >= 0 and value % 1 == 0)
    classes = classes if len(classes) > 1 else [0, max([1, *classes])]
    log.info("%s holds the labels %s, so its objects are the connected parts of each.", labels.name, listed(classes))
    column = np.reshape(classes, (-1, 1, 1, 1))
    return replace(
        labels,
        shape=(len(classes), *labels.shape[1:]),
        dtype=np.dtype(bool),
        fetch=lambda box: labels.fetch(box) == column,
        attributes={**labels.attributes, "task": "classes", "classes": classes},
    )
