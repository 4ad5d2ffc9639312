"""Steps that turn channels into label values, and label values into channels."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from .base import Step

_Values = Annotated[tuple[Annotated[int, Field(ge=-(2**63), lt=2**64)], ...], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class ToLabels(Step):
    """Gives each voxel the value of its largest channel (argmax), the first if several tie. It is a model's last step.

    One channel with two `values` gives the second where it exceeds `threshold`. With `regions`, which may overlap,
    a voxel takes the value of the last channel that exceeds `threshold`, or else 0.
    """

    type = "labels"
    places = ("after",)
    values: _Values
    regions: bool = False
    threshold: float = 0.5

    @property
    def dtype(self) -> np.dtype:
        """The smallest integer type that holds every value."""
        low, high = min(0, *self.values), max(self.values)
        return np.min_scalar_type(min(low, -high - 1) if low else high)

    def channels_after(self, channels: int) -> int:
        if len(self.values) != (2 if channels == 1 and not self.regions else channels):
            raise ValueError(f"{len(self.values)} value(s) do not suit {channels} channel(s)")
        if self.dtype.kind not in "iu":
            raise ValueError("no integer type holds its values")
        return 1

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        """Return one channel of labels for a c,z,y,x block."""
        values = (0, *self.values) if self.regions else self.values
        labels = np.full(voxels.shape[1:], values[0], self.dtype)
        if len(values) > len(voxels):
            for value, channel in zip(values[1:], voxels, strict=True):
                np.putmask(labels, channel > self.threshold, self.dtype.type(value))
        else:
            best = voxels[0].copy()
            for value, channel in zip(values[1:], voxels[1:], strict=True):
                np.putmask(labels, channel > best, self.dtype.type(value))
                np.maximum(best, channel, out=best)
        return labels[None]


@dataclass(frozen=True, kw_only=True)
class AppendLabels(Step):
    """Appends a channel of 0 and 1 for each of the `values`, from the labels of the model's `previous` stage.

    Those labels are reoriented and cropped with the image, and resampled by interpolating an indicator for each value.
    `order`, `order_z` and `separate_z` say how, as for `Resample`.
    """

    type = "append_labels"
    places = ("before",)
    values: _Values
    order: Literal[0, 1] = 1
    order_z: Literal[0] = 0
    separate_z: Literal["never", "anisotropic", "always"] = "never"

    def channels_after(self, channels: int) -> int:
        return channels + len(self.values)
