"""Whether a model's lists of steps can run."""

from collections.abc import Sequence

from ...errors import InputError
from .arithmetic import Standardize
from .base import Step
from .labels import AppendLabels, ToLabels
from .spatial import CropToNonzero, Reorient, Resample, ResampleBack

MAX_STEPS = 200  # In each list.


def check_order(before: Sequence[Step], after: Sequence[Step]) -> None:
    """Raise InputError unless each step stands where it can run and be undone."""
    for place, steps in (("before", before), ("after", after)):
        if len(steps) > MAX_STEPS:
            raise InputError(f"The model has {len(steps):,} steps {place} its network; the limit is {MAX_STEPS}.")
        for step in steps:
            if place not in step.places:
                raise InputError(f"The model's step '{step.type}' cannot stand {place} the network.")
    kinds = [type(step) for step in (*before, *after)]
    for kind in (CropToNonzero, Resample, AppendLabels, ToLabels):
        if kinds.count(kind) > 1:
            raise InputError(f"A model may have the step '{kind.type}' only once.")
    if kinds.count(Resample) != kinds.count(ResampleBack):
        raise InputError("A model that has one of the steps 'resample' and 'resample_back' must have the other, once.")
    if ToLabels in kinds[:-1]:
        raise InputError("The step 'labels' must be a model's last.")
    ranks = [rank for rank in map(_rank, before) if rank is not None]
    if ranks != sorted(ranks):
        raise InputError(
            "A model must reorient and crop first, then take masked z-scores, then resample, then append labels."
        )


def check_channels(steps: Sequence[Step], channels: int) -> None:
    """Raise InputError unless each step suits the channels that reach it, of which the first gets so many."""
    for step in steps:
        try:
            channels = step.channels_after(channels)
        except ValueError as error:
            raise InputError(f"The model's step '{step.type}' is wrong: {error}.") from None


def _rank(step: Step) -> int | None:
    """Return a step's place in the order of those that depend on the grid, or None if it may stand anywhere."""
    if isinstance(step, Standardize) and step.masked:
        return 1
    return {Reorient: 0, CropToNonzero: 0, Resample: 2, AppendLabels: 3}.get(type(step))
