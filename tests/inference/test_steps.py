"""Models with steps, folds and cascades, against whole arrays in NumPy and SciPy."""

import json
import logging
from dataclasses import replace
from functools import partial
from itertools import permutations

import cloudpickle
import h5py
import nibabel
import numpy as np
import pytest
import reference_nnunet as reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.special import expit, softmax
from znn.datasets.box import Box
from znn.datasets.series import Member
from znn.datasets.splines import AxisSpline
from znn.datasets.volume import open_volume
from znn.engine import Predictor, evaluate, forecast, load_model, predict, segment
from znn.engine.errors import InputError
from znn.engine.inference.predictors import blended, stepped, weighting
from znn.engine.inference.predictors.exact import Exact
from znn.engine.inference.steps import measuring, pipeline
from znn.engine.networks import layers, steps
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network

RANDOM = np.random.default_rng(0)
IMAGE = np.pad(ndimage.gaussian_filter(RANDOM.uniform(1, 900, (2, 9, 14, 17)), 0.7), [(0, 0), (1, 2), (3, 0), (2, 4)])
IMAGE[:, 4:6, 8:10, 7:9] = IMAGE[:, :4, :7, :6] = 0  # A hole, and a notch that is open.
IMAGE = IMAGE.astype(np.float32)
SPACING, PATCH = (2.0, 1.0, 1.25), (4, 8, 8)


def network(inputs=2, seed=0, channels=3, function=None):
    conv = layers.Conv(
        name="a", inputs=("image",), channels=channels, size=(3, 3, 3), padding=((1, 1),) * 3, bias=False
    )
    ends = [layers.Activation(name="out", inputs=("a",), function=function)] if function else []
    return Network({"image": inputs}, [conv, *ends], seed=seed)


def convolved(net, patch):
    weight = net.weights["a.weight"].swapaxes(0, 1)
    return np.array([sum(map(partial(ndimage.correlate, mode="constant"), patch, each)) for each in weight])


def like_nnunet(order=(0, 1, 2), target=(1.5, 1.4, 1.1), patch=PATCH, mirror_axes=(1, 2), previous=None):
    values = previous.after[-1].values[1:] if previous else ()
    nets = [network(2 + len(values), seed) for seed in range(2)]
    before = (
        steps.Reorient(order=order),
        steps.CropToNonzero(),
        steps.Standardize(channels=(0,), masked=True),
        steps.ScaleRange(channels=(1,)),
        steps.Resample(spacing=target, order=3, separate_z="anisotropic"),
        *([steps.AppendLabels(values=values, separate_z="anisotropic")] if previous else []),
    )
    after = (
        steps.ResampleBack(separate_z="anisotropic", float16=True),
        steps.Softmax(),
        steps.ToLabels(values=(0, 1, 2)),
    )
    window = steps.SlidingWindow(scheme="nnunet", overlap=0.5, mirror_axes=mirror_axes)
    model = Model(nets[0], patch=patch, before=before, after=after, window=window, folds=(nets[1],), previous=previous)
    functions = [partial(convolved, net) for net in nets]
    settings = {"order": order, "target": target, "patch": patch, "mirror_axes": mirror_axes, "values": values}
    return model, partial(reference.logits, networks=functions, **settings)


def run(model, spacing=SPACING, out=None, **options):
    return predict(model, IMAGE, out, voxel_size=np.multiply(spacing, 1e6), **options)


def assert_alike(probabilities, logits):
    """Float32's rounding may tip a few float16 sums by one step. Sums in float32 would change most voxels."""
    want = softmax(logits.astype("f4"), axis=0)
    want[:, np.isnan(logits[0])] = [[1], [0], [0]]
    errors = np.abs(probabilities - want)
    assert errors.max() < 3e-3 and (errors > 1e-6).mean() < 0.02


@pytest.mark.parametrize(
    ("spacing", "settings"),
    [
        (SPACING, {}),
        ((1.0, 4.0, 0.8), {"order": (1, 2, 0), "target": (2.5, 1.0, 0.9), "mirror_axes": (0, 1, 2)}),  # y is apart.
        ((1.0, 1.0, 1.0), {"target": (4.0, 2.1, 1.0), "mirror_axes": ()}),  # Shorter than the patch along z and y.
        (SPACING, {"target": (None, 1.3, 1.3), "patch": (1, 8, 8)}),
        (SPACING, {"target": SPACING}),
    ],
)
def test_steps_and_folds_give_what_nnunet_does(spacing, settings):
    model, logits_of = like_nnunet(**settings)
    logits, labels = logits_of(IMAGE, spacing), run(model, spacing)
    assert_alike(run(model, spacing, labels=False), logits)
    assert labels.dtype == np.uint8 and (labels != logits.argmax(0)).mean() < 1e-3
    assert np.count_nonzero(labels) > 200


def test_tiles_blocks_regions_masks_and_threads_change_no_bit(monkeypatch):
    model = like_nnunet(order=(2, 0, 1))[0]
    want, mask = run(model, labels=False), RANDOM.random(IMAGE.shape[1:]) < 0.5
    for module, name, value in [(pipeline, "_SIDE", 7), (stepped, "_COLUMNS", 5), (weighting, "_WORTH_A_THREAD", 1)]:
        monkeypatch.setattr(module, name, value)
    np.testing.assert_array_equal(run(model, labels=False, tile=(10, 9, 19), threads=2), want)
    np.testing.assert_array_equal(run(model, labels=False, roi="2:7,5:9,20:"), want[:, 2:7, 5:9, 20:])
    np.testing.assert_array_equal(run(model, mask=mask), want.argmax(0) * mask)


def test_regions_overwrite_one_another_in_order():
    model, logits_of = like_nnunet()
    labels = steps.ToLabels(values=(7, 300, 2), regions=True)
    model, logits = replace(model, after=(model.after[0], steps.Sigmoid(), labels)), logits_of(IMAGE, SPACING)
    result = run(model)
    assert result.dtype == np.uint16 and (result != np.select(logits[::-1] > 0, (2, 300, 7))).mean() < 1e-3
    np.testing.assert_allclose(run(model, labels=False), np.nan_to_num(expit(logits.astype("f4"))), atol=3e-3)


def test_a_cascade_takes_the_labels_of_its_previous_stage_and_survives_its_file(tmp_path):
    first = like_nnunet(target=(3.0, 2.0, 2.0))[0]
    model, logits_of = like_nnunet(order=(1, 0, 2), previous=first)
    model.save(tmp_path / "model.h5")
    assert load_model(tmp_path / "model.h5").fingerprint() == model.fingerprint()
    assert model.fingerprint() != replace(model, previous=replace(first, folds=())).fingerprint()
    assert_alike(run(tmp_path / "model.h5", labels=False), logits_of(IMAGE, SPACING, previous=run(first)))
    np.save(tmp_path / "image.npy", IMAGE)
    assert forecast(model, tmp_path / "image.npy", tmp_path / "out.h5", voxel_size="2,1,1mm")[0].seconds > 0


def test_no_flips_and_overlap_replace_the_settings_of_a_model():
    model = like_nnunet()[0]
    other = replace(model, window=steps.SlidingWindow(scheme="nnunet", overlap=0.2))
    np.testing.assert_array_equal(run(model, flips=False, overlap=0.2), run(other))
    np.testing.assert_array_equal(run(model, flips=True), run(model))


def test_an_interrupted_tile_goes_on_from_its_last_patch(tmp_path, monkeypatch):
    model, runs, real = like_nnunet(mirror_axes=())[0], [], Exact.run

    def counted(*given, limit=None):
        if len(runs) == limit:
            raise KeyboardInterrupt
        return runs.append(1) or real(*given)

    monkeypatch.setattr(Exact, "run", counted)
    want, count = run(model, labels=False), len(runs)
    monkeypatch.setattr(blended, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(blended, "_PATIENCE", 0)
    for limit in (count + 5, count + count // 2 + 3):  # In each fold.
        monkeypatch.setattr(Exact, "run", lambda *given, limit=limit: counted(*given, limit=limit))
        with pytest.raises(KeyboardInterrupt):
            run(model, out=tmp_path / "out.h5", labels=False)
    monkeypatch.setattr(Exact, "run", counted)
    run(model, out=tmp_path / "out.h5", labels=False)
    assert len(runs) == 2 * count and [path.name for path in tmp_path.iterdir()] == ["out.h5"]
    np.testing.assert_array_equal(open_volume(tmp_path / "out.h5").read(), want)


def test_a_predictor_keeps_small_folds_ready_once_they_come_again(monkeypatch):
    with Predictor(like_nnunet(mirror_axes=())[0], voxel_size="1,1,1mm") as predictor:
        results = [predictor.predict(IMAGE) for _ in range(2)]
        monkeypatch.delattr(Exact, "__init__")
        np.testing.assert_array_equal([predictor.predict(IMAGE)] * 2, results)


def test_workers_are_sent_the_statistics(tmp_path, monkeypatch):
    model = like_nnunet()[0]
    with Predictor(model, voxel_size=np.multiply(SPACING, 1e6)) as predictor:
        job = predictor._job(Member(IMAGE, {"--mask": None}), predictor._chosen({}))
    job.plan.predictor.start(tmp_path)
    want, blocks = run(model), cloudpickle.loads(cloudpickle.dumps(job.blocks(tmp_path)))
    monkeypatch.delattr(measuring.VolumeStatistics, "_blocks")
    task = blocks.task(Box.of(want.shape))
    np.testing.assert_array_equal(next(task.compute(task.read()))[1][0], want)


def test_a_scan_in_any_orientation_gets_the_same_anatomy(tmp_path):
    model = Model(network(1), before=(steps.Reorient(anatomical=True, order=(1, 2, 0)),))
    tilt = np.array([[1, 0.2, 0, 0], [-0.2, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]])
    upright = nibabel.Nifti1Image(IMAGE[0].T, tilt)
    want = convolved(model.network, IMAGE[:1].transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    for order in permutations(range(3)):
        turn = np.transpose([order, RANDOM.choice([-1, 1], 3)])
        nibabel.save(upright.as_reoriented(turn), tmp_path / f"{order}.nii")
        result = predict(model, tmp_path / f"{order}.nii", tile=(9, 99, 99))
        np.testing.assert_allclose(result.T, nibabel.apply_orientation(want.T, turn), atol=1e-2)


@pytest.mark.parametrize("over", ["zyx", "czyx", "yx", "cyx"])
def test_arithmetic_uses_exact_statistics_before_and_after_the_network(over, monkeypatch):
    monkeypatch.setattr(measuring, "_BLOCK", (7, 99, 12))
    image, net = (IMAGE[:, 3:6] - 300).round(), network()
    axes = tuple(map("czyx".index, over))
    before = (
        steps.ScaleRange(low_percentile=1, high_percentile=83.3, over=over, eps=0.5),
        steps.Clip(low=(0.1, 0.2)),
        steps.Scale(channels=(1,), gain=3.0, offset=-1.0),
        steps.Standardize(over=over, std=2.0),
    )
    low, high = np.percentile(image, (1, 83.3), axes, keepdims=True)
    seen = np.maximum((image - low) / (high - low + 0.5), np.reshape((0.1, 0.2), (2, 1, 1, 1)))
    seen[1] = 3 * seen[1] - 1
    output = convolved(net, (seen - seen.mean(axes, keepdims=True)) / 2)
    want = (output - output.min(axes, keepdims=True)) / np.ptp(output, axes, keepdims=True)
    result = predict(Model(net, before=before, after=(steps.ScaleRange(over=over),)), image, tile=(2, 99, 99))
    np.testing.assert_allclose(result, want, atol=1e-5)


def test_a_blank_volume_and_one_with_nan():
    model, holed = like_nnunet()[0], np.where(IMAGE == 0, np.nan, IMAGE)
    assert not predict(model, 0 * IMAGE, voxel_size="2,1,1mm").any()
    with pytest.raises(InputError, match="NaN voxel at z,y,x = 0,0,0"):
        predict(model, holed, voxel_size="2,1,1.25mm")
    forgiving = replace(model, before=(steps.NanToZero(), *model.before))
    np.testing.assert_array_equal(predict(forgiving, holed, voxel_size="2,1,1.25mm"), run(model))
    with pytest.raises(InputError, match="too far to resample"):
        predict(model, IMAGE, voxel_size="2,1,1um")


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from([0, 1, 3]), st.data())
def test_splines_are_those_of_scipy_and_have_the_same_bits_in_any_part(source, target, order, data):
    values, spline = np.random.default_rng(source).random((2, source)), AxisSpline(source, target, order)
    start = data.draw(st.integers(0, target - 1))
    whole, part = (
        spline.apply(values[:, spline.needs(each)], 1, each) for each in (range(target), range(start, target))
    )
    want = ndimage.zoom(values, (1, target / source), order=order, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(whole, want, atol=1e-8)
    np.testing.assert_array_equal(part, whole[:, start:])


def test_float16_sums_round_as_numpy_does():
    sums = np.arange(1 << 16, dtype=np.uint16).view("f2")
    sums = np.tile(sums[np.isfinite(sums)], (1, 1, 4, 1))
    with np.errstate(over="ignore"):
        step = np.nan_to_num(np.spacing(sums)).astype("f4")
        values = step * np.float32([[0], [0.5], [-1.5], [0]])  # Exact ties.
        values[0, 0, 3] = RANDOM.standard_normal(sums.shape[-1]) * 10.0 ** RANDOM.integers(-9, 6, sums.shape[-1])
        want = (sums + values).astype("f2")
    zero = np.zeros(3, int)
    weighting._add_in_float16(sums.view("u2"), zero, values, np.ones_like(values[0]), zero, np.array(sums.shape[1:]))
    np.testing.assert_array_equal(sums, want)


def plain(channels=3, function="softmax", seed=0, **settings):
    return Model(network(2, seed, channels, function), **{"normalize": "standard"} | settings)


@pytest.mark.parametrize(
    ("classes", "dtype"), [(None, "u1"), ((5, 0, 255), "u1"), ((1, 2, 256), "u2"), ((-1, 0, 128), "i2")]
)
def test_labels_are_the_values_of_the_winning_classes_in_the_smallest_type(classes, dtype):
    model = plain(classes=classes)
    labels = predict(model, IMAGE, labels=True, tile=(5, 99, 99))
    assert labels.dtype == dtype
    np.testing.assert_array_equal(labels, np.take(classes or range(3), predict(model, IMAGE).argmax(0)))


def test_labels_of_one_channel_need_a_sigmoid():
    model = plain(1, None, classes=(3, 9))
    labels = predict(model, IMAGE, labels=True, output_function="sigmoid")
    np.testing.assert_array_equal(labels, np.where(predict(model, IMAGE)[0] > 0, 9, 3))
    with pytest.raises(InputError, match="--output-function sigmoid"):
        predict(model, IMAGE, labels=True)
    with pytest.raises(InputError, match="znn segment"):
        predict(plain(task="affinities"), IMAGE, labels=True)


@pytest.mark.parametrize(
    ("name", "classes"), [("a.h5", (0, 4, 255)), ("a.zarr", (0, 1)), ("a.tif", (3, 9)), ("a.nii.gz", (0, 255))]
)
def test_stored_labels_are_read_as_labels(tmp_path, name, classes):
    model, out = plain(len(classes), task="classes", classes=classes), tmp_path / name
    want = predict(model, IMAGE, labels=True)
    predict(model, IMAGE, out, labels=True)
    np.testing.assert_array_equal(open_volume(out).read()[0], want)
    assert evaluate(out, want)["mean_dice"] == 1
    np.testing.assert_array_equal(segment(out), segment(want))
    with pytest.raises(InputError, match="--overwrite"):
        predict(model, IMAGE, out)


def test_several_models_are_averaged_each_with_its_own_steps(tmp_path, caplog):
    models = [like_nnunet()[0], replace(plain(seed=5), normalize="unit")]
    want = np.mean([run(model, labels=False) for model in models], axis=0)
    for number, model in enumerate(models):
        model.save(tmp_path / f"m{number}.h5")
    with caplog.at_level(logging.INFO, "znn"):
        for named in (models, tmp_path / "m*.h5", f"{tmp_path}/m0.h5,{tmp_path}/m1.h5"):
            np.testing.assert_allclose(run(named, labels=False, tile=(7, 99, 99)), want, atol=1e-6)
    assert "Averaging 2 models" in caplog.text
    np.testing.assert_array_equal(run(models, labels=True), want.argmax(0))
    for other, what in [(plain(2), "output channels"), (plain(function=None), "output function")]:
        with pytest.raises(InputError, match=f"differ in their {what}"):
            predict([plain(), other], IMAGE)
    with pytest.raises(InputError, match="differ in their classes"):
        predict([plain(), plain(classes=(0, 1, 2)), plain(classes=(0, 2, 1))], IMAGE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header["before"][0].update(type="sharpen"), "'sharpen'.*Upgrade"),
        (lambda header: header["before"][0].update(order=[0, 0, 1]), "each axis once"),
        (lambda header: header["before"][2].update(median=True), "'before' is damaged"),
        (lambda header: header["before"][2].update(channels=[2]), "only 2 channel"),
        (lambda header: header["before"][2].update(mean=[1, 2]), "one for each channel"),
        (lambda header: header["before"][4].update(spacing=[1, 0, 1]), "'before' is damaged"),
        (lambda header: header["before"].reverse(), "crop first"),
        (lambda header: header["before"].extend([{"type": "scale"}] * 200), "at most 200"),
        (lambda header: header["after"].pop(0), "must have the other"),
        (lambda header: header["after"].reverse(), "must be a model's last"),
        (lambda header: header["after"][2].update(values=[0, 1]), "do not suit"),
        (lambda header: header["window"].update(overlap=1), "'window' is damaged"),
        (lambda header: header.update(folds=2), "fold_2"),
        (lambda header: header.update(folds=10**9), "limit"),
        (lambda header: header.update(previous=True), "previous"),
    ],
)
def test_wrong_steps_in_a_file_are_refused(tmp_path, change, message):
    like_nnunet()[0].save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        change(header := json.loads(file.pop("header")[()]))
        file["header"] = np.bytes_(json.dumps(header))
    with pytest.raises(InputError, match=message):
        load_model(path)
