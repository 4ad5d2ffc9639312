"""Worker threads wait in compiled code, where Python cannot end them."""

import subprocess
import sys
import time

import numpy as np
import pytest
from znn.engine.kernels.compiler import routine
from znn.engine.kernels.memory import address
from znn.engine.kernels.native import fetch_add, view, words
from znn.engine.kernels.threads import Launch, LaunchList, WorkItem

SCRIPT = """
import multiprocessing, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from znn.engine import ops
from znn.engine.runtime.program import Program
from znn.engine.runtime.settings import Settings

X = np.random.default_rng(0).standard_normal((1, 16, 8, 32, 32), np.float32)

def work(times=1):
    program = Program({"y": ops.relu(ops.variable("x", X.shape))}, Settings(threads=3))
    return all((program.run({"x": X})["y"] == X.clip(0)).all() for _ in range(times))

def workers():
    return sum(thread.name == "znn" for thread in threading.enumerate())

assert work() and workers() == 2
for _ in range(5):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [3] * 8))
while workers() > 2:  # They end with the thread that they serve.
    time.sleep(0.01)
if "fork" in multiprocessing.get_all_start_methods():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert all(pool.map(work, [1] * 4))
threading.Thread(target=work, args=[10**9], daemon=True).start()  # It is still at work when Python exits.
assert work(20)
"""


def test_workers_survive_other_threads_a_fork_and_the_exit():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=300)


def _count(arguments):
    """The job counts the items done, and then for each item its runs that found the last launch finished."""
    work = view(arguments, WorkItem)
    job = work.job
    fetch_add(job + 8 * (1 + work.item), int(words(work.first)[0] == work.last))
    fetch_add(job, 1)


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
def test_each_item_runs_once_and_after_the_last_launch(threads):
    sizes, code = [0, 1, 3, 64, 65, 2, 1000, 7], routine(_count)
    counts = np.zeros((len(sizes), 1 + max(sizes)), np.int64)
    launches = [
        Launch(code, address(counts[i]), sizes[i], first=address(counts[i - 1]), last=sizes[i - 1])
        for i in range(1, len(sizes))
    ]
    for _ in range(20):
        counts[:] = 0
        LaunchList(launches, threads).run()
        np.testing.assert_array_equal(counts[:, 1:], np.arange(max(sizes)) < np.c_[sizes])


def test_the_kernels_clock_is_pythons():
    counts = np.zeros(2, np.int64)
    launches = LaunchList([Launch(routine(_count), address(counts), 1, first=address(counts))], 1)
    before = time.perf_counter()
    launches.run()
    assert before - 1e-6 <= launches.finish_times()[0] <= time.perf_counter() + 1e-6
