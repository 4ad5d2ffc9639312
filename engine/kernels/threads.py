"""The thread pool, which runs a list of kernel launches. Each thread walks the whole list in one call, without the GIL.

A thread owns the same stretch of every launch's work items, so it reads what its own cache has just written: cores of
one CPU often share no cache. Once through, it steals items from the far end of the others' stretches. So a thread that
the system has put to sleep delays nobody unless it holds an item. No result depends on which thread takes which item.

Between lists the workers wait in compiled code, where one call wakes them all. Waking 63 threads through Python would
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
from .memory import address, aligned, rounded
from .native import acquire, call, clear, entry, exchange_float_mode, fetch_add, nanoseconds, pause, system, view, words
from .records import Word, layout

_FLUSH_SUBNORMALS = 0x9FC0  # They cost a hundred cycles each on some CPUs.
_SPINS = 2000
_FROM_END = 1 << 32  # One word counts the claims on a stretch: its owner's in ones, and the others' in this unit.
# Byte offsets in a pool's memory. Its state is odd while a list is open to workers, and negative when they are to end.
_STATE, _LIST, _INSIDE, _MUTEX, _CONDITION, _POOL_BYTES = 0, 8, 64, 128, 256, 384
_START, _SERVE, _LEAD, _END = range(4)


class Launch(NamedTuple):
    """A kernel launch: one call of a routine, with a `WorkItem`, for each of `items` shares of a job."""

    code: Word  # The address of the routine.
    job: Word  # The address of the record that describes the work.
    items: Word
    stage: Word = 0  # These three are passed on, so that several launches can share one job.
    first: Word = 0
    last: Word = 0


class WorkItem(NamedTuple):
    """The arguments of a launched routine, which is to do share number `item` of `items` on thread number `thread`."""

    job: Word
    item: Word
    items: Word
    thread: Word
    stage: Word
    first: Word
    last: Word


class _ListHeader(NamedTuple):
    """A list of launches, as compiled code sees it."""

    launches: Word  # The address of `count` records of `Launch`.
    count: Word
    threads: Word
    counters: Word  # The address of a cache line for each launch, which starts with its `_Completion`.
    claims: Word  # The address of a word for each thread and launch, which counts the claims on that stretch.
    claims_step: Word  # Bytes from one thread's claims to the next's.
    counter_bytes: Word  # The size of the counters and claims together.


class _Completion(NamedTuple):
    """How far one launch has got."""

    done: Word  # The number of finished items.
    time: Word  # When the last one finished, in nanoseconds of `time.perf_counter`.


class _PoolCommand(NamedTuple):
    """The arguments of the one routine through which Python drives a pool."""

    action: Word
    pool: Word  # The address of the pool's memory.
    value: Word = 0  # The thread's number for `_SERVE`, and the address of a `_ListHeader` for `_LEAD`.


@helper
def _wait(counter: int, value: int) -> None:
    spins = 0
    while acquire(counter) != value:
        spins += 1
        if spins < _SPINS:
            pause()
        else:
            system.yield_core()


@helper
def _take(launch: Any, first: int, stop: int, claims: int, own: bool, thread: int) -> int:
    """Run the items that can be claimed of a stretch, and return how many that was."""
    taken, (behind, before) = 0, divmod(0 if own else acquire(claims), _FROM_END)  # A look costs less than a claim.
    while before + behind < stop - first:
        behind, before = divmod(fetch_add(claims, 1 if own else _FROM_END), _FROM_END)
        if before + behind < stop - first:
            item = first + before if own else stop - 1 - behind
            call(launch.code, WorkItem(launch.job, item, launch.items, thread, launch.stage, launch.first, launch.last))
            taken += 1
        before += 1
    return taken


@helper
def _walk(start: int, thread: int) -> None:
    """Take part in each launch of a list in turn, and wait for it to finish."""
    header, mode = view(start, _ListHeader), exchange_float_mode(_FLUSH_SUBNORMALS)
    for i in range(header.count):
        launch, done, threads = entry(header.launches, i, Launch), header.counters + i * LINE, header.threads
        items = launch.items
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, stop = -(-items * owner // threads), -(-items * (owner + 1) // threads)
            taken = _take(launch, first, stop, header.claims + owner * header.claims_step + i * 8, turn == 0, thread)
            if taken and fetch_add(done, taken) + taken == items:
                view(done, _Completion).time = nanoseconds()
            if acquire(done) == items:
                break
        _wait(done, items)
    exchange_float_mode(mode)


@helper
def _announce(pool: int, change: int) -> None:
    system.lock(pool + _MUTEX)
    fetch_add(pool + _STATE, change)
    system.unlock(pool + _MUTEX)
    system.wake_all(pool + _CONDITION)


@helper
def _serve(pool: int, thread: int) -> None:
    seen = 0
    while seen >= 0:
        spins = 0
        while acquire(pool + _STATE) == seen and spins < _SPINS:
            spins += 1
            pause()
        if spins == _SPINS:
            system.lock(pool + _MUTEX)
            while acquire(pool + _STATE) == seen:
                system.wait(pool + _CONDITION, pool + _MUTEX)
            system.unlock(pool + _MUTEX)
        fetch_add(pool + _INSIDE, 1)  # Before the look, so that the list cannot close unseen.
        seen = acquire(pool + _STATE)
        if seen & 1:
            _walk(words(pool + _LIST)[0], thread)
        fetch_add(pool + _INSIDE, -1)


def _act(arguments: int) -> None:
    command = view(arguments, _PoolCommand)
    action, pool, value = command.action, command.pool, command.value
    if action == _START:
        system.init_mutex(pool + _MUTEX)
        system.init_condition(pool + _CONDITION)
    elif action == _SERVE:
        _serve(pool, value)
    elif action == _END:
        _announce(pool, -(1 << 62))
    else:
        clear(view(value, _ListHeader).counters, view(value, _ListHeader).counter_bytes)
        words(pool + _LIST)[0] = value
        _announce(pool, 1)
        _walk(value, 0)
        fetch_add(pool + _STATE, 1)
        _wait(pool + _INSIDE, 0)


_actor = cache(lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine(_act)))
_PackedCommand = ctypes.c_int64 * len(_PoolCommand._fields)


def _send(command: _PoolCommand) -> None:
    _actor()(_PackedCommand(*command))


class _ThreadPool:
    """The worker threads of one Python thread. They end with it."""

    def __init__(self, threads: int) -> None:
        self._memory, workers = aligned(_POOL_BYTES), list[threading.Thread]()
        self._memory[:], self.start = 0, address(self._memory)
        _send(_PoolCommand(_START, self.start))
        weakref.finalize(self, _end, self._memory, workers, os.getpid())
        for thread in range(1, threads):
            each = threading.Thread(None, _send, "znn", [_PoolCommand(_SERVE, self.start, thread)], daemon=True)
            each.start()
            workers.append(each)


def _end(memory: np.ndarray, workers: Sequence[threading.Thread], process: int) -> None:
    if process == os.getpid():
        _send(_PoolCommand(_END, address(memory)))
        for each in workers:
            each.join()


class _ThreadPools(threading.local):
    def __init__(self) -> None:
        self.of = cache(lambda process, threads: _ThreadPool(threads))  # Threads do not survive a fork.


_POOLS = _ThreadPools()


class LaunchList:
    """Launches that run in order, with a barrier after each."""

    def __init__(self, launches: Sequence[Launch], threads: int) -> None:
        self.launches, self._table = launches, np.array(launches, np.int64)
        self._threads = threads if any(launch.items > 1 for launch in launches) else 1
        lines, step = len(launches) * LINE, rounded(len(launches) * 8)
        self._counters = aligned(lines + self._threads * step)
        start = address(self._counters)
        header = _ListHeader(
            launches=address(self._table), count=len(launches), threads=self._threads, counters=start,
            claims=start + lines, claims_step=step, counter_bytes=len(self._counters),
        )  # fmt: skip
        self._header = np.array(header, np.int64)
        self._start = address(self._header)
        _actor()  # It is compiled now, with the kernels, and not in the first run.

    def run(self) -> None:
        """Run every launch, on the calling thread and its workers."""
        _send(_PoolCommand(_LEAD, _POOLS.of(os.getpid(), self._threads).start, self._start))

    def finish_times(self) -> np.ndarray:
        """Return when each launch of the last run ended, in seconds of `time.perf_counter`."""
        return np.ndarray(len(self.launches), layout(_Completion), self._counters.data, strides=LINE)["time"] / 1e9
