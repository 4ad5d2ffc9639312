"""The rule that turns each supported PyTorch operation into znn's ops.

A rule takes the operation's own arguments, with an `Argument` for each tensor. It returns a node, a tuple of nodes, or
its first argument if PyTorch returns that very tensor. The caller checks the result's shape and type against
PyTorch's, and sees from PyTorch's result whether the operation works in place or makes a view.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import inf, isfinite
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from .. import ops
from ..networks.formats.onnx.trace import lift
from ..ops import Node
from ..ops.node import as_node
from .arguments import Argument
from .filters import FILTERS, mixable
from .sizes import Unsupported

Rule = Callable[..., Any]


def _unary(function: Callable[[Node], Node]) -> Rule:
    return lambda input, inplace=False: function(input.node)


def _binary(function: Callable[[Any, Any], Node]) -> Rule:
    def rule(input: Argument | float, other: Argument | float) -> Node:
        rank = max(x.rank for x in (input, other) if isinstance(x, Argument))
        return function(*(x.at_rank(rank) if isinstance(x, Argument) else as_node(x) for x in (input, other)))

    return rule


def _power(input: Argument, exponent: float) -> Node:
    if not isinstance(exponent, int | float) or not isfinite(exponent):
        raise Unsupported("its exponent is not a plain number")
    return input.node**exponent


def _clamp(input: Argument, min: float | None = None, max: float | None = None) -> Node:
    return ops.clip(input.node, -inf if min is None else min, inf if max is None else max)


def _hard_sigmoid(x: Node) -> Node:
    return ops.clip(x / 6 + 0.5, 0, 1)


def _softplus(input: Argument, beta: float = 1, threshold: float = 20) -> Node:
    if threshold < 20:
        raise Unsupported("a threshold below 20 is not supported")
    return ops.softplus(input.node * beta) / beta


def _dropout(input: Argument, p: float = 0.5, training: bool = True, inplace: bool = False) -> Argument:
    if training and p:
        raise Unsupported("in train mode it draws PyTorch's random numbers; call .eval() to predict")
    return input


def _over_channels(
    function: Callable[[Node], Node], input: Argument, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Node:
    x = mixable(input)
    if dim is None or input.axis(dim) != "c":
        raise Unsupported("it is supported only along the channels")
    return function(x)


def _reduce(
    function: Callable[[Node, str], Node], input: Argument, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    x, dims = input.node, [dim] if isinstance(dim, int) else dim or range(input.rank)
    axes = "".join(map(input.axis, dims))
    return function(mixable(input) if "c" in axes else x, axes)


def _norm(input: Argument, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Node:
    if p not in (2, "fro"):
        raise Unsupported("only the Euclidean norm is supported")
    return _reduce(ops.l2_norm, input, dim)


def _pixel_shuffle(input: Argument, upscale_factor: int) -> Node:
    if input.rank != 4:
        raise Unsupported("it is supported only on a batch of 2D images")
    return ops.pixel_shuffle(input.node, (1, upscale_factor, upscale_factor))


def _cat(tensors: Sequence[Argument], dim: int = 0) -> Node:
    return ops.concat([x.node for x in tensors], tensors[0].axis(dim))


def _split(tensor: Argument, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Node, ...]:
    x, sizes, length = tensor.node, split_size_or_sections, tensor.shape[dim]
    stops = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else accumulate(sizes)
    return tuple(ops.take(x, **{tensor.axis(dim): slice(*ends)}) for ends in pairwise([0, *stops]))


def _index(input: Argument | tuple[Node, ...], index: Any) -> Node:
    if isinstance(input, tuple):
        return input[index]
    x, items = input.node, [item for item in (index if isinstance(index, tuple) else [index]) if item is not None]
    if ... in items:
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * (input.rank - len(items) + 1)
    slices = [slice(item, item + 1 or None) if type(item) is int else item for item in items]
    if not all(isinstance(item, slice) for item in slices):
        raise Unsupported("only numbers and slices are supported as indices")
    return ops.take(x, **{input.axis(dim): item for dim, item in enumerate(slices)})


def _unchanged(input: Argument, *args: Any, **kwargs: Any) -> Node:
    """Stand for a copy, a cast or a reshape. The check of the result lets through only those that change no value."""
    return input.node


def _expand(input: Argument, *sizes: Any) -> Node:
    wanted = sizes[0] if isinstance(sizes[0], Sequence) else sizes
    x = input.at_rank(len(wanted))
    return ops.broadcast(x, tuple(map(max, x.shape, lift(wanted))))


def _repeat(input: Argument, *repeats: Any) -> Node:
    counts = repeats[0] if isinstance(repeats[0], Sequence) else repeats
    if any(n > 1 and count > 1 for n, count in zip(input.at_rank(len(counts)).shape, lift(counts), strict=True)):
        raise Unsupported("only axes of length 1 can be repeated")
    return _expand(input, counts)


# Each name stands for the function of `torch`, `torch.nn.functional` or `operator`, and for the method of tensors.
_BY_NAME: dict[str, Rule] = {
    "add": _binary(operator.add),
    "sub": _binary(operator.sub),
    "mul": _binary(operator.mul),
    **dict.fromkeys(("div", "truediv"), _binary(operator.truediv)),
    "maximum": _binary(ops.maximum),
    "minimum": _binary(lambda a, b: -ops.maximum(-a, -b)),
    "pow": _power,
    "neg": _unary(operator.neg),
    "abs": _unary(ops.absolute),
    "square": _unary(lambda x: x * x),
    "sqrt": _unary(ops.sqrt),
    "rsqrt": _unary(lambda x: 1 / ops.sqrt(x)),
    "exp": _unary(ops.exp),
    "log": _unary(ops.log),
    "relu": _unary(ops.relu),
    "relu6": _unary(lambda x: ops.clip(x, 0, 6)),
    "sigmoid": _unary(ops.sigmoid),
    "tanh": _unary(ops.tanh),
    "silu": _unary(lambda x: x * ops.sigmoid(x)),
    "mish": _unary(lambda x: x * ops.tanh(ops.softplus(x))),
    "hardsigmoid": _unary(_hard_sigmoid),
    "hardswish": _unary(lambda x: x * _hard_sigmoid(x)),
    "erf": _unary(ops.erf),
    "gelu": lambda input, approximate="none": (ops.gelu_tanh if approximate == "tanh" else ops.gelu)(input.node),
    "softplus": _softplus,
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: ops.leaky_relu(input.node, negative_slope),
    "prelu": lambda input, weight: ops.leaky_relu(input.node, weight.per_channel()),
    "elu": lambda input, alpha=1.0, inplace=False: ops.elu(input.node, alpha),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(input, min_val, max_val),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "softmax": partial(_over_channels, ops.softmax),
    "log_softmax": partial(_over_channels, ops.log_softmax),
    "sum": partial(_reduce, ops.sum_over),
    "mean": partial(_reduce, ops.mean_over),
    "norm": _norm,
    "normalize": lambda input, p=2, dim=1, eps=1e-12: input.node / ops.maximum(_norm(input, p, dim), eps),
    "pixel_shuffle": _pixel_shuffle,
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "split": _split,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.shape[dim] // chunks), dim),
    "getitem": _index,
    "expand": _expand,
    "repeat": _repeat,
    "expand_as": lambda input, other: _expand(input, other.shape),
    **dict.fromkeys(("view", "reshape", "flatten", "squeeze", "unsqueeze"), _unchanged),
    **dict.fromkeys(("clone", "contiguous", "to", "float", "type_as"), _unchanged),
}
_FUNCTIONS: dict[Any, Rule] = {
    **{
        getattr(module, spelling): rule
        for name, rule in _BY_NAME.items()
        for module, spellings in ((torch, "{} {}_"), (functional, "{} {}_"), (operator, "{} i{}"))
        for spelling in spellings.replace("{}", name).split()
        if callable(getattr(module, spelling, None))
    },
    **{getattr(functional, f"dropout{kind}"): _dropout for kind in ("", "1d", "2d", "3d")},
    **FILTERS,
}


def rule_for(node: fx.Node) -> Rule:
    """Return the rule for a node of PyTorch's graph, or raise `Unsupported`."""
    rule = _BY_NAME.get(str(node.target).removesuffix("_")) if node.op == "call_method" else _FUNCTIONS.get(node.target)
    if rule is None:
        raise Unsupported("znn lacks it")
    return rule
