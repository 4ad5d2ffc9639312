"""What the commands show, and how they read their options."""

import numpy as np
import pytest
import tifffile
import typer
from znn.cli.main import app
from znn.cli.reporting import reporting
from znn.engine.base.progress import advance


def test_a_bar_shows_one_time_left_and_takes_no_markup(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with reporting():
        advance("Reading [red]", 1, 4, "0:01:02 left")
    shown = capsys.readouterr().err
    assert "Reading [red]" in shown and "0:01:02 left" in shown and "-:--:--" not in shown


@pytest.mark.parametrize("tile", ["64", "8,8", "8,0,8", "8x8x8", "8,8,8.5", ""])
def test_a_malformed_size_is_refused_by_its_flag(znn, tile):
    result = znn("infer", "run", "in.tif", "out.h5", "--tile", tile)
    assert result.exit_code == 2 and "--tile" in result.stderr


@pytest.mark.parametrize("offsets", ["0,0,-1 0,-1,0 -1,0,0", "0,0,-1;0,-1,0;-1,0,0", "0, 0, -1; 0, -1, 0; -1, 0, 0"])
def test_segment_takes_offsets_as_train_does(znn, tmp_path, offsets):
    affinities = np.ones((3, 20, 20, 20), np.float32)
    affinities[0, :, :, 10] = 0  # A wall, but only if channel 0 runs along x.
    np.save(tmp_path / "in.npy", affinities)
    result = znn("segment", tmp_path / "in.npy", tmp_path / "out.tif", "--offsets", offsets)
    assert result.exit_code == 0, result.stderr
    ids = tifffile.imread(tmp_path / "out.tif")
    assert set(ids[..., :9].flat) | set(ids[..., 11:].flat) == {1, 2} and ids[0, 0, 0] != ids[0, 0, -1]


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_no_command_drops_a_repeated_value(znn, name):
    for option in typer.main.get_command(app).commands[name].params:
        if option.param_type_name == "option" and not option.multiple and not option.is_flag:
            result = znn(name, option.opts[0], "1", option.opts[-1], "2")
            assert result.exit_code == 2 and "2 times" in result.stderr, option.opts


def test_a_switch_and_its_opposite_are_refused(znn):
    assert "2 times" in znn("segment", "in.h5", "out.h5", "--sections", "--no-sections").stderr


def test_segment_takes_several_classes(znn, tmp_path):
    labels = np.arange(4, dtype=np.uint8).repeat(30).reshape(4, 5, 6)
    np.save(tmp_path / "in.npy", labels)
    assert znn("segment", tmp_path / "in.npy", tmp_path / "out.tif", "--class", 1, "--class", 3).exit_code == 0
    assert tifffile.imread(tmp_path / "out.tif")[:, 0, 0].tolist() == [0, 1, 0, 2]
