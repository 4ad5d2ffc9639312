"""Sums over named axes, and softmax over channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

from ..kernels.rows import reduce_channels
from ..kernels.threads import Task
from .layout import take
from .node import AXES, Node, Op, Region, Shape, ShapeError
from .pointwise import broadcast, exp, log
from .site import Site
from .window import sum_along


@dataclass(frozen=True)
class Total(Op):
    """The sum over all of space, and maybe over the batch. It rides on the loop that makes its input."""

    batch: bool

    def shape(self, *inputs: Shape) -> Shape:
        return (1 if self.batch else inputs[0][0], inputs[0][1], 1, 1, 1)

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node:
        return broadcast(dy, node.inputs[0].shape)


@dataclass(frozen=True)
class OverChannels(Op):
    """The sum of a voxel's channels, or their maximum as a shift that has no gradient."""

    maximum: bool = False
    fuses = True

    def shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], 1, *inputs[0][2:])

    def needs(self, node: Node, region: Region) -> list[Region]:
        return [(region[0], range(node.inputs[0].shape[1]), *region[2:])]

    def jvp(self, node: Node, i: int, tangent: Node) -> Node | None:
        return None if self.maximum else self(tangent)

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node | None:
        return None if self.maximum else broadcast(dy, node.inputs[0].shape)

    def lower(self, node: Node, site: Site) -> list[Task]:
        source = site.array(node.inputs[0], self.needs(node, site.region(node))[0])
        return reduce_channels(source, self.maximum, site.sink(node), site.workspace)


def sum_over(x: Node, axes: str) -> Node:
    """Sum over some of the axes "nczyx", which remain with size 1."""
    if set(axes) - set(AXES):
        raise ShapeError(f"Cannot sum over '{axes}': name axes from {AXES}.")
    if all(axis in axes or size == 1 for axis, size in zip("zyx", x.shape[2:], strict=True)):
        total = Total("n" in axes)
        x = x if total.shape(x.shape) == x.shape else total(x)
    for i, axis in enumerate("zyx"):
        if axis in axes and x.shape[2 + i] > 1:
            x = sum_along(x, i)
    if "n" in axes and x.shape[0] > 1:
        x = reduce(Node.__add__, (take(x, n=slice(n, n + 1)) for n in range(x.shape[0])))
    return OverChannels()(x) if "c" in axes and x.shape[1] > 1 else x


def mean_over(x: Node, axes: str) -> Node:
    total = sum_over(x, axes)
    return total * (prod(total.shape) / prod(x.shape))


def softmax(x: Node) -> Node:
    powers = exp(x - OverChannels(maximum=True)(x))
    return powers / sum_over(powers, "c")


def log_softmax(x: Node) -> Node:
    shifted = x - OverChannels(maximum=True)(x)
    return shifted - log(sum_over(exp(shifted), "c"))
