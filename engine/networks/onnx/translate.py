"""Following an ONNX graph node by node. Arithmetic on shapes and constants is done here; the rest becomes layers."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...errors import InputError
from .read_arithmetic import VOXELWISE
from .read_filters import FILTERS
from .read_shapes import SHAPING
from .trace import Call, Tensor, Trace, Value

MAX_NODES = 100_000
MAX_FOLDED = 50_000_000  # Values in all the constants that a file has us compute.
OPERATORS: dict[str, Callable[[Call], Any]] = FILTERS | VOXELWISE | SHAPING
ON_ANYTHING: dict[str, Callable[[Call], Any]] = {
    "Identity": lambda call: call.inputs[0],
    "Shape": lambda call: np.array(call.inputs[0].shape[call.get("start") : call.get("end")], np.int64),
    "Size": lambda call: np.array(prod(call.inputs[0].shape), np.int64),
    "CastLike": lambda call: _cast_like(*call.inputs),
}
ON_CONSTANTS = {
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Div", "Equal",
    "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg",
    "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "Reshape", "Round", "ScatterND", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip
_REMEDY = "docs/from-pytorch.md lists what znn supports: change the network to suit, and export it again."


class Translation:
    """`values` holds what each of the graph's names stands for, and `trace` the layers."""

    def __init__(self, constants: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]], opset: int) -> None:
        self.trace, self.opset, self.folded = Trace(), opset, 0
        self.values: dict[str, Value] = {**constants, **{name: self.trace.input(s) for name, s in shapes.items()}}

    def follow(self, graph: onnx.GraphProto) -> list[Value]:
        """Translate the nodes, and return the outputs."""
        _check_operators(graph)
        for node in graph.node:
            try:
                self.values.update(zip(node.output, self._results(node), strict=False))
            except InputError as error:
                raise InputError(f"{node.op_type} '{node.name or node.output[0]}': {error}") from error
            except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise InputError(f"{node.op_type} '{node.name}' is malformed ({error}). Export it again.") from error
        return [self._value(output.name) for output in graph.output]

    def _value(self, name: str) -> Value:
        if name not in self.values:
            raise InputError(f"the value '{name}' is missing, or is a second output (such as indices) that znn lacks.")
        return self.values[name]

    def _results(self, node: onnx.NodeProto) -> list[Value]:
        inputs = [self._value(name) if name else None for name in node.input]
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        call = Call(self.trace, inputs, attributes, len(node.output), self.opset)
        if node.op_type == "If":
            branch = call.get("then_branch" if call.array(0, "cond") else "else_branch")
            self.values.update(initializers(branch))
            return self.follow(branch)
        if node.op_type == "Constant" and "value" in attributes:
            return [numpy_helper.to_array(attributes["value"])]
        if node.op_type in ON_ANYTHING:
            return [ON_ANYTHING[node.op_type](call)]
        if node.op_type in ON_CONSTANTS and not any(isinstance(value, Tensor) for value in inputs):
            return self._fold(node, {name: value for name, value in zip(node.input, inputs, strict=True) if name})
        if node.op_type not in OPERATORS:
            raise InputError(f"this operator is supported on sizes and constants, but not on the image. {_REMEDY}")
        results = OPERATORS[node.op_type](call)
        if call.attributes:
            raise InputError(f"the attribute {', '.join(call.attributes)} is not supported. {_REMEDY}")
        return results if isinstance(results, list) else [results]

    def _fold(self, node: onnx.NodeProto, feeds: dict[str, Any]) -> list[Value]:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and plain networks never come here.

        self.folded += self._result_size(node, feeds)
        if self.folded > MAX_FOLDED:
            raise InputError(f"the constants computed in the graph are over the limit of {MAX_FOLDED:,} values.")
        inputs, outputs = (map(helper.make_empty_tensor_value_info, names) for names in (feeds, node.output))
        graph = helper.make_graph([node], "constant", list(inputs), list(outputs))
        return [np.asarray(result) for result in ReferenceEvaluator(graph, {"": self.opset}).run(None, feeds)]

    def _result_size(self, node: onnx.NodeProto, feeds: dict[str, Any]) -> int:
        if (given := sum(array.size for array in feeds.values())) > MAX_FOLDED:
            return given
        data = {name: numpy_helper.from_array(array) for name, array in feeds.items()}
        types = {name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for name, tensor in data.items()}
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            results = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(error) from error
        return sum(prod(dim.dim_value for dim in result.tensor_type.shape.dim) for result in results.values())


def initializers(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def _check_operators(graph: onnx.GraphProto) -> None:
    if len(graph.node) > MAX_NODES:
        raise InputError(f"It has {len(graph.node):,} nodes, and the limit is {MAX_NODES:,}.")
    used = {f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").removeprefix(".") for node in graph.node}
    if missing := used - {*OPERATORS, *ON_ANYTHING, *ON_CONSTANTS, "If"}:
        raise InputError(f"It has operators that znn lacks: {', '.join(sorted(missing))}. {_REMEDY}")


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, float):
        return float(str(np.float32(value)))  # 1e-05, as its author wrote it, and not 9.999999747e-06.
    return value.decode() if isinstance(value, bytes) else value


def _cast_like(value: Value, model: Value) -> Value:
    return (
        value if isinstance(value, Tensor) else value.astype(np.float32 if isinstance(model, Tensor) else model.dtype)
    )
