"""The sizes in a graph from Dynamo, PyTorch's tracer. From its second input size on, it writes them as symbols."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Unsupported(Exception):
    """The reason why an operation stays with PyTorch."""


def example(node: Any) -> Any:
    """Return the stand-in for a node's result that Dynamo traced with. It has a shape and a type, but no values."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def symbolic_inputs(inputs: Sequence[fx.Node]) -> dict[int, Any]:
    """Return the symbol of each input that is a number, by position. A float arrives in a tensor, read by `item`."""
    symbols = {}
    for i, node in enumerate(inputs):
        is_float = node.users and all(x.target == "item" and isinstance(example(x), torch.SymFloat) for x in node.users)
        value = example(next(iter(node.users)) if is_float else node)
        if type(value) in _NUMBERS and value.node.expr.is_Symbol:
            symbols[i] = value.node.expr
    return symbols


class Sizes:
    """Works out the sizes and other numbers of a graph, for given values of its symbols."""

    def __init__(self, values: Mapping[Any, float]) -> None:
        self._values, self._known = values, dict[Any, Any]()

    def of(self, value: Any) -> Any:
        """Return a number or a `torch.Size` without symbols. Raises `Unsupported` for any other value."""
        if isinstance(value, torch.Size):
            return torch.Size(map(self.of, value))
        if isinstance(value, int | float):
            return value
        if type(value) in _NUMBERS and (expression := value.node.expr).free_symbols <= self._values.keys():
            if expression not in self._known:
                self._known[expression] = expression.subs(self._values)
            return _NUMBERS[type(value)](self._known[expression])
        raise Unsupported("its size depends on the data")
