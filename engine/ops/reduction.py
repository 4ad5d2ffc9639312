"""Sums over named axes, means and variances, and softmax over channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

from .layout import concat, take
from .node import AXES, Node, Op, Shape, ShapeError
from .pointwise import apply, broadcast, centred_affine, define, exp, log, where_greater
from .window import sum_along


@dataclass(frozen=True)
class ReduceSum(Op):
    """The sum over all of space, and maybe over the batch. It is fused into the loop that makes its input."""

    batch: bool

    def shape(self, *inputs: Shape) -> Shape:
        return (1 if self.batch else inputs[0][0], inputs[0][1], 1, 1, 1)

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node:
        return broadcast(dy, node.inputs[0].shape)


@dataclass(frozen=True)
class ReduceMoments(ReduceSum):
    """The means and then, along the batch axis, the biased variances, over all of space and maybe over the batch.

    Both come from one pass, which sums in float64 so that a large mean does not swallow the variance.
    """

    def shape(self, *inputs: Shape) -> Shape:
        n, *rest = super().shape(*inputs)
        return (2 * n, *rest)

    def jvp(self, node: Node, i: int, tangent: Node) -> Node:
        axes, (mean, _) = "nzyx" if self.batch else "zyx", _halves(node)
        return concat([mean_over(tangent, axes), mean_over((node.inputs[0] - mean) * tangent, axes) * 2], "n")

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node:
        (x,), (mean, _), (d_mean, d_variance) = node.inputs, _halves(node), _halves(dy)
        share = prod(mean.shape) / prod(x.shape)
        return centred_affine(x, mean, d_variance * (2 * share), d_mean * share)


def _halves(x: Node) -> tuple[Node, Node]:
    half = x.shape[0] // 2
    return take(x, n=slice(half)), take(x, n=slice(half, None))


def moments(x: Node, batch: bool) -> tuple[Node, Node]:
    """Return the mean and the biased variance of each channel, for the whole batch or for each of its samples."""
    return _halves(ReduceMoments(batch)(x))


def sum_over(x: Node, axes: str) -> Node:
    """Sum over some of the axes "nczyx", which remain with size 1."""
    if set(axes) - set(AXES):
        raise ShapeError(f"Cannot sum over '{axes}': name axes from {AXES}.")
    if all(axis in axes or size == 1 for axis, size in zip("zyx", x.shape[2:], strict=True)):
        total = ReduceSum("n" in axes)
        x = x if total.shape(x.shape) == x.shape else total(x)
    for i, axis in enumerate("zyx"):
        if axis in axes and x.shape[2 + i] > 1:
            x = sum_along(x, i)
    if "n" in axes and x.shape[0] > 1:
        x = reduce(Node.__add__, (take(x, n=slice(n, n + 1)) for n in range(x.shape[0])))
    return take(apply("channel_sum", x), c=slice(1)) if "c" in axes and x.shape[1] > 1 else x


def mean_over(x: Node, axes: str) -> Node:
    """Average over some of the axes "nczyx", which remain with size 1."""
    total = sum_over(x, axes)
    return total * (prod(total.shape) / prod(x.shape))


_length = define("length", lambda x: x.llvm("sqrt"), lambda d, y, x: where_greater(y, 0, d * 0.5 / y, 0))


def l2_norm(x: Node, axes: str) -> Node:
    """Return the root of the sum of squares over some of the axes "nczyx". Where that is 0, so is its gradient."""
    return _length(sum_over(x * x, axes))


# It passes on the value that it is given, and has a derivative that needs only that.
_softmax = define("softmax", lambda x, y: y, lambda d, y, *_: y * (d - apply("channel_sum", d * y)), None)


def softmax(x: Node) -> Node:
    """Turn each voxel's channels into probabilities."""
    powers = exp(x - apply("channel_max", x))
    return _softmax(x, powers / apply("channel_sum", powers))


def log_softmax(x: Node) -> Node:
    """Return the logarithm of the softmax over channels, without underflow."""
    shifted = x - apply("channel_max", x)
    return shifted - log(apply("channel_sum", exp(shifted)))
