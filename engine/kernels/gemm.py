"""The one matrix product behind every convolution:

    C[c_rows[i], :] (+)= sum(A[a_rows[i] + a_depth[d]] * B[d, :] for d in range(depth))

A is read through two tables of byte offsets. So it can be a block of transformed tiles, its transpose, or the windows
of a direct convolution, with no copy. B and C are a few vectors wide, and a few rows of C stay in registers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from .machine import LINE, Vectors
from .memory import record
from .trace import Cell, Code, Int, Vec, traced

STREAMS = ("weights_rate", "tiles_rate", "tensor_rate")  # Bytes that each prefetch advances by in a step.
PRODUCT = record(f"code b c a_rows a_depth c_rows b_step rows steps next_weights next_tiles {' '.join(STREAMS)}")
_MOST_ROWS = 8  # Each needs an address register.

Rows = Callable[[int, int], Vec]  # Loads B at a depth and a vector.
Row = tuple[Int, list[Cell]]  # The start of a row of A, and its sums.


@dataclass(frozen=True)
class Real:
    """How a row of C is summed: a number of A in every lane, times each vector of B.

    Each step of the depth table stands for a `run` of adjacent numbers of A.
    """

    columns: int
    run: int = 1
    width = 1  # Vectors of B and C for each column.
    sums = 1  # Registers for each column, in each row and for B.

    @property
    def stride(self) -> int:
        """Numbers of the run that go together."""
        return 1

    @property
    def registers(self) -> tuple[int, int]:
        """For each row of C, and for one row of B and a value of A."""
        return self.columns * self.sums, self.columns * self.sums + self.width

    def rows(self, vectors: Vectors) -> int:
        """Of C, that fit in registers."""
        return min((vectors.registers - self.registers[1]) // self.registers[0], _MOST_ROWS)

    def multiply(self, code: Code, b: Rows, rows: Sequence[Row], offset: Int) -> None:
        right = self.right(b)
        for a, cells in rows:
            for cell, x, y in zip(cells, self.left(code, a, offset), right, strict=True):
                cell.add_product(x, y)

    @property
    def prefetches(self) -> tuple[int, int, int]:
        """The lines that each step of the inner loop asks for, in each of three streams. Real tiles stay near."""
        return -(-self.columns * self.width * self.run // 2), (self.width - 1) * -(-self.run // 2), -(-self.run // 2)

    def right(self, b: Rows) -> list[Vec]:
        return [b(0, j) for j in range(self.columns)]

    def left(self, code: Code, a: Int, offset: Int) -> Iterable[Vec]:
        """What each of `right` is multiplied by."""
        return [code.splat(a, offset)] * self.columns

    def results(self, sums: list[Vec]) -> list[Vec]:
        return sums


class Diagonal(Real):
    """A is as wide as B, and they meet lane by lane."""

    def left(self, code: Code, a: Int, offset: Int) -> list[Vec]:
        return [code.load(a + offset, j * code.vectors.size) for j in range(self.columns)]


class Complex(Real):
    """Each vector is followed by its imaginary part, and B is conjugated. It takes three products, as Gauss did."""

    width, sums = 2, 3

    def right(self, b: Rows) -> list[Vec]:
        numbers = [(b(0, 2 * j), b(0, 2 * j + 1)) for j in range(self.columns)]
        return [*(re + im for re, im in numbers), *(im - re for re, im in numbers), *(re for re, _ in numbers)]

    def left(self, code: Code, a: Int, offset: Int) -> Iterator[Vec]:
        re, im = code.splat(a, offset), code.splat(a, offset + code.vectors.size)
        yield from [re] * self.columns + [im] * self.columns
        yield from [re.opaque() + im] * self.columns  # Last, so that it can take the register of one of them.

    def results(self, sums: list[Vec]) -> list[Vec]:
        return [part for j in range(self.columns) for a, b, c in [sums[j :: self.columns]] for part in (c + b, c - a)]


class ComplexDiagonal(Complex):
    def left(self, code: Code, a: Int, offset: Int) -> Iterator[Vec]:
        vectors = [code.load(a + offset, j * code.vectors.size) for j in range(2 * self.columns)]
        yield from (*vectors[::2], *vectors[1::2], *map(Vec.__add__, vectors[::2], vectors[1::2]))


class Paired(Real):
    """One column would wait on its loads of A. So even and odd lanes take a number each, and then change places."""

    sums = 2

    @property
    def stride(self) -> int:
        return 2

    @property
    def prefetches(self) -> tuple[int, int, int]:
        return -(-self.run // 4), 0, -(-self.run // 4)

    def right(self, b: Rows) -> list[Vec]:
        even, odd = b(0, 0), b(1, 0)
        lanes = range(even.code.vectors.lanes)
        return [
            even.code.shuffle(even.value, [(i ^ flip) + i % 2 * len(lanes) for i in lanes], odd.value)
            for flip in (0, 1)
        ]

    def left(self, code: Code, a: Int, offset: Int) -> list[Vec]:
        return [code.repeated(a, offset, 2)] * 2

    def results(self, sums: list[Vec]) -> list[Vec]:
        code = sums[0].code
        return [sums[0] + code.shuffle(sums[1].value, [i ^ 1 for i in range(code.vectors.lanes)])]


def _deeper(b: Rows, more: int, depth: int, column: int) -> Vec:
    return b(depth + more, column)


def _interleaved(b: Rows, column: int) -> Vec:
    """The first halves of two rows, lane by lane in turn."""
    even, odd = b(0, column), b(1, column)
    lanes = even.code.vectors.lanes
    return even.code.shuffle(even.value, [i // 2 + i % 2 * lanes for i in range(lanes)], odd.value)


def _pairs_added(sums: Vec) -> Vec:
    lanes = sums.code.vectors.lanes
    even, odd = (sums.code.shuffle(sums.value, [(2 * i + first) % lanes for i in range(lanes)]) for first in (0, 1))
    return even + odd


class Halved(Real):
    """Only half of the last column is used, so there two rows of B share a multiply-add."""

    @property
    def stride(self) -> int:
        return 2

    @property
    def registers(self) -> tuple[int, int]:
        return self.columns, self.columns + 1

    def multiply(self, code: Code, b: Rows, rows: Sequence[Row], offset: Int) -> None:
        for k in (0, 1):
            whole = [(a, cells[:-1]) for a, cells in rows]
            Real(self.columns - 1).multiply(code, partial(_deeper, b, k), whole, offset + k * code.vectors.item)
        shared = _interleaved(b, self.columns - 1)
        for a, cells in rows:
            cells[-1].add_product(code.repeated(a, offset, 2), shared)

    def results(self, sums: list[Vec]) -> list[Vec]:
        return [*sums[:-1], _pairs_added(sums[-1])]


class PairedHalved(Paired):
    """The same for one and a half columns, which would wait on their loads of A."""

    @property
    def registers(self) -> tuple[int, int]:
        return 3, 4

    def right(self, b: Rows) -> list[Vec]:
        return [*super().right(b), _interleaved(b, 1)]

    def left(self, code: Code, a: Int, offset: Int) -> list[Vec]:
        return [code.repeated(a, offset, 2)] * 3

    def results(self, sums: list[Vec]) -> list[Vec]:
        return [*super().results(sums), _pairs_added(sums[2])]


class TwoRows(Paired):
    """Where it is two rows of A that are adjacent. Each row of the tables stands for both."""

    def right(self, b: Rows) -> list[Vec]:
        row = b(0, 0)
        return [row, row.code.shuffle(row.value, [i ^ 1 for i in range(row.code.vectors.lanes)])]

    def results(self, sums: list[Vec]) -> list[Vec]:
        (own, other), lanes = sums, range(sums[0].code.vectors.lanes)
        masks = ([i if i % 2 == row else len(lanes) + (i ^ 1) for i in lanes] for row in (0, 1))
        return [own.code.shuffle(own.value, mask, other.value) for mask in masks]


class Folded(Real):
    """B is so narrow that a run of its rows makes one vector. One multiply-add does a whole step."""

    @property
    def stride(self) -> int:
        return self.run

    def left(self, code: Code, a: Int, offset: Int) -> list[Vec]:
        return [code.splat(a, offset, self.run)]

    def results(self, sums: list[Vec]) -> list[Vec]:
        code = sums[0].code
        narrow = code.with_vectors(code.vectors.narrowed(code.vectors.lanes // self.run))
        return [narrow.shuffle(sums[0].folded(self.run).value, range(narrow.vectors.lanes))]


def panels(vectors: Vectors, count: int, form: type[Real]) -> list[range]:
    """Split `count` vectors into the fewest, evenest panels whose sums are enough to keep the multipliers busy."""
    rows = {columns: form(columns).rows(vectors) for columns in range(1, 5)}
    widest = max((columns for columns, n in rows.items() if n > 1 and n * columns * form.sums >= 12), default=1)
    number = -(-count // widest)
    return [range(count * i // number, count * (i + 1) // number) for i in range(number)]


def row_table(offsets: np.ndarray) -> np.ndarray:
    """A tile's rows past the end repeat the last row, and store its values again."""
    return np.concatenate([offsets, offsets[-1:].repeat(_MOST_ROWS)])


@traced
def gemm(code: Code, form: Real, prefetches: tuple[int, ...]) -> None:
    """Takes (product, a, b, c, rows, steps, accumulate), then the starts of three streams to prefetch."""
    product, a, b, c, rows, steps, accumulate, *streams = code.arguments.words(10)
    names = ("a_rows", "a_depth", "c_rows", "b_step", *STREAMS)
    a_rows, a_depth, c_rows, b_step, *rates = (product.field(PRODUCT, name) for name in names)
    size, most = code.vectors.size, form.rows(code.vectors)
    cursors = [Cell(start) for start in streams]

    def update(sums: list[list[Cell]], starts: list[Int], offset: Int, row: Int) -> None:
        rows = list(zip(starts, sums, strict=True))
        form.multiply(code, lambda depth, j: code.load(row + depth * b_step, j * size), rows, offset)

    def tile(first: Int, height: int) -> None:
        starts = [a + a_rows.word(first + i) for i in range(height)]
        sums = [[Cell(code.vec(0)) for _ in range(form.registers[0])] for _ in starts]
        for step in code.range(steps):
            offset = a_depth.word(step)
            for k in range(0, form.run, form.stride):
                update(sums, starts, offset + k * code.vectors.item, b + (step * form.run + k) * b_step)
            for cursor, rate, lines in zip(cursors, rates, prefetches, strict=True):
                for line in range(lines):
                    cursor.get().prefetch(line * LINE)
                cursor.set(cursor.get() + rate)
        places = [
            (Cell(value), at, j * size)
            for i, cells in enumerate(sums)
            for at in [c + c_rows.word(first + i)]
            for j, value in enumerate(form.results([cell.get() for cell in cells]))
        ]
        with code.when(accumulate > 0):
            for cell, at, shift in places:
                cell.set(cell.get() + cell.code.load(at, shift))
        for cell, at, shift in places:
            cell.get().store(at, shift)

    half = most // 2
    full = (rows + (most - half - 1)) // most
    for i in code.range(full):
        tile(i * most, most)
    with code.when(full * most < rows):
        tile(full * most, half)
