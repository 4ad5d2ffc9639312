"""The pointwise functions, on vectors. LLVM has no vector exp or log, so these are polynomials."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from llvmlite import ir

from .trace import Vec

_LN2_HIGH = 0.693359375  # Few bits, so that its whole multiples are exact.
_LN2_LOW = -2.1219444005469058277e-4
# erf(x) / x as a ratio of polynomials in x². They are a minimax fit up to x = 3.92, with a relative error of 2e-8.
_ERF_ABOVE = (1.1283791, 0.19040743, 0.052748855, 0.0037656599, 0.00028488395, 2.050083e-06)
_ERF_BELOW = (1.0, 0.5020769, 0.114109516, 0.014969301, 0.0011625463, 3.8091734e-05)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.code.vec(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _integers(x: Vec) -> tuple[ir.VectorType, Callable[[int], ir.Constant], np.finfo]:
    vectors = x.code.vectors
    kind = ir.VectorType(ir.IntType(8 * vectors.item), vectors.lanes)
    return kind, lambda value: kind([int(value)] * vectors.lanes), np.finfo(vectors.dtype)


def exp(x: Vec) -> Vec:
    """Compute e^x as 2^n e^r. It gives 0 a little before the subnormal numbers, and infinity a little early too."""
    builder, (kind, whole, info) = x.code.builder, _integers(x)
    low, high = (info.minexp - 1) * math.log(2), info.maxexp * math.log(2)
    bounded = x.select(">", low, x, low)
    n = (bounded.select("<", high, bounded, high) * (1 / math.log(2))).llvm("rint")
    r = x.select("<", low, low, x.select(">", high, high, x)) - n * _LN2_HIGH - n * _LN2_LOW
    bits = builder.shl(builder.add(builder.fptosi(n.value, kind), whole(info.maxexp - 1)), whole(info.nmant))
    series = _polynomial(r, [1 / math.factorial(i) for i in range(8 if info.bits == 32 else 14)])
    return series * Vec(x.code, builder.bitcast(bits, x.code.kind))


def log(x: Vec) -> Vec:
    """Compute log x as n log 2 + log m, with m within a factor of √2 of 1."""
    builder, (kind, whole, info) = x.code.builder, _integers(x)
    bits = builder.bitcast(x.value, kind)
    root_half = np.sqrt(0.5).astype(info.dtype).view(f"i{info.bits // 8}")
    exponent = builder.ashr(builder.sub(bits, whole(root_half)), whole(info.nmant))
    m = Vec(x.code, builder.bitcast(builder.sub(bits, builder.shl(exponent, whole(info.nmant))), x.code.kind))
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * i + 1) for i in range(5 if info.bits == 32 else 11)])
    result = s * series + Vec(x.code, builder.sitofp(exponent, x.code.kind)) * math.log(2)
    return x.select(">", 0, x.select("<", math.inf, result, x), x.select("==", 0, -math.inf, math.nan))


def log1p(x: Vec) -> Vec:
    """Compute log(1 + x) by Kahan's method, in which the rounding of 1 + x cancels in a ratio."""
    u = x + 1
    return u.select("==", 1, x, log(u) * (x / (u - 1)))


def erf(x: Vec) -> Vec:
    """Compute the error function, by a rational function in float32 and a series of positive terms in float64."""
    square = x * x
    if x.code.vectors.item == 4:
        limit, ratio = 3.92, _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    else:
        terms = [2 / math.sqrt(math.pi) * 2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)]
        limit, ratio = 5.93, _polynomial(square, terms) * exp(-square)
    return square.select(">", limit**2, x.code.vec(1).llvm("copysign", x), x * ratio)  # There it rounds to ±1.


def sigmoid(x: Vec) -> Vec:
    return x.code.vec(1) / (exp(-x) + 1)


def relu(x: Vec) -> Vec:
    return x.select("<", 0, 0, x)  # NaN stays NaN.


def softplus(x: Vec) -> Vec:
    return relu(x) + log1p(exp(-x.llvm("fabs")))


def maximum(a: Vec, b: Vec) -> Vec:
    return b.select("!=", b, b, b.select(">", a, b, a))


# Functions that give every channel of a voxel the same value: how they join two, and a value that changes nothing.
ACROSS_CHANNELS: dict[str, tuple[Callable[[Vec, Vec], Vec], float]] = {
    "channel_sum": (Vec.__add__, 0.0),
    "channel_max": (lambda a, b: a.select(">", b, a, b), -math.inf),
}


def across(name: str, parts: Sequence[Vec], channels: int, lanes: int) -> Vec:
    """Reduce a voxel's vectors across its channels. Each run of `lanes` lanes in them is a voxel of its own."""
    (join, neutral), code, used = ACROSS_CHANNELS[name], parts[0].code, (channels - 1) % lanes + 1
    every = range(code.vectors.lanes)
    last = code.shuffle(parts[-1].value, [i + len(every) * (i % lanes >= used) for i in every], code.vec(neutral).value)
    result = reduce(join, parts[:-1], last)
    for bit in range(lanes.bit_length() - 1):
        result = join(result, code.shuffle(result.value, [i ^ (1 << bit) for i in every]))
    return result


FUNCTIONS: dict[str, Callable[..., Vec]] = {}  # Those that an epilogue may name. `ops.pointwise.define` adds them.
