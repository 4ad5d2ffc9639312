from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from znn.datasets.geometry import Geometry
from znn.datasets.volume import open_volume
from znn.engine import InputError
from znn.engine.commands import layers
from znn.engine.commands import show as command
from znn.engine.commands.show import show
from znn.engine.metrics.contingency import ContingencyTable
from znn.engine.pictures.mistakes import ObjectMistakes

SMALL = {"pixels": 400}
BLOCK = np.zeros((12, 40, 48), np.uint8)
BLOCK[4:8, 16:28, 20:32] = 1


@pytest.fixture
def drawn(monkeypatch):
    """Return a function like `show`, which gives each column's panels as arrays, and its legend's labels."""

    def draw(*arguments, **options):
        seen = []
        monkeypatch.setattr(command, "figure", lambda columns, *_: seen.extend(columns))
        show(*arguments, **SMALL | options)
        return [([np.asarray(p, int) for p in each.panels], [key.label for key in each.legend]) for each in seen]

    return draw


def tinted(panel):
    return np.ptp(panel, axis=-1) > 40


def test_planes_have_true_proportions_and_the_scale_bar_its_length():
    z, y, x = np.ogrid[-10:11, -60:61, -30:31]
    ball = (4 * z) ** 2 + y**2 + (2 * x) ** 2 <= 25**2
    picture = np.asarray(show(np.ones(ball.shape), ball, voxel_size=(400, 100, 200), pixels=824), int)
    spans = [tinted(picture)[part].shape for part in ndimage.find_objects(ndimage.label(tinted(picture))[0])]
    discs = [span for span in spans if min(span) > 50]  # 4 pixels are 100 nm.
    np.testing.assert_allclose(discs, np.full((3, 2), 204), atol=5)
    black = ndimage.find_objects(ndimage.label((picture == 0).all(-1))[0])
    assert max(columns.stop - columns.start for _, columns in black) == 80  # 2 µm.


@pytest.mark.parametrize("how", ["region", "origin", "offset", "coarse", "fine", "mirrored"])
def test_a_result_lies_in_its_place(drawn, how):
    image = open_volume(BLOCK * 200, voxel_size=(10, 10, 10))
    upright = tuple(map(tuple, np.eye(3)))
    image = replace(image, geometry=Geometry((10, 10, 10), (100, 100, 100), upright))
    voxels, geometry = {
        "origin": (BLOCK[2:, 10:, 12:], image.geometry.shifted((2, 10, 12))),
        "offset": (BLOCK[2:, 10:, 12:], Geometry()),
        "coarse": (BLOCK[::2, ::4, ::4], image.geometry.scaled((2, 4, 4))),
        "fine": (BLOCK.repeat(2, 2), image.geometry.scaled((1, 1, 0.5))),
        "mirrored": (BLOCK[..., ::-1], Geometry((10, 10, 10), (100, 100, 570), (*upright[:2], (0, 0, -1)))),
        "region": (BLOCK, image.geometry),
    }[how]
    attributes = {"region": [[2, 10, 12], [12, 40, 48]]} if how == "region" else {}
    result = replace(open_volume(voxels), geometry=geometry, attributes=attributes)
    ((panels, legend),) = drawn(image, result, at=(5, 20, 24), offset=(2, 10, 12) if how == "offset" else None)
    ((bare, _),) = drawn(image, at=(5, 20, 24))
    for panel, plain in zip(panels, bare, strict=True):
        assert (tinted(panel) == (plain[..., 0] == 255)).mean() > 0.995 and tinted(panel).any()
    assert ("hatched: no result" in legend) == (how in ("region", "origin", "offset"))


def mistaken():
    """A truth and a result with, from left to right, a match, a miss, a false object, a split and a merge."""
    truth = np.zeros((3, 10, 50), np.uint64)
    found = truth.copy()
    truth[:, 2:8, 1:9], found[:, 2:8, 1:8] = 2**63 + 1, 11
    truth[:, 2:8, 11:19], found[:, 2:8, 21:29] = 2, 12
    truth[:, 2:8, 31:39], found[:, 2:8, 31:34], found[:, 2:8, 34:39] = 3, 13, 2**64 - 1
    truth[:, 2:8, 41:44], truth[:, 2:8, 44:49], found[:, 2:8, 41:49] = 4, 5, 15
    return truth, found


@pytest.mark.parametrize("is_whole", [True, False])
def test_each_kind_of_mistake_has_its_colour(drawn, monkeypatch, is_whole):
    monkeypatch.setattr(layers, "JUDGED", 10**6 * is_whole)
    truth, found = mistaken()
    (true, _), (result, _), (mistakes, legend) = drawn(0 * truth, found, truth=truth, sheet=1, pixels=1000)
    colours = [mistakes[0][50, x] for x in (40, 150, 250, 325, 360, 425, 460)]
    want = np.array([[0, 192, 139], [47, 143, 255], [240, 64, 192], *[[240, 228, 66]] * 2, *[[255, 90, 0]] * 2])
    np.testing.assert_allclose(colours, want * np.array([0.1, *[0.55] * 6])[:, None], atol=1)
    assert (true[0][50, 40] == result[0][50, 40]).all()
    assert ({"false (1)", "missed (1)", "split (1)", "merged (1)"} <= set(legend)) == is_whole


def test_a_splinter_is_marked_and_not_the_bulk_of_its_object():
    truth, found = np.ones((1, 1, 20), int), np.ones((1, 1, 20), int)
    found[..., :2] = 2
    mistakes = ObjectMistakes(ContingencyTable.of(truth, found))
    assert mistakes.categories(truth, found)[0].ravel().tolist() == [5] * 2 + [1] * 18


def test_a_mask_is_compared_whatever_its_white_and_unknown_voxels_are_no_mistakes(drawn):
    truth = BLOCK * 255
    truth[:, :, 28:] = 7
    *_, (panels, legend) = drawn(0 * BLOCK, BLOCK * 0.9, truth=truth, ignore=7)
    red, green, _ = np.moveaxis(panels[0][tinted(panels[0])], -1, 0)
    assert len(red) and (green > red).all() and legend == ["right", "false", "missed", "hatched: unknown"]


@pytest.mark.parametrize(
    ("voxels", "attributes", "label"),
    [
        (BLOCK * 0.7, {}, "probability of class 1"),
        (BLOCK * 200, {"task": "classes", "classes": [0, 255]}, "probability of class 255"),
        (np.stack([BLOCK / 2, 1 - BLOCK, BLOCK / 2]), {"task": "classes", "classes": [5, 0, 9]}, "class 9"),
        (BLOCK * 5, {"task": "labels", "classes": [0, 5, 9]}, "class 9"),
        (BLOCK * 5, {"task": "instances"}, "objects, each in its own colour"),
        (np.stack([1.0 - BLOCK] * 3), {}, "low affinity along x"),
        (BLOCK * 8.0 - 4, {"task": "distance"}, "distance inside a border"),
    ],
)
def test_the_legend_says_what_the_colours_mean(drawn, voxels, attributes, label):
    ((panels, legend),) = drawn(0 * BLOCK, replace(open_volume(voxels), attributes=attributes))
    assert label in legend and tinted(panels[0]).any()


def test_a_restored_image_gets_a_map_of_its_errors(drawn):
    clean = np.random.default_rng(0).integers(50, 200, BLOCK.shape, np.uint8)
    (true, _), (result, _), (errors, legend) = drawn(0 * clean, clean - 40 * BLOCK, truth=clean)
    assert legend == ["result − truth"]
    assert (tinted(errors[0]) == (errors[0][..., 2] > 0)).all() and tinted(errors[0])[
        true[0][..., 0] != result[0][..., 0]
    ].all()


def test_only_the_planes_of_a_vast_volume_are_read():
    read = []

    def vast(dtype):
        volume = replace(open_volume(BLOCK.astype(dtype)), shape=(1, 10**4, 10**4, 10**4))
        return replace(volume, fetch=lambda box: read.append(box) or np.zeros((1, *box.shape), dtype))

    show(vast(np.uint8), vast(np.uint64), **SMALL)
    assert all(min(box.shape) == 1 for box in read) and sum(box.size for box in read) < 2e6


def test_a_flat_picture_and_values_that_are_not_finite_are_drawn(drawn):
    image = np.where(BLOCK[5], np.nan, np.arange(48.0))
    ((panels, _),) = drawn(image, np.where(BLOCK[5], np.nan, 0.5))
    assert len(panels) == 1 and not panels[0][200, 200].any() and tinted(panels[0][0]).all()


def test_the_command_replaces_only_its_own_pictures(tmp_path, znn):
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file["main"] = BLOCK
    Image.new("L", (4, 4)).save(tmp_path / "mine.png")
    codes = [
        znn("show", tmp_path / "v.h5", "--out", tmp_path / name, "--pixels", 200).exit_code
        for name in ("a.png", "a.png", "mine.png", "v.h5")
    ]
    assert codes == [0, 0, 1, 1]
    with Image.open(tmp_path / "mine.png") as picture:
        assert picture.size == (4, 4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"truth": BLOCK}, "without a RESULT"),
        ({"at": (12, 0, 0)}, "within z 0:12"),
        ({"contrast": "5,1"}, "higher"),
        ({"result": BLOCK[1:]}, "--offset"),
        ({"result": np.stack([BLOCK * 0.5] * 3), "truth": BLOCK}, "znn segment"),
    ],
)
def test_mistakes_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        show(BLOCK, **options)


def test_a_mask_of_any_value_is_judged_by_its_parts(drawn):
    truth = BLOCK + 2 * np.roll(BLOCK, 16, 2)
    *_, (_, legend) = drawn(BLOCK, np.uint16(65535) * (truth > 0), truth=truth)
    assert "matched (2)" in legend
