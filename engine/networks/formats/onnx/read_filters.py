"""ONNX operators that become convolutions, pooling and normalisation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ....errors import InputError
from ...layers import (
    AveragePool,
    BatchNorm,
    Conv,
    ConvTranspose,
    GroupNorm,
    InstanceNorm,
    LocalResponseNorm,
    MaxPool,
    Pad,
)
from ...layers.base import NO_PADDING, ONES, Padding, Triple
from .trace import Call, Tensor, Trace, lift, per_channel, triple
from .views import merged
from .weights import from_transposed


def pairs(pads: Sequence[int]) -> Any:
    """Return padding as (before, after) pairs. ONNX lists that before every axis, then that after."""
    half = len(pads) // 2
    return tuple(zip(pads[:half], pads[half:], strict=True))


def _window(call: Call, size: Sequence[int], output_padding: Sequence[int] | None = None) -> dict[str, Any]:
    """Return the settings that convolutions and poolings share. Only a transposed convolution has `output_padding`."""
    x = call.tensor().plain()
    if len(size) != len(x.shape) - 2:
        raise InputError(f"its kernel has {len(size)} axes, but its input has {len(x.shape) - 2} of space.")
    size, stride, dilation = triple(size), triple(call.get("strides", ())), triple(call.get("dilations", ()))
    padding = triple(pairs(call.get("pads", ())), (0, 0))
    auto = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto != "NOTSET" and np.any(padding):
        raise InputError(f"it has both pads and auto_pad = {auto}, which ONNX forbids.")
    if auto.startswith("SAME"):
        reaches = [(k - 1) * d for k, d in zip(size, dilation, strict=True)]
        if output_padding:  # The output is `stride` times the input.
            totals = [reach + 1 + extra - s for reach, extra, s in zip(reaches, output_padding, stride, strict=True)]
        else:
            totals = [max(reach - (n - 1) % s, 0) for reach, n, s in zip(reaches, x.size, stride, strict=True)]
        if min(totals) < 0:
            raise InputError(f"auto_pad = {auto} is not supported with a kernel that is smaller than its stride.")
        padding = tuple((total // 2, total - total // 2)[:: 1 if auto == "SAME_UPPER" else -1] for total in totals)
    return {"size": size, "stride": stride, "dilation": dilation, "padding": padding}


def _filter(call: Call, kind: type[Conv | ConvTranspose], weight: np.ndarray, bias: Any, **settings: Any) -> Tensor:
    arrays = {"weight": weight.reshape(lift(weight.shape))} | ({} if bias is None else {"bias": per_channel(bias)})
    x = call.tensor().plain() if weight.ndim > 2 else call.tensor()
    return call.trace.add(kind, x, arrays=arrays, channels=weight.shape[1], bias=bias is not None, **settings)


def _evenly_padded(
    trace: Trace, x: Tensor, size: Triple, stride: Triple, dilation: Triple, padding: Padding
) -> tuple[Tensor, Padding]:
    """Return an input and padding with which a depthwise convolution's stride divides the size that is followed.

    Blur pooling pads in a step of its own, or follows a max filter that takes a voxel off. As written it would seem
    to suit only odd sizes, so its padding becomes a layer that has just the voxels which are read.
    """
    extents = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    windows = list(zip(extents, stride, padding, strict=True))
    spans = [span and span.windowed(k, s, *pair) for span, (k, s, pair) in zip(x.frame, windows, strict=True)]
    axes = [(span, n) for span, n in zip(spans, trace.tensors[0].size, strict=True) if span]
    if any(n % span.step for span, n in axes) or not any(span.length(n) % 1 for span, n in axes):
        return x, padding
    source, widths, mode = x, padding, "zeros"
    match trace.origin(x):
        case Pad() as pad, unpadded if not np.any(padding):
            source, widths, mode = unpadded.seen_as(x.axes), pad.padding, pad.mode
    unread = [(n + sum(pair) - k) % s for n, (k, s, pair) in zip(x.size, windows, strict=True)]
    read = tuple((before, after - spare) for (before, after), spare in zip(widths, unread, strict=True))
    return (x, padding) if np.min(read) < 0 else (trace.add(Pad, source, padding=read, mode=mode), NO_PADDING)


def _conv(call: Call) -> Tensor:
    weight = call.array(1, "W").swapaxes(0, 1)
    call.ignore("kernel_shape")
    window = _window(call, weight.shape[2:])
    if (groups := call.get("group", 1)) == weight.shape[1] > 1:
        call.inputs[0], window["padding"] = _evenly_padded(call.trace, call.tensor(), **window)
    return _filter(call, Conv, weight, call.array(2, "B"), groups=groups, **window)


def _conv_transpose(call: Call) -> Tensor:
    groups, extra = call.get("group", 1), triple(call.get("output_padding", ()), 0)
    weight = from_transposed(call.array(1, "W"), groups)
    call.ignore("kernel_shape")
    window = _window(call, weight.shape[2:], extra)
    return _filter(call, ConvTranspose, weight, call.array(2, "B"), groups=groups, output_padding=extra, **window)


def _linear(call: Call) -> Tensor:
    """Read a fully connected layer on the channels of each voxel, or on pooled ones, as a 1×1×1 convolution."""
    weight, bias = call.array(1, "B"), call.array(2, "C")
    if call.tensor().axes[-1] != "c" or weight.ndim != 2:
        raise InputError("it is supported only along the channels, which must be its input's last axis.")
    call.choice("transA", 0)
    call.choice("alpha", 1)
    call.choice("beta", 1)
    return _filter(call, Conv, weight.T if call.get("transB", 0) else weight, bias, size=ONES)


def _pool(kind: type[MaxPool | AveragePool], call: Call) -> Tensor:
    is_same = call.attributes.get("auto_pad", "").startswith("SAME")  # That alone sets the size of the output.
    ceil = bool(call.get("ceil_mode", 0)) and not is_same
    settings: dict[str, Any] = _window(call, call.get("kernel_shape")) | {"ceil": ceil}
    call.ignore("storage_order")
    if kind is AveragePool:
        if settings.pop("dilation") != ONES:
            raise InputError("dilations other than 1 are not supported.")
        settings["count_padding"] = bool(call.get("count_include_pad", 0))
    return call.trace.add(kind, call.tensor().plain(), **settings)


def _arrays(call: Call, *keys: str) -> dict[str, np.ndarray]:
    return {key: per_channel(call.array(index, key)) for index, key in enumerate(keys, 1)}


def _batch_norm(call: Call) -> Tensor:
    if call.get("training_mode", 0) or call.outputs > 1:
        raise InputError("it is in training_mode. Call .eval() on the network before exporting it.")
    call.choice("spatial", 1)
    arrays = _arrays(call, "scale", "shift", "mean", "variance")
    eps, momentum = call.get("epsilon", 1e-5), round(1 - call.get("momentum", 0.9), 6)
    return call.trace.add(BatchNorm, call.tensor().plain(), arrays=arrays, eps=eps, momentum=momentum)


def _is_in_order(x: Tensor) -> bool:
    """Tell whether a tensor's values are in the order of batch, channels and space, in whatever shape."""
    return merged(*x.view) == merged(*x.seen_as("nczyx").view)


def _group_norm(call: Call) -> Tensor:
    """Read a group norm, which PyTorch writes as an InstanceNormalization of the shape (batch, groups, -1)."""
    x = call.tensor()
    groups = call.get("num_groups", x.shape[1])
    if not _is_in_order(x) or x.shape[0] != x.node.shape[0] or x.channels % x.shape[1]:
        raise InputError(f"its input of shape {x.shape} is not split into groups of channels.")
    given = _arrays(call, "scale", "shift")
    arrays = {key: array.repeat(x.channels // array.size, 1) for key, array in given.items()}
    call.ignore("stash_type")
    kind, settings = (InstanceNorm, {}) if groups == x.channels else (GroupNorm, {"groups": groups})
    return replace(call.trace.add(kind, x, arrays=arrays, eps=call.get("epsilon", 1e-5), **settings), view=x.view)


def _lrn(call: Call) -> Tensor:
    x, size = call.tensor(), call.get("size")
    if size % 2 == 0 or not _is_in_order(x) or x.shape[:2] != x.node.shape[:2]:
        raise InputError("it is supported only with an odd size, along the channels.")
    settings = {"bias": call.get("bias", 1), "alpha": call.get("alpha", 1e-4) / size, "beta": call.get("beta", 0.75)}
    return replace(call.trace.add(LocalResponseNorm, x, depth=size // 2, **settings), view=x.view)


FILTERS: dict[str, Callable[[Call], Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _linear,
    "MatMul": _linear,
    "MaxPool": partial(_pool, MaxPool),
    "AveragePool": partial(_pool, AveragePool),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "LRN": _lrn,
}
