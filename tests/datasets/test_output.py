import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from results import ATTRIBUTES, VOXELS, interrupt, write
from znn.datasets.box import Box
from znn.datasets.geometry import Geometry
from znn.datasets.output import Layout, open_output, stacks
from znn.datasets.volume import open_volume
from znn.engine.errors import InputError

NAMES = ["a.h5", "a.h5:/deep/name", "a.zarr", "a.tif", "a.ome.tif", "a.nii", "a.nii.gz"]
sizes = st.tuples(*[st.integers(2, 12)] * 3)


@pytest.mark.parametrize("voxels", [VOXELS, (VOXELS[:1] * 255).astype("u1"), (VOXELS[0] * 2**31).astype("u4")])
@pytest.mark.parametrize("name", NAMES)
def test_a_result_resumes_reads_back_and_is_recognised(tmp_path, name, voxels):
    address = f"{tmp_path}/{name}"
    interrupt(address, 5, voxels=voxels)
    with pytest.raises(InputError, match="does not exist"):
        open_volume(address)
    assert len(write(address, voxels)) == 12 - 5
    volume = open_volume(address)
    np.testing.assert_array_equal(volume.read(), voxels.reshape(-1, 5, 7, 11), strict=True)
    assert volume.voxel_size == (40, 8, 5) and volume.attributes.items() >= ATTRIBUTES.items()
    assert write(address, voxels) == []
    with pytest.raises(InputError, match="--overwrite"):
        write(address, voxels, job="two")
    assert len(write(address, voxels // 2, job="two", overwrite=True)) == 12
    assert (open_volume(address).read() == voxels // 2).all()
    assert os.listdir(tmp_path) == [name.split(":")[0]]


@given(sizes, sizes, st.integers(0, 5))
def test_no_voxel_is_missed_when_the_block_changes(tmp_path_factory, first, second, after):
    address = tmp_path_factory.mktemp("blocks") / "a.h5"
    try:
        counts = np.zeros(VOXELS.shape[1:])
        for box in write(address, block=first, stop_after=after):
            counts[box.slices] += 1
        assert (counts == 1).all()
    except KeyboardInterrupt:
        write(address, block=second)
    np.testing.assert_array_equal(open_volume(address).read(), VOXELS)


def test_unfinished_work_is_kept_from_another_job(tmp_path):
    interrupt(tmp_path / "a.h5", 5)
    with pytest.raises(InputError, match="begun with another model"):
        write(tmp_path / "a.h5", job="two")
    with next(tmp_path.glob("*/*/log")).open("a") as log:
        log.write('{"block": [2, 4')
    assert len(write(tmp_path / "a.h5", overwrite=True)) == 7


KILLED = """
import itertools, os, signal, sys
import numpy as np
from znn.datasets.output import Layout, open_output

def run(address):
    with open_output(address, Layout((1, 2, 3, 4), np.dtype("f4"), (1, 3, 4)), {}, overwrite=True) as output:
        for box in output.pending:
            output.write(box, np.full(box.shape, box.start[0] + 1, "f4"))

def kill_at(step, events=itertools.count()):
    def hook(event, arguments):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(events) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

import h5py
for step in itertools.count():
    path = f"{sys.argv[1]}/{step}.h5"
    with h5py.File(path, "w") as file:
        file["raw"], file["main"] = np.eye(3), np.zeros((1, 2, 3, 4))
    if not os.fork():
        kill_at(step)
        run(path)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    for is_resumed in (False, True):
        if is_resumed:
            run(path)
        with h5py.File(path) as file:
            assert (file["raw"][()] == np.eye(3)).all()
            assert file["main"][0].mean((1, 2)).tolist() in ([[1, 2]] if is_resumed else [[1, 2], [0, 0]])
    print(status)
    if status == 0:
        break
"""


def test_a_kill_before_any_file_operation_loses_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    *killed, last = map(int, done.stdout.split())
    assert len(killed) > 20 and set(killed) == {-signal.SIGKILL} and last == 0


def test_a_shared_file_keeps_its_other_data_and_its_inputs(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["group/raw"], file["alias"], file.attrs["owner"] = VOXELS[0], h5py.SoftLink("/group/raw"), "me"
    (tmp_path / "link.h5").symlink_to(path)
    raw = open_volume(f"{path}:/group/raw")
    for name in ("a.h5:/group/raw", "link.h5:/alias", "a.h5:/group", "a.h5:/group/raw/below"):
        with pytest.raises(InputError, match=r"an input|in the way"):
            write(f"{tmp_path}/{name}", inputs=[raw], overwrite=True)
    with pytest.raises(InputError, match="an input"):
        write(f"{path}:/new", inputs=[path])
    write(f"{tmp_path}/link.h5:/new", inputs=[raw])
    with h5py.File(path) as file:
        assert file.attrs["owner"] == "me" and (file["alias"][()] == VOXELS[0]).all()
        np.testing.assert_array_equal(file["new"], VOXELS)


def test_locked_outputs_are_left_alone(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["main"] = VOXELS
        with pytest.raises(InputError, match="locked"):
            write(tmp_path / "a.h5", VOXELS * 2, overwrite=True)
    np.testing.assert_array_equal(open_volume(tmp_path / "a.h5", "czyx").read(), VOXELS)
    with open_output(tmp_path / "b.h5", Layout((5, 7, 11), VOXELS.dtype, (9, 9, 99)), {}) as output:
        with pytest.raises(InputError, match="another command"):
            write(tmp_path / "b.h5")
        output.write(output.pending[0], VOXELS[1])
    np.testing.assert_array_equal(open_volume(tmp_path / "b.h5").read()[0], VOXELS[1])


def test_overwrite_spares_what_znn_did_not_write(tmp_path):
    zarr.save_array(tmp_path / "theirs.zarr", VOXELS)
    (tmp_path / "text.h5").write_text("not HDF5")
    write(tmp_path / "ours.zarr")
    (tmp_path / "ours.zarr/labels").mkdir()
    for name in ("theirs.zarr", "text.h5", "ours.zarr", "a.xyz", "a.tif:/main"):
        with pytest.raises(InputError, match=name):
            write(f"{tmp_path}/{name}", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["ours.zarr", "text.h5", "theirs.zarr"]


def test_a_full_disk_is_reported_and_loses_nothing(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(InputError, match="disk space"):
            write(tmp_path / "a.tif")
    assert not os.listdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tifffile, "imwrite", full)
        with pytest.raises(InputError, match="No space left"):
            write(tmp_path / "a.tif")
    assert write(tmp_path / "a.tif") == []
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), VOXELS.swapaxes(0, 1))


def test_the_pyramid_averages_predictions_and_picks_ids(tmp_path):
    voxels = np.random.default_rng(0).random((1, 3, 300, 521), np.float32)
    ids = (voxels[0] * 2**60).astype(np.uint64)
    write(tmp_path / "a.zarr", voxels, (3, 200, 600), layout={"geometry": Geometry.of((40, 4, 4))})
    write(tmp_path / "ids.zarr", ids, (3, 200, 600), layout={"geometry": Geometry.of((40, 4, 4))})
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    want = np.pad(voxels, [(0, 0)] * 3 + [(0, 1)], "edge").reshape(1, 3, 150, 2, 261, 2).mean((3, 5))
    np.testing.assert_allclose(group["1"], want, atol=1e-6)
    assert open_volume(f"{tmp_path}/a.zarr:/2").voxel_size == (40, 16, 16)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "ids.zarr/2"), ids[:, ::4, ::4])


@pytest.mark.parametrize(("block", "is_tied"), [((20, 64, 100), True), ((17, 75, 99), False), ((99, 999, 999), True)])
def test_each_level_is_the_mean_of_the_last_whatever_the_blocks(tmp_path, block, is_tied):
    voxels = np.random.default_rng(0).random((2, 37, 151, 531), np.float32)
    region, want = Box((1, 3, 70), (37, 140, 531)), np.zeros_like(voxels)
    want[:, *region.slices] = voxels[:, *region.slices]
    with suppress(KeyboardInterrupt):
        write(tmp_path / "a.zarr", voxels, block, 1, layout={"geometry": Geometry.of((5, 5, 5)), "region": region})
    write(tmp_path / "a.zarr", voxels, (30, 90, 200), layout={"geometry": Geometry.of((5, 5, 5)), "region": region})
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    assert (group["0"].chunks[1:] == tuple(2 * side for side in group["1"].chunks[1:])) == is_tied
    for level in "012":
        np.testing.assert_allclose(group[level], want, atol=1e-6)
        want = np.pad(want, [(0, 0), *((0, side % 2) for side in want.shape[1:])], "edge")
        want = want.reshape(2, want.shape[1] // 2, 2, -1, 2, want.shape[3] // 2, 2).mean((2, 4, 6))


@pytest.mark.parametrize("block", [(1, 383, 400), (3, 400, 400), (2, 200, 80)])
@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.precomputed"])
def test_thin_blocks_share_no_chunk_along_z_and_resume(tmp_path, name, block):
    voxels = np.random.default_rng(0).random((1, 9, 400, 400), np.float32)
    layout = Layout(voxels.shape, voxels.dtype, block)
    assert {layout.chunks(usual)[1] for usual in [(16, 128, 128), (64, 128, 128), (64, 64, 64)]} == {block[0]}
    interrupt(tmp_path / name, 2, voxels=voxels, block=block)
    assert len(write(tmp_path / name, voxels, block)) == len(list(layout.blocks())) - 2
    np.testing.assert_array_equal(open_volume(tmp_path / name).read(), voxels)


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.tif", "a.nii"])
def test_chunks_that_end_within_a_page_spare_their_neighbours(tmp_path, monkeypatch, name, is_direct):
    def refusing(path, flags, *mode, real=os.open, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "")
        return real(path, flags, *mode, **options)

    monkeypatch.setattr(os, "open", os.open if is_direct else refusing)
    monkeypatch.setattr(stacks, "_SLAB", 1 << 19 if is_direct else 1)
    voxels = np.random.default_rng(0).random((2, 23, 83, 151), np.float32)
    region, want = Box((2, 40, 3), (21, 83, 150)), np.zeros_like(voxels)
    want[:, *region.slices] = voxels[:, *region.slices]
    interrupt(tmp_path / name, 3, voxels=voxels, block=(7, 37, 41), layout={"region": region})
    write(tmp_path / name, voxels, (9, 50, 33), layout={"region": region})
    np.testing.assert_array_equal(open_volume(tmp_path / name).read(), want)


def test_nifti_keeps_the_inputs_orientation(tmp_path):
    affine = np.array([[0, -2, 0, 30], [1.5, 0, 0, -40], [0, 0, -3, 5], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(VOXELS[0].T, affine), tmp_path / "in.nii")
    volume = open_volume(tmp_path / "in.nii")
    write(tmp_path / "out.nii.gz", volume.read(), layout={"geometry": volume.geometry})
    result = nibabel.load(tmp_path / "out.nii.gz")
    np.testing.assert_allclose(result.affine, affine, atol=1e-6)
    np.testing.assert_array_equal(result.dataobj, VOXELS[0].T)
