import json
from pathlib import Path

import numpy as np
import pytest
from servers import HOST, Server, serving
from znn.datasets.box import Box
from znn.datasets.geometry import Geometry
from znn.datasets.output import Layout, open_output
from znn.datasets.volume import open_volume
from znn.engine.errors import InputError

ts = pytest.importorskip("tensorstore")
SHARDING = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "murmurhash3_x86_128", "preshift_bits": 1}
SHARDING |= {"minishard_bits": 1, "shard_bits": 1, "data_encoding": "gzip", "minishard_index_encoding": "gzip"}
RAMP = np.add.reduce(np.indices((9, 20, 27)) * np.reshape([5, 3, 2], (3, 1, 1, 1)))[None]


def write(folder, voxels, resolution=(5, 8, 40), **scale):
    spec = {"driver": "neuroglancer_precomputed", "kvstore": {"driver": "file", "path": str(Path(folder).absolute())}}
    spec["multiscale_metadata"] = {"type": "image", "data_type": voxels.dtype.name, "num_channels": len(voxels)}
    usual = {"size": voxels.shape[:0:-1], "resolution": resolution, "chunk_size": [8, 8, 4], "encoding": "raw"}
    ts.open(spec | {"scale_metadata": usual | scale}, create=True).result().write(voxels.T).result()


def test_chunks_as_the_specification_lays_them_out():
    voxels = np.arange(2 * 2 * 3 * 4, dtype="<u2").reshape(2, 2, 3, 4)
    Path("em/a").mkdir(parents=True)
    Path("em/a/10-14_-3-0_2-4").write_bytes(voxels.tobytes())
    scale = {"key": "a", "size": [4, 3, 2], "resolution": [5, 8, 40], "voxel_offset": [10, -3, 2], "encoding": "raw"}
    info = {"type": "image", "data_type": "uint16", "num_channels": 2, "scales": [scale | {"chunk_sizes": [[8, 8, 8]]}]}
    Path("em/info").write_text(json.dumps(info))
    volume = open_volume("em")
    assert np.array_equal(volume.read(), voxels)
    assert volume.geometry == Geometry((40, 8, 5), (80, -24, 50), from_corner=True)


@pytest.mark.parametrize("sharding", [None, SHARDING])
@pytest.mark.parametrize(
    ("voxels", "encoding", "error"),
    [
        (np.concatenate([RAMP, -RAMP]).astype("f4"), {}, 0),
        (RAMP.astype("u1"), {"encoding": "jpeg", "jpeg_quality": 98}, 3),
        (RAMP.astype("u8") + 2**60, {"encoding": "compressed_segmentation"}, 0),
    ],
)
def test_each_encoding_on_disk_and_from_a_web_server(voxels, encoding, error, sharding, tmp_path):
    write("my em", voxels, voxel_offset=[3, 2, 1], sharding=sharding, **encoding)
    with Server(serving(tmp_path)) as server:
        for address in ("my em", f"precomputed://http://{HOST}:{server.port}/my%20em/"):
            found = open_volume(address).read(Box((1, 2, 3), (9, 19, 20)))
            assert found.dtype == voxels.dtype
            assert np.abs(found.astype(object) - voxels[:, 1:, 2:19, 3:20].astype(object)).max() <= error


def test_scales_are_datasets_and_the_finest_is_the_default():
    write("em", RAMP[..., ::2, ::2].astype("u1"), (10, 16, 40))
    write("em", RAMP.astype("u1"))
    assert open_volume("em").voxel_size == (40, 8, 5)
    assert np.array_equal(open_volume("em:/10_16_40").read(), RAMP[..., ::2, ::2])
    with pytest.raises(InputError, match="/5_8_40"):
        open_volume("em:/1")


def test_chunks_that_cloudvolume_has_packed_are_not_taken_for_missing(tmp_path):
    write("em", RAMP.astype("u1"))
    for file in list(Path("em/5_8_40").iterdir()):
        file.rename(f"{file}.gz")
    with Server(serving(tmp_path)) as server:
        for address in ("em", f"http://{HOST}:{server.port}/em"):
            with pytest.raises(InputError, match="gunzip"):
                open_volume(address)


@pytest.mark.parametrize("geometry", [Geometry(), Geometry((40, 8, 5), (-80, 20, 51)), Geometry((None, 8, 5))])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 5, 7, 300), "f4"), ((5, 7, 300), "u4"), ((5, 7, 300), "u1")])
def test_a_result_keeps_its_voxels_geometry_and_attributes(shape, dtype, geometry):
    voxels = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    layout = Layout(shape, voxels.dtype, (3, 7, 130), attributes={"task": "some"}, geometry=geometry)
    with open_output("out.precomputed", layout, {}) as output:
        output.fill(lambda box: voxels[..., *box.slices])
    volume, info = open_volume("out.precomputed"), json.loads(Path("out.precomputed/info").read_text())
    assert np.array_equal(volume.read().reshape(shape), voxels)
    assert (volume.geometry, volume.attributes["task"]) == (geometry, "some")
    assert info["type"] == ("image" if len(shape) == 4 else "segmentation")
    coarse = open_volume("out.precomputed:/1").read()
    assert coarse.shape[-1] == 150
    assert len(shape) == 4 or coarse[0, 0, 0].tolist() == voxels[0, 0, ::2].tolist()
    assert [path.name for path in Path().iterdir()] == ["out.precomputed"]
