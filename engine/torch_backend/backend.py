"""The function that `torch.compile` calls with each graph that Dynamo, its tracer, captures."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from ..base.progress import log
from .cache import borrowed_cache
from .filters import CONVOLUTIONS
from .gradients import Recomputed
from .libraries import adapt_modules
from .partition import Partition, is_weight, name_of
from .sizes import Sizes, example, symbolic_inputs

_SIZES_KEPT = 8  # The input sizes for which one graph keeps its programs.


def compile_graph(traced: fx.GraphModule, example_inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Return a function that gives a graph's outputs, and runs its convolutions and their neighbours in znn.

    The `mode` and `options` of `torch.compile` tune PyTorch's own compiler, and are passed over.
    """
    if not any(node.target in CONVOLUTIONS for node in traced.graph.nodes):
        log.info("PyTorch runs a graph in which znn finds no convolution.")
    elif obstacle := next(filter(_hides_meaning, traced.graph.nodes), None):
        log.warning("znn leaves a graph to PyTorch, because it calls %s.", name_of(obstacle))
    else:
        return CompiledGraph(traced).run
    return traced.forward


def _hides_meaning(node: fx.Node) -> bool:
    """Tell whether a node changes a tensor's shape in place, or starts forward-mode differentiation.

    Dynamo's examples show neither: each has only its last shape, and no tangent.
    """
    name = name_of(node) if node.op.startswith("call") else ""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    reshapes = packet and any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())
    return bool(reshapes) or "dual" in name


class CompiledGraph:
    """Runs one of Dynamo's graphs. It is cut into segments when a call first shows the values of its symbols."""

    def __init__(self, traced: fx.GraphModule) -> None:
        inputs, (outputs,) = traced.graph.find_nodes(op="placeholder"), traced.graph.output_node().args
        self._traced, self._symbols = traced, symbolic_inputs(inputs)
        self._weights = [i for i, node in enumerate(inputs) if is_weight(node)]
        self._partition = lru_cache(_SIZES_KEPT)(self._cut)
        self._logged: set[str] = set()
        # One output may be computed without autograd. Of several, a caller could ask how one depends on another.
        only = example(outputs[0]) if isinstance(outputs, Sequence) and len(outputs) == 1 else None
        self._defers_gradients = getattr(only, "requires_grad", False)

    def run(self, *inputs: Any) -> Sequence[Any]:
        """Return the graph's outputs for its inputs, among which are the module's weights."""
        if forward_ad._current_level >= 0:
            return self._traced(*inputs)
        values = tuple(inputs[i].item() if torch.is_tensor(inputs[i]) else inputs[i] for i in self._symbols)
        if self._defers_gradients and (partition := self._partition(values, True)).is_whole:
            kept = [x.clone() if torch.is_tensor(x) and i not in self._weights else x for i, x in enumerate(inputs)]
            return (Recomputed.apply(partial(self._run, partition), self._run_for_gradients, *kept),)
        return self._run(self._partition(values, False), *inputs)

    def _run(self, partition: Partition, *inputs: Any) -> Sequence[Any]:
        self._report(partition)
        if not partition.segments:
            return self._traced(*inputs)
        with borrowed_cache(inputs[self._weights[0]] if self._weights else self) as cache:
            return partition.module.forward(cache, *inputs)

    def _run_for_gradients(self, *inputs: Any) -> Sequence[Any]:
        """Run the graph in PyTorch. Its caller is training, so later calls will not be computed twice."""
        self._defers_gradients = False
        return self._traced(*inputs)

    def _cut(self, values: tuple[float, ...], without_gradients: bool) -> Partition:
        sizes = Sizes(dict(zip(self._symbols.values(), values, strict=True)))
        return Partition(self._traced, sizes, without_gradients)

    def _report(self, partition: Partition) -> None:
        """Log who runs what, once. It is a warning if PyTorch keeps a convolution."""
        if partition.summary not in self._logged:
            self._logged.add(partition.summary)
            log.log(logging.WARNING if partition.leaves_convolutions else logging.INFO, "%s", partition.summary)


adapt_modules(compile_graph)
