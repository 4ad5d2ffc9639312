"""Normalisations, as compositions of sums and pointwise functions.

Each ends in x * gain + offset with a gain and offset for each channel, so that it and its gradient cost one pass each.
"""

import numpy as np

from .convolution import conv
from .node import Node, ShapeError, constant
from .pointwise import relu, sqrt
from .reduction import mean_over


def frozen_norm(x: Node, scale: Node | float, shift: Node | float, mean: Node, variance: Node, eps: float) -> Node:
    gain = scale / sqrt(variance + eps)
    return x * gain + (shift - mean * gain)


def _mix(x: Node, matrix: np.ndarray) -> Node:
    return conv(x, constant(matrix[:, :, None, None, None]))


def _moments(x: Node, axes: str, group: int = 1) -> tuple[Node, Node]:
    mean, square = mean_over(x, axes), mean_over(x * x, axes)
    if group > 1:
        blocks = np.kron(np.eye(x.shape[1] // group), np.full((group, group), 1 / group))
        mean, square = _mix(mean, blocks), _mix(square, blocks)
    return mean, relu(square - mean * mean)


def batch_norm(x: Node, scale: Node | float, shift: Node | float, eps: float) -> tuple[Node, Node, Node]:
    """Normalise by the batch's own statistics. Returns the result, the mean and the biased variance."""
    mean, variance = _moments(x, "nzyx")
    return frozen_norm(x, scale, shift, mean, variance, eps), mean, variance


def group_norm(x: Node, groups: int, scale: Node | float, shift: Node | float, eps: float) -> Node:
    """As many groups as channels make instance normalisation."""
    if x.shape[1] % groups:
        raise ShapeError(f"{x.shape[1]} channels do not divide into {groups} groups.")
    return frozen_norm(x, scale, shift, *_moments(x, "zyx", x.shape[1] // groups), eps)


def lrn(x: Node, depth: int, bias: float, alpha: float, beta: float) -> Node:
    """Local response normalisation over `depth` channels on each side. Alpha is not divided by the window's size."""
    channels = np.arange(x.shape[1])
    band = (abs(channels[:, None] - channels) <= depth).astype(float)
    return x * (_mix(x * x, band) * alpha + bias) ** -beta
