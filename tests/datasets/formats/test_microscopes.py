"""CZI, ND2, LIF and Imaris files."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import imagecodecs
import numpy as np
import pytest
from znn.datasets.box import Box
from znn.datasets.volume import open_volume, stored_array
from znn.datasets.wildcard import expand
from znn.engine.benchmarks.suite.vendor_files import CziTile, save_czi, save_imaris, save_lif, save_nd2
from znn.engine.errors import InputError

FILM = np.random.default_rng(0).integers(1, 60_000, (3, 2, 5, 7, 11), np.uint16)  # t,c,z,y,x
VOXELS = FILM[0]
COLOURS = np.random.default_rng(1).integers(0, 256, (3, 1, 7, 11), np.uint8)
BGR = np.ascontiguousarray(COLOURS[::-1, 0].transpose(1, 2, 0))


def czi_tiles(film, **start):
    return [CziTile({"T": t, "C": c, "Z": z, **start}, film[t, c, z]) for t, c, z in np.ndindex(film.shape[:3])]


def nd2_order(film):
    return film.transpose(0, 2, 3, 4, 1)[:, None, ..., None]


SAVERS = {
    "a.czi": lambda path, film: save_czi(path, czi_tiles(film)[::-1]),
    "a.nd2": lambda path, film: save_nd2(path, nd2_order(film)),
    "packed.nd2": lambda path, film: save_nd2(path, nd2_order(film), compressed=True),
    "a.lif": lambda path, film: save_lif(path, {"Series001": ("tzcyx", film.swapaxes(1, 2))}),
    "xzy.lif": lambda path, film: save_lif(path, {"Series001": ("tcyzx", film.swapaxes(2, 3))}),
    "a.ims": lambda path, film: save_imaris(path, [film]),
}


def same(address, want):
    volume = open_volume(address)
    np.testing.assert_array_equal(volume.read(), want, strict=True)
    return volume


@pytest.mark.parametrize("name", SAVERS)
def test_voxels_and_their_size_in_boxes_threads_and_workers(tmp_path, name):
    SAVERS[name](tmp_path / name, FILM[:1])
    volume = same(tmp_path / name, VOXELS)
    assert volume.voxel_size == (2000, 250, 250)
    boxes = list(volume.box.blocks((2, 3, 4)))
    with ThreadPoolExecutor(4) as threads:
        for box, voxels in zip(boxes, threads.map(pickle.loads(pickle.dumps(volume.fetch)), boxes), strict=True):
            np.testing.assert_array_equal(voxels, VOXELS[:, *box.slices])


@pytest.mark.parametrize("name", SAVERS)
def test_time_is_an_axis_of_the_stored_array(tmp_path, name):
    SAVERS[name](tmp_path / name, FILM)
    stored = stored_array(tmp_path / name)
    later = stored.array[tuple(slice(1, 3) if axis == "t" else slice(None) for axis in stored.axes)]
    np.testing.assert_array_equal(np.einsum(f"{stored.axes}->tczyx", later), FILM[1:])


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("share", [0, 0.5, 0.97])
@pytest.mark.filterwarnings("ignore")
def test_a_file_that_is_cut_short_is_refused_when_opened(tmp_path, name, share):
    SAVERS[name](path := tmp_path / name, FILM[:1])
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        open_volume(path)


@pytest.mark.parametrize(("name", "library"), [("a.czi", "czifile"), ("a.nd2", "nd2"), ("a.lif", "liffile")])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, name, library):
    for module in ("czi", "czi_subblocks", "nd2", "lif"):
        monkeypatch.delitem(sys.modules, f"znn.datasets.formats.{module}", raising=False)
    monkeypatch.setattr("builtins.__import__", without(library))
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=rf"microscopes.*pip install {library}"):
        open_volume(tmp_path / name)


def without(library, original=__import__):
    def importing(name, *rest, **options):
        if name == library:
            raise ModuleNotFoundError(f"No module named '{name}'")
        return original(name, *rest, **options)

    return importing


def test_a_real_czi_has_two_scenes(data):
    path = data / "wild/two_scenes.czi"
    with pytest.raises(InputError, match=r"2 volumes: /0 .*/1 "):
        open_volume(path)
    volumes = [open_volume(address) for address in expand(f"{path}:/*").values()]
    assert [(each.shape, each.voxel_size) for each in volumes] == [((1, 2, 251, 251), (300, 195.6444, 195.6444))] * 2
    assert [int(each.read().sum()) for each in volumes] == [1_704_845_714, 1_551_195_176]  # By pylibCZIrw.


def test_a_czi_mosaic_is_laid_out_without_its_pyramid(tmp_path):
    first, second = FILM[:2, 0, 0]
    tiles = [
        CziTile({"S": 1, "M": 1, "X": -12, "Y": 43}, second),
        CziTile({"S": 1, "M": 0, "X": -20, "Y": 40}, first),
        CziTile({"S": 1, "M": 2, "X": -20, "Y": 40}, first, zoom=2),
        CziTile({"S": 0, "M": 0, "X": 0, "Y": 0}, first),
    ]
    save_czi(tmp_path / "a.czi", tiles)
    want = np.zeros((1, 1, 10, 19), np.uint16)
    want[..., :7, :11], want[..., 3:, 8:] = first, second
    volume = same(f"{tmp_path}/a.czi:/1", want)
    assert volume.geometry.origin == pytest.approx((0, 10_000, -5000))
    for box in volume.box.blocks((1, 3, 4)):
        np.testing.assert_array_equal(volume.read(box), want[:, *box.slices])


@pytest.mark.parametrize(
    ("compression", "pack"),
    [
        (2, lambda pixels: imagecodecs.lzw_encode(pixels.tobytes())),
        (4, lambda pixels: imagecodecs.jpegxr_encode(pixels, 1.0)),
        (5, lambda pixels: imagecodecs.zstd_encode(pixels.tobytes())),
        (6, lambda pixels: b"\1" + imagecodecs.zstd_encode(pixels.tobytes())),
        (6, lambda pixels: b"\3\1\1" + imagecodecs.zstd_encode(pixels.view("u1").reshape(-1, 2).T.tobytes())),
    ],
)
def test_compressed_czi(tmp_path, compression, pack):
    tiles = [tile._replace(compression=compression, packed=pack(tile.pixels)) for tile in czi_tiles(FILM[:1])]
    save_czi(tmp_path / "a.czi", tiles)
    assert same(tmp_path / "a.czi", VOXELS).by_section


def test_czi_views_are_volumes_and_missing_planes_are_reported(tmp_path, caplog):
    save_czi(tmp_path / "a.czi", czi_tiles(FILM[:1], V=0)[:-1] + czi_tiles(FILM[1:2], V=1))
    same(f"{tmp_path}/a.czi:/0_V1", FILM[1])
    assert not open_volume(f"{tmp_path}/a.czi:/0_V0").read()[-1, -1].any()
    assert "lacks 1 planes" in caplog.text


def test_colours_come_as_red_green_blue(tmp_path):
    save_czi(tmp_path / "a.czi", [CziTile({}, BGR)])
    save_czi(tmp_path / "xr.czi", [CziTile({}, BGR, 4, imagecodecs.jpegxr_encode(BGR[..., ::-1].copy(), 1.0))])
    save_nd2(tmp_path / "a.nd2", BGR[None, None, None, :, :, None])
    save_lif(tmp_path / "a.lif", {"Image": ("yxs", BGR)})
    for path in tmp_path.iterdir():
        same(path, COLOURS)


def test_nd2_positions_and_an_uncalibrated_camera(tmp_path):
    save_nd2(tmp_path / "a.nd2", nd2_order(FILM).swapaxes(0, 1), (2, 0, 0))
    assert list(expand(f"{tmp_path}/a.nd2:/*")) == ["0", "1", "2"]
    assert same(f"{tmp_path}/a.nd2:/2", FILM[2]).geometry.spacing == (2000, None, None)


def test_lif_series_tiles_and_a_stack_taken_downwards(tmp_path):
    save_lif(tmp_path / "a.lif", {"Série 1": ("czyx", VOXELS), "Scan": ("mczyx", FILM)}, (-2, 0.5, 0.25))
    assert list(expand(f"{tmp_path}/a.lif:/*")) == ["Série 1", "Scan_M0", "Scan_M1", "Scan_M2"]
    affine = same(f"{tmp_path}/a.lif:/Série 1", VOXELS).geometry.affine
    np.testing.assert_allclose(affine[:3], [[-2000, 0, 0, -20_000], [0, 500, 0, 5000], [0, 0, 250, 2500]])
    assert same(f"{tmp_path}/a.lif:/Scan_M2", FILM[2]).geometry.origin is None


def test_imaris_levels_channels_in_numeric_order_and_several_images(tmp_path):
    many = np.random.default_rng(2).integers(0, 256, (1, 12, 4, 6, 10), np.uint8)
    save_imaris(path := tmp_path / "a.ims", [many, many[..., ::2, ::2]])
    assert same(path, many[0]).geometry.origin == (11_000, 10_125, 10_125)
    coarse = same(f"{path}:/1", many[0, ..., ::2, ::2])
    assert (coarse.voxel_size, coarse.geometry.origin) == ((2000, 500, 500), (11_000, 10_250, 10_250))
    save_imaris(path := tmp_path / "two.ims", [many])
    save_imaris(path, [FILM[:1]], image="1")
    with pytest.raises(InputError, match="DataSet1"):
        open_volume(path)
    volume = same(f"{path}:/DataSet1", VOXELS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(volume.fetch))(Box.of((1, 2, 3))), VOXELS[:, :1, :2, :3])


def test_imaris_without_sizes_on_its_channels_is_cut_by_the_images_own(tmp_path):
    save_imaris(path := tmp_path / "a.ims", [FILM[:1]])
    with h5py.File(path, "a") as file:
        file["DataSet/ResolutionLevel 0/TimePoint 0/Channel 0"].attrs.clear()
    same(path, VOXELS)
