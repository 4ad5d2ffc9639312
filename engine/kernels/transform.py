"""Separable transforms of one tile, a vector of channels at a time.

The routine takes

    (tile, steps z, y, x, vector; points, step between points; vectors, scratch, ahead, low and high on z, y, x)

Going in, voxels outside low to high count as zeros and are not read. Going back, those six are not used.
A point's vectors are adjacent, each followed by its imaginary part if it has one.
"""

from collections.abc import Callable, Sequence

from .circuits import Circuit, circuits
from .machine import LINE
from .stencil import Pattern
from .trace import Code, Int, traced

Ports = Callable[[int], Int]  # The address of each value along one line of a tile.


def scratch_bytes(sizes: Sequence[int], item: int) -> int:
    """For a transform with at most these sizes, and values of `item` bytes."""
    return sizes[0] * (sizes[1] * sizes[2] * item + LINE) + LINE


def _line(code: Code, circuit: Circuit, source: Ports, target: Ports) -> None:
    (wide_in, wide_out), size = circuit.widths, code.vectors.size
    inputs = [code.load(source(i // wide_in), i % wide_in * size) for i in range(circuit.inputs)]
    for i, value in enumerate(circuit(inputs, code.vec(0))):
        value.store(target(i // wide_out), i % wide_out * size)


@traced
def transform(
    code: Code, algorithm: str, role: str, patterns: tuple[Pattern, ...], groups: tuple[int, ...], back: bool
) -> None:
    tile, step_z, step_y, step_x, step_vector, points, step, count, zeros, ahead = code.arguments.words(10)
    bounds = [code.arguments.words(2, 10 + 2 * axis) for axis in range(3)]
    along_z, along_y, along_x = forward = circuits(algorithm, role, patterns, groups)
    (nz, pz), (ny, py), (nx, px) = (circuit.sizes for circuit in forward)
    flat, item = along_z.is_identity, along_x.widths[1] * code.vectors.size
    if back:
        along_z, along_y, along_x = (circuit.transposed() for circuit in forward)
    scratch, plane = (
        zeros + LINE,
        max(ny, py) * px * item + LINE,
    )  # The extra line spreads planes over the cache's sets.
    code.vec(0).store(zeros)

    def inside(axis: int, index: Int | int) -> Int:
        return (bounds[axis][0] < index + 1) & (bounds[axis][1] > index)

    def run(circuit: Circuit, near_tile: Ports, near_points: Ports) -> None:
        _line(code, circuit, *((near_points, near_tile) if back else (near_tile, near_points)))

    def held(z: Int | int, y: Int | int, x: Int | int) -> Int:
        return scratch + z * plane + (y * px + x) * item

    def pass_x(voxels: Int, z: Int, ragged: bool) -> None:
        for y in code.range(ny):
            row, present = voxels + z * step_z + y * step_y, inside(0, z) & inside(1, y)

            def voxel(x: int) -> Int:
                if algorithm == "fft" and role != "weights" and not back:
                    (row + x * step_x).prefetch(ahead)
                return (present & inside(2, x)).choose(row + x * step_x, zeros) if ragged else row + x * step_x

            run(along_x, voxel, lambda x: held(z, y, x))

    def pass_y(point: Callable[..., Int], z: Int) -> None:
        for x in code.range(px):
            run(along_y, lambda y: held(z, y, x), lambda y: (point if flat else held)(z, y, x))

    def pass_z(point: Callable[..., Int]) -> None:
        for i in () if flat else code.range(py * px):
            for z in range(pz if algorithm == "fft" or role == "weights" else 0):  # These outgrow the cache.
                for line in range(0, item, LINE):
                    point(z, 0, i + 4).prefetch(line)
            run(along_z, lambda z: held(z, 0, i), lambda z: point(z, 0, i))

    complete = inside(0, 0) & inside(0, nz - 1) & inside(1, 0) & inside(1, ny - 1) & inside(2, 0) & inside(2, nx - 1)
    for v in code.range(count):
        voxels = tile + v * step_vector

        def point(z: Int | int, y: Int | int, x: Int | int) -> Int:
            return points + v * item + (y * px + x) * step + z * (py * px) * step

        if back:
            pass_z(point)
        for z in code.range(nz):
            if back:
                pass_y(point, z)
            for whole in [True] if back or role == "weights" else code.branches(complete):
                pass_x(voxels, z, not whole)
            if not back:
                pass_y(point, z)
        if not back:
            pass_z(point)
