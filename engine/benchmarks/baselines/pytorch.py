"""A network in PyTorch's own functions, as its users would write it. Only the timing process imports this."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...networks import layers as L
from ...networks.formats.onnx.weights import blur_weight, foreign
from ...networks.layers.base import Padding
from ...networks.layers.convolution import Filter
from ...networks.layers.normalisation import Norm
from ...networks.network import Network

_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "maxout": torch.maximum,
}


class Module:
    """With `dimensions` 2, z is left out of every tensor and setting."""

    def __init__(
        self, network: Network, dimensions: int, training: bool, prepared: Callable[[np.ndarray], Tensor]
    ) -> None:
        self.network, self.dimensions, self.training = network, dimensions, training
        arrays = {name: array.ravel() for name, array in network.arrays.items()}
        steps = {f"{name}.": network.layer(name).cell()[0] for name in network.recurrent}
        for prefix, layers in (steps | {"": network.layers}).items():
            for layer in layers:
                if isinstance(layer, Filter):
                    weight = foreign(layer, network.arrays[name := f"{prefix}{layer.name}.weight"])
                    arrays[name] = weight.reshape(*weight.shape[:2], *self._space(layer.size))
        self.arrays = {name: prepared(array) for name, array in arrays.items()}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return _join(self._run(self.network.layers, inputs, self.network.outputs))

    def _run(
        self, layers: Sequence[L.Layer], inputs: Mapping[str, Tensor], outputs: Sequence[str], prefix: str = ""
    ) -> list[Tensor]:
        """Each tensor is freed after its last use, and a ReLU overwrites its input where that is safe."""
        values = dict(inputs)
        readers = Counter([*outputs, *(name for layer in layers for name in layer.inputs)])
        spare = {
            layer.name for layer in layers if isinstance(layer, Filter | Norm | L.Add) and readers[layer.name] == 1
        }
        for layer in layers:
            in_place = spare.issuperset(layer.inputs)
            values[layer.name] = self._layer(layer, prefix + layer.name, [values[x] for x in layer.inputs], in_place)
            for name in layer.inputs:
                readers[name] -= 1
                if not readers[name]:
                    del values[name]
        return [values[name] for name in outputs]

    def _space(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values[-self.dimensions :])

    def _channels(self, name: str) -> Tensor:
        return self.arrays[name].reshape(1, -1, *[1] * self.dimensions)

    def _pad(self, x: Tensor, padding: Padding, sign: int = 1, **settings: Any) -> Tensor:
        return F.pad(x, [sign * n for pair in self._space(padding)[::-1] for n in pair], **settings)

    def _layer(self, layer: L.Layer, name: str, xs: list[Tensor], in_place: bool) -> Tensor:
        match layer:
            case L.Conv() | L.ConvTranspose():
                return self._filter(layer, name, xs[0])
            case L.MaxPool() | L.AveragePool():
                return self._pool(layer, xs[0])
            case L.BlurPool():
                return self._blur(layer, xs[0])
            case L.Activation():
                return _activation(xs[0], layer.function, in_place, *layer.arguments)
            case L.PRelu():
                return F.prelu(xs[0], self.arrays[f"{name}.slope"])
            case L.Dropout():
                return F.dropout(xs[0], 1 - layer.keep, self.training)
            case Norm():
                return self._norm(layer, name, xs[0])
            case L.LocalResponseNorm():
                size = 2 * layer.depth + 1
                return F.local_response_norm(xs[0], size, layer.alpha * size, layer.beta, layer.bias)
            case L.Add() | L.Subtract() | L.Multiply() | L.Divide() | L.Maxout():
                return reduce(_ARITHMETIC[layer.type], xs)
            case L.Constant():
                return self._channels(f"{name}.value")
            case L.Bias():
                return xs[0] + self._channels(f"{name}.bias")
            case L.Sum():
                axes = [axis for axis, letter in enumerate(["n", "c", *self._space("zyx")]) if letter in layer.axes]
                if isinstance(layer, L.L2Norm):
                    return torch.linalg.vector_norm(xs[0], 2, axes, keepdim=True) if axes else xs[0].abs()
                return getattr(torch, layer.type)(xs[0], axes, keepdim=True) if axes else xs[0]
            case L.Concat():
                return _join(xs)
            case L.Slice():
                return xs[0][:, layer.start : layer.stop]
            case L.Crop():
                sides = zip(xs[0].shape[2:], xs[-1].shape[2:], self._space(layer.margins), strict=True)
                kept = [slice((n - m) // 2 + a, (n - m) // 2 + m - b) for n, m, (a, b) in sides]
                return xs[0][(slice(None), slice(None), *kept)]
            case L.Pad():
                mode = {"zeros": "constant", "edge": "replicate"}.get(layer.mode, layer.mode)
                return self._pad(xs[0], layer.padding, mode=mode)
            case L.Resize():
                return self._resize(layer, xs)
            case L.Unstack():
                return _unstack(xs[0], self._space(layer.factor), isinstance(layer, L.PixelShuffle))
            case L.Recurrence():
                return self._recurrence(layer, name, xs[0])
        raise NotImplementedError(f"a {layer.type} layer has no counterpart in PyTorch")

    def _even(self, padding: Padding) -> tuple[int, ...] | None:
        """PyTorch's layers pad both sides alike, or not at all."""
        before, after = zip(*self._space(padding), strict=True)
        return before if before == after else None

    def _filter(self, layer: L.Conv | L.ConvTranspose, name: str, x: Tensor) -> Tensor:
        even = self._even(layer.padding)
        function = getattr(F, f"{layer.type}{self.dimensions}d")
        arguments = self.arrays[f"{name}.weight"], self.arrays.get(f"{name}.bias"), self._space(layer.stride), even or 0
        settings = {"dilation": self._space(layer.dilation), "groups": layer.groups}
        if isinstance(layer, L.Conv):
            return function(x if even else self._pad(x, layer.padding), *arguments, **settings)
        y = function(x, *arguments, output_padding=self._space(layer.output_padding), **settings)
        return y if even else self._pad(y, layer.padding, -1)

    def _pool(self, layer: L.MaxPool | L.AveragePool, x: Tensor) -> Tensor:
        even, maximum = self._even(layer.padding), isinstance(layer, L.MaxPool)
        if not even or any(2 * n > k for n, k in zip(even, self._space(layer.size), strict=True)):
            x, even = self._pad(x, layer.padding, value=-torch.inf if maximum else 0), None
        window = x, self._space(layer.size), self._space(layer.steps), even or 0
        if isinstance(layer, L.MaxPool):
            return getattr(F, f"max_pool{self.dimensions}d")(*window, self._space(layer.dilation), layer.ceil)
        return getattr(F, f"avg_pool{self.dimensions}d")(*window, layer.ceil, layer.count_padding)

    def _blur(self, layer: L.BlurPool, x: Tensor) -> Tensor:
        weight = x.new_tensor(blur_weight(layer, x.shape[1])).reshape(-1, 1, *self._space(layer.size))
        padded = self._pad(x, L.same_padding(layer.size), mode="reflect")
        return getattr(F, f"conv{self.dimensions}d")(padded, weight, None, self._space(layer.stride), 0, 1, len(weight))

    def _norm(self, layer: Norm, name: str, x: Tensor) -> Tensor:
        scale, shift = self.arrays[f"{name}.scale"], self.arrays[f"{name}.shift"]
        if isinstance(layer, L.BatchNorm):
            mean, variance = self.arrays[f"{name}.mean"], self.arrays[f"{name}.variance"]
            return F.batch_norm(x, mean, variance, scale, shift, self.training, layer.momentum, layer.eps)
        if isinstance(layer, L.LayerNorm):
            return F.layer_norm(x.movedim(1, -1), scale.shape, scale, shift, layer.eps).movedim(-1, 1)
        if isinstance(layer, L.GroupNorm):
            return F.group_norm(x, layer.groups, scale, shift, layer.eps)
        return F.instance_norm(x, weight=scale, bias=shift, eps=layer.eps)

    def _resize(self, layer: L.Resize, xs: list[Tensor]) -> Tensor:
        """PyTorch lacks some of ONNX's ways to round, but they all cost the same."""
        size = list(xs[-1].shape[2:])
        if layer.factor:
            size = [int(n * ratio) for n, ratio in zip(size, self._space(layer.ratios), strict=True)]
        if layer.mode == "nearest":
            return F.interpolate(xs[0], size)
        mode = "bilinear" if self.dimensions == 2 else "trilinear"
        return F.interpolate(xs[0], size, mode=mode, align_corners=layer.coordinates == "align_corners")

    def _recurrence(self, layer: L.Recurrence, name: str, x: Tensor) -> Tensor:
        layers, *ends = layer.cell()
        state, outputs = self._channels(f"{name}.start").expand(len(x), -1, 1, *x.shape[3:]), []
        for section in x.split(1, 2):
            output, state = self._run(layers, {"input": section, "state": state}, ends, f"{name}.")
            outputs.append(output)
        return torch.cat(outputs, 2)


def _join(xs: Sequence[Tensor]) -> Tensor:
    batch, _, *space = map(max, zip(*(x.shape for x in xs), strict=True))
    return xs[0] if len(xs) == 1 else torch.cat([x.expand(batch, -1, *space) for x in xs], 1)


def _linear(x: Tensor, a: float, b: float = 0) -> Tensor:
    return x if (a, b) == (1, 0) else a * x + b


def _activation(x: Tensor, function: str, in_place: bool, *args: float) -> Tensor:
    match function:
        case "linear":
            return _linear(x, *args)
        case "tanh":
            return _linear(_linear(x, args[1]).tanh(), args[0])
        case "clip":
            return x.clamp(*args)
        case "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        case "power":
            return x.pow(*args)
        case "abs" | "erf" | "sqrt" | "exp" | "log":
            return getattr(x, function)()
        case "softmax":
            return x.softmax(1)
        case "relu" | "leaky_relu" | "elu":
            return getattr(F, function)(x, *args, inplace=in_place)
    return getattr(F, function.replace("_", ""))(x)


def _unstack(x: Tensor, factor: Sequence[int], channel_slowest: bool) -> Tensor:
    count, space = len(factor), x.shape[2:]
    split = x.unflatten(1, (-1, *factor)) if channel_slowest else x.unflatten(1, (*factor, -1)).movedim(count + 1, 1)
    blocks = split.permute(0, 1, *(axis for i in range(count) for axis in (count + 2 + i, 2 + i)))
    return blocks.reshape(*blocks.shape[:2], *(n * f for n, f in zip(space, factor, strict=True)))
