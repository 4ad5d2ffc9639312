"""With Linux's system calls taken away, all still works. `.ci/windows` also runs this where they are truly absent."""

import mmap
import ntpath
import os
import re
from pathlib import Path, PureWindowsPath

import h5py
import numpy as np
import pytest
import tifffile
from results import VOXELS, interrupt, write
from znn.datasets import formats
from znn.datasets.output import disk, hdf5
from znn.datasets.volume import open_volume
from znn.engine.base import files
from znn.engine.base.pool import run_in_threads
from znn.engine.errors import InputError


@pytest.fixture
def without_posix(monkeypatch, tmp_path):
    for name in "pread", "preadv", "pwrite", "chown", "O_DIRECT", "sched_getaffinity":
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MADV_DONTNEED", raising=False)
    monkeypatch.setattr(files, "WINDOWS", True)
    monkeypatch.setattr(files, "_RENAME_PAUSES", (0, 0))
    monkeypatch.setattr(hdf5, "WINDOWS", True)
    monkeypatch.setattr(hdf5, "CAN_EDIT_IN_PLACE", False)
    monkeypatch.chdir(tmp_path)


def test_no_module_imports_what_windows_lacks():
    unix_only = re.compile(rb"^(import|from) (fcntl|grp|pwd|resource|termios)\b", re.MULTILINE)
    root = Path(__file__).parents[1]
    paths = [path for part in ("cli", "datasets", "engine") for path in (root / part).rglob("*.py")]
    assert paths and not [path for path in paths if unix_only.search(path.read_bytes())]


@pytest.mark.parametrize("name", ["a.h5", "a.h5:/deep/name", "a.zarr", "a.tif", "a.nii"])
def test_a_result_is_resumed_and_overwritten(name, without_posix):
    voxels = VOXELS.copy()
    voxels.view(np.uint32)[..., 0] = 0x3F1A0A0D  # Text mode would change these line ends, and stop at the Ctrl-Z.
    interrupt(name, 3, voxels=voxels)
    assert len(write(name, voxels)) == 9
    np.testing.assert_array_equal(open_volume(name).read(), voxels)
    write(name, voxels / 2, overwrite=True)
    np.testing.assert_array_equal(open_volume(name).read(), voxels / 2)
    assert os.listdir() == [name.partition(":")[0]]


def test_a_result_joins_the_large_file_of_its_input(without_posix):
    with h5py.File("a.h5", "w") as file:
        file["raw"], file["other"] = VOXELS[0], np.arange(50_000.0)
    raw = open_volume("a.h5:/raw")
    write("a.h5:/result", inputs=[raw])
    np.testing.assert_array_equal(open_volume("a.h5:/result").read(), VOXELS)
    np.testing.assert_array_equal(raw.read()[0], VOXELS[0])


def test_part_of_a_tiled_tiff_is_read(without_posix):
    image = np.random.default_rng(0).integers(0, 255, (5, 40, 50), np.uint8)
    tifffile.imwrite("a.tif", image, tile=(16, 16), compression="zlib")
    stored = formats.read_stored(*formats.split_address("a.tif"))
    np.testing.assert_array_equal(stored.array[1:3, 10:30, 17:49], image[1:3, 10:30, 17:49])


def test_threads_share_a_descriptor(without_posix, tmp_path):
    def write_and_read(handle, number):
        content = bytes([number]) * 50_000
        disk.write_at(handle, memoryview(content), number * len(content))
        assert disk.read_at(handle, len(content), number * len(content)) == content

    with disk.opened(tmp_path / "file", os.O_RDWR | os.O_CREAT) as handle:
        run_in_threads(write_and_read, [(handle, number) for number in range(256)], 8)
    assert (tmp_path / "file").read_bytes() == np.arange(256, dtype=np.uint8).repeat(50_000).tobytes()


def test_a_rename_waits_for_a_file_to_be_closed_but_not_for_ever(without_posix, monkeypatch, tmp_path):
    def replace(source, target, real=os.replace):
        if next(is_open):
            raise PermissionError(13, "Access is denied")
        real(source, target)

    is_open = iter([True, True, False, True, True, True])
    monkeypatch.setattr(os, "replace", replace)
    files.write_atomically(tmp_path / "file", b"first")
    with pytest.raises(InputError, match="open in some program"):
        files.write_atomically(tmp_path / "file", b"second")
    assert os.listdir() == ["file"] and (tmp_path / "file").read_bytes() == b"first"


@pytest.mark.parametrize(
    ("address", "file", "dataset"),
    [
        (r"Q:\d\x.h5:/train/raw", r"Q:\d\x.h5", "train/raw"),
        (r"Q:\d\x.h5:\train\raw", r"Q:\d\x.h5", "train/raw"),
        ("Q:/d/x.h5:raw", "Q:/d/x.h5", "raw"),
        ("Q:/d/x.tif:/2", "Q:/d/x.tif", "2"),
        ("Q:/d/sections", "Q:/d/sections", None),
        (r"Q:\sections", r"Q:\sections", None),
        (r"\\?\Q:\d\sections", r"\\?\Q:\d\sections", None),
    ],
)
def test_a_drive_is_no_file(address, file, dataset, monkeypatch):
    monkeypatch.setattr(formats, "splitdrive", ntpath.splitdrive)
    monkeypatch.setattr(formats, "sep", ntpath.sep)
    path, name = formats.split_address(address)
    assert (PureWindowsPath(str(path)), name) == (PureWindowsPath(file), dataset)
