"""Which axis of a stored array is which."""

from collections.abc import Sequence

from ..engine.errors import InputError
from ..engine.progress import log
from .box import sizes_text

_MOST_CHANNELS = 16  # An unnamed axis that is longer than this is taken for space.


def settle_axes(name: str, shape: Sequence[int], found: str | None, given: str | None, channels: int | None) -> str:
    """A letter for each axis: the user's, else the file's, else the only reading that the shape allows.

    Axes that come back as "t" or "?" have length 1. `channels` is the count that the caller expects, if any.
    """
    size = sizes_text(shape)
    if given is not None:
        axes = given.lower().replace(",", "")
        if len(axes) != len(shape) or len(set(axes)) < len(axes) or not {"y", "x"} <= set(axes) <= set("tczyx"):
            raise InputError(
                f"--axes {given} does not fit {name}, which is stored as {size}. Give a different letter of t, c, z, "
                f"y and x for each of its {len(shape)} axes, in that stored order."
            )
    elif found is not None and len(found) == len(shape):
        axes = "".join(axis if axis in "tczyx" and found.lower().count(axis) == 1 else "?" for axis in found.lower())
    else:
        axes = _from_shape(name, shape, channels)
    for axis, length in zip(axes, shape, strict=True):
        if axis == "t" and length > 1:
            raise InputError(
                f"{name} is stored as {size} with axes {axes}: it has {length} time points. Save each as a volume of "
                "its own. If that axis is really z or channels, say so with --axes."
            )
        if axis == "?" and length > 1:
            example = {3: "zyx or cyx", 4: "czyx, zcyx or zyxc"}.get(len(shape), "tczyx")
            raise InputError(
                f"{name} is stored as {size}, and does not say which axes are channels and which are z, y and x. "
                f"Say it with --axes, such as {example}."
            )
    return axes


def _from_shape(name: str, shape: Sequence[int], channels: int | None) -> str:
    if len(shape) <= 3:
        return "zyx"[-len(shape) :]
    if shape[0] == 1:
        return "?" + _from_shape(name, shape[1:], channels)
    if shape[-1] == 1:
        return _from_shape(name, shape[:-1], channels) + "?"
    places = [place for place, length in enumerate(shape) if length == channels]
    places = places or [place for place, length in enumerate(shape) if length <= _MOST_CHANNELS]
    if len(shape) > 4 or len(places) != 1 or places[0] == 2:
        return "?" * len(shape)
    axes = "zyx"[: places[0]] + "c" + "zyx"[places[0] :]
    log.warning("%s does not name its axes. Reading it as %s; --axes says otherwise.", name, axes)
    return axes
