"""Steps whose statistics are those of the model's input as it was opened, and not of the voxels that they change."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ...errors import InputError
from .arithmetic import ArithmeticStep, ClipPercentiles, Measured, Pooled, ScaleRange, Standardize, by_channel
from .base import Finite


@dataclass(frozen=True, kw_only=True)
class ReferencedStep(ArithmeticStep):
    """A step that measures `input_count` channels of the input, from the channel `input_first` on."""

    input_first: Annotated[int, Field(ge=0)] = 0
    input_count: Annotated[int, Field(ge=1)] = 1
    over: Pooled = "zyx"

    def reference(self, voxels: np.ndarray, measured: Measured) -> Measured:
        """Return the statistics of those channels, for a block that they must broadcast against."""
        if "c" not in self.over and self.input_count not in (1, len(voxels)):
            raise InputError(
                f"The model's step '{self.type}' takes statistics of {self.input_count} channels for {len(voxels)}. "
                "Give another model."
            )
        return measured.of_input(range(self.input_first, self.input_first + self.input_count))


@dataclass(frozen=True, kw_only=True)
class StandardizeByInput(ReferencedStep, Standardize):
    """Computes (x - mean) / (std + `eps`) with the input's mean and standard deviation."""

    type = "standardize_by_input"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        return super().apply(voxels, self.reference(voxels, measured))


@dataclass(frozen=True, kw_only=True)
class ScaleRangeByInput(ReferencedStep, ScaleRange):
    """Computes (x - low) / (high - low + `eps`) with the input's values at two percentiles."""

    type = "scale_range_by_input"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        return super().apply(voxels, self.reference(voxels, measured))


@dataclass(frozen=True, kw_only=True)
class ScaleToInput(ReferencedStep):
    """Computes x × (std + `eps`) + mean with the input's mean and standard deviation, which undoes a z-score."""

    type = "scale_to_input"
    eps: Annotated[Finite, Field(ge=0)] = 0.0

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        mean, std = self.reference(voxels, measured).moments(self.over)
        return voxels * by_channel(std + self.eps, voxels) + by_channel(mean, voxels)


@dataclass(frozen=True, kw_only=True)
class ClipPercentilesByInput(ReferencedStep, ClipPercentiles):
    """Limits the values to the input's at two percentiles."""

    type = "clip_percentiles_by_input"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        return super().apply(voxels, self.reference(voxels, measured))
