import numpy as np
import pytest
from training.tiny import IMAGE
from znn.datasets.volume import open_volume
from znn.datasets.voxel_size import in_nanometres
from znn.engine import InputError, train

MISTAKE = "0.04,0.004,0.004"


@pytest.mark.parametrize("text", ["40,4,4", " 40, 4, 4 nm", "0.04,.004,4e-3um", "0.04,0.004,0.004 µm", "400,40,40Å"])
def test_units(text):
    assert in_nanometres(text) == (40, 4, 4)


@pytest.mark.parametrize("text", ["", "4,4", "4,4,0", "4,4,-4", "4,4,nan", "4,4,4px", "40nm,4,4um"])
def test_what_is_no_voxel_size(text):
    with pytest.raises(InputError, match="three numbers"):
        in_nanometres(text)


@pytest.mark.parametrize("size", [MISTAKE, (2, 0.5, 0.5)])
def test_a_new_run_questions_a_side_below_1(run, caplog, size):
    assert run(voxel_size=size, steps=1).voxel_size == in_nanometres(size)
    assert "If those are µm" in caplog.text


def test_the_config_as_run_keeps_the_unit(tmp_path, znn, command):
    assert znn(*command, "--steps=1", "--voxel-size=0.5,0.5,0.5nm").exit_code == 0
    assert train(tmp_path / "run/config.toml", out=tmp_path / "again").voxel_size == (0.5, 0.5, 0.5)


def test_the_other_commands_ask_too(znn, tmp_path):
    np.save(tmp_path / "mask", (IMAGE > 100).astype(np.uint8))
    words = ["segment", tmp_path / "mask.npy", tmp_path / "ids.h5", "--voxel-size"]
    assert f"{MISTAKE}um" in znn(*words, MISTAKE).stderr
    assert "µm" not in znn(*words, f"{MISTAKE}um", "--overwrite").stderr
    assert open_volume(tmp_path / "ids.h5").voxel_size == (40, 4, 4)
