"""However a file arranges or scatters its voxels, the same ones are read."""

import json
import uuid

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from znn.datasets.box import Box
from znn.datasets.formats import read_stored, split_address
from znn.datasets.output.naming import name_outputs
from znn.datasets.series import series_files
from znn.datasets.volume import open_volume
from znn.engine.errors import InputError

from .test_formats import VOXELS, hdf5

COLOURS = np.random.default_rng(0).integers(0, 60000, (3, 4, 37, 41), np.uint16)
SPANS = [st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted) for side in COLOURS.shape[1:]]


@pytest.mark.parametrize("axes", ["ZCYX", "ZYXS", "ZSYX"])
@pytest.mark.parametrize(
    "options",
    [
        {"tile": (16, 32)},
        {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"},
        {"rowsperstrip": 5, "compression": "lzw", "predictor": True, "byteorder": ">"},
    ],
)
def test_any_box_of_a_tiled_or_compressed_tiff(tmp_path, axes, options):
    axes = "SZYX" if "volumetric" in options and axes == "ZSYX" else axes
    stored = COLOURS.transpose(["CZYX".index(axis) for axis in axes.replace("S", "C")])
    colour = {"photometric": "rgb", "planarconfig": "contig" if axes[-1] == "S" else "separate"}
    options = options | (colour if "S" in axes else {"photometric": "minisblack"})
    tifffile.imwrite(tmp_path / "a.tif", stored, metadata={"axes": axes}, **options)
    volume = open_volume(tmp_path / "a.tif")

    @settings(max_examples=15, deadline=None, derandomize=True)
    @given(st.tuples(*SPANS))
    def check(spans):
        box = Box(*zip(*spans, strict=True))
        np.testing.assert_array_equal(volume.read(box), COLOURS[:, *box.slices])

    check()
    np.testing.assert_array_equal(volume.read(), COLOURS)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_ome_tiff_in_several_files(tmp_path, compression):
    ids = [uuid.UUID(int=z).urn for z in range(5)]
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">{name}</UUID></TiffData>'
        for z, name in enumerate(ids)
    )
    for z, section in enumerate(VOXELS):
        xml = f"""<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{ids[z]}">
            <Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="11" SizeY="7"
            SizeZ="5" SizeC="1" SizeT="1"><Channel ID="Channel:0" SamplesPerPixel="1"/>{planes}
            </Pixels></Image></OME>"""
        tifffile.imwrite(tmp_path / f"{z}.ome.tif", section, description=xml, metadata=None, compression=compression)
    volume, box = open_volume(tmp_path / "0.ome.tif"), Box((0, 2, 3), (4, 7, 9))
    np.testing.assert_array_equal(volume.read()[0], VOXELS)
    np.testing.assert_array_equal(volume.read(box)[0], VOXELS[box.slices])
    assert sorted(volume.files) == sorted(tmp_path.iterdir())


@pytest.mark.parametrize("depth", [1, 4])
def test_bioformats_counts_colours_among_the_images(tmp_path, depth):
    text = f"ImageJ=\nhyperstack=true\nimages={3 * depth}\nchannels=3\nslices={depth}\nframes=1"
    pixels = np.moveaxis(COLOURS[:, :depth], 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", description=text, metadata=None)
    np.testing.assert_array_equal(open_volume(tmp_path / "a.tif").read(), COLOURS[:, :depth])


@pytest.mark.parametrize(
    ("stored", "want"),
    [
        ((1, 1, 20, 30, 1), (1, 1, 20, 30)),
        ((1, 20, 30, 1), (1, 1, 20, 30)),
        ((1, 1, 20, 30, 3), (3, 1, 20, 30)),
        ((1, 1, 5, 20, 30, 1), (1, 5, 20, 30)),
    ],
)
def test_spare_axes_are_dropped(tmp_path, stored, want):
    assert open_volume(hdf5(tmp_path / "a.h5", np.zeros(stored))).shape == want


@pytest.mark.parametrize("axes", [None, "11zyx1"])
def test_a_tiff_with_six_axes(tmp_path, axes):
    options = {"photometric": "minisblack", "metadata": {"axes": "QTZYXC"}, "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", VOXELS[None, None, ..., None], **options)
    np.testing.assert_array_equal(open_volume(tmp_path / "a.tif", axes).read()[0], VOXELS)


def test_links_and_virtual_sources_are_followed_and_must_exist(tmp_path):
    part, whole, raw = hdf5(tmp_path / "part.h5", VOXELS[:2], "group/raw"), tmp_path / "whole.h5", tmp_path / "raw"
    with h5py.File(part, "a") as file:
        file["soft"] = h5py.SoftLink("group")
        file.create_dataset("outside", data=VOXELS[2:], external=[(str(raw), 0, VOXELS[2:].nbytes)])
    layout = h5py.VirtualLayout(VOXELS.shape, VOXELS.dtype)
    layout[:2] = h5py.VirtualSource(".", "link", VOXELS[:2].shape)
    layout[2:] = h5py.VirtualSource("part.h5", "outside", VOXELS[2:].shape)
    with h5py.File(whole, "w") as file:
        file["link"], file["circle"] = h5py.ExternalLink("part.h5", "/soft/raw"), h5py.SoftLink("/circle")
        file.create_virtual_dataset("virtual", layout)
    np.testing.assert_array_equal(open_volume(whole).read()[0], VOXELS)
    assert set(read_stored(whole).files) == {whole, part, raw}
    names = {whole: ["virtual", "link"], part: ["soft/raw", "group/raw", "outside"]}
    assert set(read_stored(whole).datasets) == {(path, name) for path in names for name in names[path]}
    with pytest.raises(InputError, match="circle"):
        open_volume(f"{whole}:/circle")
    with pytest.raises(InputError, match="Did you mean 'link'"):
        open_volume(f"{whole}:/lnk")
    for missing in (raw, part):
        missing.unlink()
        with pytest.raises(InputError, match=f"{missing.name}, which does not exist"):
            open_volume(whole)


@pytest.mark.parametrize("shape", [(1 << 24, 1, 1), (3, 1 << 22, 1 << 22), (1 << 24,) * 3])
def test_info_reads_a_bounded_part_of_any_volume(znn, tmp_path, monkeypatch, shape):
    monkeypatch.setattr("znn.datasets.description._MOST_VOXELS", 1 << 20)
    monkeypatch.setattr("znn.datasets.description._MOST_PLANES", 64)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", shape, "u1", fillvalue=7)
    facts = json.loads(znn("info", tmp_path / "a.h5", "--json").stdout)
    assert facts["is_sampled"] and facts["label_values"] == [7]


def test_an_absurd_shape_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (1 << 40, 2, 2), "u1")
    with pytest.raises(InputError, match="up to 16,777,216 along z"):
        open_volume(tmp_path / "a.h5")


def test_info_shows_the_geometry_and_names_stay_text(znn, tmp_path):
    (folder := tmp_path / "run 1:").mkdir()
    metadata = {"axes": "ZYX", "spacing": 2, "unit": "nm", "zorigin": 3}
    tifffile.imwrite(folder / "a.tif", VOXELS, imagej=True, metadata=metadata)
    assert "origin           -6, 0, 0 nm" in znn("info", folder / "a.tif").stdout
    assert r"/a\x1b[2J" in znn("info", hdf5(folder / "a.h5", VOXELS, "a\x1b[2J")).stdout
    assert split_address(f"{tmp_path}/new:/a.h5:/raw") == (tmp_path / "new:/a.h5", "raw")


def test_a_pattern_passes_over_its_own_results_only(tmp_path):
    hdf5(tmp_path / "a.h5", VOXELS)
    hdf5(tmp_path / "a2.h5", VOXELS, "main", znn_job="earlier")
    hdf5(tmp_path / "b.h5", VOXELS)
    hdf5(tmp_path / "b2.h5", VOXELS, "main")
    inputs = name_outputs(series_files([tmp_path / "*.h5"], {}), tmp_path / "*2.h5").values()
    assert [file.source for file in inputs] == [str(tmp_path / name) for name in ("a.h5", "b.h5", "b2.h5")]
