"""The layer types. Each is a frozen dataclass with keyword fields, such as `Conv(name=, inputs=, channels=, size=)`."""

from .activation import Activation, Dropout, PRelu
from .arithmetic import Add, Bias, Constant, Divide, L2Norm, Maxout, Mean, Multiply, Subtract, Sum
from .base import Layer, LayerError
from .convolution import Conv, ConvTranspose, same_padding
from .normalisation import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LocalResponseNorm
from .pooling import AveragePool, BlurPool, MaxPool, PixelShuffle, Resize, Unstack
from .recurrence import Gru, Recurrence, Recurrent
from .shaping import Concat, Crop, Pad, Slice

__all__ = [
    "Activation", "Add", "AveragePool", "BatchNorm", "Bias", "BlurPool", "Concat", "Constant", "Conv", "ConvTranspose",
    "Crop", "Divide", "Dropout", "GroupNorm", "Gru", "InstanceNorm", "L2Norm", "Layer", "LayerError", "LayerNorm",
    "LocalResponseNorm", "MaxPool", "Maxout", "Mean", "Multiply", "PRelu", "Pad", "PixelShuffle", "Recurrence",
    "Recurrent", "Resize", "Slice", "Subtract", "Sum", "Unstack", "same_padding",
]  # fmt: skip
