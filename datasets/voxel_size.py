"""A voxel size as a user gives it: z,y,x in nm, or as text that may end in a unit, such as '0.5,0.2,0.2um'."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import inf

from ..engine.base.progress import log
from ..engine.base.shared_options import Shaped, numbers
from ..engine.errors import InputError
from .formats.units import nanometres

_SIDE = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_TEXT = re.compile(rf"{_SIDE},{_SIDE},{_SIDE}([^\W\d]*)\s*")


def has_unit(given: object) -> bool:
    """Tell whether a voxel size is text that ends in a unit."""
    return isinstance(given, str) and given.strip()[-1:].isalpha()


def in_nanometres(given: str | Sequence[float] | Shaped) -> tuple[float, ...]:
    """Return the z,y,x sides of a voxel in nm, from any spelling."""
    with suppress(ValueError):
        match = _TEXT.fullmatch(given) if isinstance(given, str) else None
        sides, unit = (map(float, match.groups()[:3]), match[4]) if match else (map(float, numbers(given)), "")
        z, y, x = ((nanometres(side, unit) or 0.0) if unit else side for side in sides)
        if all(0 < side < inf for side in (z, y, x)):
            return z, y, x
    raise InputError(
        f"The voxel size needs three numbers above 0, Z,Y,X, such as 40,4,4 in nm or 0.5,0.2,0.2um, not '{given}'. "
        "For a 2D picture, give any Z."
    )


def question_unit(given: str | Sequence[float]) -> None:
    """Warn that bare numbers below 1 are taken for nm. That is right in cryo-EM, but elsewhere µm are more likely."""
    sides = in_nanometres(given)
    if min(sides) < 1 and not has_unit(given):
        text = ",".join(f"{side:g}" for side in sides)
        log.warning(f"Taking the voxel size {text} to be in nm. If those are µm, write {text}um.")
