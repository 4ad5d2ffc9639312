"""A small case for every op and loss. Sides are unequal, and parameters make each strongly nonlinear."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import isfunction, signature

import numpy as np

from .. import ops
from ..networks.layers import Gru
from ..networks.network import Network
from ..ops import Node, Shape
from ..runtime.settings import ALGORITHMS
from ..training.losses import LOSSES, ON_LOGITS

X = (2, 19, 3, 4, 5)
WIDE = (2, 19, 5, 7, 9)
CHANNEL = (1, 19, 1, 1, 1)
SAME = ((1, 1),) * 3
_UNCHECKED = ("constant", "stop_gradient")


@dataclass(frozen=True)
class Case:
    """A function of standard normal tensors of these shapes."""

    function: Callable[..., Node]
    shapes: tuple[Shape, ...] = (X,)
    algorithm: str | None = None


def _fixed(*values: float) -> Node:
    return ops.constant(np.array(values, float).reshape(-1, 1, 1, 1, 1))


def _positive(x: Node) -> Node:
    return x * x + 0.5


def _loss(name: str, x: Node) -> Node:
    rng = np.random.default_rng(0)
    target, weight = rng.random(x.shape) < 0.4, rng.random(x.shape) * (rng.random(x.shape) < 0.8)
    prediction = x if name in ON_LOGITS else ops.sigmoid(x)
    return LOSSES[name](prediction, ops.constant(target.astype(float)), ops.constant(weight))


def _recurrent(x: Node, start: Node) -> Node:
    network = Network({"input": x.shape[1]}, [Gru(name="gru", inputs=("input",), channels=start.shape[1])])
    return network.build(x, states={"gru": start}, lengths=_fixed(3, 2, 0)).output


def _convolutions(algorithm: str) -> dict[str, Case]:
    def case(function: Callable[..., Node], *taps: int, inputs: int = 19, **geometry: object) -> Case:
        return Case(partial(function, **geometry), (WIDE, (inputs, 17, *taps)), algorithm)

    return {
        f"conv/{algorithm}": case(ops.conv, 3, 3, 3, padding=SAME),
        f"conv/{algorithm}/dilated": case(ops.conv, 1, 2, 4, dilation=(1, 3, 2)),
        f"conv/{algorithm}/strided": case(ops.conv, 1, 3, 3, stride=(1, 2, 2), padding=((0, 0), (1, 1), (0, 2))),
        f"conv/{algorithm}/transposed": case(ops.conv_transpose, 1, 2, 3, stride=(1, 2, 1)),
    }


def _of_one_tensor() -> dict[str, Callable[..., Node]]:
    """So that a new op is checked without being asked for."""
    functions = {name: op for name in ops.__all__ if isfunction(op := getattr(ops, name)) and name not in _UNCHECKED}
    return {
        name: function
        for name, function in functions.items()
        if sum(p.default is p.empty for p in signature(function).parameters.values()) == 1
    }


def cases() -> dict[str, Case]:
    return {
        **{name: case for algorithm in ALGORITHMS for name, case in _convolutions(algorithm).items()},
        "conv/pointwise": Case(ops.conv, (X, (19, 3, 1, 1, 1))),
        "conv/grouped": Case(partial(ops.conv, groups=3), ((2, 6, 3, 4, 5), (2, 9, 1, 3, 3))),
        "conv/depthwise": Case(partial(ops.conv, groups=19, stride=(1, 1, 2)), (WIDE, (1, 19, 2, 3, 3))),
        **{name: Case(function) for name, function in _of_one_tensor().items()},  # Unless a case below replaces it.
        "log": Case(lambda x: ops.log(_positive(x))),
        "log1p": Case(lambda x: ops.log1p(x * x)),
        "sqrt": Case(lambda x: ops.sqrt(_positive(x))),
        "power": Case(lambda x: _positive(x) ** -0.75 + x**3),
        "leaky_relu": Case(partial(ops.leaky_relu, slope=0.1)),
        "clip": Case(lambda x: ops.clip(x, -0.5, 0.8)),
        "prelu": Case(ops.leaky_relu, (X, CHANNEL)),
        "arithmetic": Case(lambda a, b, c: (a + b) * (a - c) / _positive(c), (X, CHANNEL, (2, 1, 3, 4, 5))),
        "maxout": Case(lambda a, b, c: ops.maximum(ops.maximum(a, b), c), (X, X, X)),
        "dropout": Case(partial(ops.dropout, keep=0.6, seed=_fixed(7), salt=1)),
        "max_pool": Case(partial(ops.max_pool, size=(2, 2, 2), ceil=True), (WIDE,)),
        "max_filter": Case(partial(ops.max_pool, size=(1, 2, 3), stride=(1, 1, 1), dilation=(1, 2, 2)), (WIDE,)),
        "average_pool": Case(partial(ops.average_pool, size=(2, 3, 2), stride=(1, 2, 2), padding=SAME)),
        "blur_pool": Case(partial(ops.blur_pool, size=(2, 3, 5), stride=(1, 2, 2))),
        "resize/nearest": Case(partial(ops.resize, shape=(3, 8, 10))),
        "resize/linear": Case(partial(ops.resize, shape=(6, 4, 8), mode="linear", coordinates="half_pixel")),
        "crop": Case(partial(ops.take, c=slice(2, 18), z=slice(1, None), x=slice(1, None, 2))),
        "border": Case(partial(ops.pad, padding=((0, 1), (2, 0), (1, 3)))),
        "border/reflect": Case(partial(ops.pad, padding=((0, 1), (2, 0), (1, 3)), mode="reflect")),
        "concat": Case(lambda *parts: ops.concat(parts), (X, (1,) * 5, (2, 3, 3, 4, 5))),
        "unstack": Case(partial(ops.unstack, factor=(1, 2, 3)), ((2, 18, 3, 4, 5),)),
        "pixel_shuffle": Case(partial(ops.pixel_shuffle, factor=(1, 2, 3)), ((2, 18, 3, 4, 5),)),
        **{f"l2_norm/{axes}": Case(partial(ops.l2_norm, axes=axes)) for axes in ("c", "zyx")},
        **{f"sum/{axes}": Case(partial(ops.sum_over, axes=axes)) for axes in ("n", "c", "y", "zyx", "nczyx")},
        "batch_norm": Case(lambda *x: ops.batch_norm(x[0], x[1], x[2], 1e-5)[0], (X, CHANNEL, CHANNEL)),
        "instance_norm": Case(lambda x, a, b: ops.group_norm(x, 19, a, b, 1e-5), (X, CHANNEL, CHANNEL)),
        "group_norm": Case(lambda x: ops.group_norm(x, 3, 1.0, 0.0, 1e-5), ((2, 18, 3, 4, 5),)),
        "layer_norm": Case(partial(ops.layer_norm, eps=1e-5), (X, CHANNEL, CHANNEL)),
        "lrn": Case(partial(ops.lrn, depth=2, bias=1, alpha=1, beta=0.75)),
        "recurrent": Case(_recurrent, ((3, 2, 3, 4, 5), (1, 3, 1, 1, 1))),
        **{f"loss/{name}": Case(partial(_loss, name), ((2, 3, 3, 4, 5),)) for name in LOSSES},
    }
