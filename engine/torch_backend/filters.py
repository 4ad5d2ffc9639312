"""PyTorch's convolutions, pooling, resizing, padding and normalisation as znn's ops.

Each function has the parameters of the one in `torch.nn.functional` that it stands for.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from .. import ops
from ..networks.formats.onnx.trace import triple
from ..networks.layers.base import MAX_MIXED_CHANNELS
from ..networks.layers.convolution import same_padding
from ..ops import Node
from ..ops.window import resample
from .arguments import Argument
from .sizes import Unsupported, example

PerAxis = int | Sequence[int]


def _each(value: Any, axes: int) -> list[Any]:
    """Return a setting for each axis, from one for all or one for each."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axes if len(values) == 1 else values


def _zyx(x: Argument, axes: int, value: PerAxis, fill: int = 1) -> Any:
    """Return a setting for z, y and x, with `fill` for the axes that a 1D or 2D network lacks."""
    if x.rank != axes + 2:
        raise Unsupported("its input has no batch axis")
    return triple(_each(value, axes), fill)


def _both_sides(x: Argument, axes: int, padding: PerAxis) -> list[tuple[int, int]]:
    return [(width, width) for width in _zyx(x, axes, padding, 0)]


def _biased(y: Node, bias: Argument | None) -> Node:
    return y + bias.per_channel() if bias else y


def mixable(x: Argument) -> Node:
    """Return a tensor's node, unless it has too many channels for an op that combines those of a voxel."""
    if x.node.shape[1] > MAX_MIXED_CHANNELS:
        raise Unsupported(f"it combines more than {MAX_MIXED_CHANNELS} channels")
    return x.node


def _conv(
    input: Argument, weight: Argument, bias: Argument | None = None, stride: PerAxis = 1, padding: Any = 0,
    dilation: PerAxis = 1, groups: int = 1,
) -> Node:  # fmt: skip
    axes, kernel = weight.rank - 2, weight.kernel()
    steps, gaps = _zyx(input, axes, stride), _zyx(input, axes, dilation)
    widths = 0 if isinstance(padding, str) else padding
    sides = same_padding(triple(kernel.shape[2:]), gaps) if padding == "same" else _both_sides(input, axes, widths)
    return _biased(ops.conv(input.node, kernel, steps, gaps, sides, groups), bias)


def _conv_transpose(
    input: Argument, weight: Argument, bias: Argument | None = None, stride: PerAxis = 1, padding: PerAxis = 0,
    output_padding: PerAxis = 0, groups: int = 1, dilation: PerAxis = 1,
) -> Node:  # fmt: skip
    axes, kernel = weight.rank - 2, weight.transposed_kernel(groups)
    steps, gaps, sides = _zyx(input, axes, stride), _zyx(input, axes, dilation), _both_sides(input, axes, padding)
    extra = _zyx(input, axes, output_padding, 0)
    return _biased(ops.conv_transpose(input.node, kernel, steps, gaps, sides, extra, groups), bias)


def _linear(input: Argument, weight: Argument, bias: Argument | None = None) -> Node:
    if (input.rank, weight.rank) != (2, 2):
        raise Unsupported("it is supported only on channels that were pooled over space")
    return _biased(ops.conv(input.node, weight.kernel()), bias)


def _max_pool(
    axes: int, input: Argument, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    dilation: PerAxis = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Node:  # fmt: skip
    size, steps, gaps = (_zyx(input, axes, each) for each in (kernel_size, stride or kernel_size, dilation))
    return ops.max_pool(input.node, size, steps, gaps, _both_sides(input, axes, padding), ceil_mode)


def _average_pool(
    axes: int, input: Argument, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Node:  # fmt: skip
    if divisor_override:
        raise Unsupported("divisor_override is not supported")
    size, steps = (_zyx(input, axes, each) for each in (kernel_size, stride or kernel_size))
    if size == input.node.shape[2:] and not any(_each(padding, axes)):
        return ops.mean_over(input.node, "zyx")
    return ops.average_pool(input.node, size, steps, _both_sides(input, axes, padding), ceil_mode, count_include_pad)


def _adaptive(
    pool: Callable[..., Node], axes: int, input: Argument, output_size: Any, return_indices: bool = False
) -> Node:
    sizes = list(zip(input.shape[-axes:], _each(output_size, axes), strict=True))
    if any(n % (m or n) for n, m in sizes):
        raise Unsupported("its output's size does not divide its input's")
    return pool(axes, input, [n // (m or n) for n, m in sizes])


def _interpolate(
    input: Argument, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Node:  # fmt: skip
    """Resize by asking PyTorch where each output lies, so that its rounding need not be imitated."""
    is_linear, axes = mode.endswith("linear"), input.rank - 2
    if antialias or not (is_linear or mode.startswith("nearest")):
        raise Unsupported("only nearest and linear interpolation are supported, with no antialiasing")
    positions = []
    for n, m, factor in zip(input.shape[2:], _each(size, axes), _each(scale_factor, axes), strict=True):
        ramp = torch.arange(n, dtype=torch.float64 if is_linear else example(input.source).dtype, device="cpu")
        settings = "linear" if is_linear else mode, align_corners, recompute_scale_factor
        positions.append(functional.interpolate(ramp[None, None], m, factor, *settings)[0, 0].numpy())
    return resample(input.node, triple(positions, [0]))


def _pad(input: Argument, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Node:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))  # The last axis comes first.
    if value or any(map(any, pairs[input.rank - 2 :])) or (mode != "constant" and min(pad) < 0):
        raise Unsupported("only space can be padded, with zeros or with the tensor's own values")
    modes = {"constant": "zeros", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return ops.pad(input.node, triple(pairs[: input.rank - 2][::-1], (0, 0)), modes[mode])


def _affine(weight: Argument | None, bias: Argument | None) -> tuple[Node | float, Node | float]:
    return weight.per_channel() if weight else 1.0, bias.per_channel() if bias else 0.0


def _batch_norm(
    input: Argument, running_mean: Argument | None, running_var: Argument | None, weight: Argument | None = None,
    bias: Argument | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Node:  # fmt: skip
    if not (running_mean and running_var):
        return ops.batch_norm(input.node, *_affine(weight, bias), eps)[0]
    if training:
        raise Unsupported("in train mode it updates its running statistics; call .eval() to predict")
    statistics = running_mean.per_channel(), running_var.per_channel()
    return ops.frozen_norm(input.node, *_affine(weight, bias), *statistics, eps)


def _instance_norm(
    input: Argument, running_mean: Argument | None = None, running_var: Argument | None = None,
    weight: Argument | None = None, bias: Argument | None = None, use_input_stats: bool = True, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:  # fmt: skip
    if running_mean:
        return _batch_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return _group_norm(input, input.shape[1], weight, bias, eps)


def _group_norm(
    input: Argument, num_groups: int, weight: Argument | None = None, bias: Argument | None = None, eps: float = 1e-5
) -> Node:
    x = input.node if num_groups == input.shape[1] else mixable(input)
    return ops.group_norm(x, num_groups, *_affine(weight, bias), eps)


CONVOLUTIONS: dict[Any, Callable[..., Node]] = {
    getattr(functional, f"{name}{axes}d"): rule
    for name, rule in (("conv", _conv), ("conv_transpose", _conv_transpose))
    for axes in (1, 2, 3)
}
_POOLS: dict[str, Callable[..., Node]] = {
    "max_pool": _max_pool,
    "avg_pool": _average_pool,
    "adaptive_max_pool": partial(_adaptive, _max_pool),
    "adaptive_avg_pool": partial(_adaptive, _average_pool),
}
FILTERS: dict[Any, Callable[..., Node]] = {
    **CONVOLUTIONS,
    **{getattr(functional, f"{name}{n}d"): partial(rule, n) for name, rule in _POOLS.items() for n in (1, 2, 3)},
    functional.linear: _linear,
    functional.interpolate: _interpolate,
    functional.pad: _pad,
    torch._C._nn.pad: _pad,  # Dynamo records this in place of the function above.
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
}
