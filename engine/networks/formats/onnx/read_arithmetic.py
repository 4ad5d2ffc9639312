"""ONNX operators that become transfer functions, voxelwise arithmetic, layer norm and sums."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ....errors import InputError
from ...layers import Add, Divide, L2Norm, Layer, LayerNorm, Maxout, Mean, Multiply, PRelu, Slice, Subtract, Sum
from .idioms import layer_norm_of, unexpanded
from .read_shapes import as_layers, channel_values, expanded
from .trace import Call, Tensor, Trace, Value, compact, per_channel

# Each operator that is one of znn's functions, with its attributes and their defaults.
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Relu": ("relu", {}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Elu": ("elu", {"alpha": 1}),
    "Tanh": ("tanh", {}),
    "Sigmoid": ("sigmoid", {}),
    "Softsign": ("soft_sign", {}),
    "Softplus": ("softplus", {}),
    "Abs": ("abs", {}),
    "Erf": ("erf", {}),
    "Sqrt": ("sqrt", {}),
    "Exp": ("exp", {}),
    "Log": ("log", {}),
}
ARITHMETIC: dict[str, type[Layer]] = {"Add": Add, "Sub": Subtract, "Mul": Multiply, "Max": Maxout}
_LARGEST = float(np.finfo(np.float32).max)


def _activation(function: str, defaults: dict[str, float], call: Call) -> Tensor:
    return call.trace.activate(call.tensor(), function, *(call.get(*item) for item in defaults.items()))


def _gelu(call: Call) -> Tensor:
    exact = call.choice("approximate", "none", "tanh") == "none"
    return call.trace.activate(call.tensor(), "gelu" if exact else "gelu_tanh")


def _power(call: Call) -> Tensor:
    x, exponent = call.tensor(), call.array(1, "Y")
    if exponent.size != 1 or exponent.ndim > len(x.shape):
        raise InputError("its exponent must be a single number.")
    return call.trace.activate(x, "power", exponent.item())


def _selu(call: Call) -> Tensor:
    curve = call.trace.activate(call.tensor(), "elu", call.get("alpha", 1.6732632))
    return call.trace.activate(curve, "linear", call.get("gamma", 1.050701))


def _celu(call: Call) -> Tensor:
    alpha = call.get("alpha", 1)
    curve = call.trace.activate(call.trace.activate(call.tensor(), "linear", 1 / alpha), "elu")
    return call.trace.activate(curve, "linear", alpha)


def _logits(call: Call) -> Tensor:
    """Return the input of a softmax, which must run along the channels."""
    x = call.tensor()
    axis = call.get("axis", -1 if call.opset >= 13 else 1)
    along = x.axes[axis] if call.opset >= 13 else x.axes[axis:]  # It used to flatten all the later axes.
    if along != "c":
        raise InputError(f"its axis runs along {along}, but only the channels are supported.")
    return x


def _log_softmax(call: Call) -> Tensor:
    trace, x = call.trace, _logits(call)
    shifted = trace.add(Subtract, x, _largest_channel(trace, x))
    total = trace.add(Sum, trace.activate(shifted, "exp"), axes="c")
    return trace.add(Subtract, shifted, trace.activate(total, "log"))


def _largest_channel(trace: Trace, x: Tensor) -> Tensor:
    """Return each voxel's largest value, by halving the channels until one is left."""
    while x.channels > 1:
        half = -(-x.channels // 2)
        x = trace.add(Maxout, *(trace.add(Slice, x, start=at, stop=at + half) for at in (0, x.channels - half)))
    return x


def _prelu(call: Call) -> Tensor:
    x = call.tensor()
    slope = channel_values(call.array(1, "slope"), x.axes)
    return call.trace.add(PRelu, x, arrays={"slope": per_channel(slope)}, shared=slope.size == 1)


def _combine(trace: Trace, kind: type[Layer], values: Sequence[Value]) -> Tensor:
    """Combine values voxel by voxel. A constant that is larger than the others broadcasts them to its size."""
    if len(values) == 1 and isinstance(values[0], Tensor):
        return values[0]
    narrow = [unexpanded(trace, x) if isinstance(x, Tensor) else x for x in values]
    y = trace.add(kind, *as_layers(trace, narrow, learned=kind in (Add, Multiply)))
    return expanded(trace, y, np.broadcast_shapes(y.shape, *(value.shape for value in values)))


def _arithmetic(kind: type[Layer], call: Call) -> Tensor:
    return _combine(call.trace, kind, call.inputs)


def _divide(call: Call) -> Tensor:
    above, below = call.inputs
    y = _combine(call.trace, Divide, [above, below])
    if isinstance(above, Tensor) and isinstance(below, Tensor) and (found := layer_norm_of(call.trace, above, below)):
        x, eps = found
        ones = per_channel(np.ones(x.channels, np.float32))
        return replace(call.trace.add(LayerNorm, x, arrays={"scale": ones, "shift": 0 * ones}, eps=eps), view=y.view)
    return y


def _layer_norm(call: Call) -> Tensor:
    x = call.tensor()
    if (along := x.axes[call.get("axis", -1) :]) != "c":
        raise InputError(f"its axis runs along {along}, but only the channels are supported.")
    scale, shift = call.array(1, "Scale"), call.array(2, "B")
    given = {"scale": scale, "shift": np.zeros(1, np.float32) if shift is None else shift}
    arrays = {key: per_channel(channel_values(a, x.axes) * np.ones(x.channels, np.float32)) for key, a in given.items()}
    call.ignore("stash_type")
    return call.trace.add(LayerNorm, x, arrays=arrays, eps=call.get("epsilon", 1e-5))


def _minimum(trace: Trace, values: Sequence[Value]) -> Tensor:
    negated = [
        trace.activate(x, "linear", -1) if isinstance(x, Tensor) else np.broadcast_to(-compact(x), x.shape)
        for x in values
    ]
    return trace.activate(_combine(trace, Maxout, negated), "linear", -1)


def _clip(call: Call) -> Tensor:
    low, high = np.ravel(call.get("min", -_LARGEST, 1)), np.ravel(call.get("max", _LARGEST, 2))
    least, most = np.clip([low.item(), high.item()], -_LARGEST, _LARGEST)
    return call.trace.activate(call.tensor(), "clip", min(least, most), most)  # Where they cross, max wins.


def _hard_sigmoid(call: Call, slope: float = 0.2) -> Tensor:
    line = call.trace.activate(call.tensor(), "linear", call.get("alpha", slope), call.get("beta", 0.5))
    return call.trace.activate(line, "clip", 0, 1)


def _hard_swish(call: Call) -> Tensor:
    return _combine(call.trace, Multiply, [call.tensor(), _hard_sigmoid(call, 1 / 6)])


def _mish(call: Call) -> Tensor:
    gate = call.trace.activate(call.trace.activate(call.tensor(), "softplus"), "tanh")
    return _combine(call.trace, Multiply, [call.tensor(), gate])


def _reduce(kind: type[Sum | Maxout], call: Call, axes: Sequence[int] | None = None) -> Tensor:
    x = call.tensor()
    call.choice("noop_with_empty_axes", 0)
    letters = {x.axes[axis] for axis in axes or call.get("axes", range(len(x.shape)), 1)}
    along = "".join(letter for letter in "nczyx" if letter in letters)
    if kind is Maxout and along != "c":
        raise InputError(f"its axes run along {along}, but only the channels are supported.")
    y = _largest_channel(call.trace, x) if kind is Maxout else call.trace.add(kind, x, axes=along)
    if call.get("keepdims", 1):
        return y
    return replace(y, view=tuple(n for letter, n in zip(x.axes, y.view, strict=True) if letter not in letters))


def is_float(kind: int) -> bool:
    """Tell whether an ONNX element type is one that znn's own floating-point numbers stand in for."""
    return kind in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def _cast(call: Call, target: int) -> Value:
    call.ignore("saturate", "round_mode")  # These matter only to types of 8 bits.
    if not isinstance(call.inputs[0], Tensor):
        array = call.inputs[0]
        return np.broadcast_to(compact(array).astype(helper.tensor_dtype_to_np_dtype(target)), array.shape)
    if not is_float(target):
        raise InputError(f"a cast to {TensorProto.DataType.Name(target)} is not supported, only to floating point.")
    return replace(call.tensor())  # Another object, since an input of integers is known by its identity.


def _cast_like(call: Call) -> Value:
    like = call.inputs[1]
    return _cast(call, TensorProto.FLOAT if isinstance(like, Tensor) else helper.np_dtype_to_tensor_dtype(like.dtype))


def _dropout(call: Call) -> Tensor:
    call.ignore("ratio", "seed")
    if call.get("training_mode", False, 2):
        raise InputError("it is in training_mode. Call .eval() on the network before exporting it.")
    return call.tensor()


VOXELWISE: dict[str, Callable[[Call], Any]] = {
    **{name: partial(_activation, *meaning) for name, meaning in ACTIVATIONS.items()},
    **{name: partial(_arithmetic, kind) for name, kind in ARITHMETIC.items()},
    "Sum": partial(_arithmetic, Add),
    "Div": _divide,
    "Pow": _power,
    "Reciprocal": lambda call: call.trace.activate(call.tensor(), "power", -1),
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "Min": lambda call: _minimum(call.trace, call.inputs),
    "Neg": lambda call: call.trace.activate(call.tensor(), "linear", -1),
    "Selu": _selu,
    "Celu": _celu,
    "Softmax": lambda call: call.trace.activate(_logits(call), "softmax"),
    "LogSoftmax": _log_softmax,
    "PRelu": _prelu,
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "Mish": _mish,
    "ReduceSum": partial(_reduce, Sum),
    "ReduceMean": partial(_reduce, Mean),
    "ReduceMax": partial(_reduce, Maxout),
    "ReduceL2": partial(_reduce, L2Norm),
    "GlobalAveragePool": lambda call: _reduce(Mean, call, range(2, len(call.tensor().plain().shape))),
    "Cast": lambda call: _cast(call, call.get("to")),
    "CastLike": _cast_like,
    "Dropout": _dropout,
}
