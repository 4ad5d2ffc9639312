"""Voxelwise arithmetic, constants, and sums over axes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from ... import ops
from ...ops import Node
from .base import Layer, Parameter, Scope, per_channel
from .initial import check_init
from .span import Frame, Span


@dataclass(frozen=True, kw_only=True)
class Arithmetic(Layer):
    """Combines its inputs from left to right. A single channel, a constant or a sum over space is broadcast."""

    arity = (2, None)
    combine: ClassVar[Callable[[Node, Node], Node]]

    def width(self, *channels: int) -> int:
        self.require(len(set(channels) - {1}) <= 1, f"its inputs have unequal numbers of channels: {channels}.")
        return max(channels)

    def build(self, scope: Scope, *xs: Node) -> Node:
        return reduce(type(self).combine, xs)


class Add(Arithmetic):
    """The voxelwise sum of its inputs."""

    type = "add"
    combine = operator.add


class Subtract(Arithmetic):
    """Its first input minus the others, voxel by voxel."""

    type = "subtract"
    combine = operator.sub


class Multiply(Arithmetic):
    """The voxelwise product of its inputs."""

    type = "multiply"
    combine = operator.mul


class Divide(Arithmetic):
    """Its first input divided by the others, voxel by voxel."""

    type = "divide"
    combine = operator.truediv


class Maxout(Arithmetic):
    """The voxelwise maximum of its inputs."""

    type = "maxout"

    def build(self, scope: Scope, *xs: Node) -> Node:
        return reduce(ops.maximum, xs)


@dataclass(frozen=True, kw_only=True)
class Constant(Layer):
    """One number for each channel, in the array `value`, which starts filled with `value` and may be `learned`."""

    type = "constant"
    arity = (0, 0)
    channels: int = 1
    value: float = 0
    learned: bool = False

    def check(self) -> None:
        self.at_least(1, "channels")

    def width(self, *channels: int) -> int:
        return self.channels

    def parameters(self, *channels: int) -> dict[str, Parameter]:
        return {"value": per_channel(self.channels, self.value, self.learned)}

    def frame(self, *frames: Frame) -> Frame:
        return None, None, None

    def build(self, scope: Scope, *xs: Node) -> Node:
        return scope.array(self, "value")


@dataclass(frozen=True, kw_only=True)
class Bias(Layer):
    """Adds the array `bias`."""

    type = "bias"
    init: str = "zero"
    init_args: tuple[float, ...] = ()

    def width(self, *channels: int) -> int:
        check_init(self.init, self.init_args)
        self.require(self.init not in ("msra", "xavier"), f"init '{self.init}' suits only convolutions.")
        return channels[0]

    def parameters(self, *channels: int) -> dict[str, Parameter]:
        return {"bias": Parameter((1, channels[0], 1, 1, 1), self.init, self.init_args)}

    def build(self, scope: Scope, *xs: Node) -> Node:
        return xs[0] + scope.array(self, "bias")


@dataclass(frozen=True, kw_only=True)
class Sum(Layer):
    """Over the named `axes`, which are left with length 1."""

    type = "sum"
    axes: str

    def check(self) -> None:
        self.require(self.axes and set(self.axes) <= set("nczyx"), "axes must be some of the letters 'nczyx'.")

    @property
    def patch_statistics(self) -> bool:
        return bool(set(self.axes) & set("zyx"))

    def width(self, *channels: int) -> int:
        if "c" not in self.axes:
            return channels[0]
        self.mixing(channels[0])
        return 1

    def span(self, span: Span, axis: int) -> Span | None:
        return None if "zyx"[axis] in self.axes else span

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.sum_over(xs[0], self.axes)


class Mean(Sum):
    """The mean over the named `axes`."""

    type = "mean"

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.mean_over(xs[0], self.axes)


class L2Norm(Sum):
    """The root of the sum of squares over the named `axes`."""

    type = "l2_norm"

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.l2_norm(xs[0], self.axes)
