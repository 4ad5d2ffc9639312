"""Counting from clicks: peaks, their matching, the threshold, and a run from a table to a score."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from znn.datasets.points.drawing import heat_map
from znn.datasets.volume import open_volume
from znn.engine import evaluate, predict, segment, show, train
from znn.engine.commands import peak_search
from znn.engine.errors import InputError
from znn.engine.metrics.points import match_points
from znn.engine.tasks.common.validation import LEVELS
from znn.engine.tasks.points import _best_threshold

SIGMA = [1.0, 2.0, 2.0]
POINTS = np.array([[0, 0, 0], [3, 15, 16], [3, 16, 31], [7, 39, 20]])


def recorded(heat):
    volume = open_volume(heat)
    volume.attributes.update(task="points", sigma=SIGMA)
    return volume


HEAT = heat_map(POINTS, SIGMA, "", open_volume(np.zeros((8, 40, 40)))).read()[0]


def test_a_perfect_heat_map_gives_its_points_back(tmp_path):
    assert (segment(recorded(HEAT)) == POINTS).all()
    segment(recorded(HEAT), table := tmp_path / "found.csv")
    assert evaluate(table, POINTS, distance=0.1)["f1"] == 1
    segment(recorded(HEAT), balls := tmp_path / "found.h5")
    assert open_volume(balls).read()[0][*POINTS.T].tolist() == [1, 2, 3, 4]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["found.csv", "found.h5"]


@pytest.mark.parametrize("levels", [2, 255])
def test_peaks_do_not_depend_on_blocks_even_on_plateaus(monkeypatch, levels):
    coarse = np.random.default_rng(0).integers(0, levels, (4, 6, 6)) * (255 // (levels - 1))
    heat = recorded(np.kron(coarse, np.ones((3, 9, 7))).astype(np.uint8))
    whole = segment(heat)
    monkeypatch.setattr(peak_search, "BLOCK", (5, 11, 13))
    assert len(whole) > 3
    assert np.array_equal(segment(heat), whole)


def test_a_search_that_was_stopped_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(peak_search, "BLOCK", (8, 20, 20))
    segment(recorded(HEAT), whole := tmp_path / "whole.csv")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(peak_search, "write_csv", lambda *_: 1 / 0)
        segment(recorded(HEAT), tmp_path / "found.csv")
    monkeypatch.setattr(peak_search, "_peaks_in", lambda *_: 1 / 0)
    segment(recorded(HEAT), tmp_path / "found.csv")
    assert (tmp_path / "found.csv").read_text() == whole.read_text()


@pytest.mark.parametrize("seed", range(5))
def test_as_many_points_are_matched_as_can_be(seed):
    found, true = np.random.default_rng(seed).uniform(0, 10, (2, 30, 3))
    is_near = cdist(found / (1, 3, 3), true / (1, 3, 3)) <= 1
    partners = match_points(found, true, (1, 3, 3))
    rows = np.flatnonzero(partners >= 0)
    assert is_near[rows, partners[rows]].all()
    assert len(set(partners[rows])) == is_near[linear_sum_assignment(is_near, maximize=True)].sum()


def test_only_known_points_are_scored():
    true, mask = np.array([[3, 15, 13], [3, 16, 31], [5, 30, 30]]), np.ones(HEAT.shape, bool)
    counts = ("true_objects", "found_objects", "matched_objects")
    assert [evaluate(recorded(HEAT), true, "points")[key] for key in counts] == [3, 4, 2]
    mask[..., :15] = False  # The second peak's true point is now unknown, so that peak is no mistake.
    assert [evaluate(recorded(HEAT), true, "points", mask=mask)[key] for key in counts] == [2, 2, 1]
    image = open_volume(HEAT, voxel_size="2,0.5,0.5um")
    assert evaluate(POINTS, true, "points", image=image, distance="1um")["distance_voxels"] == [0.5, 2, 2]


def test_one_lucky_point_does_not_move_the_threshold():
    assert _best_threshold((LEVELS > 0.1).astype(int), 0.3) == 0.3
    assert _best_threshold(np.round(100 * np.abs(LEVELS - 0.6)), 0.3) == 0.6


def test_a_table_trains_a_detector_with_no_other_setting(tmp_path):
    rng = np.random.default_rng(0)

    def picture():
        points = np.insert(16 * np.argwhere(rng.random((6, 6)) < 0.6) + 8, 0, 0, axis=1)
        points[:, 1:] += rng.integers(-2, 3, (len(points), 2))
        spots = heat_map(points, (1, 2.5, 2.5), "", open_volume(np.zeros((96, 96)))).read()[0]
        return spots + rng.normal(0, 0.1, spots.shape).astype(np.float32), points

    (image, clicks), (other, true) = picture(), picture()
    np.savetxt(table := tmp_path / "clicks.csv", clicks[:, :0:-1], "%d", ",", header="X,Y", comments="")
    settings = {"image": image, "label": table, "steps": 60, "widths": (8, 16), "patch": (1, 32, 32), "batch": 4}
    model = train(**settings, out=tmp_path / "run")
    assert model.task == "points"
    assert model.details["validation"]["f1"] > 0.7
    found = segment(predict(model, other), model=model)
    assert evaluate(found, true, "points", distance=3)["f1"] > 0.9
    assert show(other, found, truth=true).width > show(other, found).width / 2
    unscored = train(**settings | {"steps": 1, "label": clicks}, task="points", holdout=0)
    assert unscored.segmentation["sigma"] == model.segmentation["sigma"]
    with pytest.raises(InputError, match="only --task points"):
        train(**settings, task="classes")
