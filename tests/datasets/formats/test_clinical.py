"""DICOM and NRRD files."""

import gzip
import pickle
import shutil
from importlib.resources import files

import nrrd
import numpy as np
import pydicom
import pytest
from PIL import Image
from znn.datasets.box import Box
from znn.datasets.volume import open_volume, stored_array
from znn.datasets.wildcard import expand
from znn.engine.benchmarks.suite.vendor_files import save_dicom
from znn.engine.errors import InputError

VOXELS = np.random.default_rng(0).integers(0, 4000, (5, 7, 11), np.uint16)
CONTENT = VOXELS.tobytes()
REAL_DICOM = files("pydicom") / "data/test_files"
AXIAL = [[2, 0, 0, 0], [0, -0.5, 0, -11], [0, 0, -0.25, 7]]  # z,y,x in mm and RAS.


def same(address, want, affine=None):
    volume = open_volume(address)
    np.testing.assert_array_equal(volume.read(), want.reshape(-1, *want.shape[-3:]))
    if affine is not None:
        np.testing.assert_allclose(volume.geometry.affine[:3] / 1e6, affine, atol=1e-4)
    return volume


def series(folder, voxels=VOXELS, prefix="IM", each=lambda z: {}, **fields):
    """Write sections whose names and instance numbers are both out of order."""
    folder.mkdir(parents=True, exist_ok=True)
    for z, section in enumerate(voxels):
        save_dicom(folder / f"{prefix}.{z * 3 % 5}", section, z, **{"InstanceNumber": 9 - z, **fields, **each(z)})
    return folder


def test_a_series_is_found_among_other_files_and_sorted_by_position(tmp_path):
    folder = series(tmp_path / "disc/study/1")
    shutil.copy(folder / "IM.1", folder / "IM.1 (copy)")
    (tmp_path / "disc/README").write_text("A viewer is on this disc.")
    Image.new("L", (4, 4)).save(folder / "preview1.jpg")
    for address in folder, tmp_path / "disc":
        volume = same(address, VOXELS, AXIAL)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(volume.fetch))(Box.of((2, 3, 4)))[0], VOXELS[:2, :3, :4])
    same(folder / "IM.3", VOXELS[1:2])


def test_a_folder_of_pictures_stays_one_beside_a_dicom_file(tmp_path):
    for z, section in enumerate(VOXELS):
        Image.fromarray(section).save(tmp_path / f"{z}.png")
    save_dicom(tmp_path / "scout.dcm", VOXELS[0], 0)
    same(tmp_path, VOXELS)


def test_mixed_series_echoes_and_scouts_are_named_apart(tmp_path):
    series(tmp_path)
    series(tmp_path, VOXELS + 1, "B", SeriesNumber=7, SeriesInstanceUID="1.2.4", EchoNumbers=1)
    series(tmp_path, VOXELS + 2, "C", SeriesNumber=7, SeriesInstanceUID="1.2.4", EchoNumbers=2)
    save_dicom(tmp_path / "scout", VOXELS[0], 50, ImageOrientationPatient=[0, 1, 0, 0, 0, -1])
    assert list(expand(f"{tmp_path}:/*")) == ["1_1", "1_2", "7_1", "7_2"]
    with pytest.raises(InputError, match=r"4 volumes: /1_1 \(5×7×11\)"):
        open_volume(tmp_path)
    same(f"{tmp_path}:/1_1", VOXELS, AXIAL)
    same(f"{tmp_path}:/7_2", VOXELS + 2, AXIAL)


def test_a_missing_or_truncated_section_is_named_at_once(tmp_path):
    content = (series(tmp_path) / "IM.1").read_bytes()
    for length in len(content) - 1, 400:
        (tmp_path / "IM.1").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"IM\.1.*truncated"):
            open_volume(tmp_path)
    (tmp_path / "IM.1").unlink()
    with pytest.raises(InputError, match=r"IM\.3 and IM\.4 are 4 mm apart, and others 2 mm"):
        open_volume(tmp_path)


def test_each_section_has_its_own_rescaling(tmp_path):
    assert same(series(tmp_path / "ct", RescaleSlope=1, RescaleIntercept=-1024), VOXELS - 1024.0).dtype.kind == "i"
    pet = series(tmp_path / "pet", each=lambda z: {"RescaleSlope": (z + 1) / 4, "RescaleIntercept": 0})
    same(pet, VOXELS * np.arange(1, 6)[:, None, None] / 4)


def test_sagittal_and_tilted_series(tmp_path):
    sagittal = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}
    series(tmp_path / "a", each=lambda z: {"ImagePositionPatient": [-3 * z, 5, 6]}, **sagittal)
    same(tmp_path / "a", VOXELS, [[0, -0.5, 0, 6], [0, 0, -0.25, -5], [3, 0, 0, 0]])
    series(tmp_path / "b", ImageOrientationPatient=[1, 0, 0, 0, 0.8, 0.6])
    same(tmp_path / "b", VOXELS, [[2, 0.3, 0, 0], [0, -0.4, 0, -11], [0, 0, -0.25, 7]])


def test_repeated_positions_are_time(tmp_path):
    series(tmp_path, VOXELS + 1, "A", TemporalPositionIdentifier=2)
    series(tmp_path, VOXELS, "B", TemporalPositionIdentifier=1)
    stored = stored_array(tmp_path)
    assert stored.axes == "tzyxc"
    np.testing.assert_array_equal(stored.array[(slice(None),) * 5][..., 0], [VOXELS, VOXELS + 1])
    (tmp_path / "A.4").unlink()
    with pytest.raises(InputError, match=r"1 pictures at the position of B\.4, but 2"):
        open_volume(tmp_path)


def test_without_positions_the_instance_numbers_give_the_order(tmp_path):
    volume = same(series(tmp_path, ImagePositionPatient=None, SliceThickness=3), VOXELS[::-1])
    assert volume.voxel_size == (3e6, 5e5, 2.5e5)
    (tmp_path / "IM.1").unlink()
    with pytest.raises(InputError, match="do not follow"):
        open_volume(tmp_path)


def group(**sequences):
    item = pydicom.Dataset()
    for name, fields in sequences.items():
        setattr(item, name, [inner := pydicom.Dataset()])
        inner.update(fields)
    return item


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless])
def test_an_enhanced_file_is_placed_by_its_functional_groups(tmp_path, syntax):
    order = [3, 0, 4, 1, 2]
    own = [group(PlanePositionSequence={"ImagePositionPatient": [-7, 11, 2 * z]}) for z in order]
    shared = [group(PixelValueTransformationSequence={"RescaleSlope": 2, "RescaleIntercept": 1})]
    path = tmp_path / "a.dcm"
    save_dicom(path, VOXELS[order], 9, PerFrameFunctionalGroupsSequence=own, SharedFunctionalGroupsSequence=shared)
    if syntax:
        (file := pydicom.dcmread(path)).compress(syntax)
        file.save_as(path)
    same(path, VOXELS * 2 + 1, AXIAL)


@pytest.mark.parametrize("name", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_real_files_in_each_transfer_syntax(name):
    same(REAL_DICOM / f"MR_small_{name}.dcm", pydicom.dcmread(REAL_DICOM / "MR_small.dcm").pixel_array[None])


def test_other_real_dicom_files():
    folder = REAL_DICOM
    same(
        folder / "SC_rgb_jpeg_gdcm.dcm",
        pydicom.dcmread(folder / "SC_rgb_rle.dcm").pixel_array.transpose(2, 0, 1)[:, None],
    )
    same(folder / "image_dfl.dcm", pydicom.dcmread(folder / "image_dfl.dcm").pixel_array[None])
    assert open_volume(folder / "rtdose.dcm").voxel_size == (5e6, 1e7, 1e7)
    assert stored_array(folder / "examples_ybr_color.dcm").array.shape == (30, 1, 240, 320, 3)
    assert open_volume(f"{folder}/dicomdirtests/98892001:/5").voxel_size == (2.5e6, 488_281, 488_281)
    mosaic = files("nibabel") / "nicom/tests/data/0.dcm"
    for path, words in {mosaic: "dcm2niix", folder / "MR_truncated.dcm": "truncated"}.items():
        with pytest.raises(InputError, match=words):
            open_volume(path)


LPS = {
    "space": "left-posterior-superior",
    "space directions": [[0.25, 0, 0], [0, 0.5, 0], [0, 0, 2]],
    "space origin": [-7, 11, 0],
}


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
def test_nrrd_in_each_encoding(tmp_path, name, encoding):
    nrrd.write(str(tmp_path / name), VOXELS.astype(">i2"), {**LPS, "encoding": encoding}, index_order="C")
    assert len(same(tmp_path / name, VOXELS, AXIAL).files) == len(list(tmp_path.iterdir()))


def written(path, fields, content=CONTENT, sizes="11 7 5"):
    head = f"NRRD0004\ntype: unsigned short\nendian: little\ndimension: {len(sizes.split())}\nsizes: {sizes}\n"
    path.write_bytes(f"{head}{fields}\n\n".encode() + content)
    return path


def test_nrrd_skips_and_missing_voxels(tmp_path):
    (tmp_path / "v").write_bytes(b"a line\nabc" + VOXELS.tobytes())
    (tmp_path / "v.gz").write_bytes(b"a line\n" + gzip.compress(b"abc" + VOXELS.tobytes()))
    for fields in "raw\nbyte skip: -1\ndata file: v", "gz\nline skip: 1\nbyte skip: 3\ndata file: v.gz":
        same(written(tmp_path / "a.nhdr", f"encoding: {fields}", b""), VOXELS)
    with pytest.raises(InputError, match="Copy both"):
        open_volume(written(tmp_path / "a.nhdr", "encoding: raw\ndata file: gone", b""))
    with pytest.raises(InputError, match="truncated"):
        open_volume(written(tmp_path / "a.nrrd", "encoding: raw", VOXELS.tobytes()[1:]))


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ('space dimension: 3\nspace directions: (1,0,0) (0,2,0) (0,0,3)\nspace units: "µm" "µm" "µm"', (3e3, 2e3, 1e3)),
        ('spacings: 1 2 3\nunits: "microns" "microns" "microns"', (3e3, 2e3, 1e3)),
        ("space: RAS\nspace directions: (1,0,0) (0,1,0) (0,0,1)", (1e6, 1e6, 1e6)),
        ("spacings: 1 2 3", None),
    ],
)
def test_nrrd_units(tmp_path, fields, size):
    assert same(written(tmp_path / "a.nrrd", f"encoding: raw\n{fields}"), VOXELS).voxel_size == size


@pytest.mark.parametrize(
    ("kinds", "axes"),
    [("vector space space space", "zyxc"), ("domain domain domain list", "czyx"), ("space space space time", "tzyx")],
)
def test_nrrd_kinds(tmp_path, kinds, axes):
    assert stored_array(written(tmp_path / "a.nrrd", f"encoding: raw\nkinds: {kinds}", sizes="1 11 7 5")).axes == axes


def test_layers_of_segments_become_one_volume_of_labels(tmp_path):
    layers = np.stack([VOXELS < 1000, VOXELS > 3000], -1).astype(np.uint8)
    header = {"kinds": ["list", *["domain"] * 3], "Segment0_ID": "liver", "Segment1_ID": "spleen"}
    nrrd.write(path := f"{tmp_path}/a.seg.nrrd", layers, header, index_order="C")
    same(path, layers @ [1, 2])
    same(f"{path}:/spleen", layers[..., 1])


def test_slicers_own_files():
    folder = files("slicerio") / "data"
    image, labels = (open_volume(folder / name) for name in ("CTChest4.nrrd", "Segmentation.seg.nrrd"))
    assert image.voxel_size == (1e7, 3_046_876, 3_046_876) and image.geometry == labels.geometry
    overlapping = folder / "SegmentationOverlapping.seg.nrrd"
    same(f"{overlapping}:/ribs", labels.read() == 1)
    with pytest.raises(InputError, match="overlap"):
        open_volume(overlapping).read()
