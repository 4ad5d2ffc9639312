import numpy as np
import pytest
from training.tiny import IMAGE
from znn.datasets.volume import open_volume
from znn.datasets.voxel_size import in_nanometres
from znn.engine import InputError, train
from znn.engine.training import folder

MISTAKE = "0.04,0.004,0.004"


@pytest.mark.parametrize("text", ["40,4,4", " 40, 4, 4 nm", "0.04,.004,4e-3um", "0.04,0.004,0.004 µm", "400,40,40Å"])
def test_units(text):
    assert in_nanometres(text) == (40, 4, 4)


@pytest.mark.parametrize("text", ["", "4,4", "4,4,0", "4,4,-4", "4,4,nan", "4,4,4px", "40nm,4,4um"])
def test_what_is_no_voxel_size(text):
    with pytest.raises(InputError, match="three numbers"):
        in_nanometres(text)


@pytest.mark.parametrize("size", [MISTAKE, (2, 0.5, 0.5)])
def test_a_new_run_asks_for_the_unit(run, tmp_path, size):
    with pytest.raises(InputError, match=r"write .*um"):
        run(voxel_size=size)
    assert not any(tmp_path.iterdir())


def test_the_config_as_run_keeps_the_unit(tmp_path, znn, command):
    assert znn(*command, "--steps=1", "--voxel-size=0.5,0.5,0.5nm").exit_code == 0
    assert train(tmp_path / "run/config.toml", out=tmp_path / "again").voxel_size == (0.5, 0.5, 0.5)


def test_a_run_that_began_without_the_unit_resumes(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(folder, "require_unit", lambda _: None)
        run(voxel_size=MISTAKE, steps=1)
    model = run(voxel_size=MISTAKE, steps=2)
    assert (model.details["steps"], model.voxel_size) == (2, (0.04, 0.004, 0.004))


def test_the_other_commands_ask_too(znn, tmp_path):
    np.save(tmp_path / "mask", (IMAGE > 100).astype(np.uint8))
    words = ["segment", tmp_path / "mask.npy", tmp_path / "ids.h5", "--voxel-size"]
    refused = znn(*words, MISTAKE)
    assert refused.exit_code == 1 and f"{MISTAKE}um" in refused.stderr
    assert znn(*words, f"{MISTAKE}um").exit_code == 0
    assert open_volume(tmp_path / "ids.h5").voxel_size == (40, 4, 4)
