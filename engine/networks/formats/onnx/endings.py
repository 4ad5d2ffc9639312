"""Changes to the end of an ONNX graph before it is read: fewer outputs, and a last ArgMax or threshold taken off."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from ....errors import InputError
from ...steps import Binarize, Step, ToLabels
from .folding import to_array

_KEEPING_LABELS = ("Cast", "Identity", "Squeeze", "Unsqueeze")


def keep_outputs(graph: onnx.GraphProto, positions: Sequence[int]) -> None:
    """Leave the graph with the outputs at these positions, and only the nodes that they need."""
    if len(set(positions)) < len(positions) or not set(positions) <= set(range(len(graph.output))):
        listed = ", ".join(f"{i} ({y.name[:40]!r})" for i, y in enumerate(graph.output[:20]))
        raise InputError(f"It has {len(graph.output)} outputs: {listed}. Name each at most once in --outputs.")
    outputs = [graph.output[i] for i in positions]
    needed, nodes = {y.name for y in outputs}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(_names_read(node))
            nodes.append(node)
    del graph.node[:], graph.output[:]
    graph.node.extend(reversed(nodes))
    graph.output.extend(outputs)


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and all that its branches take from around them."""
    yield from filter(None, node.input)
    for branch in (attribute.g for attribute in node.attribute):
        yield from (y.name for y in branch.output)
        for inner in branch.node:
            yield from _names_read(inner)


@dataclass(frozen=True)
class Decision:
    """How a graph turns its scores into labels: by the largest along an `axis`, or else by a `threshold`."""

    axis: int | None = None
    threshold: float = 0.5

    def as_step(self, axes: str, channels: int) -> Step:
        """Return the step that does the same to scores with these axes."""
        if self.axis is None:
            mask = ToLabels(values=(0, 1), threshold=self.threshold)
            return mask if channels == 1 else Binarize(threshold=self.threshold)
        if channels == 1 or self.axis not in (axes.find("c"), axes.find("c") - len(axes)):
            raise InputError("It ends in an ArgMax that is not over several channels. Export it without that.")
        return ToLabels(values=tuple(range(channels)))


def take_decision(graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]) -> Decision | None:
    """If the graph's one output is labels, make it end in their scores instead, and return what was taken off.

    Patches must be blended, and mirror images averaged, before the labels are decided.
    """
    name, decision = graph.output[0].name, None
    for node in reversed(graph.node if len(graph.output) == 1 else ()):
        if name in node.output and node.input:
            name, decision = node.input[0], _decision(node, graph, constants)
            if node.op_type not in _KEEPING_LABELS:
                break
    if decision:
        graph.output[0].name = name
        keep_outputs(graph, [0])
    return decision


def _decision(node: onnx.NodeProto, graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]) -> Decision | None:
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "ArgMax" and not settings.get("select_last_index"):
        return Decision(axis=settings.get("axis", 0))
    if node.op_type == "Greater":
        makers = (each for each in graph.node if each.op_type == "Constant" and node.input[-1] in each.output)
        stored = (to_array(each.t) for maker in makers for each in maker.attribute if each.name == "value")
        if (limit := next(stored, constants.get(node.input[-1]))) is not None and limit.size == 1:
            return Decision(threshold=float(limit.item()))
    return None
