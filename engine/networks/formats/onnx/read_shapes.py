"""ONNX operators that cut, join and resize. Their sizes become margins and factors, which suit any input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise
from math import isclose, prod
from typing import Any

import numpy as np

from ....errors import InputError
from ...layers import Concat, Crop, Pad, PixelShuffle, Resize, Slice, Unstack
from ...layers.span import joined
from ...network import MAX_CHANNELS, MAX_LAYERS
from .idioms import repeated_sections
from .read_filters import pairs
from .trace import Call, Tensor, Trace, Value, compact, fullest
from .views import channels_first, channels_last, shows

PAD_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "edge"}
TENSORFLOW_NEAREST = "tf_half_pixel_for_nn"  # Half a voxel past `half_pixel`, so that its floor rounds to the nearest.


def channel_values(array: np.ndarray, axes: str) -> np.ndarray:
    """Return one number, or one for each channel, from a constant that is broadcast against these axes."""
    array = array.reshape((1,) * (len(axes) - array.ndim) + array.shape)
    first = array[tuple(slice(None if letter == "c" else 1) for letter in axes)]
    if array.ndim > len(axes) or first.size > MAX_CHANNELS or (compact(array) != compact(first)).any():
        raise InputError(f"its constant of shape {array.shape} varies over space, and znn has only one per channel.")
    return first.ravel()


def _common_axes(xs: Sequence[Tensor], joined_axis: int | None = None) -> str:
    """Return the axes of tensors that are about to meet. Where all have length 1, `joined_axis` is the channels."""
    if len({len(x.axes) for x in xs}) > 1:
        raise InputError("its inputs have unequal numbers of axes.")
    choices = [fullest(xs).axes, channels_first(len(xs[0].axes)), channels_last(len(xs[0].axes))]
    fitting = [letters for letters in choices if all(shows(x.view, letters, x.node.shape) for x in xs)]
    if not fitting:
        raise InputError(f"a Transpose has given its inputs different axes: {', '.join(x.axes for x in xs[:4])}.")
    return next((each for each in fitting if joined_axis is None or each[joined_axis] == "c"), fitting[0])


def as_layers(trace: Trace, values: Sequence[Value], learned: bool = False, axes: str = "") -> Sequence[Tensor]:
    """Turn values that are about to be combined into layers, which ONNX sees with the same axes.

    Constants with several channels may be `learned` in fine-tuning.
    """
    axes = axes or _common_axes([x for x in values if isinstance(x, Tensor)])
    xs = []
    for value in values:
        if not isinstance(value, Tensor):
            numbers = channel_values(value, axes)
            value = trace.constant(numbers, learned and numbers.size > 1)
        xs.append(value.seen_as(axes))
    return _aligned(trace, xs)


def _aligned(trace: Trace, xs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Align branches that are about to meet. Those that have one size only by chance tie the network to it.

    A resize, which changes no voxel there, then tells the network that they match.
    """
    try:
        joined(*(x.frame for x in xs))
    except InputError:
        guide = max(xs, key=lambda x: (prod(x.size), trace.is_regular(x)))
        if any(n not in (1, most) for x in xs for n, most in zip(x.size, guide.size, strict=True)):
            raise
        trace.fixed = True
        return [x if x is guide or not any(x.frame) else trace.add(Resize, x, guide) for x in xs]
    return xs


def _concat(call: Call) -> Tensor:
    xs, axis = [x for x in call.inputs if isinstance(x, Tensor)], call.get("axis")
    axes = _common_axes(xs, axis)
    if axes[axis] == "c":
        return call.trace.add(Concat, *as_layers(call.trace, call.inputs, axes=axes))
    if axes[axis] != "n" and len(xs) == len(call.inputs) and (found := repeated_sections(call.trace, xs, axes[axis])):
        x, count = found
        return call.trace.add(Resize, x, factor=tuple(float(count if each == axes[axis] else 1) for each in "zyx"))
    raise InputError(f"axis = {axis} is not supported, only the channels.")


def _cut(trace: Trace, x: Tensor, kept: dict[str, range]) -> Tensor:
    n, c, *space = (kept.get(letter, range(length)) for letter, length in zip("nczyx", x.node.shape, strict=True))
    if len(n) < x.node.shape[0]:
        raise InputError("it cuts the batch, which is not supported.")
    if len(c) < x.channels:
        x = trace.add(Slice, x, start=c.start, stop=c.stop)
    margins = tuple((part.start, length - part.stop) for part, length in zip(space, x.size, strict=True))
    return trace.add(Crop, x, margins=margins) if np.any(margins) else x


def _slice(call: Call) -> Tensor:
    x = call.tensor()
    starts, ends = call.get("starts", index=1), call.get("ends", index=2)
    if set(steps := call.get("steps", [1], 4)) != {1}:
        raise InputError(f"steps = {steps} is not supported, only 1.")
    cuts = zip(call.get("axes", range(len(starts)), 3), starts, ends, strict=True)
    return _cut(call.trace, x, {x.axes[axis]: range(x.shape[axis])[start:end] for axis, start, end in cuts})


def _split(call: Call) -> list[Tensor]:
    x, axis = call.tensor(), call.get("axis", 0)
    letter, length = x.axes[axis], x.shape[axis]
    if letter != "c" and call.outputs != length:
        raise InputError(f"axis = {axis} is not supported, only the channels.")
    call.ignore("num_outputs")
    edges = accumulate(call.get("split", [-(-length // call.outputs)] * call.outputs, 1), initial=0)
    return [_cut(call.trace, x, {letter: range(length)[start:stop]}) for start, stop in pairwise(edges)]


def _gather(call: Call) -> Tensor:
    """Read `x[:, i]` or `x[:, [i, j]]`, which pick channels."""
    x, axis, index = call.tensor(), call.get("axis", 0), call.array(1, "indices")
    if x.axes[axis] == "c" and index.ndim == 1 and 1 < index.size <= MAX_LAYERS:
        places = (range(x.channels)[i] for i in index)
        return call.trace.add(Concat, *(_cut(call.trace, x, {"c": range(at, at + 1)}) for at in places))
    if index.size != 1 or (x.axes[axis] != "c" and x.shape[axis] > 1):
        raise InputError("it is supported only for picking channels.")
    at, axis = range(x.shape[axis])[index.item()], axis % len(x.shape)
    y = _cut(call.trace, x, {x.axes[axis]: range(at, at + 1)})
    return replace(y, view=(*y.view[:axis], *[()] * index.ndim, *y.view[axis + 1 :]))


def _spatial(x: Tensor, axes: Sequence[int], values: Sequence[Any], neutral: Sequence[Any]) -> Any:
    """Return the z,y,x part of a setting for some `axes`.

    `neutral` has, for all five, the value that changes nothing.
    """
    given = {x.axes[axis]: value for axis, value in zip(axes, values, strict=True)}
    full = tuple(given.get(letter, default) for letter, default in zip("nczyx", neutral, strict=True))
    if full[:2] != tuple(neutral[:2]):
        raise InputError("it changes the batch or the channels, but only space is supported.")
    return full[2:]


def _pad(call: Call) -> Tensor:
    x = call.tensor()
    axes, pads = call.get("axes", range(len(x.shape)), 3), pairs(call.get("pads", index=1))
    mode = PAD_MODES[call.choice("mode", *PAD_MODES)]
    if np.any(value := call.get("value", 0, 2)) and mode == "zeros":
        raise InputError(f"constant_value = {value} is not supported, only 0.")
    channels = next((pair for axis, pair in zip(axes, pads, strict=True) if x.axes[axis] == "c"), (0, 0))
    allowed = channels if mode == "zeros" and min(channels) >= 0 else (0, 0)
    widths = _spatial(x, axes, pads, [(0, 0), allowed, (0, 0), (0, 0), (0, 0)])
    margins, padding = (tuple((max(sign * a, 0), max(sign * b, 0)) for a, b in widths) for sign in (-1, 1))
    x = call.trace.add(Crop, x, margins=margins) if np.any(margins) else x
    x = call.trace.add(Pad, x, padding=padding, mode=mode) if np.any(padding) else x
    first, last = ([call.trace.constant(np.broadcast_to(0.0, count))] if count else [] for count in channels)
    return call.trace.add(Concat, *first, x, *last) if any(channels) else x


def _resize(call: Call) -> Tensor:
    x, old = call.tensor(), call.opset < 11
    call.choice("antialias", 0)
    call.choice("keep_aspect_ratio_policy", "stretch")
    call.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # These matter in no mode that we have.
    coordinates = ("asymmetric",) if old else ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    settings = {
        "mode": call.choice("mode", "nearest", "linear"),
        "coordinates": call.choice("coordinate_transformation_mode", *coordinates, TENSORFLOW_NEAREST),
        "rounding": call.get("nearest_mode", "floor" if old else "round_prefer_floor"),
    }
    if settings["coordinates"] == TENSORFLOW_NEAREST:
        if (settings["mode"], settings["rounding"]) != ("nearest", "floor"):
            raise InputError(f"{TENSORFLOW_NEAREST} is supported only with mode = nearest and nearest_mode = floor.")
        settings |= {"coordinates": "half_pixel", "rounding": "round_prefer_ceil"}
    axes = call.get("axes", range(len(x.shape)))
    if sizes := call.get("sizes", index=3):
        return _resize_to(call.trace, x, _spatial(x, axes, sizes, x.node.shape), **settings)
    factor = _spatial(x, axes, call.get("scales", index=1 if old else 2), [1.0] * 5)
    if (
        old
        and settings["mode"] == "nearest"
        and any(f < 1 and not isclose(1 / f, round(1 / f), rel_tol=1e-6) for f in factor)
    ):
        raise InputError(f"scales = {factor} have no agreed rounding before opset 11. Export it with a later opset.")
    if any(span is None and f != 1 for span, f in zip(x.frame, factor, strict=True)):  # A mean is spread out again.
        return _resize_to(call.trace, x, tuple(int(n * f) for n, f in zip(x.size, factor, strict=True)), **settings)
    y = call.trace.add(Resize, x, factor=factor, **settings)
    if not all(isclose(n * f, m, rel_tol=1e-6) for n, f, m in zip(x.size, factor, y.size, strict=True)):
        raise InputError(f"scales = {factor} give no whole number of voxels from {x.size}.")
    return y


def _resize_to(trace: Trace, x: Tensor, size: tuple[int, ...], **settings: Any) -> Tensor:
    """Resize by whole factors if there are any, else to the size of the layer that it is meant to match."""
    ratios = [Fraction(m, n) for m, n in zip(size, x.size, strict=True)]
    whole = all(
        ratio == 1 or (span and 1 in ratio.as_integer_ratio()) for ratio, span in zip(ratios, x.frame, strict=True)
    )
    if size == x.size:
        return x
    if not whole and (goal := trace.of_size(size)):
        return trace.add(Resize, x, goal, **settings).seen_as(x.axes)
    y = trace.add(Resize, x, factor=tuple(map(float, ratios)), **settings)
    if y.size != size or any(ratio.limit_denominator(64) != ratio for ratio in ratios):
        raise InputError(f"sizes = {size} are neither a simple multiple of {x.size} nor the size of another layer.")
    trace.fixed |= not all(x.frame) or any(min(ratio.as_integer_ratio()) > 4 for ratio in ratios)
    return y


def repeat_channels(trace: Trace, x: Tensor, times: int) -> Tensor:
    """Join copies of a layer's output along the channels."""
    if times > MAX_LAYERS:
        raise InputError(f"it makes {times} copies, and the limit is {MAX_LAYERS}.")
    return trace.add(Concat, *[x] * times) if times > 1 else x


def expanded(trace: Trace, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast a layer's output to a shape, as ONNX sees it."""
    lengths = dict(zip(x.axes, shape, strict=False))
    if len(shape) != len(x.shape) or lengths["n"] != x.node.shape[0]:
        raise InputError("it changes the batch or the number of axes, which is not supported.")
    size = tuple(lengths.get(letter, 1) for letter in "zyx")
    return _resize_to(trace, repeat_channels(trace, x, lengths["c"] // x.channels), size)


def _depth_to_space(call: Call) -> Tensor:
    x, side = call.tensor().plain(), call.get("blocksize")
    kind = Unstack if call.choice("mode", "DCR", "CRD") == "DCR" else PixelShuffle
    if len(x.shape) != 4:
        raise ValueError("its input must have four axes")
    return call.trace.add(kind, x, factor=(1, side, side))


SHAPING: dict[str, Callable[[Call], Any]] = {
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
    "DepthToSpace": _depth_to_space,
}
