"""Fused pointwise code. Every value that a kernel writes to a tensor leaves through one of these sinks.

A producer leaves a small box of results in its scratch memory, and calls the sink with

    (table, n, z, y, x, box z, y, x, tile, tile steps z, y, x, vector step, slot)

The sink runs its steps on each vector of that box, so ragged edges, bias, activation, residual sums and the
statistics of normalisation are written once for all producers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from .functions import ACROSS_CHANNELS, FUNCTIONS, across
from .machine import LINE
from .trace import Cell, Code, Int, Vec, traced

# A step is a function's name and the earlier steps that it takes, or one of:
#   ("tile",): the producer's value;  ("load", array);  ("fixed", array): a load that is the same at every voxel;
#   ("store", array, step);  ("total", array, step)
Step = tuple
# The table: vectors, spacing z, y, x, voxels ahead, whether to write past the cache; then a row for each array.
_HEADER, _ROW = 6, 6  # A row: address, and steps for slot, n, z, y, x.


@dataclass
class _Row:
    """Writes the loop along x. The producer's tile is the last of the arrays."""

    code: Code
    steps: Sequence[Step]
    channelled: Sequence[bool]  # Whether each array varies with the channel.
    channels: int  # Or 0, if no step mixes them, and a voxel's vectors can be taken one at a time.
    vector_steps: Sequence[Int | int]
    walks: Sequence[Int]  # Along x.
    ahead: Int
    past_cache: Int
    fixed: dict[int, list[Vec]]

    @property
    def parts(self) -> range:
        return range(self.code.vectors.count(self.channels) or 1)

    def load(self, code: Code, index: int, at: Int, pack: int = 1) -> list[Vec]:
        if self.channelled[index]:
            return [code.load(at, self.vector_steps[index] * part) for part in self.parts]
        return [code.splat(at, 0, pack)] * len(self.parts)

    def run(self, starts: Sequence[Int], first: Int | int, count: Int, pack: int) -> dict[int, list[Vec]]:
        """Go `count` times over `pack` voxels that share a vector. Returns the totals."""
        lanes = self.code.vectors.lanes
        code = self.code.with_vectors(replace(self.code.vectors, size=self.code.vectors.size * pack))
        totals = {s[1]: [Cell(code.vec(0)) for _ in self.parts] for s in self.steps if s[0] == "total"}
        for i in code.range(count):
            at = [start + (first + i * pack) * walk for start, walk in zip(starts, self.walks, strict=True)]
            values = self._values(code, at, pack)
            for _, index, step in (step for step in self.steps if step[0] == "total"):
                for total, value in zip(totals[index], values[step], strict=True):
                    total.set(total.get() + value)
            self._store(code, at, values, pack == 1 and code.vectors.size == LINE)
        return {
            index: [self.code.shuffle(cell.get().folded(pack).value, range(lanes)) for cell in cells]
            for index, cells in totals.items()
        }

    def _values(self, code: Code, at: Sequence[Int], pack: int) -> list[list[Vec]]:
        lanes, values = self.code.vectors.lanes, list[list[Vec]]()
        for name, *args in self.steps:
            if name == "tile":
                values.append(self.load(code, -1, at[-1]))
            elif name == "load":
                values.append(self.load(code, args[0], at[args[0]], pack))
                self._prefetch(args[0], at[args[0]])
            elif name == "fixed":
                values.append([code.shuffle(x.value, [*range(lanes)] * pack) for x in self.fixed[args[0]]])
            elif name in ACROSS_CHANNELS:
                values.append([across(name, values[args[0]], self.channels, lanes)] * len(self.parts))
            elif name in FUNCTIONS:
                values.append(list(map(FUNCTIONS[name], *(values[arg] for arg in args))))
        return values

    def _store(self, code: Code, at: Sequence[Int], values: Sequence[list[Vec]], whole_lines: bool) -> None:
        """Stores come last, so an output may take the place of an input."""
        stores = [step[1:] for step in self.steps if step[0] == "store"]
        for past_cache in code.branches(self.past_cache > 0) if stores and whole_lines else [False]:
            for index, step in stores:
                for part, value in enumerate(values[step]):
                    value.store(at[index], part * code.vectors.size, past_cache)
                if not past_cache:
                    self._prefetch(index, at[index])

    def _prefetch(self, index: int, at: Int) -> None:
        for part in self.parts if self.channelled[index] else ():
            at.prefetch(self.walks[index] * self.ahead + part * self.code.vectors.size)


@traced
def sink(
    code: Code, steps: tuple[Step, ...], channelled: tuple[bool, ...], channels: int, pack: int, sources: str
) -> None:
    """Where a voxel's channels fill only part of a vector and voxels are adjacent, `pack` of them go together.

    `sources` stands for the code of the steps' functions, so that a change to one is compiled.
    """
    table, n, z, y, x, depth, height, width, tile, *tile_steps, tile_vector, slot = code.arguments.words(14)
    count, *spacing, ahead, past_cache = table.words(_HEADER)
    rows, size = [table.words(_ROW, _HEADER + i * _ROW) for i in range(len(channelled))], code.vectors.size
    starts = [*(at + slot * s + n * sn + z * sz + y * sy + x * sx for at, s, sn, sz, sy, sx in rows), tile]
    walks = [*([stride * gap for stride, gap in zip(row[3:], spacing, strict=True)] for row in rows), tile_steps]
    vector_steps: list[Int | int] = [*(size * varies for varies in channelled), tile_vector]
    row = _Row(code, steps, (*channelled, True), channels, vector_steps, [w[2] for w in walks], ahead, past_cache, {})
    moving = [-1 if step[0] == "tile" else step[1] for step in steps if step[0] in ("tile", "load", "store")]
    adjacent = [row.walks[i].equals(size if row.channelled[i] else code.vectors.item) for i in moving]
    packs = reduce(and_, adjacent).choose(width // pack, 0) if pack > 1 else code.integer(0)

    for v in code.range(count // len(row.parts)):
        firsts = [at + v * step for at, step in zip(starts, vector_steps, strict=True)]
        row.fixed = {s[1]: row.load(code, s[1], firsts[s[1]]) for s in steps if s[0] == "fixed"}
        totals = {s[1]: [Cell(code.vec(0)) for _ in row.parts] for s in steps if s[0] == "total"}
        for k in code.range(depth):
            for j in code.range(height):  # A total for each row first: short runs keep rounding small.
                at = [first + k * sz + j * sy for first, (sz, sy, _) in zip(firsts, walks, strict=True)]
                sums = [row.run(at, 0, packs, pack)] if pack > 1 else []
                sums.append(row.run(at, packs * pack, width - packs * pack, 1))
                for index, cells in totals.items():
                    for part, cell in enumerate(cells):
                        cell.set(sum((each[index][part] for each in sums), cell.get()))
        for index, cells in totals.items():
            for part, cell in enumerate(cells):
                cell.get().add_to_doubles(starts[index] + (v + part) * (8 * code.vectors.lanes))
