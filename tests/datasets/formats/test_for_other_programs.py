"""Results as MRC, NRRD and PNG, read back by znn and by other libraries."""

from dataclasses import replace

import mrcfile
import nrrd
import numpy as np
import pytest
from PIL import Image
from znn.datasets.geometry import Geometry, NiftiForms
from znn.datasets.output import Layout, open_output
from znn.datasets.volume import open_volume
from znn.engine.errors import InputError

BYTES = np.random.default_rng(0).integers(0, 256, (3, 5, 7, 11), np.uint8)
PLACED = Geometry((40.0, 8.0, 5.0), (400.0, -16.0, 35.0))
TURNED = replace(PLACED, direction=((-1.0, 0.0, 0.0), (0.0, 0.6, 0.8), (0.0, -0.8, 0.6)))
GEOMETRIES = [
    Geometry(),
    PLACED,
    TURNED,
    Geometry((None, 8.0, 5.0)),
    Geometry((3.0, 2.0, 1.0), has_unit=False),
    replace(TURNED, spacing=(1e6, 1e6, 1e6), has_unit=False, nifti=NiftiForms(2, 0, unit="unknown")),
]
NAMES = ["a.mrc", "a.nrrd", "a.png"]


def write(path, voxels, geometry=PLACED, most=None, **options):
    """Write a result, or stop after `most` blocks. Return the number that were left to do."""
    layout = Layout(voxels.shape, voxels.dtype, (2, 7, 6), attributes={"classes": [0, 7]}, geometry=geometry)
    with open_output(path, layout, {}, **options) as output:
        pending = list(output.pending)
        for box in pending[:most]:
            output.write(box, voxels[..., *box.slices])
        if most:
            raise KeyboardInterrupt
    return len(pending)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_geometry_comes_back_whole(tmp_path, name, geometry):
    write(tmp_path / name, BYTES[:1], geometry)
    assert open_volume(tmp_path / name).geometry == geometry


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("voxels", [BYTES, BYTES[:, :1], BYTES[:1, :1], BYTES[0] * np.uint32(200)])
def test_a_result_resumes_and_is_recognised(tmp_path, name, voxels):
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / name, voxels, most=1)
    assert not (tmp_path / name).exists()
    assert [write(tmp_path / name, voxels) for _ in range(2)] == [5 if voxels.shape[-3] > 1 else 1, 0]
    volume = open_volume(tmp_path / name)
    np.testing.assert_array_equal(volume.read().reshape(voxels.shape), voxels)
    assert (volume.attributes["classes"], volume.geometry) == ([0, 7], PLACED)
    assert volume.dtype == voxels.dtype or (name, volume.dtype) == ("a.png", np.uint16)


@pytest.mark.parametrize("voxels", [BYTES, BYTES / np.float32(7), BYTES[0] * np.uint32(60_000), BYTES[0].view("i1")])
def test_other_libraries_read_the_same(tmp_path, voxels):
    write(tmp_path / "a.mrc", voxels)
    assert mrcfile.validate(tmp_path / "a.mrc")
    with mrcfile.open(tmp_path / "a.mrc") as file:
        np.testing.assert_array_equal(file.data, voxels)
        assert (file.voxel_size.item(), file.header.origin.item()) == ((50, 80, 400), (350, -160, 4000))
    write(tmp_path / "a.nrrd", voxels, TURNED)
    array, header = nrrd.read(f"{tmp_path}/a.nrrd", index_order="C")
    np.testing.assert_array_equal(array, np.moveaxis(voxels, 0, 3) if voxels.ndim == 4 else voxels, strict=True)
    np.testing.assert_allclose(header["space directions"][-3:] * 1e6, [[-3, 4, 0], [-6.4, -4.8, 0], [0, 0, -40]])
    np.testing.assert_allclose(header["space origin"] * 1e6, [-35, 16, 400])


def test_an_mrc_that_another_program_changed_is_read_as_it_is(tmp_path):
    write(tmp_path / "a.mrc", BYTES[0])
    with mrcfile.open(tmp_path / "a.mrc", "r+") as file:
        file.set_data(file.data * 3)
    np.testing.assert_array_equal(open_volume(tmp_path / "a.mrc").read()[0], BYTES[0] * 3.0)


def test_png_refuses_fractions(tmp_path):
    with pytest.raises(InputError, match="--uint8"):
        write(tmp_path / "a.png", np.ones((2, 3, 4), np.float32))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "most"), [("a.png", 65_535), ("a.mrc", 2**24)])
def test_more_ids_than_a_format_holds_are_kept_as_hdf5(tmp_path, name, most):
    ids = BYTES[0].astype(np.uint32) + most
    (tmp_path / f"{name}.h5").write_text("the user's")
    with pytest.raises(InputError, match=rf"{most:,}.*kept as .*{name}-2.h5"):
        write(tmp_path / name, ids)
    kept = open_volume(tmp_path / f"{name}-2.h5")
    np.testing.assert_array_equal(kept.read(kept.box)[0], ids)
    assert kept.geometry.voxel_size == PLACED.voxel_size
    assert (tmp_path / f"{name}.h5").read_text() == "the user's" and len(list(tmp_path.iterdir())) == 2


def test_painted_sections_keep_their_place_and_only_znns_own_folder_is_replaced(tmp_path):
    write(path := tmp_path / "a.png", BYTES[0])
    np.testing.assert_array_equal(Image.open(path / "0004.png"), BYTES[0, 4])
    Image.fromarray(BYTES[1, 0]).save(path / "0000.png")
    assert open_volume(path.rename(tmp_path / "painted")).geometry == PLACED
    for voxels in BYTES, BYTES[0, :1], BYTES[0, :3]:
        write(path, voxels, overwrite=True)
        assert open_volume(path).read().size == voxels.size
    for change in (path / "notes.txt").touch, lambda: (path / "notes.txt").replace(path / "0009.png.bak"):
        change()
        with pytest.raises(InputError, match="did not write"):
            write(path, BYTES, overwrite=True)
