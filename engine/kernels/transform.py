"""Separable transforms of one tile, a vector of channels at a time: passes along x, y and z, through scratch memory.

The routine takes

    (passes, tile, steps z, y, x, vector; points, step between points; vectors, scratch, ahead, low and high on z, y, x)

Going in, voxels outside low to high count as zeros and are not read. Going back, those six are not used.
A point's vectors are adjacent, each followed by its imaginary part if it has one.
"""

from collections.abc import Sequence

from .lines import lines
from .machine import LEVEL_1, LINE
from .memory import Workspace
from .stencil import Pattern
from .trace import Code, traced

_LINES_AHEAD = 4


def _scratch(sizes: Sequence[int], item: int) -> tuple[int, int, int]:
    """The bytes of a row and a plane, and the planes that stay in the cache from the pass along x to that along y."""
    row = sizes[2] * item
    plane = sizes[1] * row + LINE  # The extra line spreads planes over the cache's sets.
    return row, plane, max(LEVEL_1 // 2 // plane, 1)


def scratch_bytes(sizes: Sequence[int], item: int) -> int:
    """For a transform with at most these sizes, and values of `item` bytes."""
    return max(sizes[0] * _scratch(sizes, item)[1], LEVEL_1 // 2) + LINE


def passes(
    workspace: Workspace,
    algorithm: str,
    role: str,
    back: bool,
    patterns: Sequence[Pattern],
    groups: Sequence[int],
    sizes: Sequence[int],
    grid: Sequence[int],
) -> int:
    """A table for turning a tile of these `sizes` into a `grid` of points, or back. It starts with the routine."""
    vectors, flat = workspace.vectors, patterns[0] == Pattern(1, 1, (((0, 0),),))
    item = vectors.size * (2 if algorithm == "fft" else 1)
    along = [
        0 if flat and not axis else lines(vectors, algorithm, role, pattern, axis == 2, back)
        for axis, pattern in enumerate(patterns)
    ]
    row, plane, chunk = _scratch((0, max(sizes[1], grid[1]), grid[2]), item)
    return workspace.table(
        [_transform(vectors, flat, back), *along, *groups, *sizes[:2], *grid[1:], item, row, plane, chunk]
    )


@traced
def _transform(code: Code, flat: bool, back: bool) -> None:
    """A flat tile has no pass along z, and its vectors take the place of planes."""
    table, tile, step_z, step_y, step_x, step_vector, points, step, count, zeros, ahead = code.arguments.words(11)
    low, high, *bounds = code.arguments.words(6, 11)
    _, along_z, along_y, along_x, groups_z, groups_y, groups_x, nz, ny, py, px, item, row, plane, chunk = table.words(
        15
    )
    scratch = zeros + LINE
    code.vec(0).store(zeros)
    if flat:
        nz, step_z, low, high, count = count, step_vector, low * count, high * count, code.integer(1)

    for v in code.range(count):

        def pass_z() -> None:
            far = (points + v * item, px * step, step, py * px * step)
            along_z.call(groups_z, py, px, scratch, row, item, plane, *far, step * _LINES_AHEAD)

        if back and not flat:
            pass_z()
        for i in code.range((nz + chunk - 1) // chunk):
            z = i * chunk
            planes, held = (nz - z < chunk).choose(nz - z, chunk), scratch if flat else scratch + z * plane
            voxels = (tile + v * step_vector + z * step_z, step_z, step_y, step_x)
            far = (points + z * item, item, step, px * step) if flat else (held, plane, item, row)
            pass_x = (
                along_x,
                groups_x,
                planes,
                ny,
                *voxels,
                held,
                plane,
                row,
                item,
                ahead,
                zeros,
                low - z,
                high - z,
                *bounds,
            )
            pass_y = (along_y, groups_y, planes, px, held, plane, item, row, *far, far[2] * _LINES_AHEAD)
            for routine, *arguments in (pass_y, pass_x) if back else (pass_x, pass_y):
                routine.call(*arguments)
        if not back and not flat:
            pass_z()
