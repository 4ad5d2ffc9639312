"""Results in a bucket of a real S3 server."""

import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from znn.datasets.box import Box
from znn.datasets.geometry import Geometry
from znn.datasets.output import Layout, open_output
from znn.datasets.stores.access import Files
from znn.datasets.stores.lease import Lease
from znn.datasets.stores.url import split_url
from znn.datasets.volume import open_volume
from znn.engine.base import locks
from znn.engine.base.options import Chosen
from znn.engine.base.shared_options import WorkerOptions
from znn.engine.errors import InputError
from znn.engine.parallel import open_executor

VOXELS = np.random.default_rng(0).random((2, 4, 6, 300), np.float32)
LAYOUT = Layout(VOXELS.shape, VOXELS.dtype, (4, 6, 100), geometry=Geometry((40, 8, 5), (80, 16, 10)))
BOTH = pytest.mark.parametrize("name", ["out.zarr", "out.precomputed"])


class Stop(Exception):
    pass


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ZNN_CACHE", str(tmp_path / "cache"))


def files(address):
    return Files(split_url(address)[0])


def scaled(factor, box):
    return factor * VOXELS[:, *box.slices]


def write(address, factor=1, stop_after=None, layout=LAYOUT, **options):
    """Write `factor` times the voxels, and return the blocks that had to be computed."""
    with suppress(Stop), open_output(address, layout, {"factor": factor}, **options) as output:
        for block in output.pending[:stop_after]:
            output.write(block, scaled(factor, block))
        if stop_after:
            raise Stop
    return output.pending


def holds(address, factor=1):
    return np.array_equal(open_volume(address).read(), factor * VOXELS)


@BOTH
def test_a_result_is_the_one_on_disk_and_leaves_nothing_else(bucket, name):
    write(name)
    write(out := f"{bucket}/{name}")
    for level in ("", ":/1"):
        remote, local = open_volume(out + level), open_volume(name + level)
        assert np.array_equal(remote.read(), local.read())
        assert (remote.geometry, remote.attributes) == (local.geometry, local.attributes)
    assert not write(out)
    assert all(each.startswith(f"{name}/") for each in files(bucket).names())
    assert not list(Path("cache/unfinished").iterdir())


def test_zarr_itself_reads_the_result(bucket):
    write(f"{bucket}/out.zarr")
    for name in files(bucket).names():
        files(bucket).copy(name, Files(Path("copy")))
    assert np.array_equal(zarr.open_group("copy/out.zarr", mode="r")["0"], VOXELS)


@pytest.mark.parametrize(("name", "is_elsewhere"), [("out.zarr", True), ("out.precomputed", False)])
def test_an_unfinished_result_does_not_open_and_resumes_on_any_machine(bucket, name, is_elsewhere):
    write(out := f"{bucket}/{name}", stop_after=2)
    for address in (out, f"{out}/0"):
        with pytest.raises(InputError):
            open_volume(address)
    if is_elsewhere:
        shutil.rmtree("cache")
    with pytest.raises(InputError, match="begun with another factor"):
        write(out, 2)
    assert len(write(out)) == 1
    assert holds(out)


@pytest.mark.parametrize("content", [None, b"torn"])
def test_lost_and_damaged_chunks_are_computed_again(bucket, content):
    write(out := f"{bucket}/out.zarr", stop_after=2)
    files(out).write("0/1/0/0/1", content)
    assert [box.start[2] for box in write(out)] == [100, 200]
    assert holds(out)


@BOTH
def test_blocks_need_not_fit_the_chunks_or_an_earlier_run(bucket, name):
    write(out := f"{bucket}/{name}", stop_after=1)
    write(out, layout=replace(LAYOUT, block=(3, 6, 170)))
    assert holds(out)


@BOTH
def test_an_old_result_lasts_until_its_replacement_is_whole(bucket, name):
    write(out := f"{bucket}/{name}")
    with pytest.raises(InputError, match="already exists"):
        write(out, 2)
    write(out, 2, stop_after=1, overwrite=True)
    assert holds(out)
    assert len(write(out, 2, overwrite=True)) == 2
    assert holds(out, 2)


@pytest.mark.parametrize("stop_after", [None, 3])
def test_no_chunk_of_another_job_is_left_in_a_result(bucket, stop_after):
    write(out := f"{bucket}/out.zarr", stop_after=stop_after)
    write(out, 2, layout=replace(LAYOUT, region=Box.of((4, 6, 100))), overwrite=True)
    assert not open_volume(out).read()[..., 100:].any()


@pytest.mark.parametrize(
    ("name", "foreign", "has_result"),
    [("out.precomputed", "mesh/1", True), ("out.zarr", "7/0/0", True), ("out.zarr", "0/0/0", False)],
)
def test_what_znn_did_not_write_is_never_replaced(bucket, name, foreign, has_result):
    out = f"{bucket}/{name}"
    if has_result:
        write(out)
    files(out).write(foreign, b"mine")
    before = files(bucket).names()
    with pytest.raises(InputError, match="not even --overwrite"):
        write(out, 2, overwrite=True)
    assert files(bucket).names() == before


def test_an_input_is_never_written_to(bucket):
    write(image := f"{bucket}/a.zarr/in.zarr")
    for out in (image, f"{image}/", f"{bucket}/a.zarr", f"{image}/0/b.zarr"):
        with pytest.raises(InputError, match="is an input"):
            write(out, 2, inputs=[open_volume(image)], overwrite=True)


def test_a_write_whose_answer_is_lost_is_retried(bucket, proxy):
    tries = Counter()  # A dropped request reaches the server, and only its answer is lost.
    proxy.fault = lambda *request: tries.update([request]) or ("drop" if tries[request] == 1 else None)
    write(out := f"{bucket}/out.zarr")
    assert holds(out)


@pytest.mark.parametrize(
    ("method", "file", "is_replacing", "redone"),
    [
        ("PUT", "out.zarr/0/1/0/0/2", False, 1),
        ("PUT", "out.zarr/1/0/0/0/0", False, 0),
        ("PUT", "out.zarr/.zattrs", False, 0),
        ("DELETE", "out.zarr/0/1/0/0/1", True, 0),
        ("PUT", "out.zarr/0/1/0/0/1", True, 0),
    ],
)
def test_a_lasting_fault_loses_no_work_and_leaves_no_mixture(bucket, proxy, method, file, is_replacing, redone):
    out = f"{bucket}/out.zarr"
    if is_replacing:
        write(out, 2)
    proxy.fault = lambda verb, path: 500 if verb == method and path.endswith(file) else None
    with pytest.raises(InputError, match=r"Cannot write.*500"):
        write(out, overwrite=True)
    assert files(out).read(".zattrs") is None
    proxy.reset()
    assert len(write(out)) == redone
    assert holds(out)


def test_a_failed_check_of_finished_blocks_removes_none(bucket, proxy):
    write(out := f"{bucket}/out.zarr", stop_after=2)
    proxy.fault = lambda _, path: "truncate" if path.endswith("0/0/0/0/1") else None
    with pytest.raises(InputError, match="partial file"):
        write(out)
    proxy.reset()
    assert len(write(out)) == 1


def test_a_live_command_elsewhere_keeps_others_out_and_a_dead_one_does_not(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    out = f"{bucket}/out.zarr"
    other = Lease(split_url(f"{out}.partial")[0], Path("elsewhere"), "busy").__enter__()
    with other.renewing(lambda: None), pytest.raises(InputError, match=f"{out} is locked"):
        write(out)
    write(out)
    assert holds(out)


def test_a_worker_of_an_earlier_command_is_stopped(bucket):
    with suppress(Stop), open_output(out := f"{bucket}/out.zarr", LAYOUT, {}) as old:
        raise Stop
    write(out, 2, stop_after=1)
    with pytest.raises(InputError, match="taken over"):
        old.store(old.blocks[0], scaled(1, old.blocks[0]))


def test_a_worker_reads_from_and_writes_to_a_bucket(bucket):
    write(image := f"{bucket}/in.zarr")
    volume = open_volume(image)
    with (
        open_executor(Chosen(WorkerOptions, {"workers": 1})) as executor,
        open_output(f"{bucket}/out.zarr", LAYOUT, {}, shared=True, map_unordered=executor.map_unordered) as output,
    ):
        output.fill(volume.read)
    assert holds(f"{bucket}/out.zarr")


def test_outputs_that_cannot_be_written_are_explained(bucket, proxy):
    for out, message in {
        f"{bucket}/out.h5": r"\.zarr or \.precomputed",
        f"http://127.0.0.1:{proxy.port}/out.zarr": "s3://BUCKET/NAME.zarr",
    }.items():
        with pytest.raises(InputError, match=message):
            write(out)
    proxy.fault = lambda method, _: 403 if method == "PUT" else None
    with pytest.raises(InputError, match=r"Cannot write.*denied"):
        write(f"{bucket}/out.zarr")
