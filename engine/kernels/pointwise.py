"""Fused pointwise code. Every value that a kernel writes to a tensor leaves through one of these sinks.

A producer leaves a small box of results in its scratch memory, and calls the sink with

    (table, n, z, y, x, box z, y, x, tile, tile steps z, y, x, vector step, slot)

The sink runs its steps on each vector of that box, so ragged edges, bias, activation, residual sums and the
statistics of normalisation are written once for all producers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np

from .compiler import routine
from .functions import FUNCTIONS
from .machine import LINE, Vectors
from .memory import Workspace, address, strides
from .native import view, words
from .threads import Task
from .trace import Cell, Code, Int, Vec, traced

# A step is a function's name and the earlier steps that it takes, or one of:
#   ("tile",): the producer's value;  ("load", array);  ("store", array, step);  ("total", array, step)
Step = tuple
_HEADER, _ROW = 5, 6  # vectors, spacing z, y, x, voxels ahead; for each array: address, steps slot, n, z, y, x
_FAR_LARGER_THAN_CACHE = 24 << 20


@traced
def sink(code: Code, steps: tuple[Step, ...], kinds: tuple[str, ...]) -> None:
    """An array's kind has `c` if it varies with the channel, `s` with space, and `!` to write past the cache."""
    table, n, z, y, x, *rest = code.arguments.words(14)
    box, (tile, *tile_steps, tile_vector, slot) = rest[:3], rest[3:]
    count, *spacing, ahead = table.words(_HEADER)
    rows = [table.words(_ROW, _HEADER + i * _ROW) for i in range(len(kinds))]
    starts = [at + slot * s + n * sn + z * sz + y * sy + x * sx for at, s, sn, sz, sy, sx in rows]
    walks = [[stride * gap for stride, gap in zip(row[3:], spacing, strict=True)] for row in rows]

    def load(i: int, at: Int) -> Vec:
        return code.load(at) if "c" in kinds[i] else code.splat(at)

    for v in code.range(count):
        firsts = [at + v * code.vectors.size if "c" in kind else at for at, kind in zip(starts, kinds, strict=True)]
        fixed = {s[1]: load(s[1], firsts[s[1]]) for s in steps if s[0] == "load" and "s" not in kinds[s[1]]}
        totals = {s[1]: Cell(code.vec(0)) for s in steps if s[0] == "total"}
        for k in code.range(box[0]):
            for j in code.range(box[1]):
                row = {index: Cell(code.vec(0)) for index in totals}  # Short runs keep rounding small.
                for i in code.range(box[2]):
                    at = [first + k * sz + j * sy + i * sx for first, (sz, sy, sx) in zip(firsts, walks, strict=True)]
                    values: list[Vec] = []
                    for name, *args in steps:
                        if name == "tile":
                            offset = sum(index * step for index, step in zip((k, j, i), tile_steps, strict=True))
                            values.append(code.load(tile + v * tile_vector + offset))
                        elif name == "load":
                            values.append(fixed.get(args[0]) or load(args[0], at[args[0]]))
                        elif name in FUNCTIONS:
                            values.append(FUNCTIONS[name](*(values[arg] for arg in args)))
                    for name, *args in steps:  # Stores come last, so an output may take the place of an input.
                        if name == "store":
                            values[args[1]].store(at[args[0]], past_cache="!" in kinds[args[0]])
                        elif name == "total":
                            row[args[0]].set(row[args[0]].get() + values[args[1]])
                    for index, kind in enumerate(kinds):
                        if kind == "cs":
                            at[index].prefetch(walks[index][2] * ahead)
                for index, total in totals.items():
                    total.set(total.get() + row[index].get())
        for index, total in totals.items():
            total.get().add_to_doubles(starts[index] + v * (8 * code.vectors.lanes))


@cache
def _collector(dtype: np.dtype) -> int:
    doubles = np.dtype(np.float64)

    def collect(block: int) -> None:
        job = words(words(block)[0])
        out, sums, slots, size = view(job[0], dtype), view(job[1], doubles), job[2], job[3]
        for i in range(size, slots * size):
            sums[i % size] += sums[i]
            sums[i] = 0
        for i in range(size):
            out[i], sums[i] = sums[i], 0

    return routine(collect, dtype)


@dataclass
class Sink:
    """Steps to run over a box of this shape. Steps that give a value come before stores and totals."""

    shape: Sequence[int]
    steps: Sequence[Step]
    arrays: Sequence[np.ndarray]
    vectors: Vectors

    def __post_init__(self) -> None:
        self.vectors = self.vectors.narrowed(self.vectors.padded(self.shape[1]))

    @property
    def count(self) -> int:
        return self.vectors.count(self.shape[1])

    def _kind(self, index: int) -> str:
        array = self.arrays[index]
        use = next(step[0] for step in self.steps if step[0] in ("load", "store", "total") and step[1] == index)
        if use == "total":
            return ""
        if use == "load":
            return "c" * (array.shape[1] == self.shape[1]) + "s" * (prod(array.shape[2:]) > 1)
        lines = self.vectors.size == LINE and not any(n % LINE for n in (address(array), *strides(array)))
        fresh = all(address(other) != address(array) for other in self.arrays if other is not array)
        return "cs!" if lines and fresh and array.nbytes > _FAR_LARGER_THAN_CACHE else "cs"

    def bind(
        self, workspace: Workspace, slots: int, spacing: Sequence[int] = (1, 1, 1), ahead: int = 0
    ) -> tuple[int, int, list[Task]]:
        """The routine, its table, and tasks that finish the totals.

        Each slot has totals of its own, in float64, and must see the same boxes in the same order in every run.
        """
        rows = [[workspace.hold(array), 0, *strides(array)] for array in self.arrays]
        finish = []
        for index in (step[1] for step in self.steps if step[0] == "total"):
            out, width = self.arrays[index], self.count * self.vectors.lanes
            sums = np.zeros((slots, len(out), width))
            rows[index] = [workspace.hold(sums), sums.strides[0], sums.strides[1] * (len(out) > 1), 0, 0, 0]
            job = workspace.table([address(out), address(sums), slots, sums[0].size])
            finish.append(Task(_collector(out.dtype), job, 1))
        code = sink(self.vectors, tuple(self.steps), tuple(map(self._kind, range(len(rows)))))
        return code, workspace.table([self.count, *spacing, ahead, *(word for row in rows for word in row)]), finish
