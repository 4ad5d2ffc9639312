"""ONNX operators that only rearrange or repeat values. They change a tensor's view, which `Trace.settled` reads."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ....errors import InputError
from ...layers import AveragePool, Mean
from .read_shapes import expanded, repeat_channels
from .trace import Call, Tensor, Trace, Value
from .views import copies, reshaped


def _as_mean(trace: Trace, x: Tensor) -> Tensor:
    """Read a pooling whose window is its whole input as a mean, at any size. Cellpose finds its style so."""
    match trace.origin(x):
        case AveragePool(size=size, padding=padding), source if size == source.size and not np.any(padding):
            return replace(trace.add(Mean, source, axes=source.axes[2:]), view=x.view)
    return x


def _viewed(rearrange: Callable[[Call, np.ndarray], np.ndarray]) -> Callable[[Call], Tensor]:
    """Read an operator that moves no value. NumPy works out its shape, on an array that takes no memory."""

    def translate(call: Call) -> Tensor:
        x = call.tensor()
        shape = rearrange(call, np.broadcast_to(False, x.shape)).shape
        return replace(_as_mean(call.trace, x) if len(shape) <= 2 else x, view=reshaped(x.view, shape))

    return translate


def _reshape(call: Call, x: np.ndarray) -> np.ndarray:
    call.ignore("allowzero")  # No layer is empty.
    return x.reshape([n or x.shape[axis] for axis, n in enumerate(call.get("shape", index=1))])


def _squeeze(call: Call, x: np.ndarray) -> np.ndarray:
    return x.squeeze(tuple(call.get("axes", (), 1)) or None)


def _transpose(call: Call) -> Tensor:
    x = call.tensor()
    order = call.get("perm", range(len(x.view))[::-1])
    if sorted(order) != list(range(len(x.view))):
        raise ValueError(f"perm = {order} does not name each of {len(x.view)} axes once")
    return replace(x, view=tuple(x.view[axis] for axis in order))


def _repeated(x: Tensor, repeats: list[int]) -> Tensor:
    if min(repeats) < 1:
        raise InputError("it leaves nothing of its input.")
    return replace(x, view=tuple((copies(count), *axis) for count, axis in zip(repeats, x.view, strict=True)))


def _expand(call: Call) -> Value:
    x = call.inputs[0]
    shape = np.broadcast_shapes(x.shape, tuple(call.get("shape", index=1)))
    if not isinstance(x, Tensor):
        return np.broadcast_to(x, shape)  # Takes no memory, though it may have the size of the image.
    if len(shape) == len(x.shape) and not (x := call.trace.settled(x)).letters:
        return _repeated(x, [m // n for m, n in zip(shape, x.shape, strict=True)])
    return expanded(call.trace, x, shape)


def _tile(call: Call) -> Tensor:
    x, repeats = call.trace.settled(call.tensor()), call.get("repeats", index=1)
    if not x.letters:  # An axis was inserted to take the copies.
        return _repeated(x, repeats)
    counts = dict(zip(x.axes, repeats, strict=True))
    if (channels := counts.pop("c")) < 1 or set(counts.values()) != {1}:
        raise InputError(f"repeats = {repeats} is not supported: only the channels or single voxels can be repeated.")
    return repeat_channels(call.trace, x, channels)


VIEWING: dict[str, Callable[[Call], Any]] = {
    "Reshape": _viewed(_reshape),
    "Squeeze": _viewed(_squeeze),
    "Unsqueeze": _viewed(lambda call, x: np.expand_dims(x, call.get("axes", index=1))),
    "Flatten": _viewed(lambda call, x: x.reshape(prod(x.shape[: call.get("axis", 1)]), -1)),
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
}
