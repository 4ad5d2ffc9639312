"""Made-up volumes for the suite."""

from functools import cache

import numpy as np

from ....datasets.box import Box, Triple
from ....datasets.synthetic import cells
from ....datasets.volume import open_volume

_SEED_SHAPE = (45, 85, 95)  # Making cells is slow, so a larger volume is mirror images of this one.


@cache
def image_and_ids(shape: Triple) -> tuple[np.ndarray, np.ndarray]:
    """Each mirror image has ids of its own."""
    seed = np.minimum(shape, _SEED_SHAPE)
    image, ids = (open_volume(each).read(Box.of(shape))[0].copy() for each in cells(tuple(seed)))
    count = ids.max()
    for number, box in enumerate(Box.of(shape).blocks(seed)):
        ids[box.slices] += number * count
    return image, ids


@cache
def affinities(shape: Triple) -> np.ndarray:
    """Three channels, as a fair network would give them: mostly right, and noisy down to the last bit."""
    ids = image_and_ids(shape)[1]
    same = np.stack([ids == np.roll(ids, 1, axis) for axis in range(3)])
    return np.abs(same - np.random.default_rng(0).random(same.shape, np.float32) ** 8 * np.float32(0.6))
