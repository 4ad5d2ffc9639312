"""Ops that read a small window of each channel: pooling, resizing and mirrored borders.

A window is the product of one table for each axis, so padding, rounding and adjoints are all a matter of tables.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb, prod

import numpy as np

from ..kernels.threads import Launch
from ..kernels.window import reduce_windows
from .node import LoweringContext, Node, Op, Region, Shape, ShapeError

Triple = Sequence[int]
NO_PADDING = ((0, 0),) * 3


@dataclass(frozen=True, eq=False)
class AxisTable:
    """The input positions that each output position on an axis reads, each with a weight or a tap's number."""

    size: int  # The input's length.
    sources: np.ndarray  # (outputs, taps), always within the input
    values: np.ndarray
    blank: float  # The value of an entry that only fills its row.

    @classmethod
    def of(cls, size: int, sources: np.ndarray, values: np.ndarray | float, blank: float = 0.0) -> "AxisTable":
        """Build a table in which entries outside the input are blank, and read their row's first real entry."""
        inside = (sources >= 0) & (sources < size)
        first = np.take_along_axis(sources, inside.argmax(1)[:, None], 1).clip(0, size - 1)
        return cls(size, np.where(inside, sources, first), np.where(inside, values, blank), blank)

    @cached_property
    def unblanked(self) -> "AxisTable":
        """The same table, in which each blank entry takes the value of the entry that it repeats."""
        real = self.values != self.blank
        return replace(
            self, values=np.where(real, self.values, np.take_along_axis(self.values, real.argmax(1)[:, None], 1))
        )

    @cached_property
    def transposed(self) -> "AxisTable":
        """The table of the adjoint, which lists the outputs that read each input."""
        outputs, taps = np.nonzero(self.values != self.blank)
        order = np.argsort(self.sources[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        rows = self.sources[outputs, taps]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        sources = np.full((self.size, columns.max() + 1), -1)
        values = np.full(sources.shape, self.blank)
        sources[rows, columns], values[rows, columns] = outputs, self.values[outputs, taps]
        return AxisTable.of(len(self.sources), sources, values, self.blank)


@dataclass(frozen=True, eq=False)
class ReduceWindow(Op):
    """A reduction of each window to one value, which depends on `mode`:

    sum      the weighted sum
    max      the maximum
    argmax   the number of the tap that holds the maximum
    gather   the first input, at the tap that the second names
    scatter  the adjoint of gather
    """

    mode: str
    tables: tuple[AxisTable, ...]
    fuses = True

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:2], *(len(table.sources) for table in self.tables))

    def needs(self, node: Node, region: Region) -> list[Region]:
        rows = [table.sources[span.start : span.stop] for table, span in zip(self.tables, region[2:], strict=True)]
        read = (*region[:2], *(range(int(each.min()), int(each.max()) + 1) for each in rows))
        return [read, region if self.mode == "gather" else read][: len(node.inputs)]

    def _derivative(self, node: Node, i: int, change: Node, adjoint: bool) -> Node | None:
        if self.mode == "argmax" or i == 1:
            return None
        tables = tuple(table.transposed for table in self.tables) if adjoint else self.tables
        if self.mode == "sum":
            return ReduceWindow("sum", tables)(change)
        finder = ReduceWindow("argmax", tuple(table.unblanked for table in self.tables))
        indices = finder(*node.inputs) if self.mode == "max" else node.inputs[1]
        return ReduceWindow("scatter" if (self.mode == "scatter") != adjoint else "gather", tables)(change, indices)

    def jvp(self, node: Node, i: int, tangent: Node) -> Node | None:
        return self._derivative(node, i, tangent, False)

    def vjp(self, node: Node, i: int, dy: Node, wanted: Sequence[bool]) -> Node | None:
        return self._derivative(node, i, dy, True)

    def is_sibling_of(self, node: Node, other: Node) -> bool:
        """Tell whether this is the argmax of `other`'s maximum, so that both are found together."""
        if self.mode != "argmax" or not isinstance(other.op, ReduceWindow) or other.op.mode != "max":
            return False
        return self.tables == tuple(table.unblanked for table in other.op.tables)

    def lower(self, node: Node, site: LoweringContext) -> list[Launch]:
        region, windows = site.region(node), {each.op: each for each in (node, *site.siblings)}
        ops, needs = [op for op in windows if isinstance(op, ReduceWindow)], self.needs(node, region)
        tables = [
            (table.sources[span.start : span.stop] - read.start, table.values[span.start : span.stop])
            for table, span, read in zip(ops[-1].tables, region[2:], needs[0][2:], strict=True)
        ]
        epilogues = {op.mode: site.sink(windows[op]) for op in ops}
        return reduce_windows(epilogues, list(map(site.array, node.inputs, needs)), tables, site.workspace)


def _positions(
    x: Node, size: Triple, stride: Triple, dilation: Triple, padding: Sequence[Triple], ceil: bool
) -> list[np.ndarray]:
    """Return the input position of each tap of each window, for each axis."""
    positions = []
    for axis, n, k, s, d, (before, after) in zip("zyx", x.shape[2:], size, stride, dilation, padding, strict=True):
        count = (n + before + after - (k - 1) * d - 1 + (s - 1) * ceil) // s + 1
        count -= ceil and (count - 1) * s >= n + before  # No window starts beyond the input.
        if count < 1:
            raise ShapeError(f"A window of {(k - 1) * d + 1} voxels along {axis} does not fit in {n}.")
        positions.append(np.arange(count)[:, None] * s + np.arange(k) * d - before)
    return positions


def max_pool(
    x: Node,
    size: Triple,
    stride: Triple | None = None,
    dilation: Triple = (1, 1, 1),
    padding: Sequence[Triple] = NO_PADDING,
    ceil: bool = False,
) -> Node:
    """Take the maximum of each window. Stride 1 makes a max filter. A tie goes to the lowest x, then y, then z."""
    positions = _positions(x, size, stride or size, dilation, padding, ceil)
    taps = [np.arange(k) * prod(size[:i]) for i, k in enumerate(size)]
    tables = [AxisTable.of(n, at, tap, -np.inf) for n, at, tap in zip(x.shape[2:], positions, taps, strict=True)]
    return ReduceWindow("max", tuple(tables))(x)


def average_pool(
    x: Node,
    size: Triple,
    stride: Triple | None = None,
    padding: Sequence[Triple] = NO_PADDING,
    ceil: bool = False,
    count_padding: bool = False,
) -> Node:
    """Take the mean of each window. Padding counts as zeros if `count_padding`, and is otherwise left out."""
    positions = _positions(x, size, stride or size, (1, 1, 1), padding, ceil)
    tables = []
    for n, at, (_, after) in zip(x.shape[2:], positions, padding, strict=True):
        counted = at < n + after if count_padding else (at >= 0) & (at < n)
        tables.append(AxisTable.of(n, at, 1 / counted.sum(1, keepdims=True)))
    return ReduceWindow("sum", tuple(tables))(x)


def binomial(size: int) -> np.ndarray:
    """Return the binomial filter of this length, such as 1/4, 1/2, 1/4."""
    return np.array([comb(size - 1, i) / 2 ** (size - 1) for i in range(size)])


def blur_pool(x: Node, size: Triple, stride: Triple) -> Node:
    """Blur by a binomial filter and subsample (Zhang, 2019). The border is mirrored, with any odd voxel at the end."""
    tables = []
    for n, k, s in zip(x.shape[2:], size, stride, strict=True):
        mirrored = np.pad(np.arange(n), ((k - 1) // 2, k // 2), "reflect")
        tables.append(AxisTable.of(n, mirrored[np.arange(0, n, s)[:, None] + np.arange(k)], binomial(k)))
    return ReduceWindow("sum", tuple(tables))(x)


# Where output position i of m lies among n inputs, and how to round that. The names are ONNX's.
COORDINATES: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "asymmetric": lambda i, m, n: i * n / m,
    "half_pixel": lambda i, m, n: (i + 0.5) * n / m - 0.5,
    "pytorch_half_pixel": lambda i, m, n: ((i + 0.5) * n / m - 0.5) * (m > 1),
    "align_corners": lambda i, m, n: i * (n - 1) / max(m - 1, 1),
}
ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


def resize(
    x: Node, shape: Triple, mode: str = "nearest", coordinates: str = "asymmetric", rounding: str = "floor"
) -> Node:
    """Resample to a z,y,x shape, by `nearest` or `linear` interpolation."""
    positions = []
    for n, m in zip(x.shape[2:], shape, strict=True):
        at = COORDINATES[coordinates](np.arange(m), m, n).clip(0, n - 1)
        positions.append(ROUNDING[rounding](at) if mode == "nearest" or n == m else at)
    return resample(x, positions)


def resample(x: Node, positions: Sequence[np.ndarray]) -> Node:
    """Read a tensor at these positions along z, y and x, in voxels, and interpolate linearly between voxels."""
    tables = []
    for n, along in zip(x.shape[2:], positions, strict=True):
        at = np.asarray(along, float)[:, None]
        sources = at.astype(int) + np.arange(2 if (at % 1).any() else 1)
        tables.append(AxisTable.of(n, sources, 1 - abs(at - sources)))
    return ReduceWindow("sum", tuple(tables))(x)


def _gather(x: Node, sources: Sequence[np.ndarray]) -> Node:
    return ReduceWindow("sum", tuple(AxisTable.of(n, at, 1.0) for n, at in zip(x.shape[2:], sources, strict=True)))(x)


def extend(x: Node, padding: Sequence[Triple], mode: str) -> Node:
    """Pad with the tensor's own values, in one of NumPy's modes."""
    pads = zip(x.shape[2:], padding, strict=True)
    return _gather(x, [np.pad(np.arange(n), tuple(widths), mode)[:, None] for n, widths in pads])  # type: ignore[call-overload]


def sum_along(x: Node, axis: int) -> Node:
    """Sum over one of z, y and x."""
    return _gather(x, [np.arange(n).reshape((1, n) if i == axis else (n, 1)) for i, n in enumerate(x.shape[2:])])
