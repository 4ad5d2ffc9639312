"""The steps that a model carries before and after its network (pre- and post-processing), as plain data.

Each kind is one frozen dataclass, which `Step` registers by its `type`. `engine/inference/steps` runs them block by
block. A new step of arithmetic is one more subclass of `ArithmeticStep`, and needs nothing there.
"""

from .arithmetic import (
    ArithmeticStep,
    Clip,
    ClipPercentiles,
    Measured,
    NanToZero,
    Scale,
    ScaleRange,
    Sigmoid,
    Softmax,
    Standardize,
)
from .base import Step
from .casting import Binarize, Cast
from .labels import AppendLabels, ToLabels
from .referenced import ClipPercentilesByInput, ScaleRangeByInput, ScaleToInput, StandardizeByInput
from .spatial import CropToNonzero, Reorient, Resample, ResampleBack
from .window import SlidingWindow

__all__ = [
    "AppendLabels",
    "ArithmeticStep",
    "Binarize",
    "Cast",
    "Clip",
    "ClipPercentiles",
    "ClipPercentilesByInput",
    "CropToNonzero",
    "Measured",
    "NanToZero",
    "Reorient",
    "Resample",
    "ResampleBack",
    "Scale",
    "ScaleRange",
    "ScaleRangeByInput",
    "ScaleToInput",
    "Sigmoid",
    "SlidingWindow",
    "Softmax",
    "Standardize",
    "StandardizeByInput",
    "Step",
    "ToLabels",
]
