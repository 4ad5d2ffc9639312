"""The tensors that a PyTorch operation is given, as nodes with znn's five axes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
from torch import fx

from ..networks.formats.onnx.trace import lift
from ..networks.formats.onnx.weights import from_transposed
from ..ops import Node, Shape
from ..ops.node import Variable
from .sizes import Unsupported


@dataclass(frozen=True, eq=False)
class TorchInput(Variable):
    """A tensor that PyTorch hands to znn. Two of one name have the same values."""

    source: fx.Node
    arrange: Callable[[np.ndarray], np.ndarray]  # Gives the array the n,c,z,y,x shape of the node.


@dataclass(frozen=True)
class Argument:
    """A tensor with PyTorch's `shape`. `made` is its node if znn computes it, and None if PyTorch does."""

    source: fx.Node
    shape: Shape
    made: Node | None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def node(self) -> Node:
        """The tensor as a batch of images."""
        return self.at_rank(self.rank)

    def at_rank(self, rank: int) -> Node:
        """Return the tensor as it broadcasts against one with this many axes."""
        if not 2 <= rank <= 5:
            raise Unsupported("only tensors of 2 to 5 axes are supported")
        return self._shaped(lift((1,) * (rank - self.rank) + self.shape))

    def per_channel(self) -> Node:
        """Return a vector as one number for each channel."""
        return self._shaped((1, prod(self.shape), 1, 1, 1))

    def kernel(self) -> Node:
        """Return the weights of a convolution or a linear layer, with the input's channels first."""
        outputs, inputs, *size = self.shape
        return self._input("kernel", lift((inputs, outputs, *size)), lambda array: array.swapaxes(0, 1))

    def transposed_kernel(self, groups: int) -> Node:
        """Return the weights of a transposed convolution."""
        inputs, outputs, *size = self.shape
        shape = lift((inputs // groups, outputs * groups, *size))
        return self._input("transposed kernel", shape, lambda array: from_transposed(array, groups))

    def axis(self, dim: int) -> str:
        """Return the letter, of "nczyx", for one of PyTorch's dimensions."""
        return ("nc" + "zyx"[5 - self.rank :])[dim]

    def _shaped(self, shape: Shape) -> Node:
        return self.made if self.made and self.made.shape == shape else self._input("tensor", shape, np.asarray)

    def _input(self, role: str, shape: Shape, reorder: Callable[[np.ndarray], np.ndarray]) -> Node:
        if self.made:
            raise Unsupported("it needs a layer's output with its axes in another order")
        if 0 in shape:
            raise Unsupported("a tensor is empty")
        name = f"{self.source.name} as {role} {shape}"
        return Node(TorchInput(name, self.source, lambda array: reorder(array).reshape(shape)), (), shape)
