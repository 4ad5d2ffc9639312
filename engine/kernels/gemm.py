"""The one matrix product behind every convolution:

    C[c_rows[i], :] (+)= sum(A[a_rows[i] + a_depth[d]] * B[d, :] for d in range(depth))

A is read through two tables of byte offsets. So it can be a block of transformed tiles, its transpose, or the windows
of a direct convolution, with no copy. B and C are a few vectors wide, and a few rows of C stay in registers.
With complex numbers, each vector is followed by its imaginary part, and B is conjugated.
"""

import numpy as np

from .machine import LINE, Vectors
from .memory import record
from .trace import Cell, Code, Int, Vec, traced

STREAMS = ("weights_rate", "tiles_rate", "tensor_rate")  # Bytes that each prefetch advances by in a step.
PRODUCT = record(f"code b c a_rows a_depth c_rows b_step rows steps next_weights next_tiles {' '.join(STREAMS)}")
_MOST_ROWS = 8  # Each needs an address register.


def tile_rows(vectors: Vectors, columns: int, width: int) -> int:
    """Rows of C that fit in registers beside one row of B and one value of A."""
    return min((vectors.registers - (columns + 1) * width) // (columns * width), _MOST_ROWS)


def panels(vectors: Vectors, count: int, width: int) -> list[range]:
    """Split `count` vectors into the fewest, evenest panels that leave room for four rows."""
    widest = max(columns for columns in range(1, 5) if tile_rows(vectors, columns, width) >= 4)
    number = -(-count // widest)
    return [range(count * i // number, count * (i + 1) // number) for i in range(number)]


def row_table(offsets: np.ndarray) -> np.ndarray:
    """A tile's rows past the end repeat the last row, and store its values again."""
    return np.pad(offsets, (0, _MOST_ROWS), "edge")


def prefetches(columns: int, width: int, run: int) -> tuple[int, int, int]:
    """The lines that each step of the inner loop asks for, in each of three streams."""
    return -(-columns * width * run // 2), -(-run * width // 4), -(-run // 2)


@traced
def gemm(code: Code, columns: int, width: int, run: int, folded: bool, diagonal: bool) -> None:
    """Takes (product, a, b, c, rows, steps, accumulate), then the starts of three streams to prefetch.

    Each step of the depth table stands for `run` adjacent numbers of A. If B is so narrow that those rows of it make
    one vector, they are `folded`: one multiply-add does the whole step, and the parts are added up at the end.
    If it is `diagonal`, A too is as many vectors wide, and they are multiplied lane by lane.
    """
    product, a, b, c, rows, steps, accumulate, *streams = code.arguments.words(10)
    names = ("a_rows", "a_depth", "c_rows", "b_step", *STREAMS)
    a_rows, a_depth, c_rows, b_step, *rates = (product.field(PRODUCT, name) for name in names)
    size, most = code.vectors.size, tile_rows(code.vectors, columns, width)
    cursors = [Cell(start) for start in streams]

    def update(sums: list[list[Cell]], starts: list[Int], offset: Int, row: list[Vec]) -> None:
        for start, cells in zip(starts, sums, strict=True):
            for part in range(width):
                number = code.splat(start, offset + part * size, run if folded else 1)
                for j, cell in enumerate(cells):
                    value = code.load(start + offset, j * size) if diagonal else number
                    signed = -value if j % width > part else value
                    cell.set(signed.llvm("fmuladd", row[j ^ part], cell.get()))
                code.keep_order([cell.get() for cell in cells])

    def tile(first: Int, height: int) -> None:
        starts = [a + a_rows.word(first + i) for i in range(height)]
        sums = [[Cell(code.vec(0)) for _ in range(columns * width)] for _ in starts]
        for step in code.range(steps):
            offset = a_depth.word(step)
            for k in range(1 if folded else run):
                row = [code.load(b + (step * run + k) * b_step, j * size) for j in range(columns * width)]
                update(sums, starts, offset + k * code.vectors.item, row)
            for cursor, rate, lines in zip(cursors, rates, prefetches(columns, width, run), strict=True):
                for line in range(lines):
                    cursor.get().prefetch(line * LINE)
                cursor.set(cursor.get() + rate)
        if folded:
            narrow = code.with_vectors(code.vectors.narrowed(code.vectors.lanes // run))
            for i, (cell,) in enumerate(sums):
                result = narrow.shuffle(cell.get().folded(run).value, range(narrow.vectors.lanes))
                result.store(c + c_rows.word(first + i))
            return
        targets = [c + c_rows.word(first + i) for i in range(height)]
        places = [(cell, at, j * size) for at, cells in zip(targets, sums, strict=True) for j, cell in enumerate(cells)]
        with code.when(accumulate > 0):
            for cell, at, shift in places:
                cell.set(cell.get() + code.load(at, shift))
        for cell, at, shift in places:
            cell.get().store(at, shift)

    half = most // 2
    full = (rows + (most - half - 1)) // most
    for i in code.range(full):
        tile(i * most, most)
    with code.when(full * most < rows):
        tile(full * most, half)
