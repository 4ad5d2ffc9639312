"""The geometry of a convolution along one axis: which inputs each output reads, and how both fall into tiles."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Pattern(NamedTuple):
    """The one form that strided, dilated and transposed convolutions all take.

    Outputs come in groups, with one output for each phase:

        out[group * len(phases) + phase] = sum(w[tap] * in[group * step + offset] for tap, offset in phases[phase])
    """

    taps: int
    step: int
    phases: tuple[tuple[tuple[int, int], ...], ...]

    def inputs(self, groups: int) -> int:
        return (groups - 1) * self.step + max(offset for phase in self.phases for _, offset in phase) + 1

    def outputs(self, groups: int) -> int:
        return groups * len(self.phases)


@dataclass(frozen=True)
class Stencil:
    """y[o] = sum(w[t] * x[o * stride + t * dilation - before]), or the adjoint of that in x."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    transposed: bool = False

    @property
    def spacing(self) -> int:
        """Without a stride, a dilated convolution is a dense one on each of this many interleaved grids."""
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
        """The start and stop of the inputs that these outputs read, padding included. Fewer never read more."""
        if self.transposed:
            first, last = ((edge + self.before) // self.stride for edge in (out[0], out[-1]))
            return min(-((self._span - out[0] - self.before) // self.stride), first), last + 1
        return out[0] * self.stride - self.before, out[-1] * self.stride - self.before + self._span + 1

    def tile_count(self, groups: int, outputs: int) -> int:
        """At least as many as `tiles` gives for outputs that start a group."""
        each, longer = divmod(outputs, self.spacing)
        size = self.pattern.outputs(groups)
        return longer * -(-(each + 1) // size) + (self.spacing - longer) * -(-each // size)

    def tiles(self, groups: int, source: range, target: range, flush: bool = False) -> np.ndarray:
        """A row for each tile that covers `target`: (start, low, high) in the source, then in the target.

        Starts count from the start of the range. Only a tile's voxels from low to high are its own to read or write.
        If tiles are to be `flush`, the last ones step back rather than stick out, so that their windows are whole.
        """
        gap, size = self.spacing, self.pattern.outputs(groups)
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
        columns = []
        for at, span, length in ((start, source, self.pattern.inputs(groups)), (out, target, size)):
            columns += [at - span.start, *((-((at - edge) // gap)).clip(0, length) for edge in (span.start, span.stop))]
        columns[4] = np.maximum(columns[4], back // gap)
        return np.stack(columns, 1)
