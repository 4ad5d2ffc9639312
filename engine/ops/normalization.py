"""Normalisations, as compositions of sums and pointwise functions.

Those over space end in a gain and an offset for each channel, so that each and its gradient cost one pass each.
"""

import numpy as np

from .convolution import conv
from .node import Node, ShapeError, constant
from .pointwise import apply, centred_affine, sqrt
from .reduction import moments


def frozen_norm(x: Node, scale: Node | float, shift: Node | float, mean: Node, variance: Node, eps: float) -> Node:
    """Normalise by a given mean and variance, as batch normalisation does in inference."""
    gain = scale / sqrt(variance + eps)
    return x * gain + (shift - mean * gain)


def _mix(x: Node, matrix: np.ndarray) -> Node:
    return conv(x, constant(matrix[:, :, None, None, None]))


def batch_norm(x: Node, scale: Node | float, shift: Node | float, eps: float) -> tuple[Node, Node, Node]:
    """Normalise by the batch's own statistics. Returns the result, the mean and the biased variance."""
    mean, variance = moments(x, batch=True)
    return centred_affine(x, mean, scale / sqrt(variance + eps), shift), mean, variance


def group_norm(x: Node, groups: int, scale: Node | float, shift: Node | float, eps: float) -> Node:
    """Normalise each sample by groups of channels. With a group for each channel, this is instance normalisation."""
    if x.shape[1] % groups:
        raise ShapeError(f"{x.shape[1]} channels do not divide into {groups} groups.")
    (mean, variance), size = moments(x, batch=False), x.shape[1] // groups
    if size > 1:  # A group's variance is that within its channels plus that between them.
        blocks = np.kron(np.eye(groups), np.full((size, size), 1 / size))
        channel_mean, mean = mean, _mix(mean, blocks)
        variance = _mix(variance + (channel_mean - mean) ** 2, blocks)
    return centred_affine(x, mean, scale / sqrt(variance + eps), shift)


def layer_norm(x: Node, scale: Node | float, shift: Node | float, eps: float) -> Node:
    """Normalise each voxel by the mean and biased variance of its own channels, in one pass."""
    centred = x - apply("channel_sum", x) / x.shape[1]
    variance = apply("channel_sum", centred * centred) / x.shape[1]
    return centred * (variance + eps) ** -0.5 * scale + shift


def lrn(x: Node, depth: int, bias: float, alpha: float, beta: float) -> Node:
    """Apply local response normalisation over `depth` channels on each side. Alpha is not divided by their number."""
    channels = np.arange(x.shape[1])
    band = (abs(channels[:, None] - channels) <= depth).astype(float)
    return x * (_mix(x * x, band) * alpha + bias) ** -beta
