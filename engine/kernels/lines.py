"""One pass of a separable transform: a circuit, run on each line of some planes.

The routine holds the circuits of every tile size that its pattern may be given, and picks one when it runs. It takes

    (groups, planes, lines in each, near, far, prefetched)

The near side is that of the tile, and the far side that of the points. Each of the last three is a start and three
byte steps: from plane to plane, from line to line, and along a line. The first pass on the way in also takes the
address of a vector of zeros, and low and high for plane, line and value: it reads zeros outside those.
"""

from functools import cache

from .circuits import Circuit, circuit, dense_parts
from .machine import LINE
from .stencil import Pattern
from .trace import Code, Int, traced

WINOGRAD_POINTS = (3, 4, 5, 6, 8, 10)
FFT_POINTS = (8, 12, 16, 18, 20, 24, 32, 48, 64)


def span(pattern: Pattern) -> int:
    """How many more points than groups a Winograd transform has, in the longest of its dense parts."""
    return max(max(taps) for *_, taps in dense_parts(pattern))


@cache
def menu(algorithm: str, pattern: Pattern, first: bool) -> tuple[int, ...]:
    """The groups that a tile may have along an axis. They depend on no size, so a new size compiles nothing."""
    taps, extra = pattern.taps, span(pattern)
    if not extra:
        return (2 if algorithm == "fft" and first else 1,)  # The real axis has an even length.
    if algorithm == "winograd":
        return tuple(sorted({max(n - extra, 1) for n in WINOGRAD_POINTS}))
    sizes = [n for n in FFT_POINTS if taps < n <= max(24, 3 * taps)] or [-(-taps // 16) * 32]
    return tuple(n - extra for n in sizes)


@traced
def lines(
    code: Code, algorithm: str, role: str, pattern: Pattern, first: bool, back: bool, past_cache: bool, level: int
) -> None:
    """It prefetches into that `level` of cache, unless that is 0."""
    (groups, planes, count), zeros, size = code.arguments.words(3), code.arguments.word(15), code.vectors.size
    walks, bounds = ([code.arguments.words(n, at + n * i) for i in range(3)] for n, at in ((4, 3), (2, 16)))
    reads_tensor = first and not back and role != "weights"

    def inside(axis: int, index: Int | int) -> Int:
        return (bounds[axis][0] < index + 1) & (bounds[axis][1] > index)

    def run(forward: Circuit, plane: Int, line: Int, ragged: bool) -> None:
        near, far, fetched = (
            list((start + plane * down + line * across).walk(step, forward.sizes[side]))
            for (start, down, across, step), side in zip(walks, (0, 1, not first), strict=True)
        )
        for at in fetched if level else ():
            for part in range(0, forward.widths[not first] * size, LINE):
                at.prefetch(part, level)
        if ragged:
            present = inside(0, plane) & inside(1, line)
            near = [(present & inside(2, i)).choose(at, zeros) for i, at in enumerate(near)]
        chosen, source, target = (forward.transposed(), far, near) if back else (forward, near, far)
        wide_in, wide_out = chosen.widths
        inputs = [code.load(source[i // wide_in], i % wide_in * size) for i in range(chosen.inputs)]
        for i, value in enumerate(chosen(inputs, code.vec(0))):
            value.store(target[i // wide_out], i % wide_out * size, past_cache)

    for choice in menu(algorithm, pattern, first):
        with code.when(groups.equals(choice)):
            forward = circuit(algorithm, role, pattern, choice, first)
            ends = planes, count, code.integer(forward.sizes[0])
            z, y, x = (inside(axis, 0) & inside(axis, end - 1) for axis, end in enumerate(ends))
            for whole in code.branches(z & y & x) if reads_tensor else [True]:
                for plane in code.range(planes):
                    for line in code.range(count):
                        run(forward, plane, line, not whole)
