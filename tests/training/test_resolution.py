"""Binning and the U-Net's stem: what is chosen from the labels, and that a binned model works like any other."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from training.tiny import IDS, IMAGE, TINY, TWO, same_weights
from znn.datasets.binning import binned_example
from znn.engine import Trainer, export, load_model, predict
from znn.engine.errors import InputError
from znn.engine.networks.binning import binning_of, unbinned
from znn.engine.training.config import make_config
from znn.engine.training.data import load_training_data
from znn.engine.training.plan import plan_training

Y, X = np.ogrid[:512, :512]
RADIUS = np.hypot(Y % 128 - 64, X % 128 - 64)
DISCS = (RADIUS < 20).astype(np.uint8)
NOISE = np.random.default_rng(0).standard_normal(DISCS.shape)


def chosen(label, image=None, **options):
    image = ndimage.gaussian_filter(DISCS + NOISE / 4, 2) if image is None else image
    config = plan_training(load_training_data(make_config(image=image, label=label, holdout=0, **options))).config
    return config.bin[1], config.stem


def test_only_thick_structures_lose_resolution():
    assert chosen(DISCS) == (2, "half")
    assert chosen((RADIUS < 4).astype(np.uint8)) == (1, "half")
    assert chosen((abs(RADIUS - 40) < 0.5).astype(np.uint8)) == (1, "full")
    assert chosen(DISCS + 2 * (abs(RADIUS - 40) < 0.5), task="classes", zero="background") == (1, "full")


@pytest.mark.parametrize(("side", "factor"), [(40, 2), (60, 4), (100, 8)])
def test_coarser_binning_needs_far_thicker_structures(side, factor):
    squares = np.outer(*[np.arange(1024) % 256 // side == 1] * 2).astype(np.uint8)
    assert chosen(squares, squares * 1.0)[0] == factor


def test_thin_gaps_between_thick_objects_keep_their_resolution():
    assert chosen(((Y % 64 > 0) & (X % 64 > 0)).astype(np.uint8)) == (1, "full")


def test_a_fine_texture_or_a_small_picture_is_not_binned():
    assert chosen(DISCS, NOISE * (1 + DISCS))[0] == 1
    assert chosen(DISCS[:200, :200], DISCS[:200, :200] * 1.0)[0] == 1


@pytest.mark.parametrize(("brush", "factor"), [(1, 1), (5, 4)])
def test_strokes_are_binned_no_wider_than_the_brush(brush, factor):
    strokes = np.zeros_like(DISCS)
    strokes[60 : 60 + brush, 50:80], strokes[120 : 120 + brush, 50:150] = 2, 1
    assert chosen(strokes, task="classes", zero="unlabelled") == (factor, "full")


def test_what_the_user_gives_is_not_overruled():
    assert chosen(DISCS, bin=4, stem="full") == (4, "full")
    assert chosen(DISCS, widths=(8, 8)) == (1, "full")
    assert chosen(DISCS, patch=(1, 64, 64))[0] == 1
    with pytest.raises(InputError, match="--stem"):
        chosen(DISCS, net="n4", stem="half")
    with pytest.raises(InputError, match="from 1 to 32"):
        chosen(DISCS, bin="2,2")


@settings(max_examples=15, deadline=None)
@given(st.tuples(*[st.integers(1, 3)] * 3), st.tuples(*[st.integers(0, 3)] * 3))
def test_a_binned_label_is_a_commonest_known_one_of_its_block(factor, offset):
    rng = np.random.default_rng(0)
    image, label = rng.random((9, 10, 11)), rng.integers(0, 4, (5, 6, 7))
    config = make_config(image=image, label=label, label_offset=offset, task="classes", ignore=0, holdout=0)
    (example,) = load_training_data(config).training
    coarse = binned_example(example, factor, discrete=True)
    (values,), known = coarse.labels.read(coarse.labels.volume.box)
    placed, means = np.pad(label, [(n, 3) for n in offset]), coarse.image.read()[0]
    for voxel in np.ndindex(known.shape):
        place = np.add(voxel, coarse.offset)
        block = tuple(map(slice, place * factor, (place + 1) * factor))
        counts = np.bincount(placed[block].ravel(), minlength=4)[1:]
        assert known[voxel] == counts.any()
        assert not known[voxel] or counts[values[voxel] - 1] == counts.max()
        assert means[tuple(place)] == pytest.approx(np.pad(image, (0, 3), "symmetric")[block].mean())
    assert known[tuple(coarse.index.positions.T)].all()


def test_a_binned_model_predicts_on_the_volumes_grid_and_resumes(run, tmp_path):
    model = run(bin=2, steps=60, augment="flip")
    whole = predict(model, IMAGE[:, :43, :51])
    assert np.mean((whole[0] > 0.5) == (TWO[:, :43, :51] > 0)) > 0.85
    assert np.allclose(predict(model, IMAGE[:, :43, :51], tile=(20, 23, 51)), whole, atol=1e-5)

    Trainer(
        image=IMAGE, label=TWO, out=tmp_path / "cut", save_every=0, **TINY | {"bin": 2, "steps": 60, "augment": "flip"}
    ).step(2)
    assert same_weights(run("cut", steps=60, augment="flip"), model)
    assert binning_of(run("tuned", net=model, widths=None, steps=1).network) == (1, 2, 2)
    assert run("finer", net=model, widths=None, steps=1, bin=1).network.layers == unbinned(model.network).layers


def test_an_exported_model_still_bins(run, tmp_path):
    model = run(bin=2, steps=1)
    imported = load_model(export(model, tmp_path / "model.onnx"))
    assert np.allclose(predict(imported, IMAGE), predict(model, IMAGE), atol=1e-5)
    assert unbinned(imported.network).geometry.dense


def test_offsets_count_the_volumes_own_voxels():
    plan = plan_training(
        load_training_data(
            make_config(image=IMAGE, label=IDS, task="affinities", zero="background", bin=2, offsets="0,0,-1 0,-4,0")
        )
    )
    assert plan.model.offsets == ((0, 0, -1), (0, -4, 0))
    assert plan.sampler.targets.offsets == ((0, 0, -1), (0, -2, 0))


def test_small_pictures_are_no_specimens_in_one_pose():
    config = make_config(image=list(IMAGE[:3]), label=list(TWO[:3]))
    augmenter = plan_training(load_training_data(config)).sampler.augmenter
    assert "transpose" in augmenter.names
    assert augmenter.turn == np.pi
