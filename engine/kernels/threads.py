"""Running a list of tasks on all cores. Each thread walks the whole list in one call, without the GIL.

Threads claim a task's items one at a time, and move on when every item is done. So a thread that the system has put
to sleep delays nobody unless it holds an item. No result depends on which thread takes which item.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from .compiler import routine
from .memory import address
from .native import acquire, call, exchange_float_mode, fetch_add, nanoseconds, pause, words, yield_core

_FLUSH_SUBNORMALS = 0x9FC0  # They cost a hundred cycles each on some CPUs.
_SPINS = 2000
_COUNTERS = 16  # Words for each task: items claimed, then on another line items done and the time of the last.


class Task(NamedTuple):
    """A routine that is called with (job, item, items, thread, *extra) for each item."""

    code: int
    job: int
    items: int
    extra: tuple[int, int, int] = (0, 0, 0)


def _walk(block: int) -> None:
    table, count, counters, thread = words(block)[0], words(block)[1], words(block)[2], words(block)[3]
    mode = exchange_float_mode(_FLUSH_SUBNORMALS)
    for i in range(count):
        task = words(table + i * 48)
        items, claimed = task[2], counters + i * _COUNTERS * 8
        done = claimed + 64
        item = fetch_add(claimed, 1)
        while item < items:
            call(task[0], (task[1], item, items, thread, task[3], task[4], task[5]))
            if fetch_add(done, 1) + 1 == items:
                words(done)[1] = nanoseconds()
            item = fetch_add(claimed, 1)
        spins = 0
        while acquire(done) < items:
            spins += 1
            if spins < _SPINS:
                pause()
            else:
                yield_core()
    exchange_float_mode(mode)


@cache
def _walker() -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(routine(_walk))


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(threads, "znn")


class TaskList:
    def __init__(self, tasks: Sequence[Task], threads: int) -> None:
        self._table = np.array([(*task[:3], *task.extra) for task in tasks], np.int64)
        self._counters = np.zeros((len(tasks), _COUNTERS), np.int64)
        threads = min(threads, max((task.items for task in tasks), default=1))
        rows = [(address(self._table), len(tasks), address(self._counters), thread) for thread in range(threads)]
        self._arguments, self._walk = np.array(rows, np.int64), _walker()

    def run(self) -> None:
        self._counters[:] = 0
        first, *others = map(address, self._arguments)
        running = [_pool(os.getpid(), len(others)).submit(self._walk, block) for block in others]
        try:
            self._walk(first)
        finally:
            for thread in running:
                thread.result()

    def finish_times(self) -> np.ndarray:
        """When each task of the last run ended, in seconds of `time.monotonic`."""
        return self._counters[:, 9] / 1e9
