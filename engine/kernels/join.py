"""The producer behind a concatenation of channels. It goes voxel by voxel, so that each line is written once."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .memory import Workspace, address, strides
from .rows import each_row, produce
from .sinks import Sink
from .threads import Task
from .trace import Code, traced


@traced
def _join(code: Code, widths: tuple[int, ...]) -> None:
    """The job holds each part's start, and its steps along n, z, y and x."""
    for job, n, z, y, x, voxels, out, _ in each_row(code):
        rows, vectors = [job.words(5, 5 * i) for i in range(len(widths))], code.vectors
        parts = [(start + n * sn + z * sz + y * sy + x * sx, sx) for start, sn, sz, sy, sx in rows]
        for i in code.range(voxels):
            for (start, step), width, first in zip(parts, widths, accumulate(widths, initial=0), strict=False):
                values = code.load_all(start + i * step, width)
                code.store_all(values, out + (i * vectors.padded(sum(widths)) + first) * vectors.item, width)


def join(parts: Sequence[np.ndarray], sink: Sink, workspace: Workspace) -> list[Task]:
    job = workspace.table([(address(part), *strides(part)) for part in parts])
    return produce(_join(workspace.vectors, tuple(part.shape[1] for part in parts)), job, [sink], workspace)
