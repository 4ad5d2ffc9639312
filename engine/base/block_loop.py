"""The loop in which every long command works through the unfinished blocks of a volume, and the executors' protocol."""

import time
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import closing
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from .progress import advance


class _Sized(Protocol):
    @property
    def size(self) -> int:
        """The number of voxels."""


Block = TypeVar("Block", bound=_Sized)

# What an executor does: it calls a function on each block, in any order, perhaps in other processes and perhaps twice,
# and yields each block with its result.
MapUnordered = Callable[[Callable[[Any], Any], Sequence[Any]], Generator[tuple[Any, Any], None, None]]


def in_turn(function: Callable[[Block], Any], blocks: Sequence[Block]) -> Generator[tuple[Block, Any], None, None]:
    """Be the simplest `MapUnordered`: work on one block after another, in the caller's thread."""
    return ((block, function(block)) for block in blocks)


def run_blocks(
    title: str | None,
    work: Callable[[Block], Any],
    blocks: Sequence[Block],
    map_unordered: MapUnordered = in_turn,
    finished: Container[Block] = (),
    record: Callable[[Block, Any], object] = lambda *_: None,
) -> dict[Block, Any]:
    """Do the `work` on each block that is not `finished`, and return the results. `title`, if any, shows progress.

    `record` is called in this thread with each block and its result, as soon as that is there. It notes the block as
    finished for later runs, unless the work itself does.
    """
    pending = [block for block in blocks if block not in finished]
    total, left = (sum(block.size for block in each) for each in (blocks, pending))
    results, left_at_start, began = {}, left, time.perf_counter()
    if title and pending:
        advance(title, total - left, total)
    with closing(map_unordered(work, pending)) as arriving:
        for block, result in arriving:
            record(block, result)
            results[block] = result
            left -= block.size
            if title:
                rate = (left_at_start - left) / (time.perf_counter() - began)
                detail = f"{rate / 1e6:.3g} million voxels/s, {timedelta(seconds=round(left / rate))} left"
                advance(title, total - left, total, detail)
    return results
