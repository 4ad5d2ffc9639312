"""Transfer functions and dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite, isinf
from zlib import crc32

from ... import ops
from ...ops import Node
from .base import Layer, Parameter, Scope, per_channel

MAX_EXPONENT = 1024


def _linear(x: Node, a: float, b: float = 0) -> Node:
    x = x if a == 1 else x * a
    return x if b == 0 else x + b


# Each function, with the defaults of its `args`.
FUNCTIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "linear": (_linear, (1, 0)),
    "relu": (ops.relu, ()),
    "leaky_relu": (ops.leaky_relu, (0.01,)),
    "elu": (ops.elu, (1,)),
    "gelu": (ops.gelu, ()),
    "gelu_tanh": (ops.gelu_tanh, ()),
    "tanh": (lambda x, a, b: _linear(ops.tanh(_linear(x, b)), a), (1, 1)),
    "sigmoid": (ops.sigmoid, ()),
    "soft_sign": (ops.soft_sign, ()),
    "softplus": (ops.softplus, ()),
    "clip": (ops.clip, (0, 1)),
    "softmax": (ops.softmax, ()),
    "abs": (ops.absolute, ()),
    "erf": (ops.erf, ()),
    "sqrt": (ops.sqrt, ()),
    "exp": (ops.exp, ()),
    "log": (ops.log, ()),
    "power": (pow, (2,)),
}


@dataclass(frozen=True, kw_only=True)
class Activation(Layer):
    """A function of each voxel's values.

    `args` are (a, b) of a·x + b and of a·tanh(b·x), `leaky_relu`'s slope, `elu`'s alpha, `clip`'s ends, or `power`'s
    exponent.
    """

    type = "activation"
    function: str
    args: tuple[float, ...] = ()

    def check(self) -> None:
        self.one_of("function", FUNCTIONS)
        most = len(FUNCTIONS[self.function][1])
        self.require(len(self.args) <= most, f"{self.function} takes {most} args, not {len(self.args)}.")
        self.require(
            all(isfinite(a) or (self.function == "clip" and isinf(a)) for a in self.args), "args must be finite."
        )
        if self.function == "power":
            self.require(abs(self.arguments[0]) <= MAX_EXPONENT, f"the exponent is over the limit of ±{MAX_EXPONENT}.")

    def width(self, *channels: int) -> int:
        return self.mixing(channels[0]) if self.function == "softmax" else channels[0]

    @property
    def arguments(self) -> tuple[float, ...]:
        """`args`, filled up with their defaults."""
        return self.args + FUNCTIONS[self.function][1][len(self.args) :]

    def build(self, scope: Scope, *xs: Node) -> Node:
        return FUNCTIONS[self.function][0](xs[0], *self.arguments)


@dataclass(frozen=True, kw_only=True)
class PRelu(Layer):
    """A leaky ReLU whose array `slope` is learned: one for each channel, or one `shared` by all."""

    type = "prelu"
    shared: bool = False

    def parameters(self, *channels: int) -> dict[str, Parameter]:
        return {"slope": per_channel(1 if self.shared else channels[0], 0.25)}

    def build(self, scope: Scope, *xs: Node) -> Node:
        positive = ops.relu(xs[0])
        return positive + (xs[0] - positive) * scope.array(self, "slope")


@dataclass(frozen=True, kw_only=True)
class Dropout(Layer):
    """In training, keeps each value with probability `keep` and divides it by that."""

    type = "dropout"
    keep: float = 0.5

    def check(self) -> None:
        self.require(0 < self.keep <= 1, "the share to keep must be above 0 and at most 1.")

    def build(self, scope: Scope, *xs: Node) -> Node:
        if scope.seed is None:
            return xs[0]
        salt = crc32(f"{scope.prefix}{self.name} {scope.section}".encode()) >> 8  # Exact in float32.
        return ops.dropout(xs[0], self.keep, scope.seed, salt)
