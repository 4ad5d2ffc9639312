"""The geometry of a convolution along one axis: which inputs each output reads, and how both fall into tiles."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ..records import Word, flatten, size_of


class TileSpan(NamedTuple):
    """Where a tile lies along one axis of a tensor, in voxels."""

    start: Word  # Its first voxel, counted from the start of the tensor's region. In padding, this is negative.
    low: Word  # Only the tile's voxels from `low` up to `high` are its own to read or write.
    high: Word


class AxisTile(NamedTuple):
    """Where a tile lies along one axis, in the input and in the output."""

    input: TileSpan
    output: TileSpan


OUTPUT_SPAN = size_of(TileSpan)  # The offset of `AxisTile.output`, in bytes.


class Pattern(NamedTuple):
    """The one form that strided, dilated and transposed convolutions all take.

    Outputs come in periods, with one output for each phase:

        out[period * len(phases) + phase] = sum(w[tap] * in[period * step + offset] for tap, offset in phases[phase])
    """

    taps: int
    step: int
    phases: tuple[tuple[tuple[int, int], ...], ...]

    def inputs(self, periods: int) -> int:
        """Return the number of inputs that a tile of this many periods spans."""
        return (periods - 1) * self.step + max(offset for phase in self.phases for _, offset in phase) + 1

    def outputs(self, periods: int) -> int:
        """Return the number of outputs in a tile of this many periods."""
        return periods * len(self.phases)


@dataclass(frozen=True)
class Stencil:
    """One axis of a convolution: y[o] = sum(w[t] * x[o * stride + t * dilation - before]), or its adjoint in x."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    transposed: bool = False

    @property
    def spacing(self) -> int:
        """The number of interleaved grids on each of which a dilated convolution without a stride is a dense one."""
        return self.dilation if self.stride == 1 else 1

    @property
    def _span(self) -> int:
        return (self.taps - 1) * self.dilation

    @cached_property
    def pattern(self) -> Pattern:
        offsets = [(tap, tap * self.dilation // self.spacing) for tap in range(self.taps)]
        if not self.transposed:
            return Pattern(self.taps, self.stride, (tuple(offsets),))
        s, back = self.stride, offsets[-1][1] // self.stride
        return Pattern(
            self.taps, 1, tuple(tuple((t, back - o // s) for t, o in offsets if o % s == r) for r in range(s))
        )

    def reach(self, out: range) -> tuple[int, int]:
        """Return the start and stop of the inputs that these outputs read, with padding. Fewer never read more."""
        if self.transposed:
            first, last = ((edge + self.before) // self.stride for edge in (out[0], out[-1]))
            return min(-((self._span - out[0] - self.before) // self.stride), first), last + 1
        return out[0] * self.stride - self.before, out[-1] * self.stride - self.before + self._span + 1

    def tile_count(self, periods: int, outputs: int) -> int:
        """Return an upper bound on the number of rows of `tiles`, for outputs that start a period."""
        each, longer = divmod(outputs, self.spacing)
        size = self.pattern.outputs(periods)
        return longer * -(-(each + 1) // size) + (self.spacing - longer) * -(-each // size)

    @lru_cache(1024)  # noqa: B019  (The slabs of a tile differ only along z.)
    def tiles(self, periods: int, source: range, target: range, flush: bool = False) -> np.ndarray:
        """Return a table with an `AxisTile` for each tile that covers the outputs in `target`.

        `source` is the range of inputs that is held. If tiles are to be `flush`, the last ones step back rather than
        stick out, so that their inputs are whole.
        """
        gap, size = self.spacing, self.pattern.outputs(periods)
        first = target.start - (target.start + self.before) % len(self.pattern.phases)
        out = np.concatenate([np.arange(first + grid, target.stop, size * gap) for grid in range(gap)])
        out.sort()
        unit = gap * len(self.pattern.phases)
        excess = (out + size * gap - target.stop) // unit
        back = flush * (out - first >= size * gap) * excess.clip(0) * unit
        out -= back
        if self.transposed:
            start = (out + self.before) // self.stride - self._span // self.stride
        else:
            start = out * self.stride - self.before

        def spans(at: np.ndarray, region: range, length: int) -> TileSpan:
            low, high = ((-((at - edge) // gap)).clip(0, length) for edge in (region.start, region.stop))
            return TileSpan(at - region.start, low, high)

        read, written = spans(start, source, self.pattern.inputs(periods)), spans(out, target, size)
        return np.stack(flatten(AxisTile(read, written._replace(low=np.maximum(written.low, back // gap)))), 1)
