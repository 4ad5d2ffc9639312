"""What `znn info` says of a volume."""

import json

import h5py
import numpy as np
import pytest

VOXELS = np.random.default_rng(0).normal(100, 20, (2, 5, 7, 11))


def test_info_tells_images_from_labels(znn, tmp_path):
    image = VOXELS[0].copy()
    image[[1, 3, 4]], image[0, 0, 0] = 0, np.nan
    ids = np.kron(np.arange(2**40, 2**40 + 48, dtype=np.uint64).reshape(3, 4, 4), np.ones((2, 8, 8), np.uint64))
    facts = {}
    for name, voxels in {"image": image, "ids": ids, "mask": 255.0 * (ids % 2)}.items():
        np.save(tmp_path / name, voxels)
        facts[name] = json.loads(znn("info", tmp_path / f"{name}.npy", "--json").stdout)
    assert [each["label_kind"] for each in facts.values()] == [None, "instances", "classes"]
    assert (facts["ids"]["label_count"], facts["mask"]["label_values"]) == (48, [0, 255])
    assert facts["image"]["intensities"][0]["std"] == pytest.approx(np.nanstd(image))
    text = znn("info", tmp_path / "image.npy", "--voxel-size", "40,8,5").stdout
    assert "1, 3-4" in text and "40×8×5 nm" in text and "1 voxels" in text


@pytest.mark.parametrize(
    ("size", "shown", "origin"),
    [((5e6, 7e5, 7e5), "5×0.7×0.7 mm", "-10, 0, 0 mm"), ((2e3, 325, 325), "2×0.325×0.325 µm", "-4, 0, 0 µm"),
     ((100, 4, 4), "100×4×4 nm", "-200, 0, 0 nm")],
)  # fmt: skip
def test_info_gives_lengths_in_the_unit_that_suits_the_voxels(znn, tmp_path, size, shown, origin):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", data=VOXELS[0]).attrs.update(resolution=size, offset=(-2 * size[0], 0, 0))
    text = znn("info", path).stdout
    assert shown in text and origin in text
    assert json.loads(znn("info", path, "--json").stdout)["voxel_size"] == list(size)
