"""Targets, augmentation and sampling, with no network."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from znn.datasets import holdout, sampling, warp
from znn.datasets.augment import Augmenter
from znn.datasets.box import Box
from znn.datasets.examples import Example
from znn.datasets.labels import Labels, index_labels
from znn.datasets.sampling import PatchLayout, Sampler
from znn.datasets.volume import open_volume
from znn.engine.tasks.affinities import AffinityTargets
from znn.engine.tasks.classes import ClassTargets
from znn.engine.tasks.values import ValueTargets
from znn.engine.training.options import Augmentation

EVERY = get_args(Augmentation)
GEOMETRY = ("flip", "transpose", "rotate", "scale", "elastic", "misalign")
NEAREST = ((-1, 0, 0), (0, -1, 0), (0, 0, -1))


def example(image, label, mask=None, offset=(0, 0, 0)):
    labels = Labels(open_volume(label), None if mask is None else open_volume(mask))
    volume = open_volume(image.astype(np.float32))
    return Example(volume, labels, offset, index_labels(labels, refuse_blurred=False), volume)


def sampler(each, targets, size, names=(), spacing=(1, 1, 1), margin=(0, 0, 0), **options):
    window = PatchLayout(size, Box.of(size).grow([-(m // 2) for m in margin], [m // 2 - m for m in margin]))
    return Sampler([each], targets, window, Augmenter(names, spacing), **options)


def numbered(shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


def test_interpolation_matches_scipy_and_mirrors_at_the_faces():
    rng = np.random.default_rng(0)
    block = rng.standard_normal((2, 5, 7, 11), np.float32)
    matrix, shift = rng.normal(0, 1, (3, 3)), rng.normal(0, 4, 3)
    grid = np.moveaxis(np.indices((4, 4, 4)), 0, -1) * (1, warp.KNOT, warp.KNOT) @ matrix + shift
    points = np.moveaxis((np.moveaxis(np.indices((3, 13, 18)), 0, -1) + np.array([1, 2, 3])) @ matrix + shift, -1, 0)
    want = [ndimage.map_coordinates(channel, points, order=1, mode="reflect") for channel in block]
    assert np.abs(warp.interpolate(block, grid, (1, 2, 3), (3, 13, 18)) - want).max() < 1e-5


@given(st.tuples(*[st.integers(4, 9)] * 3), st.tuples(*[st.integers(0, 3)] * 3), st.integers(0, 99))
def test_flips_keep_image_and_label_aligned_at_any_parity(size, margin, index):
    ids = numbered((12, 13, 14))
    each = example(np.pad(ids, [(2, 0), (0, 1), (3, 3)]), ids, offset=(2, 0, 3))
    patches = sampler(each, ValueTargets(1), size, ("flip", "transpose"), margin=margin)
    patch = patches[index]
    assert patch.known.all()
    assert np.array_equal(patch.image[:, *patches.window.output.slices], patch.labels)


@pytest.mark.parametrize("size", [(8, 12, 12), (7, 11, 13)])
def test_warps_keep_image_and_label_aligned(size):
    ids = numbered((40, 41, 42))
    patches = sampler(example(np.indices(ids.shape), ids), AffinityTargets(3, NEAREST), size, GEOMETRY)
    errors = []
    for patch in map(patches.__getitem__, range(40)):
        errors.append((patch.image - np.unravel_index(patch.labels[0] - 1, ids.shape))[:, patch.known])
    errors = np.concatenate(errors, axis=1)
    assert 0.4 < np.abs(errors).max() <= 0.5001
    assert np.abs(errors.mean(axis=1)).max() < 0.02


def test_only_axes_of_equal_spacing_are_swapped():
    each = example(np.indices((9, 9, 9)), numbered((9, 9, 9)))
    patches = sampler(each, ValueTargets(1), (3, 3, 3), ("transpose",), spacing=(5, 1, 1))
    along = {tuple(np.ptp(patches[n].image[:, 0, 0], axis=1)) for n in range(20)}
    assert along == {(0, 0, 2), (0, 2, 0)}


def test_affinities_are_derived_after_augmenting_and_keep_large_ids():
    ids = np.random.default_rng(0).integers(0, 3, (6, 6, 6), np.uint64).repeat(3, 0).repeat(3, 1).repeat(3, 2)
    ids[ids > 0] += np.uint64(2**60)
    offsets = (*NEAREST, (0, 2, -3))
    patches = sampler(example(ids > 0, ids), AffinityTargets(4, offsets), (8, 9, 10), GEOMETRY)
    for patch in map(patches.__getitem__, range(8)):
        own = patch.labels[0]
        for c, offset in enumerate(offsets):
            want = (own == np.roll(own, np.negative(offset), (0, 1, 2))) & (own > 0)
            counted = (patch.weight[c] > 0)[1:, 1:-2, 3:]
            assert counted.any()
            assert np.array_equal(patch.target[c, 1:, 1:-2, 3:][counted], want[1:, 1:-2, 3:][counted])


def test_a_patch_depends_only_on_seed_and_index_even_when_read_lazily(monkeypatch):
    rng = np.random.default_rng(0)
    each = example(rng.standard_normal((9, 30, 31)), rng.integers(0, 2, (9, 30, 31)))
    arguments = each, ClassTargets(1, (0, 1)), (6, 16, 16), EVERY
    first = [sampler(*arguments)[n] for n in range(12)]
    assert len({patch.image.tobytes() for patch in first}) == 12
    assert not np.array_equal(sampler(*arguments, seed=1)[0].image, first[0].image)
    monkeypatch.setattr(sampling, "IN_MEMORY", 0)
    lazy = sampler(*arguments)
    for n in reversed(range(12)):
        assert np.allclose(lazy[n].image, first[n].image, atol=1e-4)
        assert np.array_equal(lazy[n].weight, first[n].weight)


@pytest.mark.parametrize("name", EVERY)
def test_each_augmentation_has_an_effect(name):
    image = np.random.default_rng(0).standard_normal((8, 8, 8))
    each = example(image, image > 0)
    patches = sampler(each, ClassTargets(1) if name == "empty" else ValueTargets(1), (8, 8, 8), (name,))
    assert any(np.abs(patches[n].image[0] - image).max() > 0.01 for n in range(40))


def test_fading_dims_and_brightens_objects_but_keeps_the_dark_ground():
    cells = np.random.default_rng(0).random((8, 8, 8)) < 0.3
    patches = sampler(example(4.0 * cells - 1, cells), ClassTargets(1), (8, 8, 8), ("fading",))
    images = np.array([patches[n].image[0] for n in range(200)])
    gains = (images[:, cells].mean(axis=1) + 1) / 4
    assert np.allclose(images[:, ~cells], -1)
    assert 0.44 < gains.min() < 0.55 and 1.5 < gains.max() < 1.75 and 0.7 < np.mean(gains == 1) < 0.9


def test_a_constant_image_gives_no_nan():
    patches = sampler(example(np.zeros((8, 8, 8)), numbered((8, 8, 8))), ValueTargets(1), (8, 8, 8), EVERY)
    assert all(np.isfinite(patches[n].image).all() for n in range(30))


def test_patches_go_where_the_strokes_and_the_rare_class_are():
    label = np.zeros((40, 90, 90), np.uint8)
    label[5, 10:70, 10:14], label[30, 80, 80:83] = 1, 2
    patches = sampler(example(label, label, mask=label), ClassTargets(1, (1, 2)), (4, 16, 16), ("flip",))
    drawn = [patches[n] for n in range(60)]
    assert all(np.array_equal(patch.weight > 0, patch.labels > 0) and patch.weight.any() for patch in drawn)
    assert 5 <= sum(patch.target.any() for patch in drawn) <= 20


def test_without_mirroring_patches_stay_inside_the_image():
    ids = numbered((6, 12, 12))
    patches = sampler(example(ids, ids), ValueTargets(1), (4, 9, 9), ("flip",), margin=(1, 6, 5), mirror=False)
    assert all(len(np.unique(patches[n].image)) == 4 * 9 * 9 for n in range(30))


@pytest.mark.parametrize(
    ("balance", "positive", "zero"), [("global", 2, 2 / 3), ("patch", 3 / 4, 1 / 4), ("none", 1, 1)]
)
def test_balance_has_the_weights_of_the_original(balance, positive, zero):
    label = np.zeros((2, 4, 4), np.uint8)
    label[:, 0] = 7
    patch = sampler(example(label, label), ClassTargets(2), label.shape, balance=balance)[0]
    assert np.array_equal(patch.target, [label > 0, label == 0])
    assert np.allclose(patch.weight[0], np.where(label, positive, zero))


def test_the_survey_counts_every_value_and_its_anchors_lie_on_them():
    label = np.random.default_rng(0).choice([0, 5, 2**40], (40, 30, 20), p=[0.9, 0.0995, 0.0005])
    anchors = index_labels(Labels(open_volume(label), ignored=(5,)))
    assert anchors.counts() == pytest.approx({0: (label == 0).sum(), 2**40: (label == 2**40).sum()})
    assert np.array_equal(label[tuple(anchors.positions.T)], anchors.values)


def test_no_patch_uses_a_held_out_label():
    ids = numbered((20, 30, 40))
    (trained,), ((_, block),) = holdout.split([example(ids, ids)], 0.1, (1, 1, 1), by_class=False)
    assert 0.07 < block.size / ids.size < 0.14
    patches = sampler(trained, AffinityTargets(3, NEAREST), (12, 16, 16), GEOMETRY)
    used = np.concatenate([patch.labels[0][patch.weight.any(0)] for patch in map(patches.__getitem__, range(60))])
    assert len(np.unique(used)) > ids.size / 2
    assert not np.isin(used, ids[block.slices]).any()


def test_the_held_out_volume_has_a_rare_class_if_training_keeps_most_of_it():
    labels = [np.resize([0, 1] if n in (0, 1, 7) else [0], (4, 4, 6)) for n in range(10)]
    examples = [example(label, label) for label in labels]
    for seek_rare, kinds in (True, 2), (False, 1):
        trained, ((held, _),) = holdout.split(examples, 0.1, (1, 1, 1), True, seek_rare)
        assert (len(trained), len(held.index.counts())) == (9, kinds)


def test_the_held_out_block_has_its_share_of_a_rare_class_far_from_the_corners():
    label = np.resize(np.uint8([0, 1, 0]), (8, 120, 120))
    label[3:5, 45:75:4, 45:75:4] = 2
    _, ((_, block),) = holdout.split([example(label, label)], 0.1, (1, 1, 1), by_class=True)
    assert 0.03 < np.sum(label[block.slices] == 2) / np.sum(label == 2) < 0.25


def test_whole_volumes_are_held_out_but_not_the_only_one_with_a_class():
    labels = [np.resize([0, 1, 2] if n == 2 else [0, 1], (4, 4, 6)) for n in range(4)]
    examples = [example(label, label) for label in labels]
    trained, ((held, box),) = holdout.split(examples, 0.1, (1, 1, 1), by_class=True)
    assert (len(trained), box.shape) == (3, (4, 4, 6))
    assert held is not examples[2]
