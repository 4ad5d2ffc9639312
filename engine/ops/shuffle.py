"""Pixel shuffle, which is `unstack` after a reordering of the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ..kernels.join import transpose_channels
from ..kernels.threads import Launch
from .convolution import Convolution
from .layout import unstack
from .node import LoweringContext, Node, Op, Region, Shape, ShapeError
from .pointwise import Pointwise


@dataclass(frozen=True)
class TransposeChannels(Op):
    """Each voxel's channels, read as a matrix of so many `rows` and written column by column."""

    rows: int
    fuses = True

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def needs(self, node: Node, region: Region) -> list[Region]:
        return [region]

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node:
        return TransposeChannels(node.shape[1] // self.rows)(dy)

    def lower(self, node: Node, site: LoweringContext) -> list[Launch]:
        source = site.array(node.inputs[0], site.region(node))
        return transpose_channels(source, self.rows, site.sink(node), site.workspace)


def _transposed(x: Node, rows: int) -> Node:
    """Transpose the channels. After a convolution that takes no pass, as its weights and bias are reordered instead."""
    if x.shape[1] <= rows or rows == 1:
        return x
    if isinstance(x.op, Convolution) and not x.op.depthwise:
        return x.op(x.inputs[0], _transposed(x.inputs[1], rows))
    if x.op == Pointwise("add") and isinstance(x.inputs[0].op, Convolution):
        return x.op(*(_transposed(term, rows) for term in x.inputs))
    return TransposeChannels(rows)(x)


def pixel_shuffle(x: Node, factor: Sequence[int]) -> Node:
    """Move depth to space as PyTorch and MONAI do: input channel (channel, offset z, y, x) goes to that offset."""
    channels, left = divmod(x.shape[1], prod(factor))
    if left:
        raise ShapeError(f"Cannot shuffle {x.shape[1]} channels by {tuple(factor)}: give a multiple of {prod(factor)}.")
    return unstack(_transposed(x, channels), factor)
