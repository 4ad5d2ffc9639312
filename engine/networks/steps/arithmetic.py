"""Steps that compute each voxel from its own values, and perhaps from statistics of the whole volume."""

from dataclasses import dataclass, fields
from math import ceil
from typing import Annotated, Literal, Protocol

import numpy as np
from pydantic import Field

from .base import Finite, Step

Values = Finite | tuple[Finite, ...]  # One number for all of a step's channels, or one for each.
Pooled = Literal["zyx", "czyx", "yx", "cyx"]  # The axes that a statistic spans: "zyx" gives one for each channel.
Percent = Annotated[float, Field(ge=0, le=100)]
_Epsilon = Annotated[Finite, Field(ge=0)]
_LEAST_DIVISOR = 1e-8


class Measured(Protocol):
    """What a step may know of the whole volume that reaches it. Each result broadcasts against the step's block."""

    def moments(self, over: Pooled, masked: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation (divided by N), of all voxels or of those in the mask."""

    def percentile(self, percent: float, over: Pooled) -> np.ndarray:
        """Return what `numpy.percentile` would."""

    def count(self, over: Pooled) -> int:
        """Return the number of values from which each statistic is taken."""

    def of_input(self, channels: range) -> "Measured":
        """Return the same for some channels of the model's input, before any step."""

    def mask(self) -> np.ndarray:
        """Return the block's part of the mask that `CropToNonzero` found. It is all True without that step."""


@dataclass(frozen=True, kw_only=True)
class ArithmeticStep(Step):
    """A step that changes the values of some `channels`, by default all, and leaves the grid as it is."""

    channels: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)] | None = None

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        """Return the result for a c,z,y,x block of floats, which holds only its channels and must not be changed."""
        raise NotImplementedError

    def channels_after(self, channels: int) -> int:
        if max(self.channels or (0,)) >= channels:
            raise ValueError(f"there are only {channels} channel(s)")
        for setting in fields(self):
            values = getattr(self, setting.name)
            if isinstance(values, tuple) and len(values) != len(self.channels or range(channels)):
                raise ValueError(f"'{setting.name}' needs one number, or one for each channel")
        return channels


def by_channel(values: Values | np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Return a setting or a statistic in the type of a c,z,y,x block, shaped to broadcast against it."""
    array = np.asarray(values, voxels.dtype)
    return array if array.ndim == 4 else array.reshape(-1, 1, 1, 1)


@dataclass(frozen=True, kw_only=True)
class NanToZero(ArithmeticStep):
    """Replaces NaN and infinite values with 0. Unless it is a model's first step, a volume that has any is refused."""

    type = "nan_to_zero"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        is_finite = np.isfinite(voxels)
        return voxels if is_finite.all() else np.where(is_finite, voxels, 0)


@dataclass(frozen=True, kw_only=True)
class Clip(ArithmeticStep):
    """Limits the values to the range from `low` to `high`."""

    type = "clip"
    low: Values | None = None
    high: Values | None = None

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        low, high = -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high
        return voxels.clip(by_channel(low, voxels), by_channel(high, voxels))


@dataclass(frozen=True, kw_only=True)
class ClipPercentiles(ArithmeticStep):
    """Limits the values to the volume's own at two percentiles, which are found by NumPy's `method`."""

    type = "clip_percentiles"
    low_percentile: Percent | None = None
    high_percentile: Percent | None = None
    over: Pooled = "zyx"
    method: Literal["linear", "inverted_cdf"] = "linear"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        for percent, limit in (self.low_percentile, np.maximum), (self.high_percentile, np.minimum):
            if percent is not None:
                voxels = limit(voxels, by_channel(self._value_at(percent, measured), voxels))
        return voxels

    def _value_at(self, percent: float, measured: Measured) -> np.ndarray:
        if self.method == "inverted_cdf":  # The linear percentile that falls exactly on the value of this rank.
            count = measured.count(self.over)
            percent = 100 * max(ceil(percent / 100 * count) - 1, 0) / max(count - 1, 1)
        return measured.percentile(percent, self.over)


@dataclass(frozen=True, kw_only=True)
class Scale(ArithmeticStep):
    """Computes x × `gain` + `offset`."""

    type = "scale"
    gain: Values = 1.0
    offset: Values = 0.0

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        return voxels * by_channel(self.gain, voxels) + by_channel(self.offset, voxels)


@dataclass(frozen=True, kw_only=True)
class Standardize(ArithmeticStep):
    """Computes the z-score (x - `mean`) / (`std` + `eps`). Whichever of the two is None is the volume's own.

    If `masked`, only the voxels in the mask of `CropToNonzero` are measured and changed.
    """

    type = "standardize"
    mean: Values | None = None
    std: Values | None = None
    over: Pooled = "zyx"
    masked: bool = False
    eps: _Epsilon = 0.0

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        mean = measured.moments(self.over, self.masked)[0] if self.mean is None else self.mean
        std = measured.moments(self.over, self.masked)[1] if self.std is None else self.std
        scores = _divided(voxels - by_channel(mean, voxels), by_channel(std, voxels) + self.eps)
        return np.where(measured.mask(), scores, voxels) if self.masked else scores


@dataclass(frozen=True, kw_only=True)
class ScaleRange(ArithmeticStep):
    """Computes (x - low) / (high - low + `eps`), where low and high are the volume's values at two percentiles."""

    type = "scale_range"
    low_percentile: Percent = 0.0
    high_percentile: Percent = 100.0
    over: Pooled = "zyx"
    eps: _Epsilon = 0.0

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        ends = self.low_percentile, self.high_percentile
        low, high = (by_channel(measured.percentile(percent, self.over), voxels) for percent in ends)
        return _divided(voxels - low, high - low + self.eps)


@dataclass(frozen=True, kw_only=True)
class Sigmoid(ArithmeticStep):
    """Turns each channel's logit into a probability: 1 / (1 + exp(-x))."""

    type = "sigmoid"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-voxels))


@dataclass(frozen=True, kw_only=True)
class Softmax(ArithmeticStep):
    """Turns logits into probabilities that add up to 1 over the channels."""

    type = "softmax"

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        powers = np.exp(voxels - voxels.max(axis=0))
        return powers / sum(powers)  # NumPy's own sum would add in an order that depends on the block's shape.


def _divided(voxels: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """Divide in place. A constant volume has no spread, so the divisor has a floor."""
    return np.divide(voxels, np.maximum(divisor, _LEAST_DIVISOR), out=voxels)
