"""How an ONNX graph sees a layer's output after Reshape, Transpose and Tile, none of which makes a layer by itself.

Each axis of the graph's tensor is a run of parts of the layer's axes n, c, z, y and x, the slowest first. So a
channels-last tensor is (n)(y)(x)(c). A pixel shuffle ends in (n)(c/4)(y, 2 of c)(x, 2 of c), and Keras's upsampling in
(n)(z, 2 copies)(y, 2 copies)(x, 2 copies)(c).
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from ....errors import InputError
from ....ops.node import AXES


class AxisPart(NamedTuple):
    """`size` positions along one of a layer's axes, which lie `step` apart."""

    letter: str
    size: int
    step: int = 1


View = tuple[tuple[AxisPart, ...], ...]


def copies(count: int) -> AxisPart:
    """Return the part along which a value is repeated."""
    return AxisPart("", count, 0)


def channels_first(rank: int) -> str:
    """Return the letters of a tensor with this many axes, as ONNX's convolutions take it: "ncyx" for four."""
    return "nc" + "zyx"[5 - rank :]


def channels_last(rank: int) -> str:
    """Return the letters of a tensor with this many axes, as Keras has it: "nyxc" for four."""
    return "n" + "zyx"[5 - rank :] + "c"


def view_of(letters: str, shape: Sequence[int]) -> View:
    """Return the view that shows these axes of an n,c,z,y,x shape, each of them whole."""
    return tuple((AxisPart(letter, shape[AXES.index(letter)]),) for letter in letters)


def shape_of(view: View) -> tuple[int, ...]:
    """Return the shape that ONNX sees."""
    return tuple(prod(part.size for part in axis) for axis in view)


def merged(*axes: Iterable[AxisPart]) -> tuple[AxisPart, ...]:
    """Return the fewest parts that run through the same values as these axes do, in the same order."""
    parts: list[AxisPart] = []
    for part in (part for axis in axes for part in axis if part.size > 1):
        if parts and (parts[-1].letter, parts[-1].step) == (part.letter, part.size * part.step):
            part = part._replace(size=parts.pop().size * part.size)
        parts.append(part)
    return tuple(parts)


def reshaped(view: View, shape: Sequence[int]) -> View:
    """Regroup a view's parts into another shape of as many values. An axis of length 1 is left with no part."""
    waiting, axes = list(merged(*view)), []
    for length in shape:
        axis = []
        while length > 1:
            part = waiting.pop(0)
            if length % part.size and part.size % length:
                raise InputError(mixed_up(shape))
            if part.size > length:
                waiting.insert(0, part._replace(size=part.size // length))
                part = AxisPart(part.letter, length, part.step * waiting[0].size)
            axis.append(part)
            length //= part.size
        axes.append(tuple(axis))
    return tuple(axes)


def mixed_up(shape: Sequence[int]) -> str:
    """Return the cause for refusing a tensor whose axes are not batch, channels and space."""
    return f"a Reshape gives the image the shape {tuple(shape)}, which mixes channels and space."


def shows(view: View, letters: str, shape: Sequence[int]) -> bool:
    """Tell whether a view shows all of an n,c,z,y,x shape as these axes. Those of length 1 may stand for each other."""
    whole = prod(shape) == prod(shape_of(view_of(letters, shape)))
    return whole and list(map(merged, view)) == list(map(merged, view_of(letters, shape)))


def upsampling(view: View, letters: str, shape: Sequence[int]) -> tuple[str, tuple[int, ...]] | None:
    """Return the type and z,y,x factor of the layer whose output, with these axes, is this view of its input."""
    axes = dict.fromkeys(AXES, tuple[AxisPart, ...]()) | dict(zip(letters, map(merged, view), strict=True))
    n, c, *space = map(merged, view_of(AXES, shape))
    if axes["n"] != n or any(axes[letter][: len(own)] != own for letter, own in zip("zyx", space, strict=True)):
        return None
    offsets = tuple(axes[letter][len(own) :] for letter, own in zip("zyx", space, strict=True))
    factor = shape_of(offsets)
    if axes["c"] == c and merged(*offsets) == (copies(prod(factor)),):
        return "resize", factor
    if merged(*offsets, axes["c"]) == c:
        return "unstack", factor
    return ("pixel_shuffle", factor) if merged(axes["c"], *offsets) == c else None
