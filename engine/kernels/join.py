"""The producers that join and reorder channels. They go voxel by voxel, so that each line is written once."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .epilogue import Epilogue
from .memory import Strided, Workspace
from .rows import each_row, produce
from .threads import Launch
from .trace import Code, traced


@traced
def _join(code: Code, widths: tuple[int, ...]) -> None:
    """Emit the producer for parts with these numbers of channels. Its job is a `Strided` for each part."""
    for job, n, z, y, x, voxels, out, _ in each_row(code):
        tensors, vectors = [job.read(Strided, i) for i in range(len(widths))], code.vectors
        parts = [(tensor.at(n, z, y, x), tensor.x) for tensor in tensors]
        for i in code.range(voxels):
            for (start, step), width, first in zip(parts, widths, accumulate(widths, initial=0), strict=False):
                values = code.load_all(start + i * step, width)
                code.store_all(values, out + (i * vectors.padded(sum(widths)) + first) * vectors.item, width)


def join(parts: Sequence[np.ndarray], epilogue: Epilogue, workspace: Workspace) -> list[Launch]:
    """Return the launches that concatenate the channels of some tensors."""
    job = workspace.pack(*map(Strided.of, parts))
    return produce(_join(workspace.vectors, tuple(part.shape[1] for part in parts)), job, [epilogue], workspace)


@traced
def _transpose(code: Code, rows: int, columns: int) -> None:
    """Emit the producer that transposes each voxel's channels, as a matrix of this size. Its job is a `Strided`."""
    channels, vectors, lanes = rows * columns, code.vectors, code.vectors.lanes
    sources = np.resize(np.arange(channels).reshape(rows, columns).T, (vectors.count(channels), lanes)).tolist()
    for job, n, z, y, x, voxels, out, _ in each_row(code):
        tensor = job.read(Strided)
        for i in code.range(voxels):
            loaded, values = code.load_all(tensor.at(n, z, y, x + i), channels), []
            for wanted in sources:
                value = code.vec(0)
                for part in sorted({source // lanes for source in wanted}):
                    picks = [lanes + s % lanes if s // lanes == part else lane for lane, s in enumerate(wanted)]
                    value = code.shuffle(value.value, picks, loaded[part].value)
                values.append(value)
            code.store_all(values, out + i * vectors.padded(channels) * vectors.item, channels)


def transpose_channels(source: np.ndarray, rows: int, epilogue: Epilogue, workspace: Workspace) -> list[Launch]:
    """Return the launches that read each voxel's channels as a matrix of so many rows, and write it by columns."""
    producer = _transpose(workspace.vectors, rows, source.shape[1] // rows)
    return produce(producer, workspace.pack(Strided.of(source)), [epilogue], workspace)
