"""Which axis of a stored array is which."""

from collections.abc import Sequence

from ..engine.base.progress import log
from ..engine.errors import InputError
from .box import sizes_text

_MOST_CHANNELS = 16  # An unnamed axis that is longer than this is taken for space.
_MOST_COLOURS = 4
_LONGEST, _MOST_NAMED_CHANNELS = 1 << 24, 1 << 16  # No instrument gives more, but a damaged header may.


def named_axes(name: str, shape: Sequence[int], found: str | None, given: str | None) -> str | None:
    """Return a letter for each axis, or "?" for one in doubt: the user's, else the file's, else None."""
    if given is None:
        return _unrepeated(found.lower(), shape) if found is not None and len(found) == len(shape) else None
    axes = given.lower().replace(",", "").replace("1", "?")
    letters = axes.replace("?", "")
    is_valid = len(set(letters)) == len(letters) and {"y", "x"} <= set(letters) <= set("tczyx")
    if len(axes) != len(shape) or not is_valid:
        raise InputError(
            f"--axes {given} does not fit {name}, which is stored as {sizes_text(shape)}. Give a different letter of "
            f"t, c, z, y and x for each of its {len(shape)} axes, in that stored order, or 1 for a spare one."
        )
    return axes


def settle_axes(name: str, shape: Sequence[int], found: str | None, given: str | None, channels: int | None) -> str:
    """Return the `named_axes`, or else the only reading that the shape allows.

    Axes that come back as "?" have length 1. `channels` is the count that the caller expects, if any.
    """
    size, axes = sizes_text(shape), named_axes(name, shape, found, given) or _from_shape(name, shape, channels)
    for axis, length in zip(axes, shape, strict=True):
        if length > (most := _MOST_NAMED_CHANNELS if axis == "c" else _LONGEST):
            raise InputError(f"{name} is stored as {size} with axes {axes}, and znn takes up to {most:,} along {axis}.")
        if axis == "?" and length > 1:
            example = {3: "zyx or cyx", 4: "czyx, zcyx or zyxc, or tzyx for a time-lapse"}.get(len(shape), "tczyx")
            raise InputError(
                f"{name} is stored as {size}, and does not say which axes are channels and which are z, y and x. "
                f"Say it with --axes, such as {example}."
            )
    return axes


def _unrepeated(found: str, shape: Sequence[int]) -> str:
    """Keep each known letter on one axis. Of two with the same letter, one of length 1 gives way."""
    letters = ["?"] * len(shape)
    for letter in "tczyx":
        places = [place for place, axis in enumerate(found) if axis == letter]
        long = [place for place in places if shape[place] > 1] or places[-1:]
        if len(long) == 1:
            letters[long[0]] = letter
    return "".join(letters)


def _from_shape(name: str, shape: Sequence[int], channels: int | None) -> str:
    if len(shape) <= 3:
        return "zyx"[-len(shape) :]
    if shape[-1] == 1:
        return _from_shape(name, shape[:-1], channels) + "?"
    is_colour_section = len(shape) == 4 and shape[3] <= _MOST_COLOURS and min(shape[1:3]) > _MOST_CHANNELS
    if shape[0] == 1 and is_colour_section and channels in (None, shape[3]):
        channels = shape[3]
    elif shape[0] == 1:
        return "?" + _from_shape(name, shape[1:], channels)
    places = [place for place, length in enumerate(shape) if length == channels]
    places = places or [place for place, length in enumerate(shape) if length <= _MOST_CHANNELS]
    if len(shape) > 4 or len(places) != 1 or places[0] == 2:
        return "?" * len(shape)
    axes = "zyx"[: places[0]] + "c" + "zyx"[places[0] :]
    log.warning("%s does not name its axes. Reading it as %s; --axes says otherwise, with t for time.", name, axes)
    return axes
