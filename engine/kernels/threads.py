"""Running a list of tasks on all cores. Each thread walks the whole list in one call, without the GIL.

A thread owns the same stretch of every task's items, so it reads what its own cache has just written: cores of one CPU
often share no cache. Once through, it takes items from the far end of the others' stretches. So a thread that the
system has put to sleep delays nobody unless it holds an item. No result depends on which thread takes which item.

Between lists the helpers wait in compiled code, where one call wakes them all. Waking 63 threads through Python would
take as long as a small network's whole step.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .compiler import helper, routine
from .machine import LINE
from .memory import address, aligned, record, rounded
from .native import acquire, call, clear, exchange_float_mode, fetch_add, libc, nanoseconds, pause, view, words

_FLUSH_SUBNORMALS = 0x9FC0  # They cost a hundred cycles each on some CPUs.
_SPINS = 2000
_FROM_END = 1 << 32  # One word counts the claims on a stretch: its owner's in ones, and the others' in this unit.
# Each task has a line of counters: items done, and the time of the last. After those, each thread has its claims.
_TASKS = record("table count threads counters claims claims_step counter_bytes")
# Offsets in a pool's memory. Its state is odd while a list is open to helpers, and negative when they are to end.
_STATE, _LIST, _INSIDE, _MUTEX, _CONDITION, _POOL_BYTES = 0, 8, 64, 128, 256, 384
_START, _SERVE, _LEAD, _END = range(4)


class Task(NamedTuple):
    """A routine that is called with (job, item, items, thread, *extra) for each item."""

    code: int
    job: int
    items: int
    extra: tuple[int, int, int] = (0, 0, 0)


@helper
def _wait(counter: int, value: int) -> None:
    spins = 0
    while acquire(counter) != value:
        spins += 1
        if spins < _SPINS:
            pause()
        else:
            libc.sched_yield()


@helper
def _take(task: Any, first: int, stop: int, claims: int, own: bool, thread: int) -> int:
    """Do what can be claimed of a stretch of items, and tell how many that was."""
    taken, (behind, before) = 0, divmod(0 if own else acquire(claims), _FROM_END)  # A look costs less than a claim.
    while before + behind < stop - first:
        behind, before = divmod(fetch_add(claims, 1 if own else _FROM_END), _FROM_END)
        if before + behind < stop - first:
            item = first + before if own else stop - 1 - behind
            call(task[0], (task[1], item, task[2], thread, task[3], task[4], task[5]))
            taken += 1
        before += 1
    return taken


@helper
def _walk(start: int, thread: int) -> None:
    tasks, mode = view(start, _TASKS), exchange_float_mode(_FLUSH_SUBNORMALS)
    for i in range(tasks.count):
        task, done, threads = words(tasks.table + i * 48), tasks.counters + i * LINE, tasks.threads
        items = task[2]
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, stop = -(-items * owner // threads), -(-items * (owner + 1) // threads)
            taken = _take(task, first, stop, tasks.claims + owner * tasks.claims_step + i * 8, turn == 0, thread)
            if taken and fetch_add(done, taken) + taken == items:
                words(done)[1] = nanoseconds()
            if acquire(done) == items:
                break
        _wait(done, items)
    exchange_float_mode(mode)


@helper
def _announce(pool: int, change: int) -> None:
    libc.pthread_mutex_lock(pool + _MUTEX)
    fetch_add(pool + _STATE, change)
    libc.pthread_mutex_unlock(pool + _MUTEX)
    libc.pthread_cond_broadcast(pool + _CONDITION)


@helper
def _serve(pool: int, thread: int) -> None:
    seen = 0
    while seen >= 0:
        spins = 0
        while acquire(pool + _STATE) == seen and spins < _SPINS:
            spins += 1
            pause()
        if spins == _SPINS:
            libc.pthread_mutex_lock(pool + _MUTEX)
            while acquire(pool + _STATE) == seen:
                libc.pthread_cond_wait(pool + _CONDITION, pool + _MUTEX)
            libc.pthread_mutex_unlock(pool + _MUTEX)
        fetch_add(pool + _INSIDE, 1)  # Before the look, so that the list cannot close unseen.
        seen = acquire(pool + _STATE)
        if seen & 1:
            _walk(words(pool + _LIST)[0], thread)
        fetch_add(pool + _INSIDE, -1)


def _act(block: int) -> None:
    action, pool, value = words(block)[0], words(block)[1], words(block)[2]
    if action == _START:
        libc.pthread_mutex_init(pool + _MUTEX, 0)
        libc.pthread_cond_init(pool + _CONDITION, 0)
    elif action == _SERVE:
        _serve(pool, value)
    elif action == _END:
        _announce(pool, -(1 << 62))
    else:
        clear(view(value, _TASKS).counters, view(value, _TASKS).counter_bytes)
        words(pool + _LIST)[0] = value
        _announce(pool, 1)
        _walk(value, 0)
        fetch_add(pool + _STATE, 1)
        _wait(pool + _INSIDE, 0)


_Action = ctypes.c_int64 * 3  # Which, on what pool, and with what value.
_actor = cache(lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine(_act)))


class _Pool:
    """The helpers of one Python thread. They end with it."""

    def __init__(self, threads: int) -> None:
        self._memory, act, helpers = aligned(_POOL_BYTES), _actor(), list[threading.Thread]()
        self._memory[:], self.start = 0, address(self._memory)
        act(_Action(_START, self.start))
        weakref.finalize(self, _end, self._memory, helpers, os.getpid())
        for thread in range(1, threads):
            each = threading.Thread(None, act, "znn", [_Action(_SERVE, self.start, thread)], daemon=True)
            each.start()
            helpers.append(each)


def _end(memory: np.ndarray, helpers: Sequence[threading.Thread], process: int) -> None:
    if process == os.getpid():
        _actor()(_Action(_END, address(memory)))
        for each in helpers:
            each.join()


class _Pools(threading.local):
    def __init__(self) -> None:
        self.of = cache(lambda process, threads: _Pool(threads))  # Threads do not survive a fork.


_POOLS = _Pools()


class TaskList:
    def __init__(self, tasks: Sequence[Task], threads: int) -> None:
        self.tasks = tasks
        self._table = np.array([(*task[:3], *task.extra) for task in tasks], np.int64)
        self._threads = threads if any(task.items > 1 for task in tasks) else 1
        lines, step = len(tasks) * LINE, rounded(len(tasks) * 8)
        self._counters = aligned(lines + self._threads * step)
        start = address(self._counters)
        header = address(self._table), len(tasks), self._threads, start, start + lines, step, len(self._counters)
        self._header = np.array(header, np.int64)
        self._lead, self._act = _Action(_LEAD, 0, address(self._header)), _actor()

    def run(self) -> None:
        self._lead[1] = _POOLS.of(os.getpid(), self._threads).start
        self._act(self._lead)

    def finish_times(self) -> np.ndarray:
        """When each task of the last run ended, in seconds of `time.monotonic`."""
        return self._counters.view(np.int64).reshape(-1, LINE // 8)[: len(self.tasks), 1] / 1e9
