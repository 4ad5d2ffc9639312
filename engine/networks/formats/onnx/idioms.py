"""What exporters spell out in several operators, recognised by how a tensor was made."""

from collections.abc import Sequence

from ...layers import Activation, Add, Concat, Constant, Crop, Mean, Multiply, Subtract
from .trace import Tensor, Trace


def _centred(trace: Trace, x: Tensor) -> Tensor | None:
    """Return the tensor that gives `x` when its mean over the channels is taken from it."""
    match trace.origin(x):
        case Subtract(), source, mean:
            match trace.origin(mean):
                case Mean(axes="c"), averaged if averaged.name == source.name:
                    return source
    return None


def _variance_of(trace: Trace, x: Tensor) -> Tensor | None:
    """Return the tensor whose variance over the channels is `x`."""
    match trace.origin(x):
        case Mean(axes="c"), squares:
            match trace.origin(squares):
                case Activation(function="power", args=(2,)), centred:
                    return _centred(trace, centred)
                case Multiply(), centred, again if centred.name == again.name:
                    return _centred(trace, centred)
    return None


def layer_norm_of(trace: Trace, above: Tensor, below: Tensor) -> tuple[Tensor, float] | None:
    """Return x and eps, if a quotient is (x - mean) / sqrt(variance + eps) over the channels."""
    x = _centred(trace, above)
    match trace.origin(below):
        case Activation(function="sqrt"), total if x:
            match trace.origin(total):
                case Add(), variance, constant if isinstance(trace.origin(constant)[0], Constant):
                    eps, source = trace.arrays[f"{constant.name}.value"], _variance_of(trace, variance)
                    if source and source.name == x.name and eps.size == 1 and eps > 0:
                        return x, float(str(eps.ravel()[0]))
    return None


def unexpanded(trace: Trace, x: Tensor) -> Tensor:
    """Return the single channel of which `x` holds copies, or else `x`. Arithmetic broadcasts it at no cost."""
    match trace.origin(x):
        case Concat(), first, *others if first.channels == 1 and all(each.name == first.name for each in others):
            return first.seen_as(x.axes)
    return x


def repeated_sections(trace: Trace, xs: Sequence[Tensor], letter: str) -> tuple[Tensor, int] | None:
    """Return a tensor and a count, if `xs` are its sections along an axis of space, each of them so many times.

    Keras 2 upsamples a volume of a set size by splitting it up and joining the sections again.
    """
    axis = "zyx".index(letter)
    if xs[0].size[axis] == 1 and len({x.name for x in xs}) == 1:
        return xs[0], len(xs)
    match trace.origin(xs[0]):
        case Crop(), source if len(xs) % (length := source.size[axis]) == 0:
            count = len(xs) // length
            for i, x in enumerate(xs):
                margins = tuple((i // count, length - 1 - i // count) if a == axis else (0, 0) for a in range(3))
                layer = trace.origin(x)[0]
                if not (isinstance(layer, Crop) and (layer.inputs, layer.margins) == ((source.name,), margins)):
                    return None
            return source.seen_as(xs[0].axes), count
    return None
