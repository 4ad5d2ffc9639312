"""A producer for depthwise convolutions without a stride. It reads the source where it lies.

Such a convolution has too little arithmetic to pay for a copy of its window. A run of outputs along x stays in
registers, so each load serves every tap along x.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate, chain

import numpy as np

from .machine import Vectors
from .memory import Workspace, address, strides
from .rows import produce
from .sinks import Sink
from .stencil import Stencil
from .threads import Task
from .trace import Cell, Code, Int, traced

_LONGEST_RUN, _SHORTEST_RUN = 12, 6
_HEADER, _VECTOR = 14, 6


def run_length(vectors: Vectors, taps: int) -> int:
    """Outputs that fit in registers beside the weights of these taps along x, or 0 if those are too few."""
    room = min(vectors.registers - taps - 1, _LONGEST_RUN)
    return room * (room >= _SHORTEST_RUN)


@traced
def _depthwise(code: Code, taps: int, length: int) -> None:
    """After the job's header, each vector has its start, steps n, z, y, x, and place in a voxel."""
    job, n, z, y, x, height, voxels, out, out_row = code.arguments.words(9)
    count, voxel, zeros, weights, weights_z, weights_y, weights_x, *rest = job.words(_HEADER)
    along_z, along_y, gap_z, gap_y, gap, shift, width = rest
    planes, tap_z, first_z = (along_z + z * 24).words(3)

    def column(i: Int, v: Int, ragged: bool) -> None:
        start, sn, sz, sy, sx, place = (job + v * (8 * _VECTOR)).words(_VECTOR, _HEADER)
        first, step_z, step_y, step_x = x + i + shift, sz * gap_z, sy * gap_y, sx * gap
        for line in code.range(height):
            rows, tap_y, first_y = (along_y + (y + line) * 24).words(3)
            corner = start + n * sn + first_z * sz + first * sx + first_y * sy
            sums = [Cell(code.vec(0)) for _ in range(length)]
            for k in code.range(planes):
                for j in code.range(rows):
                    own = weights + place + (tap_z + k) * weights_z + (tap_y + j) * weights_y
                    factors = [code.load(at) for at in own.walk(weights_x, taps)]
                    for p, at in enumerate((corner + k * step_z + j * step_y).walk(step_x, length + taps - 1)):
                        value = code.load((first + gap * p).within(width).choose(at, zeros) if ragged else at)
                        for tap in range(max(p - length + 1, 0), min(p + 1, taps)):
                            sums[p - tap].add_product(value, factors[tap])
            for at in (corner + planes * step_z + (rows - 1) * step_y).walk(step_x, length + taps - 1):
                at.prefetch()  # The next plane of outputs will need it.
            for p, at in enumerate((out + i * voxel + place + line * out_row).walk(gap * voxel, length)):
                with code.when(i + gap * p < voxels) if ragged else nullcontext():
                    sums[p].get().store(at)

    for block in code.range((voxels + gap * length - 1) // (gap * length)):
        for grid in code.range(gap.at_most(voxels - block * gap * length)):
            i = block * gap * length + grid
            first, last = x + i + shift, x + i + shift + gap * (length + taps - 2)
            for whole in code.branches(first.within(width) & last.within(width) & (i + gap * (length - 1) < voxels)):
                for v in code.range(count):
                    column(i, v, not whole)


def _present(stencil: Stencil, held: range, span: range) -> np.ndarray:
    """For each output, of the taps that lie within the source: how many, the first, and its input."""
    start = stencil.reach(span)[0] - held.start + np.arange(len(span))
    first, stop = (-((start - edge) // stencil.dilation).clip(-stencil.taps, 0) for edge in (0, len(held)))
    return np.stack([stop - first, first, start + first * stencil.dilation], 1)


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
    size, along_x = sink.vectors.size, stencils[2]
    firsts = accumulate((part.shape[1] * part.itemsize for part in source), initial=0)
    vectors = [
        (address(part) + place - first, *strides(part), place)
        for part, first in zip(source, firsts, strict=False)
        for byte in range(0, part.shape[1] * part.itemsize, size)
        for place in [min(first + byte, sink.voxel - size)]
    ]
    weights = np.flip(weights, (2, 3, 4)) if stencils[0].transposed else weights
    job = [len(vectors), sink.voxel, workspace.hold(np.zeros(size, np.uint8)), address(weights), *strides(weights)[1:]]
    job += map(workspace.table, map(_present, stencils[:2], source_box, box))
    job += [*(each.dilation for each in stencils), along_x.reach(box[2])[0] - source_box[2].start, len(source_box[2])]
    table, length = workspace.table([*job, *chain(*vectors)]), run_length(workspace.vectors, along_x.taps)
    return produce(_depthwise(sink.vectors, along_x.taps, length), table, [sink], workspace, length * along_x.dilation)
