"""Functions of single voxels, with NumPy's broadcasting. The planner fuses chains of them into one loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .node import AXES, Node, Op, Region, Shape, ShapeError, as_node

# For each function, a rule for each input: (change of that input, output, *inputs) -> change of the output.
# The Jacobian is symmetric, so one rule serves both modes. `kernels/functions.py` has the values.
Rule = Callable[..., Node] | None
RULES: dict[str, Sequence[Rule]] = {
    "copy": [lambda d, y, x: d],
    "stop_gradient": [None],
    "add": [lambda d, y, a, b: d, lambda d, y, a, b: d],
    "subtract": [lambda d, y, a, b: d, lambda d, y, a, b: -d],
    "multiply": [lambda d, y, a, b: d * b, lambda d, y, a, b: d * a],
    "divide": [lambda d, y, a, b: d / b, lambda d, y, a, b: -d * y / b],
    "exp": [lambda d, y, x: d * y],
    "log": [lambda d, y, x: d / x],
    "log1p": [lambda d, y, x: d / (1 + x)],
    "sqrt": [lambda d, y, x: d * 0.5 / y],
    "tanh": [lambda d, y, x: d * (1 - y * y)],
    "sigmoid": [lambda d, y, x: d * y * (1 - y)],
    "softplus": [lambda d, y, x: d * apply("sigmoid", x)],
    "relu": [lambda d, y, x: where_greater(y, 0, d, 0)],
    "leaky_relu": [lambda d, y, x, slope: where_greater(y, 0, d, d * slope), None],
    "maximum": [lambda d, y, a, b: where_greater(b, a, 0, d), lambda d, y, a, b: where_greater(b, a, d, 0)],
    "channel_sum": [lambda d, y, x: apply("channel_sum", d)],
    "channel_max": [None],  # Only for a shift that cancels.
    "where_greater": [
        None,
        None,
        lambda d, y, a, b, yes, no: where_greater(a, b, d, 0),
        lambda d, y, a, b, yes, no: where_greater(a, b, 0, d),
    ],
}


@dataclass(frozen=True)
class Pointwise(Op):
    function: str
    at_least: Shape = (1,) * 5

    def shape(self, *inputs: Shape) -> Shape:
        shape = tuple(map(max, self.at_least, *inputs))
        if any(size not in (1, full) for each in inputs for size, full in zip(each, shape, strict=True)):
            raise ShapeError(f"Cannot {self.function} tensors of shapes {' and '.join(map(str, inputs))} (n,c,z,y,x).")
        return shape

    def needs(self, node: Node, region: Region) -> list[Region]:
        return [
            region
            if x.shape == node.shape
            else tuple(span if size > 1 else range(1) for span, size in zip(region, x.shape, strict=True))
            for x in node.inputs
        ]

    def jvp(self, node: Node, i: int, tangent: Node) -> Node | None:
        rule = RULES[self.function][i]
        return broadcast(rule(tangent, node, *node.inputs), node.shape) if rule else None

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node | None:
        from .reduction import sum_over  # Sums and broadcasts are each other's adjoint.

        spread = "".join(axis for axis, size in zip(AXES, node.inputs[i].shape, strict=True) if size == 1)
        change = self.jvp(node, i, dy)
        return change and sum_over(change, spread)


def apply(function: str, *inputs: Node | float) -> Node:
    return Pointwise(function)(*map(as_node, inputs))


def broadcast(x: Node | float, shape: Shape) -> Node:
    x = as_node(x)
    return x if x.shape == shape else Pointwise("copy", shape)(x)


def _unary(function: str) -> Callable[[Node], Node]:
    return lambda x: apply(function, x)


stop_gradient, exp, log, log1p, sqrt = map(_unary, ("stop_gradient", "exp", "log", "log1p", "sqrt"))
tanh, sigmoid, softplus, relu = map(_unary, ("tanh", "sigmoid", "softplus", "relu"))


def where_greater(a: Node | float, b: Node | float, yes: Node | float, no: Node | float) -> Node:
    return apply("where_greater", a, b, yes, no)


def maximum(a: Node | float, b: Node | float) -> Node:
    """The greater of two. A tie's gradient goes to the first."""
    return apply("maximum", a, b)


def minimum(a: Node | float, b: Node | float) -> Node:
    return -maximum(-a, -b)


def absolute(x: Node) -> Node:
    return where_greater(0, x, -x, x)


def soft_sign(x: Node) -> Node:
    return x / (1 + absolute(x))


def leaky_relu(x: Node, slope: Node | float) -> Node:
    """A fixed, positive slope keeps the sign, so its derivative needs only the output."""
    if isinstance(slope, Node) or slope <= 0:
        return where_greater(x, 0, x, x * slope)
    return apply("leaky_relu", x, slope)


def elu(x: Node, alpha: float = 1.0) -> Node:
    return where_greater(x, 0, x, (exp(where_greater(x, 0, 0, x)) - 1) * alpha)
