"""Time-lapses, patterns and folders of pictures, through every command."""

import json
import tracemalloc
from dataclasses import replace

import cloudpickle
import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from scipy import ndimage
from znn.datasets.output.naming import name_outputs
from znn.datasets.series import Partner, series_files
from znn.datasets.volume import open_volume
from znn.engine import (
    InputError,
    describe,
    evaluate,
    forecast,
    load_model,
    measure,
    predict,
    predict_many,
    segment,
    show,
    train,
)
from znn.engine.inference.job import InferenceJob
from znn.engine.inference.storing import _within_range
from znn.engine.runtime.program import Program

FIELD = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((3, 20, 44, 52)), (0, 2, 2, 2))
MOVIE = (FIELD / FIELD.std() * 200 + 1000).astype(np.uint16)
TRUTH = (FIELD.std() < FIELD).astype(np.uint8)
TINY = {"widths": (8, 8), "patch": (8, 12, 16), "batch": 2, "steps": 20, "threads": 1}  # As training's tests compile.


def hyperstack(path, voxels, axes="TZYX"):
    calibration = {"axes": axes, "finterval": 1.5, "tunit": "min", "spacing": 0.5, "unit": "um"}
    tifffile.imwrite(path, voxels, imagej=True, resolution=(2, 2), metadata=calibration)
    return path


def pictures(folder, named):
    folder.mkdir()
    for name, pixels in named.items():
        Image.fromarray(pixels).save(folder / name)
    return folder


def frames_of(path):
    return np.stack([open_volume(member.source).read() for member in series_files(path, {})[0].members()])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    hyperstack(folder / "movie.tif", MOVIE)
    painted = TRUTH + 2 * (-FIELD.std() > FIELD).astype(np.uint8)
    painted[1] = 0
    np.save(folder / "painted.npy", painted)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    train(
        image=folder / "movie.tif",
        label=folder / "painted.npy",
        out=folder / "run",
        task="classes",
        zero="background",
        **TINY,
    )
    return folder / "run"


@pytest.fixture(scope="module")
def alone(model):
    return np.stack([predict(model, frame, voxel_size=(500, 500, 500)) for frame in MOVIE])


def test_training_takes_the_labelled_frames_and_records_their_addresses(folder, model):
    text = (model / "model.h5").read_bytes().decode("latin-1")
    assert {frame for frame in range(3) if f"painted.npy@t={frame}" in text} == {0, 2}


@pytest.mark.parametrize("name", ["p.h5", "p.zarr", "p.tif", "p.ome.tif", "p.nii.gz"])
def test_a_result_keeps_the_time_axis_and_each_frame_is_as_alone(folder, model, alone, tmp_path, name):
    predict(model, folder / "movie.tif", out := tmp_path / name)
    np.testing.assert_array_equal(frames_of(out), alone)
    facts = describe(out)
    assert (facts["frames"], facts["frame_interval"], facts["voxel_size"]) == (3, 90, [500, 500, 500])
    segment(out, ids := tmp_path / f"ids_{name}")
    np.testing.assert_array_equal(frames_of(ids)[:, 0], [segment(f"{out}@t={frame}") for frame in range(3)])
    assert describe(ids)["frame_interval"] == 90
    assert {path.name for path in tmp_path.iterdir()} == {name, ids.name}

    if name == "p.h5":
        with h5py.File(out) as file:
            theirs = file["main"][()]
    elif name == "p.zarr":
        theirs = zarr.open_group(out)["0"][:]
        assert zarr.open_group(out).attrs["multiscales"][0]["axes"][0] == {
            "name": "t",
            "type": "time",
            "unit": "second",
        }
    elif name == "p.nii.gz":
        theirs = nibabel.load(out).get_fdata().transpose(3, 4, 2, 1, 0)
        assert nibabel.load(out).header.get_zooms()[3] == 90
    else:
        with tifffile.TiffFile(out) as file:
            theirs = file.asarray().swapaxes(1, 2)
            assert file.series[0].axes == "TZCYX"
            assert file.is_ome if "ome" in name else file.imagej_metadata["finterval"] == 90
    np.testing.assert_array_equal(theirs, alone)


def test_every_level_of_a_pyramid_has_its_frames(tmp_path):
    labels = np.random.default_rng(0).integers(0, 2, (2, 2, 15)).repeat(20, 1).repeat(20, 2).astype(np.uint8)
    segment(labels, tmp_path / "all.zarr", axes="tyx")
    segment(labels[1], tmp_path / "last.zarr")
    for level in "01":
        np.testing.assert_array_equal(
            zarr.open_group(tmp_path / "all.zarr")[level][1], zarr.open_group(tmp_path / "last.zarr")[level][:]
        )


def test_an_array_comes_back_with_time_first_and_is_planned_once(model, alone, monkeypatch):
    plans, plan = [], Program.plan
    monkeypatch.setattr(Program, "plan", lambda *given, **more: plans.append(1) or plan(*given, **more))
    predict(model, MOVIE[0], voxel_size=(500, 500, 500))
    once = len(plans)
    np.testing.assert_array_equal(predict(model, MOVIE, axes="tzyx", voxel_size=(500, 500, 500)), alone)
    assert len(plans) == 2 * once > 0


@pytest.fixture
def runs(monkeypatch):
    """The frames that are predicted. One that is added to `stops` is interrupted."""
    done, stops, run = [], set(), InferenceJob.run

    def counted(job, *given):
        if job.volume.frame in stops:
            stops.clear()
            raise KeyboardInterrupt
        done.append(job.volume.frame)
        return run(job, *given)

    monkeypatch.setattr(InferenceJob, "run", counted)
    return done, stops


@pytest.mark.parametrize("name", ["p.h5", "p.zarr"])
def test_it_resumes_and_redoes_only_a_damaged_frame(folder, model, alone, tmp_path, runs, name):
    (done, stops), out = runs, tmp_path / name
    stops.add(2)
    with pytest.raises(KeyboardInterrupt):
        predict(model, folder / "movie.tif", out)
    assert not out.exists()
    with pytest.raises(InputError, match="begun with another --flips"):
        predict(model, folder / "movie.tif", out, flips=True)
    next(tmp_path.glob("*/*/frames/0.h5" if name == "p.h5" else "*/*/frames/0.zarr/0/0/0/0/0")).write_bytes(b"torn")
    predict(model, folder / "movie.tif", out)
    predict(model, folder / "movie.tif", out)
    assert done == [0, 1, 0, 2]
    np.testing.assert_array_equal(frames_of(out), alone)


def test_a_mended_frame_costs_no_other_and_a_changed_one_is_noticed(model, alone, tmp_path, runs):
    movie, out = MOVIE.astype(np.float32), tmp_path / "p.h5"
    movie[1, 5, 5, 5] = np.nan
    with pytest.raises(InputError, match="@t=1"):
        predict(model, hyperstack(tmp_path / "m.tif", movie), out)
    predict(model, hyperstack(tmp_path / "m.tif", MOVIE.astype(np.float32)), out)
    assert runs[0].count(0) == 1
    np.testing.assert_allclose(frames_of(out), alone, atol=1e-5)
    movie[1, 5, 5, 5] = 0
    with pytest.raises(InputError, match="already exists"):
        predict(model, hyperstack(tmp_path / "m.tif", movie), out)


def test_memory_does_not_grow_with_the_frames(tmp_path, monkeypatch):
    monkeypatch.setattr("znn.datasets.volume.SMALL", 1 << 16)

    def peak(count):
        path = hyperstack(tmp_path / f"{count}.tif", TRUTH[[0] * count])
        tracemalloc.start()
        segment(path, tmp_path / f"ids{count}.tif", threads=1)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    segment(TRUTH[0], threads=1)
    assert peak(6) < peak(2) + 2 * TRUTH[0].size * 4  # Four more frames take less than the ids of two.


def test_a_mask_may_move_and_is_found_again(folder, model, alone, tmp_path):
    np.save(tmp_path / "mask.npy", TRUTH)
    predict(model, folder / "movie.tif", tmp_path / "p.h5", mask=hyperstack(tmp_path / "mask.tif", TRUTH))
    np.testing.assert_allclose(frames_of(tmp_path / "p.h5"), alone * TRUTH[:, None], atol=1e-5)
    rows = evaluate(tmp_path / "p.h5", tmp_path / "mask.npy")["volumes"]
    assert [row["voxels"] for row in rows] == TRUTH.sum((1, 2, 3)).tolist()


def test_a_format_without_time_is_refused_first_and_takes_a_file_for_each_frame(folder, model, alone, tmp_path, runs):
    with pytest.raises(InputError, match=r"@t=\*"):
        predict(model, folder / "movie.tif", tmp_path / "p.mrc")
    assert not runs[0]
    assert not any(tmp_path.iterdir())
    predict_many(model, f"{folder}/movie.tif@t=*", tmp_path / "p*.mrc")
    np.testing.assert_array_equal(open_volume(tmp_path / "p2.mrc").read(), alone[2])


def test_a_dry_run_counts_all_frames(folder, model, tmp_path):
    (one,), (every,) = (forecast(model, f"{folder}/movie.tif{end}", tmp_path / "p.h5") for end in ("@t=0", ""))
    assert (every.blocks, every.disk) == (3 * one.blocks, 6 * one.disk)


def test_one_volume_is_never_made_of_a_time_axis(folder):
    for ending in ("", "@t=3"):
        with pytest.raises(InputError, match="3 time points"):
            open_volume(f"{folder}/movie.tif{ending}")
    with pytest.raises(InputError, match="3 time points, but its truth has 1"):
        evaluate(folder / "movie.tif", TRUTH[0], "values")
    sent = cloudpickle.loads(cloudpickle.dumps(open_volume(f"{folder}/movie.tif@t=2")))
    np.testing.assert_array_equal(sent.read()[0], MOVIE[2])


@pytest.mark.parametrize("frames", [MOVIE, MOVIE[:, 0]])
def test_files_that_are_numbered_by_time_are_frames(tmp_path, frames):
    for number, frame in enumerate(frames):
        tifffile.imwrite(tmp_path / f"well2_t{number:03}.tif", frame)
    np.testing.assert_array_equal(frames_of(tmp_path).squeeze(), frames)
    assert describe(tmp_path)["frames"] == 3


@pytest.mark.parametrize("task", ["classes", "values", "instances"])
def test_the_total_is_the_score_of_all_volumes_pooled(tmp_path, task):
    found = 0.8 * FIELD.std() < FIELD
    found[1, 3:] = 0
    found[:, 0] = found[:, -1] = 0
    true = TRUTH * np.isin(range(20), range(1, 19))[:, None, None]
    for number in range(3):
        np.save(tmp_path / f"found_{number}.npy", found[number].astype(np.uint8))
        np.save(tmp_path / f"true_{number}.npy", true[number])
    total = evaluate(tmp_path / "found_*.npy", tmp_path / "true_*.npy", task)
    pooled = evaluate(np.concatenate(found).astype(np.uint8), np.concatenate(true), task)
    exact = {"voxel_error", "mean_dice", "mean_iou", "rmse", "mae", "bias", "f1", "recall", "true_objects", "voxels"}
    assert {key: total[key] for key in exact & total.keys()} == pytest.approx(
        {key: pooled[key] for key in exact & pooled.keys()}
    )
    assert total["volumes"][1] == {
        "file": str(tmp_path / "found_1.npy"),
        **evaluate(found[1].astype(np.uint8), true[1], task),
    }
    assert evaluate(sorted(tmp_path.glob("found_*")), tmp_path / "true_*.npy", task) == total


def test_tables_and_pictures_say_which_frame(folder, tmp_path, znn):
    ids = hyperstack(tmp_path / "ids.tif", np.stack([ndimage.label(frame)[0] for frame in TRUTH]).astype(np.uint16))
    table, last = (measure(f"{ids}{end}", image=folder / "movie.tif") for end in ("", "@t=2"))
    assert list(table)[:3] == ["frame", "time_s", "id"]
    for name, column in last.items():
        np.testing.assert_array_equal(table[name][table["time_s"] == 180], column)
    assert [row["frame"] for row in table.summary] == [0, 1, 2, "total"]
    assert znn("measure", ids, tmp_path / "t.csv", "--summary", tmp_path / "s.csv").exit_code == 0
    assert (tmp_path / "s.csv").read_text().splitlines()[-1].startswith("total,,")
    assert "3 frames, 90 s apart" in znn("info", ids).stdout
    assert "total" in znn("eval", ids, ids, "--task", "instances").stdout
    one, three = (show(f"{folder}/movie.tif{end}", ids, pixels=size) for end, size in (("@t=0", 300), ("", 600)))
    assert three.width == pytest.approx(3 * one.width, 0.1)


SMALL, LARGE = np.zeros((4, 5), np.uint8), np.zeros((6, 5), np.uint8)


@pytest.mark.parametrize(
    ("named", "count"),
    [
        ({f"s{n}.png": SMALL for n in (1, 2, 3)}, 1),
        ({f"s{n}.png": SMALL for n in (1, 2, 4, 5)}, 1),  # These three are stacks with a mistake in them.
        ({f"s{n}.png": LARGE if n == 2 else SMALL for n in range(5)}, 1),
        ({f"{name}.png": SMALL for name in ("s1", "s2", "s3", "overview")}, 1),
        ({f"s{n}.png": LARGE if n % 2 else SMALL for n in range(4)}, 4),
        ({f"IMG_{n}.png": SMALL for n in (3, 4, 19, 40, 77)}, 5),
        ({"liver.png": SMALL, "skin.tif": SMALL}, 2),
    ],
)
def test_a_folder_is_a_stack_or_pictures(tmp_path, named, count):
    assert len(series_files(pictures(tmp_path / "in", named), {})) == count


def test_numbered_pictures_of_one_size_are_told_from_sections_by_their_content(tmp_path):
    noise = np.random.default_rng(0).standard_normal((9, 96, 96))
    for name, blur, count in ("sections", (0.6, 3, 3), 1), ("noise", 0, 1), ("pictures", (0, 3, 3), 9):
        voxels = (ndimage.gaussian_filter(noise, blur) * 1000 + 9000).astype(np.uint16)
        folder = pictures(tmp_path / name, {f"{number}.png": each for number, each in enumerate(voxels)})
        assert len(series_files(folder, {})) == count
        assert len(series_files(folder, {}, "zyx")) == len(series_files(folder, {"label": Partner(voxels)})) == 1


@pytest.mark.parametrize("form", ["{}.tif", "mask_{}.png", "{}_gt.png"])
def test_pictures_pair_by_name(tmp_path, form):
    images = pictures(tmp_path / "images", {"img_2.png": SMALL, "img_10.png": LARGE})
    labels = pictures(tmp_path / "labels", {form.format(number): SMALL for number in (10, 2)})
    files = series_files(images, {"label": Partner(labels)})
    assert [file.partners["label"].source for file in files] == [
        str(labels / form.format(number)) for number in (2, 10)
    ]
    (labels / form.format(10)).rename(labels / form.format(11))
    with pytest.raises(InputError, match=r"img_10\.png has no label"):
        series_files(images, {"label": Partner(labels)})


@pytest.mark.parametrize("suffix", [".mrc", ".rec", ".mrc.gz", ".png", ".npy", ".tif", ".nii.gz", ".nrrd"])
def test_a_result_in_a_folder_keeps_only_a_format_that_can_hold_any(tmp_path, suffix):
    kept = suffix if suffix in (".tif", ".nii.gz", ".nrrd") else ".h5"
    outputs = name_outputs(series_files([f"a{suffix}", f"b{suffix}"], {}), tmp_path)
    assert list(outputs) == [str(tmp_path / f"{name}{kept}") for name in "ab"]


def test_a_folder_of_unequal_pictures_goes_through_every_command(tmp_path, znn, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cuts = {"liver": np.s_[0, 5], "skin": np.s_[1, 9, :31], "gut": np.s_[2, 3, :, :40], "bone": np.s_[0, 15, 3:, 9:]}
    pictures(tmp_path / "images", {f"{name}.png": MOVIE[cut] for name, cut in cuts.items()})
    pictures(tmp_path / "masks", {f"{name}_mask.png": (FIELD[cut] > 0).astype(np.uint8) for name, cut in cuts.items()})
    train(image="images", label="masks", out="run", **TINY | {"patch": (1, 12, 16), "steps": 2})
    for words in ("infer run images found", "segment found ids", "measure ids t.csv --image images"):
        assert znn(*words.split()).exit_code == 0
    np.testing.assert_array_equal(open_volume("found/skin.h5").read(), predict("run", "images/skin.png"))
    scores = json.loads(znn("eval", "found", "masks", "--json").stdout)
    assert [row["voxels"] for row in scores["volumes"]] == [MOVIE[cuts[name]].size for name in sorted(cuts)]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int64", "float64"])
def test_a_restored_image_keeps_its_type(model, tmp_path, dtype):
    with pytest.raises(InputError, match="restored images"):
        predict(model, MOVIE[0], keep_type=True)
    restorer, image = replace(load_model(model), task="values", classes=None), (MOVIE[0] // 8).astype(dtype)
    plain, kept = predict(restorer, image), predict(restorer, image, keep_type=True)
    assert kept.dtype == dtype
    np.testing.assert_array_equal(kept, plain if dtype == "float64" else plain.round())


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64"])
def test_values_are_rounded_and_never_wrap(dtype):
    limits = np.iinfo(dtype)
    low, down, up, high = _within_range(np.float32([-1e30, 2.4, 2.6, 1e30]), np.dtype(dtype)).astype(dtype).tolist()
    assert (low, down, up) == (limits.min, 2, 3)
    assert high == pytest.approx(limits.max, 1e-15, 0)
