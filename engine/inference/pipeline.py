"""Reading, arithmetic and writing, side by side."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import numpy as np

from ...datasets.box import Box
from ..progress import advance
from .predictor import Task


def run_blocks(
    boxes: Sequence[Box], task: Callable[[Box], Task], write: Callable[[Box, np.ndarray], None], voxels: int
) -> None:
    """While this thread computes a block, others read the next and write the last. `voxels` counts the whole job.

    After an error or Ctrl-C, a block that was computed is still written.
    """
    total, done, began = sum(box.size for box in boxes), 0, time.monotonic()
    advance("Predicting", voxels - total, voxels)
    with ThreadPoolExecutor(1, "read") as reader, ThreadPoolExecutor(1, "write") as writer:
        started = ((each, reader.submit(each.read)) for each in map(task, boxes))
        following = next(started, None)
        written: Future | None = None
        for box in boxes:
            assert following
            (current, read), following = following, next(started, None)
            output = current.compute(read.result())
            if written:
                written.result()
            written = writer.submit(write, box, output)
            del current, read, output
            done += box.size
            rate = done / (time.monotonic() - began)
            left = timedelta(seconds=round((total - done) / rate))
            advance("Predicting", voxels - total + done, voxels, f"{rate / 1e6:.3g} million voxels/s, {left} left")
        if written:
            written.result()
