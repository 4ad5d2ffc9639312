"""A plain float64 twin of every layer, written from the manual. Arrays have the axes n,c,z,y,x."""

from fractions import Fraction
from functools import reduce
from math import ceil, floor

import numpy as np
import reference
from scipy.ndimage import correlate1d
from scipy.special import erf, expit, ndtr, softmax

FUNCTIONS = {
    "linear": lambda x, a=1, b=0: a * x + b,
    "relu": lambda x: x.clip(0),
    "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, slope * x),
    "elu": lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x.clip(max=0))),
    "tanh": lambda x, a=1, b=1: a * np.tanh(b * x),
    "sigmoid": expit,
    "soft_sign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "clip": lambda x, low=0, high=1: x.clip(low, high),
    "softmax": lambda x: softmax(x, 1),
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "abs": abs,
    "erf": erf,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "power": lambda x, exponent=2: x**exponent,
}
ARITHMETIC = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maxout": np.maximum,
}
HALF = Fraction(1, 2)


def _along(x, axis, rows):
    """Each row lists the (position, weight) pairs of one output."""
    return np.stack([sum(float(weight) * x.take(at, axis) for at, weight in row) for row in rows], axis)


def _filter(layer, x, w):
    if layer.type == "conv":
        blocks = [n for size, repeat in zip(layer.size, layer.repeat, strict=True) for n in (size // repeat, repeat)]
        w = w.reshape(*w.shape[:2], *blocks)
        w = np.broadcast_to(w.mean((3, 5, 7), keepdims=True), w.shape).reshape(*w.shape[:2], *layer.size)
        return reference.conv(x, w, layer.stride, layer.dilation, layer.padding)
    spans = (np.array(layer.size) - 1) * layer.dilation + 1
    shape = (np.array(x.shape[2:]) - 1) * layer.stride + spans + layer.output_padding
    y = np.zeros((len(x), w.shape[1], *shape))
    y = reference.conv_gradients(y, w.swapaxes(0, 1), x, layer.stride, layer.dilation)[0]
    return _crop(y, layer.padding)


def _crop(x, margins):
    return x[..., *(slice(before, n - after) for n, (before, after) in zip(x.shape[2:], margins, strict=True))]


def _pool(layer, x):
    for axis in range(3):
        n, size, stride = x.shape[2 + axis], layer.size[axis], (layer.stride or layer.size)[axis]
        (before, after), gap = layer.padding[axis], layer.dilation[axis] if layer.type == "max_pool" else 1
        count = (ceil if layer.ceil else floor)((n + before + after - (size - 1) * gap - 1) / stride) + 1
        starts = [i * stride - before for i in range(count)]
        if layer.ceil and starts[-1] >= n:
            starts.pop()
        windows = [[at for at in range(start, start + size * gap, gap) if at < n + after] for start in starts]
        parts = [x.take(np.array([at for at in window if 0 <= at < n], int), 2 + axis) for window in windows]
        if layer.type == "max_pool":
            x = np.stack([part.max(2 + axis, initial=-np.inf) for part in parts], 2 + axis)
        else:
            counts = map(len, windows) if layer.count_padding else (part.shape[2 + axis] for part in parts)
            x = np.stack([part.sum(2 + axis) / count for part, count in zip(parts, counts, strict=True)], 2 + axis)
    return x


def _resize(layer, x, goal=None):
    for axis in 2, 3, 4:
        n, rows = x.shape[axis], []
        m = floor(n * layer.factor[axis - 2] + 1e-9) if goal is None else goal.shape[axis]
        for i in range(m):
            at = {
                "asymmetric": Fraction(i * n, m),
                "half_pixel": (i + HALF) * n / m - HALF,
                "pytorch_half_pixel": (i + HALF) * n / m - HALF if m > 1 else 0,
                "align_corners": Fraction(i * (n - 1), max(m - 1, 1)),
            }[layer.coordinates]
            at = min(max(at, 0), n - 1)
            nearest = {
                "floor": floor(at),
                "ceil": ceil(at),
                "round_prefer_floor": ceil(at - HALF),
                "round_prefer_ceil": floor(at + HALF),
            }[layer.rounding]
            rows.append([(nearest, 1)] if layer.mode == "nearest" else [(floor(at), 1 - at % 1), (ceil(at), at % 1)])
        x = _along(x, axis, rows)
    return x


def _recur(layer, x, arrays):
    step, output, following = layer.cell()
    state, outputs = arrays["start"] + np.zeros((len(x), 1, 1, *x.shape[3:])), []
    for z in range(x.shape[2]):
        made = _values(step, {"input": x[:, :, z : z + 1], "state": state}, arrays)
        outputs.append(made[output])
        state = made[following]
    return np.concatenate(outputs, 2)


def _value(layer, arrays, x=None, *others):
    match layer.type:
        case "conv" | "conv_transpose":
            pairs = zip(np.split(x, layer.groups, 1), np.split(arrays["weight"], layer.groups, 1), strict=True)
            return np.concatenate([_filter(layer, *pair) for pair in pairs], 1) + arrays.get("bias", 0)
        case "max_pool" | "average_pool":
            return _pool(layer, x)
        case "resize":
            return _resize(layer, x, *others)
        case "unstack":
            y = x.reshape(len(x), *layer.factor, -1, *x.shape[2:]).transpose(0, 4, 5, 1, 6, 2, 7, 3)
            return y.reshape(*y.shape[:2], *np.multiply(x.shape[2:], layer.factor))
        case "pixel_shuffle":
            y = x.reshape(len(x), -1, *layer.factor, *x.shape[2:]).transpose(0, 1, 5, 2, 6, 3, 7, 4)
            return y.reshape(*y.shape[:2], *np.multiply(x.shape[2:], layer.factor))
        case "blur_pool":
            for axis, size in enumerate(layer.size, 2):
                taps = reduce(np.convolve, [[0.5, 0.5]] * (size - 1), [1.0])
                x = correlate1d(x, taps, axis, mode="mirror", origin=size % 2 - 1)
            return x[..., *(slice(None, None, step) for step in layer.stride)]
        case "crop" if others:
            return _crop(x, [(more // 2, more - more // 2) for more in np.subtract(x.shape, others[0].shape)[2:]])
        case "crop":
            return _crop(x, layer.margins)
        case "pad":
            return np.pad(x, [(0, 0), (0, 0), *layer.padding], layer.mode.replace("zeros", "constant"))
        case "slice":
            return x[:, layer.start : layer.stop]
        case "concat":
            ones = np.ones(np.broadcast_shapes(*(each[:, :1].shape for each in (x, *others))))
            return np.concatenate([each * ones for each in (x, *others)], 1)
        case "sum" | "mean":
            return getattr(x, layer.type)(tuple(map("nczyx".index, layer.axes)), keepdims=True)
        case "l2_norm":
            return np.sqrt((x**2).sum(tuple(map("nczyx".index, layer.axes)), keepdims=True))
        case "constant":
            return arrays["value"]
        case "bias":
            return x + arrays["bias"]
        case "activation":
            return FUNCTIONS[layer.function](x, *layer.args)
        case "prelu":
            return np.where(x > 0, x, x * arrays["slope"])
        case "dropout":
            return x
        case "batch_norm":
            return (x - arrays["mean"]) / np.sqrt(arrays["variance"] + layer.eps) * arrays["scale"] + arrays["shift"]
        case "instance_norm" | "group_norm":
            y = x.reshape(len(x), getattr(layer, "groups", x.shape[1]), -1)
            y = (y - y.mean(2, keepdims=True)) / np.sqrt(y.var(2, keepdims=True) + layer.eps)
            return y.reshape(x.shape) * arrays["scale"] + arrays["shift"]
        case "layer_norm":
            y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + layer.eps)
            return y * arrays["scale"] + arrays["shift"]
        case "lrn":
            near = [x[:, max(c - layer.depth, 0) : c + layer.depth + 1] for c in range(x.shape[1])]
            return x / (layer.bias + layer.alpha * np.stack([(each**2).sum(1) for each in near], 1)) ** layer.beta
        case "gru" | "recurrent":
            return _recur(layer, x, arrays)
    return reduce(ARITHMETIC[layer.type], others, x)


def _values(layers, inputs, arrays):
    values = dict(inputs)
    for layer in layers:
        prefix = f"{layer.name}."
        own = {name.removeprefix(prefix): a.astype(float) for name, a in arrays.items() if name.startswith(prefix)}
        values[layer.name] = _value(layer, own, *(values[name] for name in layer.inputs))
    return values


def evaluate(network, x):
    """The output of a network as at inference, for its one input or for its inputs by name."""
    inputs = x if isinstance(x, dict) else dict.fromkeys(network.inputs, x)
    values = _values(network.layers, {name: a.astype(float) for name, a in inputs.items()}, network.arrays)
    return np.concatenate([values[name] for name in network.outputs], 1)
