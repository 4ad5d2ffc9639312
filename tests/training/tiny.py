"""One tiny job, so that its kernels compile once for all tests."""

import numpy as np
from scipy import ndimage

FIELD = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((20, 44, 52)), 2)
IMAGE = (FIELD / FIELD.std() * 20 + np.random.default_rng(1).normal(100, 5, FIELD.shape)).astype(np.float32)
TWO = (FIELD > 0).astype(np.uint8) * 255
IDS = ndimage.label(FIELD.std() < FIELD)[0]
TINY = {"widths": (8, 8), "patch": (8, 12, 16), "batch": 2, "steps": 20, "threads": 1}


def same_weights(first, second):
    return all(np.array_equal(array, second.network.arrays[name]) for name, array in first.network.arrays.items())
