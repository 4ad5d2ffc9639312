"""Steps that leave only some values: 0 and 1, or those of an integer type. The voxels stay floats."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...errors import InputError
from .arithmetic import ArithmeticStep, Measured, Values, by_channel

WholeType = Literal["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


@dataclass(frozen=True, kw_only=True)
class Binarize(ArithmeticStep):
    """Gives 1 where a value exceeds `threshold`, and 0 elsewhere."""

    type = "binarize"
    threshold: Values

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        return (voxels > by_channel(self.threshold, voxels)).astype(voxels.dtype)


@dataclass(frozen=True, kw_only=True)
class Cast(ArithmeticStep):
    """Rounds towards 0, within the range of `dtype`. A value beyond it is clipped, or refused if the step is `strict`.

    For "bool", every value but 0 becomes 1.
    """

    type = "cast"
    dtype: WholeType
    strict: bool = False

    def apply(self, voxels: np.ndarray, measured: Measured) -> np.ndarray:
        if self.dtype == "bool":
            return (voxels != 0).astype(voxels.dtype)
        whole, limits = np.trunc(voxels), np.iinfo(self.dtype)
        clipped = whole.clip(float(limits.min), float(limits.max))
        if self.strict and (beyond := voxels[clipped != whole]).size:
            raise InputError(
                f"The model takes {self.dtype} images, but this one has the value {beyond[0]:g}. "
                f"Scale it to the range from {limits.min} to {limits.max}, as the model's own images were."
            )
        return clipped
