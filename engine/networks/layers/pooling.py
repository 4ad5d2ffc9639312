"""Layers that change the resolution, or could."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import floor, prod

from ... import ops
from ...ops import Node
from .base import MAX_TAPS, NO_PADDING, ONES, Layer, Padding, Scope, Triple
from .convolution import same_padding
from .span import Frame, Span

MAX_WINDOW = 1 << 24  # Up to here, float32 holds the number of each tap exactly.
MAX_BLUR = 15


@dataclass(frozen=True, kw_only=True)
class Pool(Layer):
    """The stride defaults to the size. With `ceil`, a last window that sticks out is kept, and clipped."""

    size: Triple
    stride: Triple | None = None
    padding: Padding = NO_PADDING
    ceil: bool = False

    def check(self) -> None:
        self.voxels(1, "size")
        self.voxels(0, "padding")
        self.require(min(self.steps) >= 1, "stride must be at least 1.")
        self.at_most(prod(self.size), MAX_WINDOW, "voxels in its window")
        self.at_most(prod(self.size) // prod(self.steps), MAX_TAPS, "windows over each voxel")

    def check_padding(self) -> None:
        """Refuse windows that hold only padding, which have neither a maximum nor a mean."""
        inside = all(max(pair) < self.extent(axis) for axis, pair in enumerate(self.padding))
        self.require(inside, "its padding must be narrower than its window. For a wider border, add a pad layer.")

    @property
    def steps(self) -> Triple:
        return self.stride or self.size

    def extent(self, axis: int) -> int:
        return self.size[axis]

    def span(self, span: Span, axis: int) -> Span:
        return span.windowed(self.extent(axis), self.steps[axis], *self.padding[axis], self.ceil)


@dataclass(frozen=True, kw_only=True)
class MaxPool(Pool):
    """With a stride of 1 this is ZNN's max filter."""

    type = "max_pool"
    dilation: Triple = ONES

    def check(self) -> None:
        super().check()
        self.voxels(1, "dilation")
        self.check_padding()

    def extent(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.max_pool(
            xs[0], self.size, stride=self.steps, dilation=self.dilation, padding=self.padding, ceil=self.ceil
        )


@dataclass(frozen=True, kw_only=True)
class AveragePool(Pool):
    """The mean of each window."""

    type = "average_pool"
    count_padding: bool = False

    def check(self) -> None:
        super().check()
        if not self.count_padding:
            self.check_padding()

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.average_pool(
            xs[0], self.size, stride=self.steps, padding=self.padding, ceil=self.ceil, count_padding=self.count_padding
        )


@dataclass(frozen=True, kw_only=True)
class BlurPool(Layer):
    """Subsamples without aliasing: it blurs by a binomial filter of `size`, with a mirrored border."""

    type = "blur_pool"
    size: Triple = (3, 3, 3)
    stride: Triple = (2, 2, 2)

    def check(self) -> None:
        self.voxels(1, "size", "stride")
        self.at_most(max(self.size), MAX_BLUR, "voxels along a side of its filter")

    def span(self, span: Span, axis: int) -> Span:
        return span.windowed(self.size[axis], self.stride[axis], *same_padding(self.size)[axis])

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.blur_pool(xs[0], self.size, self.stride)


@dataclass(frozen=True, kw_only=True)
class Resize(Layer):
    """By `factor`, or to the size of a second input. `coordinates` and `rounding` take the names of ONNX."""

    type = "resize"
    arity = (1, 2)
    inputs_read = 1
    factor: tuple[float, float, float] | None = None
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"

    def check(self) -> None:
        self.require((self.factor is None) == (len(self.inputs) == 2), "give either a factor or a second input.")
        self.require(all(1 / 64 <= f <= 64 for f in self.factor or ()), "factor must lie between 1/64 and 64.")
        self.one_of("mode", ("nearest", "linear"))
        self.one_of("coordinates", ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"))
        self.one_of("rounding", ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))

    @property
    def ratios(self) -> list[Fraction]:
        return [Fraction(f).limit_denominator(64) for f in self.factor or ()]

    def frame(self, *frames: Frame) -> Frame:
        goals = frames[1] if len(frames) == 2 else super().frame(frames[0])
        return tuple(self.reach(span, goal) if span else goal for span, goal in zip(frames[0], goals, strict=True))

    def span(self, span: Span, axis: int) -> Span:
        return span.scaled(self.ratios[axis])

    def reach(self, span: Span, goal: Span | None) -> Span | None:
        if goal is None:
            return None
        gap = span.step - goal.step
        blur = span.step // 2 if gap and self.mode == "linear" else 0
        first, last = span.first - max(gap, Fraction()) - blur, span.last - min(gap, Fraction()) + blur
        return replace(goal, first=first, last=last, padded=span.padded)

    def build(self, scope: Scope, *xs: Node) -> Node:
        shape = xs[-1].shape[2:]
        if self.factor:
            shape = tuple(floor(n * ratio) for n, ratio in zip(shape, self.ratios, strict=True))
        return ops.resize(xs[0], shape, mode=self.mode, coordinates=self.coordinates, rounding=self.rounding)


@dataclass(frozen=True, kw_only=True)
class Unstack(Layer):
    """Depth to space. The output channel varies fastest within the input's channels."""

    type = "unstack"
    factor: Triple

    def check(self) -> None:
        self.at_least(1, "factor")

    def width(self, *channels: int) -> int:
        block = prod(self.factor)
        self.require(channels[0] % block == 0, f"its {channels[0]} input channels are no multiple of {block}.")
        return channels[0] // block

    def span(self, span: Span, axis: int) -> Span:
        return span.scaled(self.factor[axis]).moved(0, 1 - self.factor[axis], 0)

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.unstack(xs[0], self.factor)


class PixelShuffle(Unstack):
    """Depth to space as in PyTorch and MONAI. The output channel varies slowest within the input's channels."""

    type = "pixel_shuffle"

    def width(self, *channels: int) -> int:
        return super().width(self.mixing(channels[0]))

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.pixel_shuffle(xs[0], self.factor)
