"""Running a segment of PyTorch's graph on znn's engine."""

import ctypes
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from ..base.limits import available_cores
from ..graph.order import ordered
from ..ops import Node, constant
from ..runtime.program import Program
from ..runtime.settings import Settings
from .arguments import TorchInput
from .cache import ModelCache

_OPENMP = ctypes.CDLL(torch._C.__file__)  # A search for a symbol covers the libraries that this one loads.
_PAUSE_SOFT = 1


def _rest_pytorchs_threads() -> None:
    """Stop this thread's OpenMP workers, which would spin on our cores for some 10 ms after PyTorch's last operation.

    OpenMP starts them again when they are next needed. Its versions before 5.0 lack the call.
    """
    if pause := getattr(_OPENMP, "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)


class SegmentOutput(NamedTuple):
    """A tensor that a segment returns, with the shape and strides, in elements, that PyTorch would give it."""

    node: Node
    shape: Sequence[int]
    strides: Sequence[int]


class Segment(torch.nn.Module):
    """Computes `outputs` from the tensors of `sources`. Those among `weights` are constants, until they change."""

    def __init__(
        self, name: str, outputs: Sequence[SegmentOutput], dtype: torch.dtype, weights: Container[fx.Node]
    ) -> None:
        super().__init__()
        self._name, self._outputs, self._dtype = name, outputs, str(dtype).removeprefix("torch.")
        self._order, self._cores = ordered(output.node for output in outputs), available_cores()
        self._inputs = {node.op.name: node.op for node in self._order if isinstance(node.op, TorchInput)}
        self._weights = [name for name, each in self._inputs.items() if each.source in weights]
        self.sources = list(dict.fromkeys(each.source for each in self._inputs.values()))

    def forward(self, cache: ModelCache, *tensors: torch.Tensor) -> list[torch.Tensor]:
        arrays = {source: tensor.numpy(force=True) for source, tensor in zip(self.sources, tensors, strict=True)}
        constants = {}
        for name in self._weights:
            weight = self._inputs[name]
            if (held := cache.constant((self._name, name), arrays[weight.source], weight.arrange)) is not None:
                constants[name] = held
        settings = Settings(self._dtype, min(torch.get_num_threads(), self._cores), precise=True)
        _rest_pytorchs_threads()
        key = settings, [(name, id(array)) for name, array in constants.items()]  # The program keeps them alive.
        if self not in cache.programs or cache.programs[self][0] != key:
            cache.programs.pop(self, None)
            cache.programs[self] = key, Program(self._graph(constants), settings, arena=cache.arena)
        feeds = {name: x.arrange(arrays[x.source]) for name, x in self._inputs.items() if name not in constants}
        results = cache.programs[self][1].run(feeds)
        return [_as_tensor(results[str(i)], output) for i, output in enumerate(self._outputs)]

    def _graph(self, constants: Mapping[str, np.ndarray]) -> dict[str, Node]:
        """Return the outputs, with one node for each input: a constant if it is among these, and else a variable."""
        inputs, new = {name: constant(array) for name, array in constants.items()}, dict[Node, Node]()
        for node in self._order:
            if isinstance(node.op, TorchInput):
                new[node] = inputs.setdefault(node.op.name, node)
            else:
                new[node] = Node(node.op, tuple(new[x] for x in node.inputs), node.shape)
        return {str(i): new[output.node] for i, output in enumerate(self._outputs)}


def _as_tensor(array: np.ndarray, output: SegmentOutput) -> torch.Tensor:
    tensor = torch.from_numpy(array.reshape(output.shape))
    if all(n == 1 or a == b for n, a, b in zip(output.shape, tensor.stride(), output.strides, strict=True)):
        return tensor
    return tensor.new_empty_strided(output.shape, output.strides).copy_(tensor)
