"""The producer behind pooling and resizing: each output reduces a window that three tables describe."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from .memory import Workspace, address, strides
from .rows import each_row, produce
from .sinks import Sink
from .threads import Task
from .trace import Cell, Code, Int, Vec, traced

_MOST_UNROLLED, _MOST_LOADS = 27, 64  # Taps, and taps times vectors.
_AHEAD = 2048  # bytes


class _Reduction:
    """Of one window, for one vector of channels."""

    def __init__(self, code: Code, modes: Sequence[str], first_tap: Vec) -> None:
        self.modes, self.total, self.best = modes, Cell(code.vec(0)), Cell(code.vec(-np.inf))
        self.winner = Cell(first_tap)  # A window of -inf has one too.

    def add(self, value: Vec, weight: Vec, tap: Vec, winner: Vec) -> None:
        total, best = self.total.get(), self.best.get()
        if "sum" in self.modes:
            self.total.set(total + value * weight)
        elif "pick" in self.modes or "spread" in self.modes:
            self.total.set(winner.select("==", tap, total + value, total))
        else:  # Squares carry any NaN, in fewer steps than a maximum that does.
            self.total.set(total + value * value)
            self.winner.set(value.select(">", best, tap, self.winner.get()))
            self.best.set(value.select(">", best, value, best))

    def result(self, mode: str) -> Vec:
        total = self.total.get()
        if mode == "max":
            return total.select("!=", total, total, self.best.get())
        return self.winner.get() if mode == "winner" else total


@traced
def window(code: Code, modes: tuple[str, ...], span: int, unrolled: tuple[int, ...] | None) -> None:
    """The job holds: passes of `span` channels; for z, y and x the tables of sources and values, and their taps; two
    arrays. LLVM drops what the modes do not use.
    """
    for row in each_row(code):
        _row(code, modes, span, unrolled, row)


def _row(code: Code, modes: Sequence[str], span: int, unrolled: Sequence[int] | None, row: Sequence[Int]) -> None:
    job, n, z, y, x, voxels, *outs = row
    passes, axes = job.word(0), [job.words(3, 1 + 3 * axis) for axis in range(3)]
    (first, first_n, *first_steps), (second, second_n, *second_steps) = job.words(5, 10), job.words(5, 15)
    size, offsets = span * code.vectors.item, range(0, span * code.vectors.item, code.vectors.size)

    def entry(axis: int, position: Int, tap: Int | int) -> tuple[Int, Int, Vec]:
        sources, values, taps = axes[axis]
        source, value = sources.word(position * taps + tap), (position * taps + tap) * code.vectors.item
        return source * first_steps[axis], source * second_steps[axis], code.splat(values, value)

    def entries(axis: int, position: Int) -> list[tuple[Int, Int, Vec]]:
        return [entry(axis, position, tap) for tap in range(unrolled[axis])] if unrolled else []

    def taps(axis: int, position: Int, known: list[tuple[Int, Int, Vec]]) -> Iterable[tuple[Int, Int, Vec]]:
        return known or (entry(axis, position, tap) for tap in code.range(axes[axis][2]))

    along_z, along_y, corner = entries(0, z), entries(1, y), entry(0, z, 0)[2] + entry(1, y, 0)[2]
    for i in code.range(voxels):
        along_x = entries(2, x + i)
        here = z * second_steps[0] + y * second_steps[1] + (x + i) * second_steps[2]
        for v in code.range(passes):
            data, winners = first + n * first_n + v * size, second + n * second_n + v * size
            parts = [_Reduction(code, modes, corner + entry(2, x + i, 0)[2]) for _ in offsets]
            for ax, bx, wx in taps(2, x + i, along_x):
                for ay, by, wy in taps(1, y, along_y):
                    for az, bz, wz in taps(0, z, along_z):
                        at, other = data + (az + ay) + ax, winners + (here if "pick" in modes else bz + by + bx)
                        for part, offset in zip(parts, offsets, strict=True):
                            part.add(code.load(at, offset), wz * wy * wx, wz + wy + wx, code.load(other, offset))
                            at.prefetch(offset + _AHEAD)
            for mode, out in zip(modes, outs, strict=False):
                code.store_all([part.result(mode) for part in parts], out + (i * passes + v) * size, span)


def slide(
    sinks: Mapping[str, Sink],
    arrays: Sequence[np.ndarray],
    tables: Sequence[tuple[np.ndarray, np.ndarray]],
    workspace: Workspace,
) -> list[Task]:
    """A sink for each mode. See `ops.window.Window` for those, and `Table` there for each axis's (sources, values)."""
    taps, sink = tuple(sources.shape[1] for sources, _ in tables), next(iter(sinks.values()))
    vectors, span = sink.vectors, sink.widest.span(sink.shape[1])
    job = [sink.stored // span]
    for (sources, values), count in zip(tables, taps, strict=True):
        job += [workspace.table(sources), workspace.hold(np.ascontiguousarray(values, vectors.dtype)), count]
    for array in (arrays[0], arrays[-1]):
        job += [address(array), *strides(array)]
    unrolls = prod(taps) <= min(_MOST_UNROLLED, _MOST_LOADS // vectors.count(span))
    code = window(vectors, tuple(sinks), span, taps if unrolls else None)
    return produce(code, workspace.table(job), list(sinks.values()), workspace)
