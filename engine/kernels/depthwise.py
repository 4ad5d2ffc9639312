"""A producer for depthwise convolutions without a stride. It reads the source where it lies.

Such a convolution has too little arithmetic to pay for a copy of its window. A run of outputs along x stays in
registers, so each load serves every tap along x.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .machine import Vectors
from .memory import Workspace, address, strides
from .rows import by_rows
from .sinks import Sink
from .stencil import Stencil
from .threads import Task
from .trace import Cell, Code, Int, traced

_LONGEST_RUN, _SHORTEST_RUN = 12, 6
_HEADER, _VECTOR = 19, 6


def run_length(vectors: Vectors, taps: int) -> int:
    """Outputs that fit in registers beside the weights of these taps along x, or 0 if those are too few."""
    room = min(vectors.registers - taps - 1, _LONGEST_RUN)
    return room * (room >= _SHORTEST_RUN)


@traced
def _depthwise(code: Code, taps: int) -> None:
    """The job holds: vectors, a voxel's bytes, zeros; the weights' start and steps; for z, y and x the taps, dilation,
    first input of the first output, and inputs. Then each vector's start, steps n, z, y, x, and place in a voxel.
    """
    job, n, z, y, x, height, voxels, out, out_row = code.arguments.words(9)
    count, voxel, zeros, weights, *weight_steps = job.words(7)
    axes, length = [job.words(4, 7 + 4 * axis) for axis in range(3)], run_length(code.vectors, taps)
    _, gap, shift, width = axes[2]

    def present(axis: int, position: Int) -> tuple[Int, Int, Int]:
        """The taps that lie within the source: how many, the offset of the first one's weights, and its input."""
        every, dilation, offset, size = axes[axis]
        first = ((dilation - 1 - (position + offset)) // dilation).at_least(0)
        stop = ((size + dilation - 1 - (position + offset)) // dilation).at_most(every)
        return stop - first, first * weight_steps[axis], position + offset + first * dilation

    planes, weights_z, first_z = present(0, z)

    def run(line: Int, i: Int, v: Int, ragged: bool) -> None:
        rows, weights_y, first_y = present(1, y + line)
        start, sn, sz, sy, sx, place = (job + v * (8 * _VECTOR)).words(_VECTOR, _HEADER)
        sums, first = [Cell(code.vec(0)) for _ in range(length)], x + i + shift
        corner = start + n * sn + first_z * sz + first_y * sy + first * sx
        sz, sy, sx = sz * axes[0][1], sy * axes[1][1], sx * gap
        for k in code.range(planes):
            for j in code.range(rows):
                own = weights + weights_z + weights_y + k * weight_steps[0] + j * weight_steps[1] + place
                factors = [code.load(own, weight_steps[2] * tap) for tap in range(taps)]
                for p, at in enumerate((corner + k * sz + j * sy).walk(sx, length + taps - 1)):
                    value = code.load((first + gap * p).within(width).choose(at, zeros) if ragged else at)
                    for tap in range(max(p - length + 1, 0), min(p + 1, taps)):
                        sums[p - tap].set(value.llvm("fmuladd", factors[tap], sums[p - tap].get()).opaque())
        for at in (corner + planes * sz + (rows - 1) * sy).walk(sx, length + taps - 1):
            at.prefetch()  # The next plane of outputs will need it.
        for p, (cell, at) in enumerate(
            zip(sums, (out + line * out_row + i * voxel + place).walk(gap * voxel, length), strict=True)
        ):
            with code.when(i + gap * p < voxels):
                cell.get().store(at)

    for block in code.range((voxels + gap * length - 1) // (gap * length)):
        for grid in code.range(gap.at_most(voxels - block * gap * length)):
            i = block * gap * length + grid
            first, last = x + i + shift, x + i + shift + gap * (length + taps - 2)
            for inside in code.branches(first.within(width) & last.within(width)):
                for v in code.range(count):
                    for line in code.range(height):
                        run(line, i, v, not inside)


def depthwise(
    stencils: Sequence[Stencil],
    source: Sequence[np.ndarray],
    source_box: Sequence[range],
    box: Sequence[range],
    weights: np.ndarray,
    sink: Sink,
    workspace: Workspace,
) -> list[Task]:
    """A voxel's last vector ends where the voxel does, so it may overlap the one before."""
    size, axes = sink.vectors.size, []
    for stencil, held, span in zip(stencils, source_box, box, strict=True):
        axes += [stencil.taps, stencil.dilation, stencil.reach(span)[0] - held.start, len(held)]
    firsts = accumulate((part.shape[1] * part.itemsize for part in source), initial=0)
    vectors = [
        (address(part) + place - first, *strides(part), place)
        for part, first in zip(source, firsts, strict=False)
        for byte in range(0, part.shape[1] * part.itemsize, size)
        for place in [min(first + byte, sink.voxel - size)]
    ]
    weights = np.flip(weights, (2, 3, 4)) if stencils[0].transposed else weights
    header = [len(vectors), sink.voxel, workspace.hold(np.zeros(size, np.uint8)), address(weights)]
    job = workspace.table([*header, *strides(weights)[1:], *axes, *(word for row in vectors for word in row)])
    return by_rows(
        [sink],
        workspace,
        _depthwise(sink.vectors, stencils[2].taps),
        job,
        stencils[2].dilation * run_length(sink.vectors, stencils[2].taps),
    )
