"""Reading, arithmetic and writing, side by side."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...datasets.box import Box
from .predictor import Task


def run_blocks(boxes: Sequence[Box], task: Callable[[Box], Task], write: Callable[[Box, Any], None]) -> Iterator[Box]:
    """While this thread computes a block, others read the next and write the last. Yields each once it is computed.

    After an error or Ctrl-C, a block that was computed is still written.
    """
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
            yield box
        if written:
            written.result()
