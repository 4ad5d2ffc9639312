import gzip
import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from znn.datasets.stores import access
from znn.datasets.volume import open_volume
from znn.engine.errors import InputError

VOXELS = np.random.default_rng(0).integers(1, 60000, (5, 7, 11), np.uint16)


def write_n5(folder, voxels=VOXELS, **attributes):
    """Write an array as N5's specification says: big-endian blocks with a header, cut short at the faces."""
    folder, sides = Path(folder), [4] * voxels.ndim
    for index in product(*(range(-(-length // 4)) for length in voxels.shape)):
        block = voxels[tuple(slice(4 * at, 4 * at + 4) for at in index)]
        file = folder.joinpath(*map(str, index[::-1]))
        file.parent.mkdir(parents=True, exist_ok=True)
        header = np.array([0, block.ndim], ">u2").tobytes() + np.array(block.shape[::-1], ">u4").tobytes()
        file.write_bytes(header + gzip.compress(block.astype(">u2").tobytes()))
    own = {"dimensions": voxels.shape[::-1], "blockSize": sides, "dataType": "uint16", "compression": {"type": "gzip"}}
    (folder / "attributes.json").write_text(json.dumps(own | attributes))


COSEM = {"axes": ["z", "y", "x"], "scale": [40, 8, 5], "translate": [3, 2, 1], "units": ["nm"] * 3}
MICRONS = {"dimensions": [0.005, 0.008, 0.04], "unit": "um"}


@pytest.mark.parametrize(
    ("attributes", "size", "origin"),
    [
        ({}, None, None),
        ({"transform": COSEM, "pixelResolution": [9, 9, 9]}, (40, 8, 5), (3, 2, 1)),
        ({"transform": {key: value[::-1] for key, value in COSEM.items()} | {"ordering": "F"}}, (40, 8, 5), (3, 2, 1)),
        ({"pixelResolution": MICRONS}, (40, 8, 5), None),
        ({"pixelResolution": MICRONS, "downsamplingFactors": [4, 2, 1]}, (40, 16, 20), (0, 4, 7.5)),
        ({"pixelResolution": [5, 8, 40]}, None, None),
        ({"resolution": [5, 8, 40], "offset": [10, 16, 80]}, (40, 8, 5), (80, 16, 10)),
        ({"resolution": [1, 1, 1]}, None, None),
        ({"resolution": [5, 8, 4], "units": ["nm", "nm", "um"], "axes": ["x", "y", "z"]}, (4000, 8, 5), None),
        ({"pixelWidth": 5, "pixelHeight": 8, "pixelDepth": 40, "unit": "nm", "numSlices": 5}, (40, 8, 5), None),
    ],
)
def test_each_convention_gives_its_geometry(attributes, size, origin):
    write_n5("a.n5/raw", **attributes)
    for address in ("a.n5", "a.n5:/raw", "a.n5/raw"):
        volume = open_volume(address)
        assert np.array_equal(volume.read()[0], VOXELS)
        assert volume.voxel_size == size
        assert volume.geometry.origin == (origin and pytest.approx(origin))


@pytest.mark.parametrize("group", [{"scales": [[1, 1, 1], [2, 2, 1]]}, {}])
def test_a_pyramid_gives_its_finest_level_and_its_levels_inherit_the_voxel_size(group):
    write_n5("a.n5/c0/s0")
    write_n5("a.n5/c0/s1", VOXELS[:, ::2, ::2])
    Path("a.n5/attributes.json").write_text(json.dumps({"n5": "2.0.0", "pixelResolution": MICRONS} | group))
    for address in ("a.n5", "a.n5/c0", "a.n5:/c0"):
        assert (open_volume(address).shape, open_volume(address).voxel_size) == ((1, 5, 7, 11), (40, 8, 5))
    assert open_volume("a.n5:/c0/s1").voxel_size == (40, 16, 10)


def test_imagej_puts_channels_between_y_and_z():
    voxels = np.stack([VOXELS, VOXELS + 1], 1)
    write_n5("a.n5/raw", voxels, pixelWidth=5, pixelHeight=8, pixelDepth=40, unit="nm", numSlices=5, numChannels=2)
    assert np.array_equal(open_volume("a.n5").read(), voxels.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("name", "spacing", "origin", "has_unit"),
    [
        ("cosem", 64, 28, True),
        ("cosem_ms", 32, 21, True),
        ("cosem_ms/s2", 128, 35, True),
        ("n5v_pr", 1.5e6, None, True),
        ("n5v_pra-ds", 3, 0.75, False),
        ("others/res", 1.5, None, False),
        ("others/resOff", 1.5, 12.3, False),
    ],
)
def test_the_headers_of_fiji_and_cosem(data, name, spacing, origin, has_unit):
    geometry = open_volume(f"{data}/wild/fiji_and_cosem.n5:/{name}").geometry
    assert (geometry.spacing, geometry.origin, geometry.has_unit) == (
        (spacing,) * 3,
        origin and (origin,) * 3,
        has_unit,
    )


def test_what_cannot_be_read_is_named():
    write_n5("a.n5/raw")
    write_n5("a.n5/painted", isLabelMultiset=True)
    Path("a.n5/raw/0/0/0").write_bytes(Path("a.n5/raw/0/0/0").read_bytes()[:-20])
    for address, message in [("a.n5", "/painted .*/raw"), ("a.n5:/painted", "multisets"), ("a.n5:/raw", "damaged")]:
        with pytest.raises(InputError, match=message):
            open_volume(address).read()


def test_the_missing_extra_is_named(monkeypatch):
    write_n5("a.n5/raw")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    access.library.cache_clear()
    with pytest.raises(InputError, match=r"N5.*\[stores\].*pip install tensorstore"):
        open_volume("a.n5")


@pytest.mark.parametrize("content", ["Taken on Monday", '{"stain": "DAPI"}', "[1]"])
def test_notes_do_not_make_a_folder_of_sections_a_store(content):
    Path("stack").mkdir()
    for z, section in enumerate(VOXELS):
        Image.fromarray(section).save(f"stack/{z}.png")
    for name in ("info", "attributes.json"):
        Path("stack", name).write_text(content)
    assert np.array_equal(open_volume("stack").read()[0], VOXELS)
