"""Convolution weights between znn's order of axes and the one that ONNX shares with PyTorch."""

import numpy as np

from ....ops.window import binomial
from ...layers import BlurPool, Conv
from ...layers.convolution import Filter


def from_transposed(weight: np.ndarray, groups: int) -> np.ndarray:
    """Return a transposed convolution's (in, out / groups, ...) as (in / groups, out, ...)."""
    blocks = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(0, 1)
    return blocks.reshape(len(blocks), -1, *weight.shape[2:])


def foreign(layer: Filter, weight: np.ndarray) -> np.ndarray:
    """Return the weight that gives a layer's result in ONNX and PyTorch."""
    if not isinstance(layer, Conv):
        blocks = weight.reshape(len(weight), layer.groups, -1, *layer.size).swapaxes(0, 1)
        return blocks.reshape(-1, *blocks.shape[2:])
    for axis, count in enumerate(layer.repeat, 2):
        if count > 1:
            blocks = weight.reshape(*weight.shape[:axis], -1, count, *weight.shape[axis + 1 :])
            weight = blocks.mean(axis + 1).repeat(count, axis)
    return weight.swapaxes(0, 1)


def blur_weight(layer: BlurPool, channels: int) -> np.ndarray:
    """Return the weight of the depthwise convolution that blurs as the layer does, in ONNX and PyTorch."""
    return np.tile(np.einsum("z,y,x->zyx", *map(binomial, layer.size)), (channels, 1, 1, 1, 1))
