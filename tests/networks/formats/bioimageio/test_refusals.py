"""What znn cannot reproduce is refused by name, and nothing in a package reaches outside it."""

import shutil
import zipfile

import numpy as np
import onnx
import pytest
from networks.formats.bioimageio.packages import MIX, network, package, step, tensor
from znn.engine import load_model
from znn.engine.errors import InputError


def refused(path, words):
    with pytest.raises(InputError, match=words) as caught:
        load_model(path)
    assert str(path) in str(caught.value)


def weights(source, **more):
    return {"weights": {"onnx": {"source": source, **more}}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weights": {"torchscript": {"source": "w.pt"}}}, "no ONNX weights .it has torchscript.*add-weights"),
        ({"after": [step("stardist_postprocessing", grid=[2, 2])]}, "'stardist_postprocessing' of 'out'"),
        ({"before": [step("scale_linear", gian=2)]}, "'gian'"),
        ({"before": [step("scale_linear", gain=[1, 2], axis="y")]}, "another axis"),
        ({"before": [step("scale_linear", gain=[1, 2, 3], axis="channel")]}, "one for each channel"),
        ({"before": [step("scale_range", axes=["x"])]}, "whole sections"),
        ({"before": [step("scale_range", reference_tensor="out")]}, "is no input"),
        ({"outputs": [tensor("out", "bc")]}, "from images to images"),
        ({"outputs": [tensor("out", "bcxy")]}, "same spatial axes"),
        ({"inputs": [tensor("a"), tensor("b")]}, "described as having"),
        ({"inputs": "raw"}, "wrong at 'inputs'"),
        ({"format_version": "0.3.6"}, "reads 0.4 and 0.5"),
        ({"type": "dataset"}, "type 'dataset'"),
        (weights("https://example.org/other.onnx"), "fetches nothing"),
        (weights("../weights.onnx"), "leads out"),
        (weights("/weights.onnx"), "leads out"),
        (weights("weights.onnx", sha256="0" * 64), "sha256"),
    ],
)
def test_a_description_is_refused_by_name(tmp_path, changes, words):
    refused(package(tmp_path, **changes), words)


def test_an_address_stands_for_the_file_of_its_name(tmp_path):
    assert load_model(package(tmp_path, **weights("https://example.org/files/weights.onnx/content?a=1"))).network


def with_external_data(folder, location):
    file = network()
    weight = file.graph.initializer[0]
    (folder.parent / "outside").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    package(folder, **weights("weights.onnx"))
    (folder / "weights.onnx").write_bytes(file.SerializeToString())
    return folder


def test_external_data_is_read_from_a_zip(tmp_path):
    folder = with_external_data(tmp_path / "p", "data.bin")
    shutil.copy(tmp_path / "outside", folder / "data.bin")
    (weight,) = load_model(shutil.make_archive(tmp_path / "p", "zip", folder)).network.arrays.values()
    assert np.array_equal(weight.squeeze(), MIX.T)


def test_no_link_or_external_data_leads_out(tmp_path):
    refused(with_external_data(tmp_path / "a", "../outside"), "leads out")
    folder = with_external_data(tmp_path / "b", "data.bin")
    (folder / "data.bin").symlink_to(tmp_path / "outside")
    refused(folder, "link that leads out")
    (folder / "weights.onnx").unlink()
    (folder / "weights.onnx").symlink_to(tmp_path / "a" / "weights.onnx")
    refused(folder, "link that leads out")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LAUGHS, "YAML bomb"),
        ("&a [*a]", "YAML bomb"),
        ("[" * 100_000, "YAML bomb"),
        ("#" * (2 << 20), "over the limit"),
        ("type: !!python/name:os.getcwd", "not valid YAML"),
        ("type: model\ntype: model", "line 2"),
        ("a: 2020-13-45", "not valid YAML"),
        ("", "no description"),
    ],
    ids=range(8),
)
def test_hostile_yaml(tmp_path, text, words):
    (tmp_path / "rdf.yaml").write_text(text)
    refused(tmp_path, words)


def test_zips_that_are_no_packages(tmp_path):
    for size, words in (100 << 20, "zip bomb"), (1, "no bioimage.io package"):
        with zipfile.ZipFile(tmp_path / "p.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
            file.writestr("weights.onnx", bytes(size))
        refused(tmp_path / "p.zip", words)
