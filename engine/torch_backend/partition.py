"""Cutting PyTorch's graph, at one input size, into segments that znn runs and the operations between them.

A segment is a run of supported operations that holds a convolution. It changes no tensor but those that it makes, and
it returns only tensors with memory of their own. PyTorch takes any views of those again, so that two tensors share
memory exactly when they would without znn.
"""

import operator
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

from ..errors import InputError
from ..networks.formats.onnx.trace import lift
from ..ops import Node
from .arguments import Argument, TorchInput
from .filters import CONVOLUTIONS
from .rules import rule_for
from .segment import Segment, SegmentOutput
from .sizes import Sizes, Unsupported, example

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def name_of(node: fx.Node) -> str:
    """Return the name of a node's function or method."""
    return getattr(node.target, "__name__", str(node.target))


def is_weight(node: fx.Node) -> bool:
    """Tell whether an input of the graph is a module's parameter or buffer."""
    return "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())


def _results(node: fx.Node) -> list[Any]:
    """Return the example of each of a node's results."""
    value = example(node)
    return list(value) if isinstance(value, tuple | list) else [value]


def _aliased(node: fx.Node) -> fx.Node | None:
    """Return the input whose memory a node's result shares, as a view or as the very same tensor."""

    def storages(each: fx.Node) -> list[int]:
        return [id(x.untyped_storage()) for x in _results(each) if type(x) is FakeTensor and x.layout == torch.strided]

    return next((x for x in node.all_input_nodes if set(storages(x)) & set(storages(node))), None)


class Partition:
    """The graph with a call in place of each segment, as `module`. That takes a `ModelCache` and the graph's inputs.

    An operation whose result needs a gradient stays with PyTorch, unless `without_gradients`.
    """

    def __init__(self, traced: fx.GraphModule, sizes: Sizes, without_gradients: bool = False) -> None:
        self.segments: list[Segment] = []
        self.leaves_convolutions = False
        self.is_whole = True  # Whether PyTorch does no more than take views.
        self._convolutions = 0  # The number that znn runs.
        self._left = defaultdict[str, Counter[str]](Counter)  # The operations left to PyTorch, by reason and name.
        self._sizes, self._without_gradients = sizes, without_gradients
        self._graph, self._attributes = fx.Graph(), dict[str, Any]()
        self._cache = self._graph.placeholder("znn_cache")
        self._copies: dict[fx.Node, Any] = {}  # What stands for each node in the new graph.
        self._numbers: dict[fx.Node, Any] = {}
        self._weights: set[fx.Node] = set()  # The nodes that depend on parameters and buffers alone.
        self._open: dict[fx.Node, fx.Node] = {}  # The open segment's nodes, each with the first that names its tensor.
        self._made: dict[fx.Node, Any] = {}  # The present value of each of those tensors, as znn's nodes.
        self._views: dict[fx.Node, fx.Node] = {}  # Those that are views, each with the tensor that it was taken of.
        for node in traced.graph.nodes:
            with suppress(Unsupported):
                self._numbers[node] = sizes.of(example(node))
        for node in traced.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                self._attributes[str(node.target)] = operator.attrgetter(str(node.target))(traced)
            self._visit(node)
        self.module = fx.GraphModule(self._attributes, self._graph)
        total = sum(node.target in CONVOLUTIONS for node in traced.graph.nodes)
        self.summary = f"znn runs {self._convolutions} of {total} convolutions." + "".join(
            f"\n  PyTorch runs {', '.join(f'{count} {name}' for name, count in names.items())}: {reason}."
            for reason, names in self._left.items()
        )

    def _visit(self, node: fx.Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self._weights.update([node] if is_weight(node) or node.op == "get_attr" else [])
            self._copy(node)
        elif node.op == "output":
            self._close()
            self._copy(node)
        elif node not in self._numbers and not self._run_early(node):
            try:
                self._add(node)
            except (Unsupported, InputError) as reason:
                self._close()
                self._leave(node, str(reason).rstrip("."))

    def _copy(self, node: fx.Node) -> None:
        self._copies[node] = self._graph.node_copy(node, lambda x: self._numbers.get(x, self._copies.get(x)))
        self._copies[node].meta, self._copies[node].type = {}, None

    def _leave(self, node: fx.Node, reason: str) -> None:
        self._left[reason][name_of(node)] += 1
        self.leaves_convolutions |= node.target in CONVOLUTIONS
        self.is_whole = False
        self._copy(node)

    def _run_early(self, node: fx.Node) -> bool:
        """Let PyTorch take a view, or work on weights alone, ahead of the open segment. Tell whether it does."""
        tensors = [x for x in node.all_input_nodes if x not in self._numbers]
        changes_nothing = all(y is not None and y is not example(x) for y in _results(node) for x in tensors)
        on_weights, is_view = bool(tensors) and self._weights.issuperset(tensors), _aliased(node) is not None
        if not (changes_nothing and (on_weights or is_view) and self._open.keys().isdisjoint(tensors)):
            return False
        if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):  # It may do anything.
            return False
        self._weights.update([node] if on_weights else [])
        self.is_whole &= is_view
        self._copy(node)
        return True

    def _add(self, node: fx.Node) -> None:
        """Make a node part of the open segment, or raise `Unsupported`."""
        rule, results = rule_for(node), _results(node)
        self._check_types(results, [example(x) for x in node.all_input_nodes if x not in self._numbers])
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._argument)
        kwargs = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        try:
            value = rule(*args, **kwargs)
        except TypeError as error:  # A keyword that the rule lacks, or a tensor where it takes a number.
            raise Unsupported("not all of its arguments are supported") from error
        is_input = isinstance(value, Argument)
        shared = value.source if is_input else _aliased(node)
        if shared is not None and shared not in self._open:
            if not (is_input or isinstance(value.op, TorchInput)) or self._open.keys() & node.all_input_nodes:
                raise Unsupported("it works in place on a tensor of PyTorch's")
            return self._copy(node)  # It does nothing, like a cast to the type that the tensor has.
        made = [value.node] if is_input else value if isinstance(value, tuple) else [value]
        shapes = [self._sizes.of(result.shape) for result in results]
        if [x.shape for x in made] != [lift(shape) if 2 <= len(shape) <= 5 else None for shape in shapes]:
            raise Unsupported("it moves values between the batch, the channels and space")
        if shared is None:
            self._open[node], self._made[node] = node, value
        elif not is_input and example(node) is not example(shared):
            self._open[node], self._made[node], self._views[node] = node, value, self._open[shared]
        else:
            self._update(self._open[shared], made[0])
            self._open[node] = self._open[shared]

    def _update(self, tensor: fx.Node, value: Node) -> None:
        """Give a tensor of the open segment a new value, as an operation in place does."""
        if value is not self._made[tensor] and (tensor in self._views or tensor in self._views.values()):
            raise Unsupported("it works in place on memory that two tensors share")
        self._made[tensor] = value

    def _check_types(self, results: list[Any], inputs: list[Any]) -> None:
        tensors = [*results, *(x for x in inputs if not isinstance(x, tuple))]
        if not all(isinstance(x, FakeTensor) and x.is_cpu and x.layout == torch.strided for x in tensors):
            raise Unsupported("only plain tensors on the CPU are supported")
        if (dtypes := {x.dtype for x in tensors}) not in ({torch.float32}, {torch.float64}):
            raise Unsupported(f"it has tensors of {' and '.join(sorted(map(str, dtypes)))}")
        if any(x.requires_grad for x in results) and not self._without_gradients:
            raise Unsupported("it needs gradients; to predict, call the module under torch.no_grad()")
        if self._open and example(next(iter(self._open))).dtype not in dtypes:
            self._close()

    def _argument(self, node: fx.Node) -> Any:
        if node in self._numbers:
            return self._numbers[node]
        made = self._made[self._open[node]] if node in self._open else None
        if isinstance(made, tuple):
            return made
        if not isinstance(example(node), torch.Tensor):
            raise Unsupported("it takes part of another operation's result")
        return Argument(node, tuple(self._sizes.of(example(node).shape)), made)

    def _close(self) -> None:
        """End the open segment. Without a convolution, it would not repay the change to znn's layout and back."""
        if convolutions := sum(node.target in CONVOLUTIONS for node in self._open):
            self._convolutions += convolutions
            self._call_segment()
        else:
            for node in self._open:
                self._leave(node, "no convolution is next to it")
        self._open, self._made, self._views = {}, {}, {}

    def _call_segment(self) -> None:
        needed = set()
        for node, tensor in reversed(self._open.items()):
            if node in needed or any(x not in self._open and x not in self._numbers for x in node.users):
                needed |= {node, tensor, *(node.all_input_nodes if node in self._views else ())}
        returned = [node for node in self._made if node in needed and node not in self._views]
        if not returned:
            return
        outputs = [SegmentOutput(self._made[node], *self._layout(example(node))) for node in returned]
        name = f"znn_segment_{len(self.segments)}"
        segment = self._attributes[name] = Segment(name, outputs, example(returned[0]).dtype, self._weights)
        self.segments.append(segment)
        call = self._graph.call_module(name, (self._cache, *(self._copies[x] for x in segment.sources)))
        self._copies |= {x: self._graph.call_function(operator.getitem, (call, i)) for i, x in enumerate(returned)}
        for node, tensor in self._open.items():
            if node in needed and node in self._views:
                self._copy(node)
            elif node in needed:
                self._copies[node] = self._copies[tensor]

    def _layout(self, tensor: torch.Tensor) -> tuple[torch.Size, list[int]]:
        return self._sizes.of(tensor.shape), [self._sizes.of(stride) for stride in tensor.stride()]
