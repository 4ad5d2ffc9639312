"""What users do, on a system where open files stay in place and the shell expands nothing. `.ci/windows` runs this."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from results import VOXELS, write
from training.tiny import IDS, IMAGE, TINY, same_weights
from znn.datasets.volume import open_volume
from znn.engine import InputError, load_model, predict, segment, train
from znn.engine.base.files import write_atomically
from znn.engine.base.locks import locked

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
ZNN = [sys.executable, "-c", "from znn.cli.main import main; main()"]
JOB = TINY | {"task": "affinities", "zero": "background"}
NAME = "Zellkerne µ 試"  # No one code page has all of it.


def kill_when(is_time, *words):
    with subprocess.Popen([*ZNN, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while not is_time() and process.poll() is None:
            time.sleep(0.002)
        assert process.poll() is None, process.stderr.read()
        process.kill()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir()
    monkeypatch.chdir(tmp_path / NAME)
    with h5py.File("data.h5", "w") as file:
        file["train/raw"], file["train/ids"] = IMAGE, IDS
    return tmp_path / NAME


@pytest.fixture(scope="module")
def model():
    return train(image=IMAGE, label=IDS, **JOB)


def test_a_killed_run_resumes_bit_for_bit(folder, znn):
    settings = JOB | {"steps": 40, "save_every": 0}
    Path("config.toml").write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in settings.items()))
    volumes = {"image": rf"{folder}\data.h5:/train/raw", "label": "data.h5:/train/ids"}
    words = ["train", "config.toml", "--image", volumes["image"], "--label", volumes["label"], "--out", "run"]
    kill_when(Path("run/model.h5").exists, *words)
    assert znn(*words).exit_code == 0
    assert "Resuming" in Path("run/train.log").read_text("utf-8")
    assert same_weights(load_model("run"), train(**volumes, **settings))


@pytest.mark.parametrize("name", ["out.h5", "data.h5:/out", "out.zarr", "out.tif"])
def test_a_killed_prediction_resumes_and_is_overwritten_and_segmented(name, model, folder, znn):
    def has_blocks():
        return any(path.stat().st_size > 1500 for path in Path().glob("*.partial/*/log"))

    model.save("model.h5")
    words = ["infer", "model.h5", "data.h5:/train/raw", rf"{folder}\{name}", "--tile", "2,8,8"]
    want = predict(model, IMAGE)
    kill_when(has_blocks, *words)
    assert "Resuming" in znn(*words).stderr
    np.testing.assert_allclose(open_volume(name).read(), want, atol=1e-5)
    assert znn(*words[:4], "--overwrite").exit_code == 0
    np.testing.assert_array_equal(open_volume(name).read(), want)
    objects = name.replace("out", "objects")
    for _ in range(2):
        result = znn("segment", name, objects, "--overwrite")
        assert result.exit_code == 0, result.stderr
    np.testing.assert_array_equal(open_volume(objects).read()[0], segment(name))
    for scored in name, objects:
        assert znn("eval", scored, "data.h5:/train/ids", "--task", "instances").exit_code == 0
    assert not list(folder.glob("*.partial"))


def test_znn_expands_wildcards_and_prints_any_name(model, folder, znn):
    model.save("model.h5")
    Path("in").mkdir()
    for name in "s_1.tif", "S_2.TIF":
        tifffile.imwrite(f"in/{name}", IMAGE)
    assert znn("infer", "model.h5", r"in\s_*.tif", r"out\p_*.h5").exit_code == 0
    again = [*ZNN, "infer", "model.h5", r"in\s_*.tif", rf"{folder}\out\p_*.h5", "--overwrite"]  # Both patterns match.
    assert NAME in subprocess.run(again, capture_output=True, encoding="utf-8", check=True).stderr
    assert znn("infer", "model.h5", r"in\s_1.tif", "out\\new\\").exit_code == 0
    assert sorted(os.listdir("out")) == ["new", "p_1.h5", "p_2.h5"] and os.listdir("out/new") == ["s_1.tif"]


@pytest.mark.parametrize(("name", "held"), [("a.h5", "a.h5"), ("a.h5:/new", "a.h5"), ("a.tif", "a.tif")])
def test_an_output_that_a_viewer_holds_stays_whole_and_no_block_is_lost(name, held):
    write(held)
    before = Path(held).read_bytes()
    with open(held, "rb"), pytest.raises(InputError, match=r"open in some program.*blocks are kept"):
        write(name, VOXELS / 2, job="two", overwrite=True)
    assert Path(held).read_bytes() == before
    assert write(name, VOXELS / 2, job="two", overwrite=True) == []
    np.testing.assert_array_equal(open_volume(name).read(), VOXELS / 2)


def test_a_file_that_another_program_is_writing_is_left_alone():
    code = "import h5py; file = h5py.File('data.h5', 'r+'); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        process.stdout.readline()
        with pytest.raises(InputError, match="open for writing"):
            write("data.h5:/new")
        with pytest.raises(InputError, match="open for writing"):
            open_volume("data.h5:/train/raw")
        process.communicate(b"\n")


def test_a_second_holder_of_a_lock_is_refused_and_no_file_is_left(folder):
    with locked(folder / "lock", "first"), pytest.raises(InputError, match="second"):
        locked(folder / "lock", "second").__enter__()
    assert os.listdir() == ["data.h5"]


def test_a_replaced_file_keeps_its_hard_links(folder):
    os.link("data.h5", "twin")
    write_atomically(folder / "twin", b"new")
    assert Path("data.h5").read_bytes() == b"new" and sorted(os.listdir()) == ["data.h5", "twin"]
