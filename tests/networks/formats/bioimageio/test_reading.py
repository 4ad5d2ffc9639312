"""A package gives what its description says, in any tiles."""

import shutil

import h5py
import numpy as np
import onnx
import pytest
from networks.formats.bioimageio.packages import IMAGE, mixed, network, package, step, tensor
from networks.formats.onnx.graphs import Graph, assert_agree, image, raw_outputs
from znn.engine import load_model, predict
from znn.engine.errors import InputError
from znn.engine.networks.model import Model

SECTION, STACK, ALL = (2, 3), (1, 2, 3), (0, 1, 2, 3)
YX, BYX = ["y", "x"], ["batch", "y", "x"]
COLUMN = np.array([1.0, 3.0]).reshape(2, 1, 1, 1)


def z_score(x, axes, of=None, eps=1e-6):
    of = x if of is None else of
    return (x - of.mean(axes, keepdims=True)) / (of.std(axes, keepdims=True) + eps)


def ranged(x, axes, ends, of=None):
    low, high = np.percentile(x if of is None else of, ends, axes, keepdims=True)
    return (x - low) / (high - low + 1e-6)


def gives(folder, expected, image=IMAGE, **options):
    result = predict(folder, image, axes="czyx", threads=1, **options)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("0.5.4", step("zero_mean_unit_variance", axes=YX), lambda x: z_score(x, SECTION)),
        ("0.5.4", step("zero_mean_unit_variance", axes=BYX, eps=0.1), lambda x: z_score(x, STACK, eps=0.1)),
        ("0.5.4", step("zero_mean_unit_variance"), lambda x: z_score(x, ALL)),
        ("0.4.9", step("zero_mean_unit_variance", mode="per_sample", axes="cxy"), lambda x: z_score(x, (0, 2, 3))),
        ("0.4.9", step("zero_mean_unit_variance", mode="per_dataset", axes="xy"), lambda x: z_score(x, STACK)),
        ("0.4.9", step("zero_mean_unit_variance", axes="xy", mean=[1, 3], std=[2]), lambda x: (x - COLUMN) / 2),
        ("0.5.4", step("fixed_zero_mean_unit_variance", mean=0, std=[1, 3], axis="channel"), lambda x: x / COLUMN),
        ("0.5.4", step("scale_range", axes=YX, min_percentile=2), lambda x: ranged(x, SECTION, (2, 100))),
        ("0.4.9", step("scale_linear", axes="xy", gain=[1, 3], offset=2), lambda x: x * COLUMN + 2),
        ("0.5.4", step("clip", max=60), lambda x: x.clip(None, 60)),
        ("0.5.4", step("clip", max_percentile=80), lambda x: x.clip(None, np.percentile(x, 80))),
        (
            "0.5.4",
            step("clip", min_percentile=33, axes=YX),
            lambda x: x.clip(np.percentile(x, 33, SECTION, method="inverted_cdf", keepdims=True)),
        ),
        ("0.5.4", step("binarize", threshold=[30, 90], axis="channel"), lambda x: x > 30 * COLUMN),
        ("0.5.4", step("ensure_dtype", dtype="uint16"), np.trunc),
    ],
)
def test_each_step_before(tmp_path, version, given, expected):
    gives(package(tmp_path, [given], version=version), mixed(expected(IMAGE)), tile=(2, 8, 8))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([step("softmax")], lambda y: np.exp(y - np.logaddexp(*y))),
        ([step("scale_range", axes=BYX, reference_tensor="raw")], lambda y: ranged(y, STACK, (0, 100), IMAGE)),
        (
            [step("scale_mean_variance", reference_tensor="raw", axes=YX)],
            lambda y: z_score(y, SECTION) * IMAGE.std(SECTION, keepdims=True) + IMAGE.mean(SECTION, keepdims=True),
        ),
        (
            [step("scale_linear", gain=200), step("ensure_dtype", dtype="uint8")],
            lambda y: np.trunc(200 * y).clip(0, 255),
        ),
    ],
)
def test_each_step_after(tmp_path, given, expected):
    folder = package(tmp_path / "p", [step("zero_mean_unit_variance")], given)
    load_model(folder).save(tmp_path / "model.h5")
    for model in folder, Model.load(tmp_path / "model.h5"):
        gives(model, expected(mixed(z_score(IMAGE, ALL))), tile=(2, 8, 8))


@pytest.mark.parametrize("axes", ["byxc", "bxyc", "bczyx", "bxyzc", "bcyxz"])
def test_axes_in_any_order(tmp_path, axes):
    folder = package(tmp_path, [step("zero_mean_unit_variance", axes=YX)], axes=axes)
    expected = mixed(z_score(IMAGE, SECTION))
    gives(folder, expected)
    bare = np.einsum(f"bczyx->{axes}", IMAGE[None] if "z" in axes else IMAGE[None, :, :1])
    np.save(tmp_path / "bare.npy", bare)
    result = predict(folder, tmp_path / "bare.npy", threads=1)
    np.testing.assert_allclose(result, expected[:, : result.shape[1]], atol=1e-4)


def test_the_network_sees_its_axes_in_its_own_order(tmp_path):
    assert load_model(package(tmp_path, axes="bxyzc")).before[-1].order == (2, 1, 0)
    assert load_model(package(tmp_path, axes="bcyxz")).before[-1].order == (1, 2, 0)


def test_several_tensors_have_their_own_steps(tmp_path):
    inputs = [
        tensor("a", channels=1, preprocessing=[step("zero_mean_unit_variance")]),
        tensor("b", channels=1, preprocessing=[step("scale_range", reference_tensor="a")]),
    ]
    outputs = [tensor("p", channels=1, postprocessing=[step("sigmoid")]), tensor("q", channels=1)]
    folder = package(tmp_path, file=network(inputs=2, outputs=2), inputs=inputs, outputs=outputs)
    p, q = mixed(np.concatenate([z_score(IMAGE[:1], ALL), ranged(IMAGE[1:], ALL, (0, 100), IMAGE[:1])]))
    gives(folder, [1 / (1 + np.exp(-p)), q])


@pytest.mark.parametrize("measured", [None, IMAGE])
def test_the_test_output_settles_what_a_second_step_measures(tmp_path, measured):
    expected = mixed(z_score(IMAGE.clip(None, 50), SECTION, measured))
    steps = [step("clip", max=50), step("zero_mean_unit_variance", axes=YX)]
    gives(package(tmp_path, steps, test=(IMAGE[None, :, 0], expected[None, :, 0])), expected)


def test_instance_norm_runs_on_patches_of_the_test_input(tmp_path):
    outputs = [tensor("out", halo=2)]
    folder = package(tmp_path, file=network(norm=True), test=(IMAGE[None, :, 0],), outputs=outputs)
    model = load_model(folder)
    assert (model.patch, model.window.overlap) == ((1, 12, 20), 1 / 3)
    gives(folder, mixed(z_score(IMAGE, SECTION) + 1))


def test_an_image_beyond_the_input_type_is_refused(tmp_path):
    folder = package(tmp_path, inputs=[tensor("raw", data={"type": "uint8"})])
    with pytest.raises(InputError, match="takes uint8 images"):
        predict(folder, IMAGE * 10, axes="czyx", threads=1)


@pytest.mark.parametrize("name", ["", "v0_4_9.bioimageio.yaml", "zip"])
def test_a_published_package_gives_its_test_output(data, znn, tmp_path, name):

    folder = data / "bioimageio_nuclei"
    model = shutil.make_archive(tmp_path / "nuclei", "zip", data, folder.name) if name == "zip" else folder / name
    assert "sigmoid" in znn("info", model).stdout
    if name != "zip":
        assert znn("infer", model, folder / "test_input.npy", tmp_path / "out.h5", "--threads", 1).exit_code == 0
        with h5py.File(tmp_path / "out.h5") as file:
            (result,) = file.values()
            np.testing.assert_allclose(result, np.load(folder / "test_output.npy"), atol=1e-4)


def test_a_chosen_output_keeps_its_own_steps(tmp_path):
    steps = [step("sigmoid")], [step("scale_linear", gain=3)]
    outputs = [tensor(name, channels=1, postprocessing=own) for name, own in zip("ab", steps, strict=True)]
    folder = package(tmp_path, file=network(outputs=2), outputs=outputs)
    gives(load_model(folder, outputs=1), 3 * mixed(IMAGE)[1:])


@pytest.mark.parametrize("axes", ["yx", "xy", "byx", "cyx", "yxc", "xyz", "bzyx", "czyx"])
def test_a_tensor_may_lack_the_batch_or_the_channels(tmp_path, axes):
    space = [axis for axis in axes if axis in "zyx"]
    sides = {"b": 1, "c": 1, "z": 3, "y": 6, "x": 8}
    g, lacking = Graph(*map(sides.get, axes)), [axis for axis in "bc" if axis not in axes]
    order, added = [[*lacking, *axes].index(axis) for axis in ("b", "c", *space)], list(range(len(lacking)))
    y = g.conv(g.Transpose(g.Unsqueeze("x", added), perm=order), 1, 1, (3,) * len(space), same=True)
    path = g.save(tmp_path / "net.onnx", g.Squeeze(g.Transpose(y, perm=np.argsort(order).tolist()), added))
    np.save(tmp_path / "x.npy", x := image(*g.shape))
    tensors = {key: [tensor(key, axes, channels=1)] for key in ("inputs", "outputs")}
    result = predict(package(tmp_path, file=onnx.load(path), **tensors), tmp_path / "x.npy", threads=1)
    expected = np.einsum(f"{axes}->{''.join(sorted(space, reverse=True))}", raw_outputs(path, x)[0])
    assert_agree(result.squeeze(), expected)
