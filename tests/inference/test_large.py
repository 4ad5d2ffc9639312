"""Regions, masks, forecasts, mishaps and workers."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st
from znn.datasets.box import Box
from znn.datasets.output import Layout, open_output
from znn.datasets.volume import open_volume
from znn.engine import InputError, forecast, predict, segment
from znn.engine.inference import blocks
from znn.engine.networks import layers
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network

IMAGE = np.random.default_rng(0).standard_normal((20, 70, 300)).astype(np.float32)
LAYERS = (
    layers.Conv(name="a", inputs=("image",), channels=3, size=(3, 3, 3), bias=False, padding=((1, 1),) * 3),
    layers.Activation(name="out", inputs=("a",), function="sigmoid"),
)
MODEL = Model(Network({"image": 1}, LAYERS), task="affinities", normalize="none")


@pytest.fixture(scope="module")
def whole():
    return predict(MODEL, IMAGE)


@pytest.fixture
def raw(tmp_path):
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file["raw"] = IMAGE
    return tmp_path / "raw.h5"


def close(result, want):
    np.testing.assert_allclose(
        result if isinstance(result, np.ndarray) else open_volume(result).read(), want, atol=1e-5
    )


def logged(folder):
    """The blocks in the journal of an unfinished result."""
    lines = [line for path in folder.glob("*.partial/*/log") for line in path.read_text().splitlines(True)]
    return [json.loads(line)["start"] for line in lines if '"block"' in line and line.endswith("\n")]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.tif"])
def test_a_roi_is_a_part_of_the_whole_result(tmp_path, whole, name):
    want, part = np.zeros_like(whole), np.s_[:, 3:11, :, 250:]
    want[part] = whole[part]
    predict(MODEL, IMAGE, tmp_path / name, roi="3:11,:,250:", tile=(5, 40, 33))
    close(tmp_path / name, want)
    assert open_volume(tmp_path / name).attributes["region"] == [[3, 0, 250], [11, 70, 300]]
    close(predict(MODEL, IMAGE, roi=Box((3, 0, 250), (11, 70, 300))), whole[part])


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_roi_of_a_huge_volume_costs_only_its_own_size(tmp_path, name):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("raw", (5000, 8000, 8000), "u1", chunks=(16, 64, 64))
    predict(MODEL, tmp_path / "huge.h5", tmp_path / name, roi="2000:2010,300:340,7950:")
    close(open_volume(tmp_path / name).read(Box((1999, 300, 7950), (2001, 301, 7951)))[0].ravel(), [0, 0.5])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1e7


def test_a_coarse_mask_zeroes_the_rest_and_skips_its_tiles(tmp_path, whole, monkeypatch):
    mask, stored = np.zeros((20, 18, 75), bool), []
    mask[2:5, 3:9, 10:14] = mask[19, 17, 74] = True
    monkeypatch.setattr(blocks, "as_stored", lambda voxels, box, *_: stored.append(box) or voxels)
    predict(MODEL, IMAGE, tmp_path / "a.h5", mask=mask, tile=(10, 40, 100))
    close(tmp_path / "a.h5", whole * mask.repeat(4, 1).repeat(4, 2)[:, :70])
    assert len(stored) == 2
    with pytest.raises(InputError, match="not the result"):
        predict(MODEL, IMAGE, tmp_path / "a.h5", mask=~mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roi": "1,2,3"}, "Z0:Z1"),
        ({"roi": "5:5,:,:"}, "empty"),
        ({"roi": ":21,:,:"}, "outside"),
        ({"mask": np.ones((20, 70, 200))}, "whole number"),
        ({"workers": 2}, "OME-Zarr"),
        ({"slurm": ""}, "--workers"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "cannot go with"),
    ],
)
def test_bad_options_leave_nothing_behind(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        predict(MODEL, IMAGE, tmp_path / "a.h5", **options)
    assert not os.listdir(tmp_path)


def test_a_dry_run_writes_nothing(znn, raw, tmp_path):
    MODEL.save(tmp_path / "model.h5")
    result = znn("infer", tmp_path / "model.h5", raw, tmp_path / "a.h5", "--dry-run", "--tile", "10,70,100")
    assert result.exit_code == 0 and "10×70×100" in result.stdout
    (half,) = forecast(MODEL, [raw], tmp_path / "new/a.h5", roi=":10,:,:", memory="1GB")
    assert half.disk == IMAGE.nbytes * 3 // 2 and half.seconds > 0 and half.memory <= 1e9
    assert sorted(os.listdir(tmp_path)) == ["model.h5", "raw.h5"]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_mending_a_bad_section_keeps_the_blocks_that_did_not_change(raw, tmp_path, monkeypatch, name):
    def put(z, value):
        gc.collect()  # A traceback keeps the file open.
        with h5py.File(raw, "r+") as file:
            file["raw"][z] = value
            return file["raw"][()]

    monkeypatch.setattr("znn.datasets.intensity.specimen.first_sample", lambda shape: [Box.of((2, 9, 9))])
    put(17, np.nan)
    with pytest.raises(InputError, match="17,0,0"):
        predict(MODEL, raw, tmp_path / name, tile=(4, 70, 300))
    assert len(logged(tmp_path)) == 4
    with pytest.raises(InputError, match="another input"):
        predict(MODEL, IMAGE + 1, tmp_path / name)
    put(17, IMAGE[16])
    want, redone = predict(MODEL, put(5, 0)), []
    monkeypatch.setattr(blocks, "as_stored", lambda voxels, box, *_: redone.append(box.start[0]) or voxels)
    for _ in range(2):
        predict(MODEL, raw, tmp_path / name, tile=(4, 70, 300))
    assert redone == [4, 16]
    close(tmp_path / name, want)


LIMITED = """
import resource
from znn.cli.main import main
from znn.datasets.output.journal import Journal

def record(*given, record=Journal.record):
    record(*given)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))

Journal.record = record
main()
"""


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_write_that_the_system_refuses_loses_no_block(znn, raw, tmp_path, whole, name):
    MODEL.save(tmp_path / "model.h5")
    words = ["infer", tmp_path / "model.h5", raw, tmp_path / name, "--tile", "16,70,100"]
    done = subprocess.run([sys.executable, "-c", LIMITED, *words], capture_output=True, text=True)
    assert done.returncode == 1 and "finished blocks are kept" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "in 5 tile" in znn(*words).stderr
    close(tmp_path / name, whole)


blocks_of = st.tuples(st.integers(1, 120), st.integers(20, 300), st.integers(20, 300))


@given(blocks_of, blocks_of, st.tuples(*[st.integers(0, 80)] * 3))
def test_each_chunk_has_one_writer_whatever_the_first_run_chose(tmp_path_factory, first, second, start):
    path, region = tmp_path_factory.mktemp("chunks") / "a.zarr", Box(start, (110, 290, 280))
    for block in (first, second):
        layout = Layout((115, 290, 300), np.dtype("u1"), block, region=region, origin=start)
        with pytest.raises(KeyboardInterrupt), open_output(path, layout, {}, shared=True) as output:
            (output.folder / "begun").touch()
            raise KeyboardInterrupt
        sides = zarr.open_array(output.folder.parent / "blocks/0").chunks
        chunks = [chunk for box in output.pending for chunk in box.snap(sides).blocks(sides)]
        assert len(chunks) == len(set(chunks)) and sum(box.size for box in output.pending) == region.size


@pytest.mark.slow
def test_a_killed_workers_blocks_are_redone(raw, tmp_path, whole):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        victim, left = min(client.run(os.getpid).values()), []

        def kill():
            deadline = time.monotonic() + 120
            while len(logged(tmp_path)) < 3 and time.monotonic() < deadline:
                time.sleep(0.005)
            os.kill(victim, signal.SIGKILL)
            left.append(60 - len(logged(tmp_path)))

        killer = threading.Thread(target=kill)
        killer.start()
        predict(MODEL, raw, tmp_path / "a.zarr", tile=(1, 1, 1), scheduler=cluster.scheduler_address)
        killer.join()
        assert 0 < left[0] < 60
        close(tmp_path / "a.zarr", whole)
        close(open_volume(f"{tmp_path}/a.zarr:/1").read(), whole.reshape(3, 10, 2, 35, 2, 150, 2).mean((2, 4, 6)))


def test_workers_of_our_own_give_the_local_results(znn, raw, tmp_path, whole):
    MODEL.save(tmp_path / "model.h5")
    assert znn("infer", tmp_path / "model.h5", raw, tmp_path / "a.zarr", "--workers", 2).exit_code == 0
    close(tmp_path / "a.zarr", whole)
    assert znn("segment", tmp_path / "a.zarr", tmp_path / "b.zarr", "--workers", 2, "--threshold", 0.6).exit_code == 0
    want = segment(tmp_path / "a.zarr", threshold=0.6)
    assert want.max() > 1 and np.array_equal(open_volume(tmp_path / "b.zarr").read()[0], want)
