"""Helper threads wait in compiled code, where Python cannot end them."""

import subprocess
import sys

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

def helpers():
    return sum(thread.name == "znn" for thread in threading.enumerate())

assert work() and helpers() == 2
for _ in range(5):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [3] * 8))
while helpers() > 2:  # They end with the thread that they serve.
    time.sleep(0.01)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert all(pool.map(work, [1] * 4))
threading.Thread(target=work, args=[10**9], daemon=True).start()  # It is still at work when Python exits.
assert work(20)
"""


def test_helpers_survive_other_threads_a_fork_and_the_exit():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=120)
