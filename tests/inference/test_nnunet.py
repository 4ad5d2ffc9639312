"""An nnU-Net folder predicts what nnU-Net does: here, what a plain float64 copy of its method gives."""

import json

import nibabel
import numpy as np
import pytest
import tifffile
from nnunet_folders import Results, save_nifti, scan
from PIL import Image
from znn.engine import describe, load_model, predict, predict_many
from znn.engine.errors import InputError

REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, "regions": (1, 2)}
SCHEMES = tuple(f"{name}Normalization" for name in ("ZScore", "CT", "RescaleTo01", "RGBTo01"))
CASES = {
    "folds and mirrors": (Results(folds=(0, 1), mirrors=(0, 1, 2)), (1.2, 0.8, 1.1)),
    "residual regions": (Results(residual=True, masked=True, mirrors=(0,), **REGIONS), (1, 1, 1)),
    "every scheme": (Results(schemes=SCHEMES, masked=True, transpose=(2, 0, 1), spacing=(4, 1, 1)), (0.9, 1.1, 3.1)),
    "2d": (Results("2d", patch=(8, 8), spacing=(1, 1), transpose=(1, 0, 2), mirrors=(0, 1)), (1.3, 4, 0.5)),
    "batch norm": (Results(trainer="nnUNetTrainerBN", spacing=(2, 1, 1), is_old=True), (1, 1, 1)),
    "cascade": (Results("3d_cascade_fullres", previous=Results("3d_lowres", spacing=(1.5,) * 3)), (1, 1, 1)),
}


def save_case(folder, name, image, *geometry, **more):
    paths = [save_nifti(folder / f"{name}_{c:04}.nii.gz", each, *geometry, **more) for c, each in enumerate(image)]
    return paths[0]


def read(path):
    return np.asarray(nibabel.load(path).dataobj).T


def assert_agrees(labels, expected):
    """nnU-Net sums in float16, where the reference does not, so a few voxels on the edges of the crop differ."""
    assert 0.05 < (expected > 0).mean() < 0.95
    assert (labels.reshape(expected.shape) != expected).mean() < 0.01


@pytest.mark.parametrize("name", CASES)
def test_probabilities_and_labels_match_the_reference(tmp_path, name):
    results, spacing = CASES[name]
    image = scan(channels=len(results.schemes))
    folder, path = results.write(tmp_path), save_case(tmp_path, "case", image, spacing)
    earlier = results.previous and predict(results.previous.write(tmp_path), path).squeeze()
    probabilities, labels = results.predict(image, spacing, earlier=earlier)
    assert_agrees(predict(folder, path), labels)
    # In the very corners of a patch, float16 has hardly a digit left for the weight.
    assert np.quantile(np.abs(predict(folder, path, labels=False) - probabilities), 0.98) < 3e-3


def test_a_folder_of_cases_gives_labels_with_their_names_and_geometry(tmp_path, znn):
    results = Results(folds=(0, 1), schemes=("CTNormalization", "ZScoreNormalization"))
    folder, images = results.write(tmp_path / "Dataset001"), {"a.1": scan(channels=2), "b_07": scan((8, 9, 9), 2, 1)}
    for name, image in images.items():
        save_case(tmp_path / "in", name, image, (1.25, 1, 0.75), np.diag([-1, -1, 1]))
    assert znn("infer", folder.parent, tmp_path / "in", tmp_path / "out", "--folds", "1").exit_code == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.1.nii.gz", "b_07.nii.gz"]
    for name, image in images.items():
        given, result = (nibabel.load(tmp_path / each) for each in (f"in/{name}_0000.nii.gz", f"out/{name}.nii.gz"))
        np.testing.assert_allclose(result.affine, given.affine)
        assert (result.shape, result.get_data_dtype()) == (given.shape, np.uint8)
        assert_agrees(read(result.get_filename()), results.predict(image, (1.25, 1, 0.75), [1])[1])
    expanded = predict_many(folder, sorted((tmp_path / "in").iterdir()), tmp_path / "out", folds=[1])
    assert expanded == [str(tmp_path / "out" / f"{name}.nii.gz") for name in images]


def test_cases_with_the_wrong_channels_are_refused_before_any_is_run(tmp_path):
    folder, image = Results(schemes=("NoNormalization",) * 2).write(tmp_path), scan(channels=3)
    save_case(tmp_path / "in", "a", image[:2])
    for channels, message in (
        (image[:1], r"b_0001\.nii\.gz is missing"),
        (image, r"b_0002\.nii\.gz is one channel more"),
    ):
        save_case(tmp_path / "in", "b", channels)
        with pytest.raises(InputError, match=message):
            predict_many(folder, tmp_path / "in", tmp_path / "out")
    save_nifti(tmp_path / "in/b_0001.nii.gz", image[1], (2, 1, 1))
    with pytest.raises(InputError, match="one shape and one voxel size"):
        predict_many(folder, tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_too_few_channels_get_a_remedy_that_works(tmp_path):
    folder, image = Results(schemes=("NoNormalization",) * 2).write(tmp_path), scan(channels=2)
    with pytest.raises(InputError, match="name them CASE_0000"):
        predict(folder, save_nifti(tmp_path / "t1.nii.gz", image[0]))
    nibabel.save(nibabel.Nifti1Image(image.T, np.eye(4)), both := tmp_path / "both.nii.gz")
    with pytest.raises(InputError, match="give --axes czyx"):
        predict(folder, both)
    np.testing.assert_array_equal(predict(folder, both, axes="czyx"), predict(folder, save_case(tmp_path, "a", image)))


def test_folds_that_are_apart_as_nnunet_takes_them_are_not_read_as_files(tmp_path, znn):
    result = znn("infer", tmp_path, "in", "out", "--folds", "0", "1")
    assert result.exit_code == 2 and "commas" in result.output


def test_each_reader_of_nifti_has_its_own_axes_and_unit(tmp_path):
    image, spacing = scan(), (1.5, 1, 0.75)
    expected = Results().predict(image, spacing)[1]

    def labels(reader, *case, **more):
        return predict(Results(reader=reader).write(tmp_path), save_case(tmp_path, "a", *case, **more)).squeeze()

    assert_agrees(labels("SimpleITKIO", np.where(image, image, np.nan), (1500, 1000, 750), unit="micron"), expected)
    assert_agrees(labels("NibabelIO", image, spacing, unit="micron"), expected)
    # The file's x runs to inferior, its y to the right and its z to anterior.
    stored, turn = image.transpose(0, 2, 3, 1)[..., ::-1], [[0, 1, 0], [0, 0, 1], [-1, 0, 0]]
    for reader in "SimpleITKIOWithReorient", "NibabelIOWithReorient":
        assert_agrees(labels(reader, stored, (1, 0.75, 1.5), turn)[..., ::-1].transpose(2, 0, 1), expected)


def test_a_tiff_has_the_spacing_of_its_json_and_not_of_its_tags(tmp_path):
    results, image, path = Results(reader="Tiff3DIO"), scan(), tmp_path / "a_0000.tif"
    folder = results.write(tmp_path)
    tifffile.imwrite(path, image[0], imagej=True, metadata={"axes": "ZYX", "spacing": 3, "unit": "um"})
    assert_agrees(predict(folder, path), results.predict(image)[1])
    predict(folder, path, tmp_path / "out.h5")
    (tmp_path / "a.json").write_text(json.dumps({"spacing": [1.5, 1, 0.75]}))
    with pytest.raises(InputError, match="is not the result of this command"):
        predict(folder, path, tmp_path / "out.h5")
    assert_agrees(predict(folder, path), results.predict(image, (1.5, 1, 0.75))[1])
    assert_agrees(predict(folder, path, voxel_size="1,2,1"), results.predict(image, (1, 2, 1))[1])
    (tmp_path / "a.json").write_text(json.dumps({"spacing": [1, 0]}))
    with pytest.raises(InputError, match="three sides above 0"):
        predict(folder, path)


def test_pictures_are_cases_unless_they_are_the_sections_of_one(tmp_path):
    results = Results(
        "2d", patch=(8, 8), spacing=(1, 1), schemes=("RGBTo01Normalization",) * 3, reader="NaturalImage2DIO"
    )
    folder, image = results.write(tmp_path), scan(channels=3).astype(np.uint8)[:, 6:8]
    (tmp_path / "in").mkdir()
    for z, expected in enumerate(["a", "in"]):
        Image.fromarray(image[:, z].transpose(1, 2, 0)).save(tmp_path / "in" / f"a_{z:04}.png")
        (output,) = predict_many(folder, tmp_path / "in", f"{tmp_path}/*.tif")
        assert output == f"{tmp_path}/{expected}.tif"
        assert_agrees(tifffile.imread(output), results.predict(image[:, : z + 1], (999, 1, 1))[1])


def test_an_array_needs_a_voxel_size_and_a_saved_model_is_whole(tmp_path):
    folder, image = CASES["cascade"][0].write(tmp_path), scan()
    load_model(folder).save(tmp_path / "model.h5")
    with pytest.raises(InputError, match="gives no voxel size"):
        predict(tmp_path / "model.h5", image)
    expected = predict(folder, save_case(tmp_path, "a", image, (1.25, 1, 1)))
    np.testing.assert_array_equal(predict(tmp_path / "model.h5", image, voxel_size="1.25,1,1mm"), expected)


def test_info_and_bench_take_the_folder(tmp_path, znn):
    folder = Results(folds=(0, 1)).write(tmp_path)
    assert describe(tmp_path)["model"]["details"]["nnunet"]["folds"] == ["0", "1"]
    assert json.loads(znn("bench", folder, "--repeats", 1, "--json").stdout)["input_shape"] == [8, 8, 8]


@pytest.mark.parametrize("spacing", [(1e-9, 1, 1), (0.02, 0.02, 0.02), (1, 1, 1e9)])
def test_an_absurd_spacing_is_refused(tmp_path, spacing):
    with pytest.raises(InputError, match="too far to resample"):
        predict(Results(spacing=spacing).write(tmp_path), scan(), voxel_size="1,1,1mm")
