"""Functions of single voxels, with NumPy's broadcasting. The planner fuses chains of them into one loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from math import pi

from ..kernels import functions as vector
from ..kernels.epilogue_code import BUILT_IN
from ..kernels.trace import Vec
from .node import Node, Op, Region, Shape, ShapeError, as_node

Rule = Callable[..., Node] | None
RULES: dict[str, Sequence[Rule]] = {
    "channel_sum": [lambda d, y, x: apply("channel_sum", d)],
    "channel_max": [None],  # Only for a shift that cancels.
}


@dataclass(frozen=True)
class Pointwise(Op):
    """A function of single voxels, known by the name that `define` gave it. Its output is broadcast to `at_least`."""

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
        return self.jvp(node, i, dy)


def apply(function: str, *inputs: Node | float) -> Node:
    """Apply the pointwise function of this name."""
    return Pointwise(function)(*map(as_node, inputs))


def define(name: str, value: Callable[..., Vec], *rules: Rule) -> Callable[..., Node]:
    """Define a pointwise function by its value on vectors, and a rule for each input, or None if it has no gradient.

    A rule is (change of that input, output, *inputs) -> change of the output. The Jacobian is symmetric, so one rule
    serves both modes. Defining a name again makes a second function, and leaves the first as it was.
    """
    if name in RULES or name in BUILT_IN:
        name = f"{name} #{len(RULES)}"
    vector.FUNCTIONS[name], RULES[name] = value, rules
    return wraps(value, assigned=())(lambda *inputs: apply(name, *inputs))


def broadcast(x: Node | float, shape: Shape) -> Node:
    """Repeat a tensor or number along its axes of size 1, to fill a shape."""
    x = as_node(x)
    return x if x.shape == shape else Pointwise("copy", shape)(x)


define("copy", lambda x: x, lambda d, y, x: d)
define("add", Vec.__add__, lambda d, y, a, b: d, lambda d, y, a, b: d)
define("subtract", Vec.__sub__, lambda d, y, a, b: d, lambda d, y, a, b: -d)
define("multiply", Vec.__mul__, lambda d, y, a, b: d * b, lambda d, y, a, b: d * a)
define("divide", Vec.__truediv__, lambda d, y, a, b: d / b, lambda d, y, a, b: -d * y / b)
stop_gradient = define("stop_gradient", lambda x: x, None)
exp = define("exp", vector.exp, lambda d, y, x: d * y)
log = define("log", vector.log, lambda d, y, x: d / x)
log1p = define("log1p", vector.log1p, lambda d, y, x: d / (1 + x))
sqrt = define("sqrt", lambda x: x.llvm("sqrt"), lambda d, y, x: d * 0.5 / y)
tanh = define("tanh", lambda x: vector.sigmoid(x * 2) * 2 - 1, lambda d, y, x: d * (1 - y * y))
sigmoid = define("sigmoid", vector.sigmoid, lambda d, y, x: d * y * (1 - y))
softplus = define("softplus", vector.softplus, lambda d, y, x: d * sigmoid(x))
relu = define("relu", vector.relu, lambda d, y, x: where_greater(y, 0, d, 0))
_leaky_relu = define(
    "leaky_relu",
    lambda x, slope: x.select(">", 0, x, x * slope),
    lambda d, y, x, slope: where_greater(y, 0, d, d * slope),
    None,
)
where_greater: Callable[..., Node] = define(
    "where_greater",
    lambda a, b, yes, no: a.select(">", b, yes, no),
    None,
    None,
    lambda d, y, a, b, yes, no: where_greater(a, b, d, 0),
    lambda d, y, a, b, yes, no: where_greater(a, b, 0, d),
)
maximum = define(  # A tie's gradient goes to the first.
    "maximum",
    vector.maximum,
    lambda d, y, a, b: where_greater(b, a, 0, d),
    lambda d, y, a, b: where_greater(b, a, d, 0),
)


clip = define(  # Its ends get no gradient.
    "clip",
    lambda x, low, high: (raised := low.select(">", x, low, x)).select(">", high, high, raised),
    lambda d, y, x, low, high: where_greater(low, x, 0, where_greater(x, high, 0, d)),
    None,
    None,
)


_centred_scale = define(
    "centred_scale",
    lambda x, centre, gain: (x - centre) * gain,
    lambda d, y, x, centre, gain: d * gain,
    None,
    lambda d, y, x, centre, gain: d * (x - centre),
)


def centred_affine(x: Node, mean: Node, gain: Node, shift: Node | float) -> Node:
    """Return (x - mean) * gain + shift, so that a large mean cancels before any product, in derivatives too.

    The centred tensor is never stored, and the mean's gradient shares the shift's sum over the voxels.
    """
    centre = stop_gradient(mean)
    return _centred_scale(x, centre, gain) + (shift - (mean - centre) * gain)


def _fractional_power(x: Vec, exponent: Vec) -> Vec:
    return vector.exp(vector.log(x) * exponent)


def power(x: Node, exponent: float) -> Node:
    """Raise to a power as NumPy does: a whole exponent takes any base, and another gives NaN for a negative one."""
    if exponent == 0:
        return broadcast(1, x.shape)
    if abs(exponent) == 0.5:
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    if exponent != int(exponent):
        return _power(x, exponent)
    if exponent < 0:
        return power(1 / x, -exponent)
    if exponent == 1:
        return x
    root = power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


_power = define(
    "power", _fractional_power, lambda d, y, x, exponent: d * exponent * apply("power", x, exponent - 1), None
)


Node.operators.update({name: partial(apply, name) for name in ("add", "subtract", "multiply", "divide")}, power=power)


def absolute(x: Node) -> Node:
    return where_greater(0, x, -x, x)


_elu = define(
    "elu",
    lambda x, alpha: x.select(">", 0, x, (vector.exp(x) - 1) * alpha),
    lambda d, y, x, alpha: where_greater(y, 0, d, d * (y + alpha)),
    None,
)


def soft_sign(x: Node) -> Node:
    return x / (1 + absolute(x))


def leaky_relu(x: Node, slope: Node | float) -> Node:
    """Scale negatives by `slope`. A fixed, positive one keeps the sign, so the gradient needs only the output."""
    if isinstance(slope, Node) or slope <= 0:
        return where_greater(x, 0, x, x * slope)
    return _leaky_relu(x, slope)


def elu(x: Node, alpha: float = 1.0) -> Node:
    """Apply the exponential linear unit. A positive alpha keeps the sign, so the derivative needs only the output."""
    return _elu(x, alpha) if alpha > 0 else where_greater(x, 0, x, _elu(x, 1) * alpha)


erf = define("erf", vector.erf, lambda d, y, x: d * exp(-x * x) * (2 / pi**0.5))
gelu = define(  # The Gaussian error linear unit: x times the standard normal distribution function at x.
    "gelu",
    lambda x: x * (vector.erf(x * 0.5**0.5) * 0.5 + 0.5),
    lambda d, y, x: d * (erf(x * 0.5**0.5) * 0.5 + 0.5 + x * exp(x * x * -0.5) / (2 * pi) ** 0.5),
)
GELU_LINEAR, GELU_CUBIC = (2 / pi) ** 0.5, 0.044715
"""GELU's usual approximation is x / 2 · (1 + tanh(GELU_LINEAR · (x + GELU_CUBIC · x³)))."""
_SLOPE, _BEND = 2 * GELU_LINEAR, 2 * GELU_LINEAR * GELU_CUBIC  # The same, as x · sigmoid(_SLOPE · x + _BEND · x³).


def _gelu_tanh_rule(d: Node, y: Node, x: Node) -> Node:
    gate = sigmoid(x * (x * x * _BEND + _SLOPE))
    return d * gate * (1 + (1 - gate) * x * (x * x * (3 * _BEND) + _SLOPE))


gelu_tanh = define("gelu_tanh", lambda x: x / (vector.exp(x * (x * x * -_BEND - _SLOPE)) + 1), _gelu_tanh_rule)
