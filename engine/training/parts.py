"""Predicting the parts of volumes that validation scores, within the memory that training leaves."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...datasets.box import Box, triple
from ...datasets.examples import Example
from ...datasets.holdout import MAX_SCORED, Part
from ...datasets.volume import Volume
from ..base.limits import machine_memory
from ..base.memory import BASE_BYTES
from ..base.progress import filtered
from ..errors import InputError
from ..inference.api import predict
from ..inference.predictor import Predictor
from ..networks.model import Model
from .config import Config
from .parent_steps import without_steps

LEAST, AMPLE = 200_000_000, 700_000_000
"""Bytes for tiles. They get more only if the smallest needs it."""
PROBES = 4


def predict_part(model: Model, part: Part, config: Config, memory: int) -> np.ndarray:
    """Predict a part as `znn infer` would, within `memory` bytes. `plan_parts` has given the notes on how."""
    bare, volume, options = _predict_arguments(model, part, config)
    with filtered(lambda record: record.levelno != logging.INFO):
        return predict(bare, volume, None, memory=memory, **options)


def predict_near_labels(
    model: Model, examples: Sequence[Example], config: Config
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the c,n predictions and labels of a few fixed blocks, at label values from lowest to highest."""
    for number in range(PROBES if model.network.geometry.dense else 0):
        example = examples[number * len(examples) // PROBES]
        ranked = example.index.positions[np.argsort(example.index.values, kind="stable")]
        anchor = ranked[(len(ranked) - 1) * number // (PROBES - 1)]
        box = Box.of((1, 1, 1), anchor).grow((8, 32, 32)).intersect(example.labels.volume.box)
        labels, known = example.labels.read(box)
        yield predict_part(model, (example, box), config, BASE_BYTES + AMPLE)[:, known], labels[:, known]


def plan_parts(model: Model, parts: Sequence[Part], config: Config, spare: int) -> tuple[int, int]:
    """Return the `memory` for `predict_part`, and the bytes that its tiles take: over `spare` only if they must."""
    if not parts:
        return 0, 0
    bare, volume, keywords = max(
        (_predict_arguments(model, part, config) for part in parts), key=lambda job: job[1].box.size
    )
    room = max(min(spare, AMPLE), LEAST)
    while True:
        try:
            job = Predictor(bare, memory=BASE_BYTES + room, **keywords).plan(volume)
            return BASE_BYTES + room, job.tiling.nbytes + job.budget.overhead - BASE_BYTES
        except InputError as error:
            if room > max(spare, machine_memory()):
                raise InputError(f"Validation cannot run. {error} Or do without it, by --holdout 0.") from None
            room = spare if room < spare < 2 * room else 2 * room


def _predict_arguments(model: Model, part: Part, config: Config) -> tuple[Model, Volume, dict[str, Any]]:
    """Return the arguments of `predict` for a part, with only as much of the image as can bear on it."""
    (example, box), network = part, model.network
    box, geometry = box.shift(example.offset), network.geometry
    seen = box.grow(np.array(geometry.fov) // 2 + geometry.stride).intersect(example.image.box)
    seen = Box(triple(np.array(seen.start) // geometry.stride * geometry.stride), seen.stop)
    is_local = not (network.recurrent or network.patch_statistics or model.fixed_size)
    if not is_local and example.image.box.size <= MAX_SCORED:
        seen = example.image.box
    bare = replace(without_steps(model), voxel_size=None)
    options = {"threads": config.threads, "dtype": config.dtype, "algorithm": config.algorithm}
    return bare, example.normalized.crop(seen), options | {"roi": box.relative_to(seen)}
