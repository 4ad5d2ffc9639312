"""Labels, masks and probabilities are each read as what they are, by `evaluate`, `segment` and validation alike."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from skimage.measure import label
from znn.datasets.volume import open_volume
from znn.engine import InputError, evaluate, segment
from znn.engine.segmentation import blockwise
from znn.engine.segmentation.components import as_objects
from znn.engine.tasks import get_task
from znn.engine.tasks.common.validation import ValidationData

PAIRS = [(0, 1), (0, 255), (1, 2), (0, 85), (85, 170), (1, 255)]
A, B = np.zeros((2, 3, 20, 20), int)
A[:, 2:8, 2:8] = B[:, 12:18, 12:18] = 1
CELLS = np.ones((2, 30, 30), bool)
CELLS[:, ::7] = CELLS[:, :, ::7] = False
SHADES = np.random.default_rng(0).random(CELLS.shape, np.float32) * 0.6 + 0.4 * CELLS


def recording(array, **attributes):
    return replace(open_volume(array), attributes=attributes)


def dice(scores, value):
    return scores["classes"][str(value)]["dice"]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
@pytest.mark.parametrize("values", [(1, 2), (2, 1), (85, 170), (170, 85), (255, 128), (1, 255)])
def test_a_class_that_the_truth_lacks_leaves_labels_as_labels(values, dtype):
    right, other = values
    labels = (right * A + other * B).astype(dtype)
    for classes in (None, [0, right], np.array([0, right, other])):
        scores = evaluate(labels, right * A, "classes", classes=classes)
        assert (dice(scores, right), dice(scores, other)) == (1, 0)
    assert np.array_equal(segment(labels), A + 2 * B)
    assert np.array_equal(segment(labels, only=other), B)


@pytest.mark.parametrize(("found", "true"), [(1, 2), (255, 85), (170, 85), (170, 255)])
def test_a_mask_or_another_class_is_not_guessed(found, true):
    prediction = (found * A).astype(np.uint8)
    with pytest.raises(InputError, match=f"--classes 0,{true}"):
        evaluate(prediction, true * A, "classes")
    assert dice(evaluate(prediction, true * A, classes=[0, true]), true) == 1
    assert dice(evaluate(prediction, true * A, classes=[0, true, found]), true) == 0


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
@pytest.mark.parametrize(("found", "true"), [(1, 255), (255, 1)])
def test_masks_agree_however_they_are_saved(found, true, dtype):
    assert dice(evaluate((found * A).astype(dtype), true * A), true) == 1
    assert dice(evaluate(recording(0.9 * A, task="classes", classes=[0, found]), true * A), found) == 1


def test_bytes_are_told_apart_by_their_runs():
    tenths = (np.rint(SHADES * 10) * 25.5).astype(np.uint8)  # As from a forest of ten trees.
    assert evaluate(tenths, 255 * CELLS)["voxel_error"] == np.mean((tenths > 127) != CELLS)
    assert np.array_equal(segment(tenths) != 0, tenths > 127)
    ids = label(CELLS, connectivity=1).astype(np.uint8) * 8
    for call in (segment, lambda ids: evaluate(ids, CELLS)):
        with pytest.raises(InputError, match="object ids"):
            call(ids)


def test_colours_are_labels():
    colours = np.stack([A, B, 0 * A]).astype(np.uint8) * 255
    assert evaluate(colours, colours, "classes")["voxel_error"] == 0


def forms(p, lower, higher):
    """The ways to hold the probability `p` of the higher class, each with its --classes."""
    both = np.stack([1 - p, p])
    yield p, None
    yield p, (lower, higher)
    yield both, None
    yield both[::-1], (higher, lower)
    yield recording(p, task="classes", classes=[higher, lower]), None
    yield recording(both[::-1], task="classes", classes=[higher, lower]), None
    yield open_volume(recording(both, task="classes", classes=[lower, higher]), channels=[1]), None


@pytest.mark.parametrize(("lower", "higher"), PAIRS)
def test_a_threshold_cuts_the_higher_class_in_any_order(lower, higher):
    truth = np.where(CELLS, higher, lower)
    for prediction, classes in forms(SHADES, lower, higher):
        scores = evaluate(prediction, truth, "classes", classes=classes, threshold=0.8)
        assert scores["classes"][str(higher)]["found_voxels"] == np.sum(SHADES > 0.8)
        if classes is None:
            assert np.array_equal(segment(prediction, threshold=0.8) != 0, SHADES > 0.8)
    reverse = get_task("classes").validate(
        ValidationData([np.stack([SHADES, 1 - SHADES])], [truth], classes=(higher, lower), thorough=True)
    )
    want = evaluate(SHADES, truth, "membranes")
    assert (reverse.scores["rand_f"], reverse.segmentation["threshold"]) == (want["rand_f"], want["threshold"])
    assert reverse.scores["voxel_error"] == want["voxel_error"]


@pytest.mark.parametrize(("lower", "higher"), PAIRS)
def test_the_lower_class_s_channel_is_not_taken_for_the_higher_s(lower, higher):
    truth, error = np.where(CELLS, higher, lower), np.mean((SHADES > 0.5) != CELLS)
    both = recording(np.stack([1 - SHADES, SHADES]), task="classes", classes=[lower, higher], threshold=0.8)
    for task in ("classes", "membranes"):
        assert evaluate(open_volume(both, channels=[0]), truth, task)["voxel_error"] == error
        assert evaluate(1 - SHADES, truth, task, classes=[higher, lower])["voxel_error"] == error
    assert np.array_equal(segment(both, only=lower) != 0, segment(both) == 0)


@pytest.mark.parametrize(("lower", "higher"), PAIRS)
@pytest.mark.parametrize("is_lower", [True, False])
def test_membranes_may_have_either_value(lower, higher, is_lower):
    want = evaluate(SHADES, CELLS, "membranes", threshold=0.6)
    truth, value = np.where(is_lower == CELLS, higher, lower), lower if is_lower else higher
    for membrane in (None, value):
        for prediction, classes in forms(SHADES if is_lower else 1 - SHADES, lower, higher):
            assert evaluate(prediction, truth, "membranes", classes=classes, membrane=membrane, threshold=0.6) == want
        for perfect in (truth.astype(np.uint8), truth == higher, (truth == higher) * np.uint8(255)):
            assert evaluate(perfect, truth, "membranes", membrane=membrane)["voxel_error"] == 0


def test_values_outside_the_mask_are_no_classes():
    truth = np.where(CELLS, 2, 1)
    truth[0] = 0
    for task in ("classes", "membranes"):
        assert evaluate(0.9 * CELLS, truth, task, mask=truth != 0)["voxel_error"] == 0


def test_a_boundary_map_can_ignore_label_1():
    ids = label(CELLS, connectivity=1)
    scores = evaluate(recording(np.stack([CELLS, ~CELLS]) * 1.0, classes=[1, 0]), ids, ignore={1})
    assert (scores["voxel_error"], scores["voxels"]) == (0, np.sum(ids != 1))


@settings(max_examples=6)
@given(arrays(np.uint8, (5, 6, 7), elements=st.sampled_from([0, 2, 255]), fill=st.nothing()))
def test_a_mask_is_its_parts_across_blocks_and_keeps_ignored_voxels(values):
    values[0, 0, 0] = 255
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "BLOCK", (3, 4, 4))
        ids = as_objects(open_volume(values), [2]).read()[0]
    want, count = ndimage.label(values == 255)
    assert np.array_equal(ids == 2, values == 2) and np.array_equal(ids == 0, values == 0)
    assert len(set(zip(ids[want > 0], want[want > 0], strict=True))) == len(set(ids[want > 0])) == count


def test_either_volume_may_be_a_mask_of_instances():
    ids, mask = A + 2 * B, 255 * (A + B)
    for found, truth in ((ids, mask), (mask, ids), (mask > 0, mask), (ids, 2 * (A + B) - 1)):
        scores = evaluate(found, truth, "instances")
        assert (scores["f1"], scores["true_objects"], scores["voi"]) == (1, 2, 0)
    assert evaluate(recording(A + B, task="instances"), ids, "instances")["found_objects"] == 1


def test_cells_between_membranes_keep_to_their_thick_sections():
    for thickness, objects in ((4, 25), (40, 50)):
        truth = open_volume(CELLS, voxel_size=(thickness, 4, 4))
        scores = evaluate(CELLS, truth, "instances")
        assert (scores["true_objects"], scores["f1"]) == (objects, 1)


def test_stray_greys_do_not_make_a_mask_one_object():
    mask = (255 * (A + B)).astype(np.uint8)
    mask[0, 0, 15], mask[2, 10, 1] = 128, 3
    assert evaluate(mask, A + 2 * B, "instances")["f1"] == evaluate(A + 2 * B, mask, "instances")["f1"] == 1
    assert np.array_equal(segment(mask), A + 2 * B)


def test_a_prediction_made_inside_a_mask_counts_only_there(tmp_path):
    np.save(path := tmp_path / "mask.npy", inside := np.indices(A.shape)[1] < 10)
    made = recording(0.9 * A, task="classes", mask=str(path))
    assert evaluate(made, A + B)["voxel_error"] == 0 and evaluate(made, A + B, "instances")["f1"] == 1
    assert evaluate(made, A + B, mask=1 - A)["voxels"] == inside.sum() - A.sum()
    assert np.array_equal(segment(recording(0.9 * (A + B), mask=str(path))), A)
    path.unlink()
    with pytest.raises(InputError, match="--mask"):
        evaluate(made, A + B)
    assert evaluate(made, A + B, mask=inside)["voxel_error"] == 0


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_probabilities_in_bytes_need_no_task(count):
    probabilities = np.random.default_rng(0).dirichlet([1] * count, A.shape).transpose(3, 0, 1, 2)
    stored = np.uint8(255 * probabilities + 0.5)
    scores = evaluate(stored, stored.argmax(0), axes="czyx")
    assert scores == evaluate(np.float32(stored / 255), stored.argmax(0), axes="czyx")
    assert (scores["task"], scores["mean_dice"]) == ("classes", 1)


def test_a_colour_picture_is_not_taken_for_three_classes():
    with pytest.raises(InputError, match="Give --task"):
        evaluate(np.random.default_rng(0).integers(0, 256, (3, *A.shape), np.uint8), A + 2 * B, axes="czyx")
