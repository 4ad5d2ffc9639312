import os
import subprocess
import sys
from pathlib import Path

import pytest
from znn.engine.kernels import machine

SCRIPT = """
import numpy as np
from znn.engine import ops
from znn.engine.runtime.program import Program
x = ops.variable("x", (1, 3, 1, 2, 5))
assert (Program({"y": x * 2}).run({"x": np.ones(x.shape)})["y"] == 2).all()
"""


def start(cache, **more):
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=os.environ | {"ZNN_CACHE": str(cache), **more})


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_the_cache_survives_a_race_damage_and_another_cpu(tmp_path):
    assert [process.wait() for process in [start(tmp_path) for _ in range(4)]] == [0] * 4
    cold = stamps(tmp_path)
    assert cold
    assert start(tmp_path).wait() == 0
    assert stamps(tmp_path) == cold  # A warm start compiles nothing.
    assert start(tmp_path, NUMBA_CPU_NAME="generic").wait() == 0
    assert len(stamps(tmp_path)) == 2 * len(cold)
    for path in tmp_path.glob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert start(tmp_path).wait() == 0


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "cache").wait() == 0


@pytest.mark.slow
@pytest.mark.skipif(machine.host_vector_bytes() < 32, reason="needs AVX2")
@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma")])
def test_convolution_compiles_for_a_lesser_cpu(cpu, features):
    test = f"{Path(__file__).parent}/conv/test_convolution.py::test_all_passes_match_the_reference"
    command = [sys.executable, "-m", "pytest", "-q", test, "-k", "shape0 and not fft"]
    assert (
        subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}).returncode
        == 0
    )
