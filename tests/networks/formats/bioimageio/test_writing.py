"""An exported package gives znn's own prediction."""

import shutil
import zipfile
from dataclasses import replace
from io import BytesIO

import numpy as np
import onnx
import pytest
from networks.formats.onnx import graphs  # noqa: F401 (It switches off ONNX Runtime's telemetry.)
from ruamel.yaml import YAML
from znn.engine import export, load_model, predict
from znn.engine.errors import InputError
from znn.engine.networks import layers as L
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network
from znn.engine.networks.steps import CropToNonzero

IMAGE = np.random.default_rng(0).gamma(4, 10, (2, 1, 128, 128)).astype(np.float32)
RESTORING = {"mean": [9.0, 7.0], "std": [3.0, 2.0], "source": [1.0, 0.0], "slope": [1.0, 2.0], "intercept": [0.0, 5.0]}


def tiny(size=(1, 3, 3), padded=True, **settings):
    padding = L.same_padding(size) if padded else ((0, 0),) * 3
    network = Network({"x": 2}, [L.Conv(name="y", inputs=("x",), channels=2, size=size, padding=padding)])
    return Model(network, **{"normalize": "structure"} | settings)


def unpacked(path):
    with zipfile.ZipFile(path) as file:
        arrays = (np.load(BytesIO(file.read(f"test_{name}.npy"))) for name in ("input", "output"))
        return YAML(typ="safe").load(file.read("rdf.yaml")), file.read("weights.onnx"), *arrays


def without_metadata(path, folder):
    """Unpack a package so that only its description says how to run it."""
    shutil.unpack_archive(path, folder)
    file = onnx.load(folder / "weights.onnx")
    del file.metadata_props[:]
    onnx.save(file, folder / "bare.onnx")
    description = unpacked(path)[0] | {"weights": {"onnx": {"source": "bare.onnx"}}}
    YAML().dump(description, folder / "rdf.yaml")
    return folder


def test_an_edited_description_overrules_the_metadata(tmp_path):
    shutil.unpack_archive(export(tiny(), tmp_path / "m.zip"), tmp_path)
    (tmp_path / "rdf.yaml").write_text(
        (tmp_path / "rdf.yaml").read_text().replace("zero_mean_unit_variance", "scale_range")
    )
    model = load_model(tmp_path)
    assert (model.normalize, model.before[0].type) == (None, "scale_range")


@pytest.mark.parametrize("rule", ["structure", "none", "section", "unit", "symmetric", "percentile", "5,2", "5,2,1,3"])
def test_each_rule_becomes_steps(tmp_path, rule):
    model = tiny(normalize=rule, task="classes", classes=(3, 7), details={"data": {"scored": ["/private"]}})
    path = export(model, tmp_path / "m.zip")
    assert (load_model(path).normalize, load_model(path).classes) == (rule, (3, 7))
    foreign = without_metadata(path, tmp_path / "foreign")
    assert bool(load_model(foreign).before) == (rule != "none")
    np.testing.assert_allclose(predict(foreign, IMAGE, threads=1), predict(model, IMAGE, threads=1), 1e-4, 1e-4)
    _, weights, image, result = unpacked(path)
    np.testing.assert_allclose(result[0], predict(model, image[0, :, None], threads=1)[:, 0], 1e-4, 1e-4)
    assert b"/private" not in weights


def test_restoration_keeps_the_brightness_of_its_input(tmp_path):
    model = tiny(task="values", intensities=RESTORING)
    _, weights, image, result = unpacked(path := export(model, tmp_path / "m.zip", sample=IMAGE))
    assert np.array_equal(image[0], IMAGE[:, 0])
    expected = predict(model, IMAGE, threads=1)
    np.testing.assert_allclose(result[0], expected[:, 0], atol=1e-2)
    stack = np.concatenate([IMAGE, 2 * IMAGE[..., ::-1]], axis=-1)
    np.testing.assert_allclose(predict(path, stack, threads=1), predict(model, stack, threads=1), atol=1e-2)
    session = pytest.importorskip("onnxruntime").InferenceSession(weights)
    np.testing.assert_allclose(session.run(None, {"x": image})[0], result, atol=1e-2)


@pytest.mark.parametrize(("padded", "halo", "offset"), [(True, 1, 0), (False, None, -2)])
def test_sizes_and_halo(tmp_path, padded, halo, offset):
    description, _, image, result = unpacked(export(tiny((3, 3, 3), padded), tmp_path / "m.zip"))
    assert [axis["size"] for axis in description["inputs"][0]["axes"][2:]] == [{"min": 3, "step": 1}] * 3
    assert {(x.get("halo"), x["size"]["offset"]) for x in description["outputs"][0]["axes"][2:]} == {(halo, offset)}
    assert result.shape[2:] == tuple(side + offset for side in image.shape[2:])


def test_the_command_repeats_but_replaces_nothing(tmp_path, znn):
    tiny().save(model := tmp_path / "model.h5")
    for _ in range(2):
        assert znn("export", model, tmp_path / "m.zip", "--author", "no: one", "--license", "MIT").exit_code == 0
    description = unpacked(tmp_path / "m.zip")[0]
    assert (description["authors"], description["license"]) == ([{"name": "no: one"}], "MIT")
    with pytest.raises(InputError, match="exists"):
        export(model, tmp_path / "m.zip")
    with pytest.raises(InputError, match="is for a bioimage"):
        export(model, tmp_path / "m.onnx", license="MIT")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"normalize": None}, "does not say"),
        ({"normalize": "unit,standard"}, "one rule"),
        ({"before": (CropToNonzero(),)}, "'crop_to_nonzero'"),
    ],
)
def test_what_a_package_cannot_hold_is_refused(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        export(replace(tiny(), **changes), tmp_path / "m.zip")
