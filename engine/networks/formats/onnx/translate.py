"""Following an ONNX graph node by node, into its branches and functions. What touches the image becomes layers."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ....errors import InputError
from .folding import ON_CONSTANTS, fold, initializers, to_array
from .read_arithmetic import VOXELWISE, is_float
from .read_filters import FILTERS
from .read_shapes import SHAPING
from .read_views import VIEWING
from .trace import Call, Tensor, Trace, Value

MAX_NODES = 100_000  # A function's nodes count at each call.
MAX_NESTING = 32
_FOLD_NODES = 10  # What a step of arithmetic on constants counts for in a function, since it is slow.
OPERATORS: dict[str, Callable[[Call], Any]] = FILTERS | VOXELWISE | SHAPING | VIEWING
ON_ANYTHING: dict[str, Callable[[Call], Any]] = {
    "Identity": lambda call: call.inputs[0],
    "Shape": lambda call: np.array(call.inputs[0].shape[call.get("start") : call.get("end")], np.int64),
    "Size": lambda call: np.array(prod(call.inputs[0].shape), np.int64),
}
_SUPPORTED = {*OPERATORS, *ON_ANYTHING, *ON_CONSTANTS, "If"}
_REMEDY = "docs/onnx.md lists what znn supports: change the network to suit, and export it again."
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class _NodeError(InputError):
    """A fault that already names its node."""


@dataclass(frozen=True)
class _Scope:
    """What the names stand for in the main graph, or in one call of a function."""

    values: MutableMapping[str, Any]
    opset: int
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # Those of the call.
    depth: int = 0

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise InputError(f"the value '{name}' is missing, or is a second output (such as indices) that znn lacks.")
        return self.values[name]


class Translation:
    """One pass through a file, `given` each input's n,c,z,y,x shape and its axes. `trace` collects the layers."""

    def __init__(
        self, file: onnx.ModelProto, constants: dict[str, np.ndarray], given: dict[str, tuple[tuple[int, ...], str]]
    ) -> None:
        self.trace, self.file, self.visited = Trace(), file, 0
        self.functions = {(each.domain, each.name, each.overload): each for each in file.functions}
        inputs = {name: self.trace.input(shape, axes) for name, (shape, axes) in given.items()}
        self.scope = _Scope(constants | inputs, opset_of(file))
        declared = (x for x in file.graph.input if x.name in inputs)
        self.integers = [inputs[x.name] for x in declared if not is_float(x.type.tensor_type.elem_type)]

    def outputs(self) -> list[Value]:
        """Translate the graph, and return its outputs."""
        graph = self.file.graph
        return self._settled(self._follow(graph.node, [output.name for output in graph.output], self.scope))

    def _settled(self, values: Sequence[Any]) -> list[Any]:
        return [self.trace.settled(x) if isinstance(x, Tensor) else x for x in values]

    def _follow(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: _Scope) -> list[Value]:
        self._check(nodes, scope.depth)
        for node in nodes:
            try:
                scope.values.update(zip(node.output, self._results(self._bound(node, scope), scope), strict=False))
            except _NodeError:
                raise
            except InputError as error:
                raise _NodeError(f"{_label(node)}: {error}") from error
            except _MALFORMED as error:
                raise _NodeError(f"{_label(node)} is malformed ({error}). Export it again.") from error
        return [scope.value(name) for name in outputs]

    def _check(self, nodes: Sequence[onnx.NodeProto], depth: int) -> None:
        self.visited += len(nodes)
        if self.visited > MAX_NODES:
            raise InputError(f"It is over the limit of {MAX_NODES:,} nodes.")
        if depth > MAX_NESTING:
            raise InputError(f"Its functions and branches nest over {MAX_NESTING} deep, or a function calls itself.")
        plain = (node for node in nodes if (node.domain, node.op_type, node.overload) not in self.functions)
        used = {f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").removeprefix(".") for node in plain}
        if missing := used - _SUPPORTED:
            raise InputError(f"It has operators that znn lacks: {', '.join(sorted(missing))}. {_REMEDY}")

    def _bound(self, node: onnx.NodeProto, scope: _Scope) -> onnx.NodeProto:
        """Return a function's node, with the call's attributes in place of its references to them."""
        if not scope.depth or not (node.attribute or node.op_type in ON_CONSTANTS):  # Folding edits its node.
            return node
        bound = helper.make_node(node.op_type, node.input, node.output, node.name, None, node.domain, node.overload)
        for attribute in node.attribute:
            if given := scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                bound.attribute.add().CopyFrom(given)
                bound.attribute[-1].name = attribute.name
        self.trace.count_computed(bound.ByteSize())  # Else each call could copy a large attribute for free.
        return bound

    def _results(self, node: onnx.NodeProto, scope: _Scope) -> Sequence[Value]:
        inputs = [scope.value(name) if name else None for name in node.input]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            self.trace.count_computed(function.ByteSize())
            values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
            given = {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)}
            inner = _Scope(values, opset_of(function) or scope.opset, given, scope.depth + 1)
            return self._follow(function.node, function.output, inner)
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        call = Call(self.trace, inputs, attributes, len(node.output), scope.opset)
        if node.op_type == "If":
            branch = call.get("then_branch" if call.array(0, "cond") else "else_branch")
            scope.values.update(initializers(branch))
            return self._follow(branch.node, [y.name for y in branch.output], replace(scope, depth=scope.depth + 1))
        if node.op_type == "Constant" and "value" in attributes:
            return [to_array(attributes["value"])]
        if node.op_type in ON_ANYTHING:
            return [ON_ANYTHING[node.op_type](call)]
        self.trace.count_read(value for value in inputs if isinstance(value, np.ndarray))
        if node.op_type in ON_CONSTANTS and not any(isinstance(value, Tensor) for value in inputs):
            feeds: dict[str, Any] = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
            node.input[:] = [name if name in feeds else "" for name in node.input]
            self.visited += _FOLD_NODES if scope.depth else 0
            return fold(node, feeds, scope.opset, self.trace)
        return self._layers(node.op_type, call)

    def _layers(self, operator: str, call: Call) -> list[Value]:
        if operator not in OPERATORS:
            raise InputError(f"this operator is supported on sizes and constants, but not on the image. {_REMEDY}")
        operands = call.inputs[1:] if operator in ("Cast", "CastLike") else call.inputs
        if any(value is integer for value in operands for integer in self.integers):
            raise InputError("it computes on an input of integers, which is not supported. Cast that to float first.")
        if operator not in VIEWING:
            call.inputs = self._settled(call.inputs)
        results = OPERATORS[operator](call)
        if call.attributes:
            raise InputError(f"the attribute {', '.join(call.attributes)} is not supported. {_REMEDY}")
        return results if isinstance(results, list) else [results]


def refuse_attention(graph: onnx.GraphProto, inputs: Iterable[str]) -> None:
    """Refuse a graph that multiplies the image by itself as matrices, before one of its reshapes is refused instead."""
    from_image = set(inputs)
    for node in graph.node:
        count = sum(name in from_image for name in node.input)
        if node.op_type.endswith("Attention") or (node.op_type in ("MatMul", "Einsum") and count > 1):
            raise InputError(
                f"It has attention, in {_label(node)}, as transformers do. znn runs only convolutional networks."
            )
        if count and node.op_type not in ("Shape", "Size"):
            from_image.update(filter(None, node.output))


def opset_of(owner: onnx.ModelProto | onnx.FunctionProto) -> int:
    """Return the version of the standard operators that a file or function uses, or 0 if it names none."""
    return max((entry.version for entry in owner.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} '{node.name or next(iter(node.output), '')}'"


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, float):
        return float(str(np.float32(value)))  # 1e-05, as its author wrote it, and not 9.999999747e-06.
    return value.decode() if isinstance(value, bytes) else value
