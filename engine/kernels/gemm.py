"""The one matrix product behind every convolution:

    C[c_rows[i], :] (+)= sum(A[a_rows[i] + a_depth[d]] * B[d, :] for d in range(depth))

A is read through two tables of byte offsets. So it can be a block of transformed tiles, its transpose, or the windows
of a direct convolution, with no copy. B and C are a few vectors wide, and a few rows of C stay in registers.
With complex numbers, each vector is followed by its imaginary part, and B is conjugated.
"""

from .machine import Vectors
from .memory import record
from .trace import Cell, Code, Int, traced

PRODUCT = record("code a b c a_rows a_depth c_rows b_step rows depth steps")
_MOST_ROWS = 8  # Each needs an address register.


def tile_rows(vectors: Vectors, columns: int, width: int) -> int:
    """Rows of C that fit in registers beside one row of B and one value of A."""
    return min((vectors.registers - (columns + 1) * width) // (columns * width), _MOST_ROWS)


def panels(vectors: Vectors, count: int, width: int) -> list[range]:
    """Split `count` vectors into the fewest, evenest panels that leave room for four rows."""
    widest = max(columns for columns in range(1, 5) if tile_rows(vectors, columns, width) >= 4)
    number = -(-count // widest)
    return [range(count * i // number, count * (i + 1) // number) for i in range(number)]


@traced
def gemm(code: Code, columns: int, width: int) -> None:
    """Takes (product, a, b, c, rows, depth, accumulate), then a start and a rate for each of two streams to prefetch."""
    product, a, b, c, rows, depth, accumulate, *streams = code.arguments.words(11)
    a_rows, a_depth, c_rows, b_step = (
        product.field(PRODUCT, name) for name in ("a_rows", "a_depth", "c_rows", "b_step")
    )
    size, most = code.vectors.size, tile_rows(code.vectors, columns, width)
    cursors, rates = [Cell(start) for start in streams[::2]], streams[1::2]

    def tile(first: Int, height: int) -> None:
        # Rows past the end repeat the last, and store the same values again.
        indices = [(first + i < rows).choose(first + i, rows - 1) for i in range(height)]
        starts = [a + a_rows.word(index) for index in indices]
        sums = [[Cell(code.vec(0)) for _ in range(columns * width)] for _ in indices]
        for d in code.range(depth):
            offset, row = a_depth.word(d), [code.load(b + d * b_step, j * size) for j in range(columns * width)]
            for cursor, rate, many in zip(cursors, rates, (columns * width > 2, False), strict=True):
                cursor.get().prefetch()
                if many:
                    cursor.get().prefetch(64)
                cursor.set(cursor.get() + rate)
            for start, cells in zip(starts, sums, strict=True):
                real = code.splat(start, offset)
                for j, cell in enumerate(cells):
                    cell.set((-real if j % width else real).llvm("fmuladd", row[j], cell.get()))
                if width == 2:
                    imaginary = code.splat(start + size, offset)
                    for j, cell in enumerate(cells):
                        cell.set(imaginary.llvm("fmuladd", row[j ^ 1], cell.get()))
        targets = [c + c_rows.word(index) for index in indices]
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
