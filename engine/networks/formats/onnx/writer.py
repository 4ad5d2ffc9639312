"""Turning layers into ONNX nodes that hold no sizes, so that the file runs at any size that the network does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ....ops.pointwise import GELU_CUBIC, GELU_LINEAR
from ... import layers as L
from ...layers import base
from ...layers.span import Frame, Span
from .weights import blur_weight, foreign

OPSET = 17
_END = np.iinfo(np.int64).max
_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maxout": "Max"}
_FUNCTIONS = {
    "relu": "Relu",
    "leaky_relu": "LeakyRelu",
    "elu": "Elu",
    "sigmoid": "Sigmoid",
    "soft_sign": "Softsign",
    "softplus": "Softplus",
    "abs": "Abs",
    "erf": "Erf",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
}


@dataclass(frozen=True)
class Written:
    """A layer's value in the file."""

    name: str
    channels: int
    frame: Frame = (Span(), Span(), Span())


@dataclass
class GraphWriter:
    """Collects `nodes` and `constants`. With `dimensions` 2, z is left out of every tensor and setting."""

    arrays: Mapping[str, np.ndarray]
    dimensions: int = 3
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    serial: count = field(default_factory=count)
    prefix: str = ""  # Of the arrays' names, within a recurrent step.
    label: str = ""  # The layer being written.

    def write(self, layers: Sequence[L.Layer], inputs: Mapping[str, Written]) -> dict[str, Written]:
        def visit(layer: L.Layer, *xs: Written) -> Written:
            self.label = self.prefix + layer.name
            width, frame = layer.width(*(x.channels for x in xs)), layer.frame(*(x.frame for x in xs))
            return Written(self._layer(layer, xs), width, frame)

        return base.walk(layers, inputs, visit)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node. Inputs that are not names become constants."""
        name = self._name(kind)
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _name(self, kind: str) -> str:
        return f"{self.label}/{kind}_{next(self.serial)}"

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, self._name("value")))
        return self.constants[-1].name

    def _space(self, values: Sequence[Any]) -> list[Any]:
        return list(values[-self.dimensions :])

    def _flat(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:2], *self._space(array.shape))

    def _array(self, key: str) -> np.ndarray:
        return self._flat(self.arrays[f"{self.label}.{key}"])

    def _vectors(self, *keys: str) -> list[np.ndarray]:
        return [self._array(key).ravel() for key in keys]

    def _pads(self, padding: base.Padding) -> list[int]:
        return [pair[side] for side in (0, 1) for pair in self._space(padding)]

    def _layer(self, layer: L.Layer, xs: Sequence[Written]) -> str:
        x = xs[0].name if xs else ""
        match layer:
            case L.Conv() | L.ConvTranspose():
                return self._filter(layer, x)
            case L.MaxPool() | L.AveragePool():
                return self._pool(layer, x)
            case L.BlurPool():
                weight = self._flat(blur_weight(layer, xs[0].channels))
                padded = self._pad(x, L.same_padding(layer.size), "reflect")
                return self.op("Conv", padded, weight, group=len(weight), strides=self._space(layer.stride))
            case L.Activation():
                return self._activation(x, layer.function, *layer.arguments)
            case L.PRelu():
                return self.op("PRelu", x, self._array("slope")[0])
            case L.Dropout():
                return x
            case L.BatchNorm():
                arrays = self._vectors("scale", "shift", "mean", "variance")
                return self.op("BatchNormalization", x, *arrays, epsilon=layer.eps, momentum=1.0 - layer.momentum)
            case L.GroupNorm():
                grouped, ones = self.op("Reshape", x, [0, layer.groups, -1]), np.ones(layer.groups)
                y = self.op("InstanceNormalization", grouped, ones, 0 * ones, epsilon=float(layer.eps))
                y = self.op("Mul", self.op("Reshape", y, self.op("Shape", x)), self._array("scale"))
                return self.op("Add", y, self._array("shift"))
            case L.InstanceNorm():
                return self.op("InstanceNormalization", x, *self._vectors("scale", "shift"), epsilon=float(layer.eps))
            case L.LayerNorm():
                return self._layer_norm(layer, x)
            case L.LocalResponseNorm():
                size = 2 * layer.depth + 1
                settings = {"alpha": float(layer.alpha * size), "beta": float(layer.beta), "bias": float(layer.bias)}
                y = self.op("LRN", self.op("Reshape", x, [0, 0, -1, 1]), size=size, **settings)  # Runtimes want 4 axes.
                return self.op("Reshape", y, self.op("Shape", x))
            case L.Add() | L.Subtract() | L.Multiply() | L.Divide() | L.Maxout():
                return reduce(lambda a, b: self.op(_ARITHMETIC[layer.type], a, b), (x.name for x in xs))
            case L.Constant():
                return self._constant(self._array("value"))
            case L.Bias():
                return self.op("Add", x, self._array("bias"))
            case L.Sum():
                return self._sum(layer, x)
            case L.Concat():
                return self._concat(xs)
            case L.Slice():
                return self.op("Slice", x, [layer.start], [layer.stop], [1])
            case L.Crop():
                starts, after = zip(*self._space(layer.cuts(*(x.frame for x in xs))), strict=True)
                return self.op("Slice", x, starts, [-n or _END for n in after], range(2, 2 + self.dimensions))
            case L.Pad():
                return self._pad(x, layer.padding, layer.mode)
            case L.Resize():
                return self._resize(layer, xs)
            case L.Unstack():
                return self._unstack(layer, xs[0])
            case L.Recurrence():
                return self._recurrence(layer, xs[0])
        raise L.LayerError(layer.name, f"a {layer.type} layer cannot be exported to ONNX.")

    def _filter(self, layer: L.Conv | L.ConvTranspose, x: str) -> str:
        weight = self._flat(foreign(layer, self.arrays[f"{self.label}.weight"]))
        bias = self._vectors("bias") if layer.bias else []
        sizes = {"kernel_shape": layer.size, "strides": layer.stride, "dilations": layer.dilation}
        if isinstance(layer, L.ConvTranspose):
            sizes["output_padding"] = layer.output_padding
        settings = {key: self._space(value) for key, value in sizes.items()}
        pads = self._pads(layer.padding)
        return self.op(type(layer).__name__, x, weight, *bias, group=layer.groups, pads=pads, **settings)

    def _pool(self, layer: L.MaxPool | L.AveragePool, x: str) -> str:
        window = {"kernel_shape": self._space(layer.size), "strides": self._space(layer.steps)}
        settings = window | {"pads": self._pads(layer.padding), "ceil_mode": int(layer.ceil)}
        if isinstance(layer, L.MaxPool):
            return self.op("MaxPool", x, dilations=self._space(layer.dilation), **settings)
        return self.op("AveragePool", x, count_include_pad=int(layer.count_padding), **settings)

    def _pad(self, x: str, padding: base.Padding, mode: str) -> str:
        pads = np.pad(np.reshape(self._pads(padding), (2, -1)), ((0, 0), (2, 0))).ravel()
        return self.op("Pad", x, pads, mode="constant" if mode == "zeros" else mode)

    def _layer_norm(self, layer: L.LayerNorm, x: str) -> str:
        """Write a layer norm with the channels moved last, which is where ONNX normalises."""
        order = [0, *range(2, 2 + self.dimensions), 1]
        last, arrays = self.op("Transpose", x, perm=order), self._vectors("scale", "shift")
        y = self.op("LayerNormalization", last, *arrays, epsilon=float(layer.eps))
        return self.op("Transpose", y, perm=np.argsort(order).tolist())

    def _gelu(self, x: str, exact: bool) -> str:
        """Write GELU in its parts, as its own operator needs opset 20."""
        if exact:
            curve = self.op("Erf", self.op("Div", x, 2**0.5))
        else:
            cubic = self.op("Add", x, self._linear(self.op("Pow", x, 3.0), GELU_CUBIC))
            curve = self.op("Tanh", self._linear(cubic, GELU_LINEAR))
        return self._linear(self.op("Mul", x, self._linear(curve, 1, 1)), 0.5)

    def _linear(self, x: str, a: float, b: float = 0) -> str:
        x = x if a == 1 else self.op("Mul", x, float(a))
        return x if b == 0 else self.op("Add", x, float(b))

    def _activation(self, x: str, function: str, *args: float) -> str:
        if function == "linear":
            return self._linear(x, *args)
        if function == "tanh":
            return self._linear(self.op("Tanh", self._linear(x, args[1])), args[0])
        if function in ("gelu", "gelu_tanh"):
            return self._gelu(x, function == "gelu")
        if function in ("clip", "power"):
            return self.op("Clip" if function == "clip" else "Pow", x, *map(float, args))
        if function == "softmax":
            return self.op("Softmax", x, axis=1)
        return self.op(_FUNCTIONS[function], x, **({"alpha": float(args[0])} if args else {}))

    def _sum(self, layer: L.Sum, x: str) -> str:
        axes = [axis for axis, letter in enumerate(["n", "c", *self._space("zyx")]) if letter in layer.axes]
        if isinstance(layer, L.L2Norm):
            return self.op("ReduceL2", x, axes=axes) if axes else self.op("Abs", x)
        if not axes:
            return x
        return self.op("ReduceMean", x, axes=axes) if isinstance(layer, L.Mean) else self.op("ReduceSum", x, axes)

    def _expand(self, x: str, shape: str, axes: str) -> str:
        """Broadcast `x` to `shape` along some axes only."""
        chosen = np.array([letter in axes for letter in ["n", "c", *self._space("zyx")]])
        return self.op("Expand", x, self.op("Add", self.op("Mul", shape, chosen), ~chosen))

    def _concat(self, xs: Sequence[Written]) -> str:
        names = [x.name for x in xs]
        if not all(all(x.frame) for x in xs):
            shape = self.op("Max", *(self.op("Shape", name) for name in names))
            names = [x.name if all(x.frame) else self._expand(x.name, shape, "nzyx") for x in xs]
        return self.op("Concat", *names, axis=1)

    def _resize(self, layer: L.Resize, xs: Sequence[Written]) -> str:
        x, ratios = xs[0].name, [1, 1, *self._space(layer.ratios)]
        if not layer.factor:
            parts = self.op("Shape", x, end=2), self.op("Shape", xs[1].name, start=2)
            target: list[Any] = ["", self.op("Concat", *parts, axis=0)]
        elif all(ratio.denominator == 1 for ratio in ratios):
            target = [np.array(ratios, float)]
        else:  # As a scale, a fraction would be rounded, and the size could fall a voxel short.
            longer = self.op("Mul", self.op("Shape", x), [ratio.numerator for ratio in ratios])
            target = ["", self.op("Div", longer, [ratio.denominator for ratio in ratios])]
        settings = {"coordinate_transformation_mode": layer.coordinates, "nearest_mode": layer.rounding}
        return self.op("Resize", x, "", *target, mode=layer.mode, **settings)

    def _unstack(self, layer: L.Unstack, x: Written) -> str:
        """Write an unstack as a transposed convolution, because ONNX's DepthToSpace is 2D only."""
        channels, factor = x.channels // prod(layer.factor), self._space(layer.factor)
        identity = np.eye(x.channels, dtype=np.float32)
        if isinstance(layer, L.PixelShuffle):
            places = identity.reshape(x.channels, channels, *factor)
        else:
            places = np.moveaxis(identity.reshape(x.channels, *factor, channels), -1, 1)
        return self.op("ConvTranspose", x.name, places, kernel_shape=factor, strides=factor)

    def _recurrence(self, layer: L.Recurrence, x: Written) -> str:
        layers, output, following = layer.cell()
        start = self._expand(self._constant(self._array("start")), self.op("Shape", x.name), "nyx")
        state, section, last, outputs = map(self._name, ("state", "section", "last", "Scan"))
        step = replace(self, nodes=[], prefix=f"{self.label}.")
        given = Written(step.op("Unsqueeze", section, [2]), x.channels)
        made = step.write(layers, {"input": given, "state": Written(state, layer.channels)})
        ends = step.op("Identity", made[following].name), step.op("Squeeze", made[output].name, [2])
        typed = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in (state, section, *ends)]
        body = helper.make_graph(step.nodes, self.label, typed[:2], typed[2:])
        along_z: dict[str, Any] = {"num_scan_inputs": 1, "scan_input_axes": [2], "scan_output_axes": [2]}
        self.nodes.append(helper.make_node("Scan", [start, x.name], [last, outputs], outputs, body=body, **along_z))
        return outputs
