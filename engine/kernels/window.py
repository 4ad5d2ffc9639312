"""The producer behind pooling and resizing: each output reduces a window that three tables describe."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from .memory import Workspace, address, strides
from .rows import by_rows
from .sinks import Sink
from .threads import Task
from .trace import Cell, Code, Int, Vec, traced

_MOST_UNROLLED = 27
_AHEAD = 2048  # bytes


@traced
def window(code: Code, mode: str, unrolled: tuple[int, ...] | None) -> None:
    """The job holds: vectors; for z, y and x the tables of sources and values, and their taps; two arrays."""
    job, n, z, y, x, voxels, tile = code.arguments.words(7)
    count, axes = job.word(0), [job.words(3, 1 + 3 * axis) for axis in range(3)]
    (first, first_n, *first_steps), (second, second_n, *second_steps) = job.words(5, 10), job.words(5, 15)

    def entry(axis: int, position: Int, tap: Int | int) -> tuple[Int, Int, Vec]:
        sources, values, taps = axes[axis]
        source, value = sources.word(position * taps + tap), (position * taps + tap) * code.vectors.item
        return source * first_steps[axis], source * second_steps[axis], code.splat(values, value)

    def entries(axis: int, position: Int) -> list[tuple[Int, Int, Vec]]:
        return [entry(axis, position, tap) for tap in range(unrolled[axis])] if unrolled else []

    def taps(axis: int, position: Int, known: list[tuple[Int, Int, Vec]]) -> Iterable[tuple[Int, Int, Vec]]:
        return known or (entry(axis, position, tap) for tap in code.range(axes[axis][2]))

    along_z, along_y = entries(0, z), entries(1, y)
    for i in code.range(voxels):
        along_x = entries(2, x + i)
        here = z * second_steps[0] + y * second_steps[1] + (x + i) * second_steps[2]
        for v in code.range(count):
            data, winners = first + n * first_n + v * code.vectors.size, second + n * second_n + v * code.vectors.size
            result, best = Cell(code.vec(-np.inf if mode == "max" else 0)), Cell(code.vec(-np.inf))
            squares = Cell(code.vec(0))  # These carry any NaN, in fewer steps than a maximum that does.
            if mode == "winner":  # A window of -inf has a winner too: its first tap.
                result.set(entry(0, z, 0)[2] + entry(1, y, 0)[2] + entry(2, x + i, 0)[2])
            for ax, bx, wx in taps(2, x + i, along_x):
                for ay, by, wy in taps(1, y, along_y):
                    for az, bz, wz in taps(0, z, along_z):
                        value, tap, so_far = code.load(data + (az + ay), ax), wz + wy + wx, result.get()
                        (data + (az + ay)).prefetch(ax + _AHEAD)
                        if mode == "sum":
                            result.set(so_far + value * (wz * wy * wx))
                        elif mode == "max":
                            result.set(value.select(">", so_far, value, so_far))
                            squares.set(value * value + squares.get())
                        elif mode == "winner":
                            result.set(value.select(">", best.get(), tap, so_far))
                            best.set(value.select(">", best.get(), value, best.get()))
                        else:
                            winner = code.load(winners, here) if mode == "pick" else code.load(winners + (bz + by), bx)
                            result.set(winner.select("==", tap, so_far + value, so_far))
            if mode == "max":
                result.set(squares.get().select("!=", squares.get(), squares.get(), result.get()))
            result.get().store(tile, (i * count + v) * code.vectors.size)


def slide(
    mode: str,
    arrays: Sequence[np.ndarray],
    tables: Sequence[tuple[np.ndarray, np.ndarray]],
    sink: Sink,
    workspace: Workspace,
) -> list[Task]:
    """See `ops.window.Window` for the modes, and `Table` there for the (sources, values) of each axis."""
    taps = tuple(sources.shape[1] for sources, _ in tables)
    job = [sink.count]
    for (sources, values), count in zip(tables, taps, strict=True):
        job += [workspace.table(sources), workspace.hold(np.ascontiguousarray(values, sink.vectors.dtype)), count]
    for array in (arrays[0], arrays[-1]):
        job += [address(array), *strides(array)]
    code = window(sink.vectors, mode, taps if prod(taps) <= _MOST_UNROLLED else None)
    return by_rows([sink], workspace, code, workspace.table(job))
