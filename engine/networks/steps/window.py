"""How a model's patches are placed, weighted, mirrored and summed."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from .base import Axis


@dataclass(frozen=True, kw_only=True)
class SlidingWindow:
    """The settings of sliding-window inference, over patches of the model's `patch` size.

    With the `scheme` "znn", patches step by a fixed amount, the last ends at the far face, a short volume is mirrored
    out, and sums keep their precision. With "nnunet", patches are spread evenly, a short volume is centred among
    zeros, and the weights, the sums and the mean over folds are rounded to float16 wherever nnU-Net rounds them.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012
    scheme: Literal["znn", "nnunet"] = "znn"
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.25  # The share of a patch that the next one covers too.
    mirror_axes: Annotated[tuple[Axis, ...], Field(max_length=3)] = ()  # Each patch is averaged over flips of these.
