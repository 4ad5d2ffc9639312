import csv
import json
from dataclasses import replace

import h5py
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.measure import regionprops
from znn.datasets.synthetic import cells
from znn.datasets.volume import open_volume
from znn.engine import InputError
from znn.engine.benchmarks.suite.vendor_files import save_imaris
from znn.engine.commands.measure import measure
from znn.engine.metrics.morphometry import blocks, meshes

IMAGE, IDS = cells((13, 30, 37), diameter=9)
IDS = IDS * (IDS % 4 > 0)


def save(path, array, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("main", data=array).attrs.update(attributes)
    return path


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def along(table, name, axes="zyx"):
    return np.stack([table[name.format(axis)] for axis in axes], 1)


def positions(sides, reach):
    steps = ((np.arange(-reach // side - 1, reach // side + 2) + 0.3) * side for side in sides)
    return np.meshgrid(*(each.astype(np.float32) for each in steps), indexing="ij", sparse=True)


@pytest.mark.parametrize("section", [slice(None), 5])
def test_values_agree_with_scikit_image(section):
    ids, image = IDS[section], np.stack([IMAGE, 30000 + IMAGE / 1000])
    axes, sides = "zyx"[-ids.ndim :], np.array([0.4, 0.2, 0.1])[-ids.ndim :]
    table = measure(ids, image=image if ids.ndim == 3 else image[:, 5:6], voxel_size=(400, 200, 100))
    regions = regionprops(ids, np.moveaxis(image[:, section], 0, -1), spacing=sides)

    def agrees(found, name, tolerance=1e-9):
        np.testing.assert_allclose(found, [region[name] for region in regions], atol=tolerance)

    agrees(table["id"], "label")
    agrees(table["voxels"], "num_pixels")
    agrees(table["volume_um3" if ids.ndim == 3 else "area_um2"], "area")
    agrees(along(table, "centroid_{}_um", axes), "centroid")
    agrees(along(table, "centroid_{}_voxels", axes) * sides, "centroid")
    agrees(np.hstack([along(table, f"bbox_{end}_{{}}_voxels", axes) for end in ("start", "stop")]), "bbox")
    agrees(table["axis_major_length_um"], "axis_major_length")
    for name in "mean", "std", "min", "max":
        agrees(along(table, f"intensity_{name}_c{{}}", "01"), f"intensity_{name}")
    names = [name for name in ("major", "middle", "minor") if f"axis_{name}_x" in table]
    arms = np.stack([along(table, f"axis_{n}_{{}}", axes) * table[f"axis_{n}_length_um"][:, None] for n in names], 1)
    covariance = np.einsum("nai,naj->nij", arms, arms) / (4 * (ids.ndim + 2))
    agrees(np.einsum("nii->n", covariance)[:, None, None] * np.eye(ids.ndim) - covariance, "inertia_tensor", 1e-7)
    inner = ids[(slice(1, -1),) * ids.ndim]
    assert table["touches_border"].tolist() == [(inner == n).sum() < (ids == n).sum() for n in table["id"]]


@pytest.mark.parametrize("sides", [(1, 1, 1), (2, 1, 1), (1, 1, 2), (4, 1, 1), (1, 1, 4), (10, 1, 1), (3, 2, 1)])
def test_surfaces_of_balls_and_tilted_cylinders_are_within_three_percent(sides):
    radius = max(10, 3 * max(sides))
    z, y, x = positions(sides, 2.3 * radius)
    squared = z * z + y * y + x * x
    ball = measure(squared <= radius**2, task="instances", voxel_size=np.multiply(sides, 1000))
    assert ball["surface_um2"][0] == pytest.approx(4 * np.pi * radius**2, rel=0.03)
    assert ball["sphericity"][0] == pytest.approx(1, abs=0.03)
    for direction in (1, 1, 0), (1, 1, 1), (1, -2, 3), (5, 1, -1), (0, 1, 2):
        a, b, c = axis = np.float32(direction) / np.float32(np.linalg.norm(direction))
        height = a * z + b * y + c * x
        inside = (np.abs(height) <= 2 * radius) & (squared - height**2 <= radius**2)
        cylinder = measure(inside, task="instances", voxel_size=np.multiply(sides, 1000))
        assert cylinder["surface_um2"][0] == pytest.approx(10 * np.pi * radius**2, rel=0.03)
        assert abs(along(cylinder, "axis_major_{}")[0] @ axis) > 0.99


@pytest.mark.parametrize("sides", [(1, 1), (3, 1)])
def test_a_picture_has_perimeters(sides):
    y, x = positions(sides, 20)
    table = measure(y * y + x * x <= 18**2, task="instances", voxel_size=np.multiply((1, *sides), 1000))
    assert table["perimeter_um"][0] == pytest.approx(36 * np.pi, rel=0.02)
    assert table["circularity"][0] == pytest.approx(1, abs=0.04)


@settings(max_examples=8)
@given(st.tuples(*[st.integers(5, 30)] * 3), st.integers(500, 5000), st.integers(1, 3))
def test_nothing_depends_on_blocks_or_threads(block, piece, threads):
    options = {"image": IMAGE, "voxel_size": (40, 10, 10)}
    want = measure(IDS, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK", block)
        patch.setattr(blocks, "PIECE", piece)
        np.testing.assert_equal(dict(measure(IDS, threads=threads, **options)), dict(want))


def test_only_blocks_are_read(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", (8, 8, 8))
    whole, read = open_volume(IDS), []
    measure(replace(whole, fetch=lambda box: read.append(box.size) or whole.fetch(box)), task="instances")
    assert max(read) <= 12**3


def test_ids_of_64_bits_stay_exact(tmp_path):
    ids = np.zeros((3, 4, 5), np.uint64)
    ids[0], ids[1, :2], ids[2, 0] = 2**64 - 1, 2**64 - 2, 2**53 + 1
    measure(ids, tmp_path / "t.csv")
    want = [(str(n), f"id{n}", count) for n, count in [(2**53 + 1, "5"), (2**64 - 2, "10"), (2**64 - 1, "20")]]
    assert [(row["id"], row["id_text"], row["voxels"]) for row in rows(tmp_path / "t.csv")] == want


def test_without_a_voxel_size_columns_are_in_voxels_unless_the_image_has_one(tmp_path):
    table = measure(IDS)
    assert {"surface_voxels", "axis_major_length_voxels"} <= table.keys()
    assert not [name for name in table if "_um" in name]
    table = measure(IDS, image=save(tmp_path / "image.h5", IMAGE, element_size_um=[2, 1, 1]))
    np.testing.assert_allclose(table["volume_um3"], 2 * table["voxels"])


def test_positions_follow_a_turned_and_mirrored_header(tmp_path):
    affine = np.array([[0, -2, 0, 10], [1, 0, 0, -5], [0, 0, -3, 7], [0, 0, 0, 1]])
    picture = nibabel.Nifti1Image(IDS.T.astype(np.int32), affine)
    picture.header.set_xyzt_units("mm")
    nibabel.save(picture, tmp_path / "ids.nii")
    table = measure(tmp_path / "ids.nii")
    points = 1000 * nibabel.affines.apply_affine(affine, np.argwhere(table["id"][3] == IDS.T))
    np.testing.assert_allclose(along(table, "centroid_{}_um", "xyz")[3], points.mean(0))
    np.testing.assert_allclose(along(table, "bbox_min_{}_um", "xyz")[3], points.min(0) - [1000, 500, 1500])


def test_classes_are_counted_from_maps_and_from_probabilities(tmp_path):
    values = np.array([0, 7, 9])[IDS % 3]
    one_hot = np.float32(np.reshape([7, 0, 9, 11], (-1, 1, 1, 1)) == values)
    counts = [(values == value).sum() for value in (0, 7, 9, 11)]
    for array, task in (values.astype(np.uint8), "labels"), (one_hot, "classes"), (np.uint8(255 * one_hot), "classes"):
        table = measure(
            save(tmp_path / f"{array.dtype}{task}.h5", array, task=task, classes=[7, 0, 9, 11]),
            axes="czyx"[-array.ndim :],
        )
        assert (table["class"].tolist(), table["voxels"].tolist()) == ([0, 7, 9, 11], counts)
        np.testing.assert_allclose(table["share"], np.divide(counts, values.size))
    assert measure(values, task="classes")["voxels"].tolist() == counts[:3]
    assert measure(np.where(values == 7, 0.8, 0.3))["voxels"].tolist() == [counts[0] + counts[2], counts[1]]


def test_only_the_region_and_the_mask_count(tmp_path):
    mask = IMAGE > 100
    table = measure(save(tmp_path / "part.h5", IDS % 3, task="labels", region=[[2, 0, 5], [9, 30, 20]]), mask=mask)
    kept = (IDS % 3)[2:9, :, 5:20][mask[2:9, :, 5:20]]
    np.testing.assert_allclose(table["share"], np.bincount(kept) / kept.size)
    part, crop = measure(IDS, roi="2:9,:,5:20", image=IMAGE), measure(IDS[2:9, :, 5:20], image=IMAGE, offset=(2, 0, 5))
    for name in "surface_voxels", "touches_border", "intensity_mean":
        np.testing.assert_array_equal(part[name], crop[name])
    np.testing.assert_allclose(part["centroid_x_voxels"], crop["centroid_x_voxels"] + 5)


def test_a_nan_spoils_only_its_objects_intensities():
    image = np.where((IDS == 1) & (IMAGE[IDS == 1].max() == IMAGE), np.nan, IMAGE)
    table = measure(IDS, image=image)
    assert all((np.isnan(table[f"intensity_{name}"]) == (table["id"] == 1)).all() for name in ("mean", "max"))


def test_a_mask_is_measured_as_its_connected_parts():
    mask = np.zeros((4, 9, 9), np.uint8)
    mask[1:3, 1:3, 1:3] = mask[:, 6:, 6:] = 255
    assert sorted(measure(mask)["voxels"]) == [8, 36]
    assert measure(mask, task="instances")["id"].tolist() == [255]


def test_many_volumes_make_one_table_whose_names_stay_text(tmp_path, monkeypatch, znn):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw").mkdir()
    for name, ids in {"=1+1": IDS, '-µ,"b"': IDS[:5], "empty": 0 * IDS}.items():
        save(f"{name}.h5", ids), save(f"raw/{name}.h5", ids * 2)
    result = znn("measure", "*.h5", "t.csv", "--image", "raw/*.h5", "--json", "--summary", "s.csv")
    table, counts = rows("t.csv"), [len(np.unique(ids)) - 1 for ids in (IDS[:5], IDS)]
    assert [row["file"] for row in table] == ['./-µ,"b".h5'] * counts[0] + ["./=1+1.h5"] * counts[1]
    assert all(float(row["intensity_mean"]) == 2 * int(row["id"]) for row in table)
    assert (tmp_path / "t.csv").read_bytes().startswith("\ufefffile,id,".encode())
    for summary in json.loads(result.stdout)["summary"], rows("s.csv"):
        assert [int(row["objects"]) for row in summary] == [*counts, 0, sum(counts)]
        assert summary[-1]["file"] == "total"


def test_no_objects_make_a_table_of_no_rows(tmp_path, znn):
    result = znn("measure", save(tmp_path / "none.h5", 0 * IDS), tmp_path / "t.csv")
    assert result.stdout.split()[:2] == ["Objects", "0"]
    assert (tmp_path / "t.csv").read_text().startswith("id,voxels,") and rows(tmp_path / "t.csv") == []


def test_a_mesh_is_closed_and_faces_outwards_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(meshes, "BLOCK", (4, 5, 6))
    table = measure(IDS, voxel_size="2,1,1um")
    row = table["voxels"].argmax()
    measure(IDS, voxel_size="2,1,1um", meshes=tmp_path, mesh_ids=[table["id"][row]])
    (path,) = tmp_path.iterdir()
    lines = [line.split() for line in path.read_text().splitlines()]
    points, faces = (np.array([line[1:] for line in lines if line[0] == kind], float) for kind in "vf")
    faces = faces.astype(int) - 1
    edges = [(face[n], face[n - 1]) for face in faces.tolist() for n in range(3)]
    assert sorted(edges) == sorted(edge[::-1] for edge in edges)
    assert np.linalg.det(points[faces]).sum() / 6 == pytest.approx(table["volume_um3"][row], rel=0.1)
    np.testing.assert_allclose(points.min(0), along(table, "bbox_min_{}_um", "xyz")[row])


def test_mistakes_are_refused(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    for words, arguments, options in [
        ("--overwrite", (IDS, tmp_path / "mine.csv"), {}),
        (r"ends in \.csv", (IDS, tmp_path / "ids.h5"), {}),
        (
            "znn segment",
            (save(tmp_path / "a.h5", np.ones((3, 4, 5, 6), np.float32), task="affinities"),),
            {"axes": "czyx"},
        ),
        ("do not sum to 1", (np.ones((3, 4, 5, 6), np.float32),), {}),
        ("--offset", (IDS[1:],), {"image": IMAGE}),
        ("--meshes", (IDS,), {"mesh_ids": 1}),
    ]:
        with pytest.raises(InputError, match=words):
            measure(*arguments, **options)
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_a_mask_may_have_any_value_and_a_lone_object_keeps_its_id():
    mask = np.zeros((4, 9, 9), np.int32)
    mask[1:3, 1:3, 1:3] = 1
    assert measure(17 * mask)["id"].tolist() == [17]
    mask[:, 6:, 6:] = 1
    for saved in np.uint16(65535 * mask), 2 * mask, 2 * mask - 1:
        assert sorted(measure(saved)["voxels"]) == [8, 36]


def test_objects_without_a_time_axis_follow_their_image(tmp_path):
    movie = tmp_path / "movie.tif"
    tifffile.imwrite(movie, IMAGE[:5], imagej=True, metadata={"axes": "TYX", "finterval": 2})
    for ids, of_frame in (IDS[:5], IDS[:5]), (IDS[0], [IDS[0]] * 5):
        table = measure(ids, image=movie)
        want = [(2 * t, IMAGE[t][each == n].mean()) for t, each in enumerate(of_frame) for n in np.unique(each)[1:]]
        np.testing.assert_allclose(np.c_[table["time_s"], table["intensity_mean"]], want)
    last = measure(IDS[:5], image=f"{movie}@t=4")
    np.testing.assert_equal(last["intensity_mean"], measure(IDS[4], image=IMAGE[4])["intensity_mean"])


def test_the_summary_does_not_replace_the_table(tmp_path):
    with pytest.raises(InputError, match="another name"):
        measure(IDS, tmp_path / "t.csv", summary=tmp_path / "." / "t.csv")


def test_what_holds_no_labels_is_named_for_what_it_is(tmp_path, caplog):
    with pytest.raises(InputError, match="NaN"):
        measure(np.where(IDS, IDS, np.nan))
    with pytest.raises(InputError, match="--image"):
        measure(np.stack([IMAGE, IMAGE]) * np.uint16(9))
    Image.fromarray(np.uint8(IDS[5, ..., None] * [50, 90, 130])).save(tmp_path / "labels.jpg")
    measure(tmp_path / "labels.jpg")
    assert "JPEG" in caplog.text


def test_a_note_is_not_repeated_for_each_file(tmp_path, znn):
    result = znn("measure", *(save(tmp_path / f"{n}.h5", IDS) for n in range(4)), tmp_path / "t.csv")
    assert result.stderr.count("no voxel size") == 1 and "other files" in result.stderr


def test_organs_are_summarised_in_millimetres(tmp_path, znn):
    result = znn("measure", save(tmp_path / "a.h5", IDS), tmp_path / "t.csv", "--voxel-size", "2,1,1mm")
    assert f"Volume, mm³ {2 * np.count_nonzero(IDS):,} " in " ".join(result.stdout.split())


def test_the_region_of_a_picture_needs_no_z():
    np.testing.assert_equal(dict(measure(IDS[5], roi="3:20,:9")), dict(measure(IDS[5], roi=":,3:20,:9")))
    with pytest.raises(InputError, match="Z0:Z1"):
        measure(IDS, roi="3:20,:9")


def test_a_pattern_stands_for_each_series_or_segment(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(IDS[:6], metadata={"axes": "ZYX"}), file.write(IDS[6:], metadata={"axes": "ZYX"})
    layers = np.stack([IDS == 1, (IDS == 1) | (IDS == 2)], -1).astype(np.uint8)
    header = {"kinds": ["list", *["domain"] * 3], "Segment0_ID": "a", "Segment1_ID": "b"}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), layers, header, index_order="C")
    save_imaris(tmp_path / "a.ims", [np.uint16(IDS[None, None]), np.uint16(IDS[None, None, ::2, ::2, ::2])])
    for name, parts in ("a.ome.tif", (IDS[:6], IDS[6:])), ("a.seg.nrrd", layers.T), ("a.ims", [IDS]):
        summary = measure(f"{tmp_path}/{name}:/*").summary[:-1]
        assert [row["voxels"] for row in summary] == list(map(np.count_nonzero, parts))
