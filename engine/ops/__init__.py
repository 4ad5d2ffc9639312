"""Functions that build graphs. Each op keeps its shape, needed input, value, JVP and VJP together."""

from .convolution import conv, conv_transpose
from .layout import concat, pad, take, unstack
from .node import Node, Region, Shape, ShapeError, constant, variable
from .noise import dropout
from .normalization import batch_norm, frozen_norm, group_norm, lrn
from .pointwise import (
    absolute,
    broadcast,
    clip,
    elu,
    exp,
    leaky_relu,
    log,
    log1p,
    maximum,
    relu,
    sigmoid,
    soft_sign,
    softplus,
    sqrt,
    stop_gradient,
    tanh,
    where_greater,
)
from .reduction import log_softmax, mean_over, softmax, sum_over
from .window import average_pool, max_pool, resize

__all__ = [
    "Node",
    "Region",
    "Shape",
    "ShapeError",
    "absolute",
    "average_pool",
    "batch_norm",
    "broadcast",
    "clip",
    "concat",
    "constant",
    "conv",
    "conv_transpose",
    "dropout",
    "elu",
    "exp",
    "frozen_norm",
    "group_norm",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "lrn",
    "max_pool",
    "maximum",
    "mean_over",
    "pad",
    "relu",
    "resize",
    "sigmoid",
    "soft_sign",
    "softmax",
    "softplus",
    "sqrt",
    "stop_gradient",
    "sum_over",
    "take",
    "tanh",
    "unstack",
    "variable",
    "where_greater",
]
