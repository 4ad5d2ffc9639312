from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from znn.datasets.examples import Example
from znn.datasets.labels import Labels, index_labels
from znn.datasets.volume import open_volume
from znn.engine import evaluate, segment
from znn.engine.segmentation import blockwise, job
from znn.engine.tasks import get_task
from znn.engine.tasks.common.validation import ValidationData

SHAPE = (24, 72, 72)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in (blockwise, job):
        monkeypatch.setattr(module, "BLOCK", (24, 40, 32))


def balls(centres, radius=7.0):
    squares = np.stack([sum((axis - at) ** 2 for axis, at in zip(np.ogrid[:24, :72, :72], c)) for c in centres])  # noqa: B905
    return (squares.argmin(0) + 1) * (squares.min(0) < np.square(radius))


APART = balls([(12, y, x) for y in (12, 36, 60) for x in (12, 36, 60)])
PAIRS = balls([(12, y, x) for y in (12, 38, 60) for x in (10, 26, 38, 60)])


def tuned(prediction, labels, box=np.s_[:, :24, :24], ignored=(), classes=(0, 1)):
    """The settings that follow from all the labels, and from validation on one small box."""
    known = Labels(open_volume(labels), ignored=ignored)
    example = Example(known.volume, known, (0, 0, 0), index_labels(known), known.volume)
    data = ValidationData([prediction[:, *box]], [labels[box]], [~np.isin(labels[box], ignored)], classes)
    data = replace(data, thorough=True, examples=[example], predict=lambda part: prediction[:, *part[1].slices])
    return get_task("classes").validate(data).segmentation


def objects(prediction, settings):
    return segment(replace(open_volume(prediction), attributes={"task": "classes", **settings}))


def with_mistakes(mask):
    """Probabilities with a sure speck and a large faint blob, both far from the first ball."""
    prediction = np.where(mask, 0.98, 0.02).astype(np.float32)
    prediction[1:4, 47:50, 47:50], prediction[18:24, 42:54, 18:30] = 0.98, 0.65
    return prediction[None]


def test_false_objects_go_though_validation_shows_none():
    prediction = with_mistakes(APART > 0)
    assert segment(prediction).max() == 11
    assert evaluate(objects(prediction, tuned(prediction, (APART > 0).astype("u1"))), APART, "instances")["f1"] == 1


def test_brush_strokes_stand_for_the_predicted_objects_under_them():
    strokes, prediction = np.zeros(SHAPE, np.uint8), with_mistakes(APART > 0)
    strokes[12, 12, :] = 1 + (APART[12, 12] > 0)
    settings = tuned(prediction, strokes, ignored=(0,), classes=(1, 2))
    assert 10 < settings["min_size"] < np.sum(APART == 1) / 32  # An unpainted ball of a third the width stays.


def test_one_odd_object_in_validation_hardly_moves_the_threshold():
    prediction = ndimage.gaussian_filter((APART > 0).astype(np.float32), 2)[None]
    labels = (APART > 0).astype("u1")
    labels[:, :24, :24] = prediction[0, :, :24, :24] > 0.4
    assert 0.4 <= tuned(prediction, labels)["threshold"] <= 0.5


def test_many_small_true_objects_of_one_class_survive_beside_large_ones_of_another():
    labels = (APART > 0).astype("u1")
    labels[1, 2::6, 2::6] = 2
    prediction = (labels == np.arange(3).reshape(3, 1, 1, 1)).astype(np.float32)
    assert objects(prediction, tuned(prediction, labels, classes=(0, 1, 2))).max() == 9 + 144


def test_round_objects_that_touch_come_apart_even_across_blocks():
    prediction = (PAIRS > 0)[None].astype(np.float32)
    assert segment(prediction).max() == 9
    scores = evaluate(objects(prediction, tuned(prediction, (PAIRS > 0).astype("u1"))), PAIRS, "instances")
    assert scores["f1"] == 1


def test_objects_of_many_sizes_keep_their_necks():
    labels = np.zeros(SHAPE, np.uint8)
    for n, y in enumerate(range(4, 70, 12)):
        labels[9 : 15 + n, y : y + 6, 4 : 20 + 10 * n] = 1
        labels[9:, y : y + 4, 10:14] = 0
    prediction = labels[None].astype(np.float32)
    assert objects(prediction, tuned(prediction, labels)).max() == 6 < segment(prediction, split=True).max()


@pytest.mark.parametrize("thickness", [1, 10])
def test_smoothing_has_no_seams(thickness):
    noise = np.random.default_rng(0).random(SHAPE, np.float32)
    smooth = ndimage.gaussian_filter(noise, (2 * (thickness == 1), 2, 2))
    ids = segment(noise, smoothing=2, threshold=0.51, voxel_size=(thickness, 1, 1))
    want, count = ndimage.label(smooth > 0.51)
    assert ids.max() == count and np.mean((ids > 0) != (want > 0)) < 1e-4


def test_the_settings_for_objects_do_not_apply_to_the_background():
    prediction = np.stack([APART == 0, APART > 0]).astype(np.float32)
    volume = replace(open_volume(prediction), attributes={"task": "classes", "min_size": 10**6})
    assert np.array_equal(segment(volume, only=0), APART == 0)
