"""A tile is written in pieces, so it can be cut short with part of it on the disk."""

import errno
import os
from itertools import count

import numpy as np
import pytest
import zarr
from znn.datasets.volume import open_volume
from znn.engine import InputError, predict
from znn.engine.networks import layers
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network

IMAGE = np.random.default_rng(0).standard_normal((270, 45, 9)).astype(np.float32)
LAYERS = (
    layers.Conv(name="a", inputs=("image",), channels=3, size=(3, 3, 3), bias=False, padding=((1, 1),) * 3),
    layers.Activation(name="out", inputs=("a",), function="sigmoid"),
)
MODEL = Model(Network({"image": 1}, LAYERS), normalize="none")


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(errno.ENOSPC, ""), InputError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_torn_writes_change_no_bit(tmp_path, monkeypatch, name, failure, raised):
    """Neither the tiles nor the region end where chunks do, so a torn chunk may hold a finished tile's voxels."""
    options, pwrite, stops = {"tile": (131, 23, 9), "roi": "3:265,2:,:"}, os.pwrite, 0
    predict(MODEL, IMAGE, tmp_path / f"whole-{name}", **options)
    for allowed in count(1, 7):
        calls = count()

        def tearing(handle, data, place, calls=calls, allowed=allowed):
            if next(calls) < allowed:
                return pwrite(handle, data, place)
            pwrite(handle, data[: len(data) // 8192 * 4096], place)
            raise failure

        monkeypatch.setattr(os, "pwrite", tearing)
        try:
            predict(MODEL, IMAGE, tmp_path / name, **options)
            break
        except raised:
            stops += 1
    assert stops > 2
    got, want = tmp_path / name, tmp_path / f"whole-{name}"
    np.testing.assert_array_equal(open_volume(got).read(), open_volume(want).read())
    if name == "a.zarr":
        np.testing.assert_array_equal(zarr.open_array(got / "1")[:], zarr.open_array(want / "1")[:])
