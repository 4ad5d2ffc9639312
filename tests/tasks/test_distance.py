"""The signed distance: its targets, its objects, and a run from labels to scores."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from znn.datasets.box import Box
from znn.engine import evaluate, predict, segment, train
from znn.engine.errors import InputError
from znn.engine.networks.model import Model
from znn.engine.tasks.distance import FARTHEST, DistanceTargets

SIDES = st.sampled_from([(1, 1, 1), (2.3, 1, 1), (10, 1, 1), (1, 1.5, 3), (1, 1)])


def encoded(ids, sides, known=True):
    """The target and its mask, for ids whose outermost voxels continue beyond the faces."""
    targets = DistanceTargets(1, sides)
    margins = np.transpose(targets.reach)
    ids, known, inner = *(np.pad(a, margins, "edge") for a in np.broadcast_arrays(ids, known)), Box.of(ids.shape)
    return [each[0] for each in targets.encode(ids[None], known, inner.shift(targets.reach[0]))]


def blocks(seed, count):
    return np.random.default_rng(seed).integers(0, count, (2, 2, 3)).repeat(5, 0).repeat(12, 1).repeat(9, 2)


def balls(shape=(16, 40, 40)):
    """Two balls that touch along x, and a third that stands alone."""
    centres = np.array([(8, 10, 10), (8, 10, 20), (7, 29, 28)])
    distances = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1)[..., None, :] - centres, axis=-1)
    return ((distances.argmin(-1) + 1) * (distances.min(-1) < 6.5)).astype(np.uint16)


@given(st.integers(0, 99), SIDES)
def test_targets_match_scipy(seed, sides):
    ids = blocks(seed, 3)
    cross = ndimage.generate_binary_structure(3, 1) & ((np.arange(3) == 1) | (len(sides) == 3))[:, None, None]
    is_border = ndimage.maximum_filter(ids, footprint=cross) != ndimage.minimum_filter(ids, footprint=cross)
    want = np.minimum(ndimage.distance_transform_edt(~is_border, (1e3, *sides)[-3:]) + 0.5, FARTHEST)
    target, mask = encoded(ids.astype(np.uint64) + np.uint64(2**60) * (ids > 0), sides)
    assert mask.all()
    assert np.allclose(target, np.where(ids, want, -want), atol=1e-5)


@given(st.integers(0, 99), SIDES)
def test_nothing_that_lies_under_unknown_voxels_changes_a_known_target(seed, sides):
    ids, known = blocks(seed, 3), np.roll(blocks(seed + 1, 5), (2, 3, 4), (0, 1, 2)) > 0
    target, mask = encoded(ids, sides, known)
    assert mask.any()
    assert not mask[~known].any()
    for hidden in ids, np.where(known, ids, 7):
        assert np.array_equal(encoded(hidden, sides)[0][mask], target[mask])


@pytest.mark.parametrize("sides", [(1, 1, 1), (10, 1, 1)])
def test_true_distances_give_the_objects_back_across_blocks_and_thick_sections(sides):
    ids = np.zeros((20, 24, 150), np.uint8)
    ids[2:10, 4:20, 118:140], ids[10:18, 4:20, 118:140], ids[2:18, 4:20, 100:118] = 1, 2, 3
    objects = segment(encoded(ids, sides)[0], task="distance")
    assert np.array_equal(objects > 0, ids > 0)
    assert objects.max() == 3
    assert evaluate(objects, ids, "instances")["f1"] == 1


def test_a_run_learns_distances_that_segment_and_eval_understand(znn, tmp_path):
    ids, run, out = balls(), tmp_path / "run", tmp_path / "distance.h5"
    image = (encoded(ids, (1, 1, 1))[0] + np.random.default_rng(0).normal(0, 0.2, ids.shape)).astype(np.float32)
    data = {"image": image, "label": ids, "val_image": image, "val_label": ids, "voxel_size": (1, 1, 1)}
    small = {"widths": (8,), "patch": (12, 24, 24), "batch": 2, "augment": ("flip",), "rate": 0.02, "threads": 1}
    model = train(**data, **small, task="distance", zero="background", steps=80, out=run)
    assert (Model.load(run / "model.h5").version, model.details["validation"]["f1"]) == (2, 1)
    assert "data:image/png" in (run / "report.html").read_text()
    predict(model, image, out)
    assert evaluate(out, ids)["f1"] == 1
    assert znn("segment", out, tmp_path / "objects.h5", "--task", "distance").exit_code == 0
    with h5py.File(tmp_path / "objects.h5") as file:
        assert next(iter(file.values()))[:].max() == 3


@pytest.mark.parametrize("thickness", [1, 10])
def test_a_lone_labelled_section_serves_only_in_serial_sections(tmp_path, thickness):
    ids, mask = balls(), np.zeros((16, 40, 40), bool)
    mask[8] = True
    settings = {"image": ids, "label": ids, "mask": mask, "voxel_size": (thickness, 1, 1), "holdout": 0}
    settings |= {"task": "distance", "widths": (4,), "patch": (1, 24, 24), "steps": 1, "out": tmp_path}
    if thickness > 1:
        assert train(**settings).segmentation == {"overlap": True}
    else:
        with pytest.raises(InputError, match="too few borders"):
            train(**settings)
