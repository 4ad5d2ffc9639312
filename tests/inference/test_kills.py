"""SIGKILL at random moments. ZNN_KILLS sets how many."""

import os
import random
import subprocess
import sys
import time
from itertools import count

import h5py
import numpy as np
from znn.datasets.volume import open_volume
from znn.engine import predict
from znn.engine.networks.loading import load_network
from znn.engine.networks.model import Model


def finished_blocks(folder):
    return sum(path.read_text().count("}\n") for path in folder.glob("*.partial/*/log"))


def test_kills_lose_no_block_and_change_no_voxel(tmp_path):
    image, rng = np.random.default_rng(0).standard_normal((32, 128, 528), np.float32), random.Random(0)
    Model(load_network("unet", widths=[4], convolutions=1), normalize="standard").save(tmp_path / "model.h5")
    want, kills = predict(tmp_path / "model.h5", image, tile=(8, 32, 33), threads=1), int(os.getenv("ZNN_KILLS", 3))
    for turn in count():
        folder, name = tmp_path / str(turn), ("out.zarr", "raw.h5:/out", "out.tif", "out.h5")[turn % 4]
        folder.mkdir()
        with h5py.File(folder / "raw.h5", "w") as file:
            file["raw"] = image
        words = ["infer", tmp_path / "model.h5", "raw.h5:/raw", name, "--tile", "8,32,33", "--threads", "1"]
        command = [sys.executable, "-c", "from znn.cli.main import main; main()", *words]
        while True:
            before = finished_blocks(folder)
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as process:
                process.stderr.readline()  # Its libraries are loaded.
                if kills:
                    time.sleep(rng.uniform(0, 0.3))
                    process.kill()
                errors = process.communicate()[1]
            assert process.returncode <= 0, errors
            np.testing.assert_array_equal(open_volume(f"{folder}/raw.h5:/raw").read()[0], image)
            if process.returncode == 0:
                break
            kills -= 1
            print(name, "killed with", finished_blocks(folder), "lines in its log")
            if finished_blocks(folder) < before and before > 1:  # The log may only go once the result is in place.
                np.testing.assert_array_equal(open_volume(f"{folder}/{name}").read(), want)
        np.testing.assert_array_equal(open_volume(f"{folder}/{name}").read(), want)
        assert not list(folder.rglob("*.partial"))
        if not kills:
            break
