import json
import os
import pickle
import ssl
import subprocess
import sys
import traceback
from base64 import b64encode
from collections import Counter
from itertools import product
from pathlib import Path
from threading import Barrier, Event

import numpy as np
import pytest
import zarr
from servers import HOST, KEY, SECRET, Server, environment, google_storage, serving
from znn.datasets import volume as volumes
from znn.datasets.box import Box
from znn.datasets.fingerprint import Watch
from znn.datasets.geometry import Geometry
from znn.datasets.output import Layout, open_output
from znn.datasets.stores import access, url
from znn.datasets.stores.access import Files
from znn.datasets.stores.url import public, split_url
from znn.datasets.volume import open_volume
from znn.datasets.wildcard import expand
from znn.engine.errors import InputError

VOXELS = np.random.default_rng(0).integers(1, 255, (8, 20, 24), np.uint8)


def save(path, voxels=VOXELS, **options):
    zarr.create_array(path, data=voxels, **{"chunks": (4, 10, 12), "zarr_format": 2} | options)


def upload(folder, address):
    files = Files(split_url(address)[0])
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        files.write(path.relative_to(folder).as_posix(), path.read_bytes())


def python(code, variables):
    """Run code in a new process, because tensorstore reads some variables only once."""
    variables = {name: value for name, value in (os.environ | variables).items() if value is not None}
    start = "import numpy as np; from znn.datasets.volume import open_volume; "
    done = subprocess.run([sys.executable, "-c", start + code], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("address", "shown", "dataset"),
    [
        ("s3://b/a.zarr/", "s3://b/a.zarr", None),
        ("gs://b/a.n5:/em/raw", "gs://b/a.n5", "em/raw"),
        ("n5://s3://b/a.n5:raw", "s3://b/a.n5", "raw"),
        ("gs://b/em/|neuroglancer-precomputed:", "gs://b/em", None),
        ("https://h:8443/v@2/a.zarr", "https://h:8443/v@2/a.zarr", None),
        ("https://me:p/w?d@h/a.zarr", "https://h/a.zarr", None),
        ("https://me:p@wd@h:1/a.zarr?sig=a*b&c=https://h/*:/raw", "https://h:1/a.zarr", "raw"),
        ("HTTPS://h/a.zarr:/raw?sig=1", "https://h/a.zarr", "raw"),
    ],
)
def test_addresses_are_split_and_lose_their_secrets(address, shown, dataset):
    found = split_url(address)
    assert (str(found[0]), found[1]) == (shown, dataset)
    assert not any(word in f"{found!r} {InputError(f'At {address}.')}" for word in ("sig", "me:", "wd", "w?d"))


@pytest.mark.parametrize("options", [{}, {"zarr_format": 3}, {"zarr_format": 3, "shards": (8, 20, 12)}])
def test_zarr_in_a_bucket_is_what_it_is_on_disk(bucket, options):
    save("a.zarr/em/raw", attributes={"resolution": [40, 8, 5]}, **options)
    upload("a.zarr", f"{bucket}/a.zarr")
    for address in (f"{bucket}/a.zarr", f"{bucket}/a.zarr:/em/raw", f"{bucket}/a.zarr/em/raw/"):
        volume = open_volume(address)
        assert np.array_equal(pickle.loads(pickle.dumps(volume.fetch))(volume.box)[0], VOXELS)
        assert (volume.voxel_size, volume.fingerprint()) == ((40, 8, 5), open_volume("a.zarr").fingerprint())
    with pytest.raises(InputError, match="It holds /em/raw"):
        open_volume(f"{bucket}/a.zarr:/row")


def test_patterns_match_in_a_bucket(bucket):
    for name in ("im_1.zarr/raw", "im_2.zarr/raw", "other.zarr/raw"):
        save(f"all/{name}")
    upload("all", bucket)
    assert expand(f"{bucket}/im_*.zarr") == {n: f"{bucket}/im_{n}.zarr" for n in "12"}
    assert expand(f"{bucket}/other.zarr:/r*") == {"aw": f"{bucket}/other.zarr:/raw"}


@pytest.mark.parametrize("fault", [503, 429, "drop", "truncate"])
def test_a_passing_fault_is_retried(bucket, proxy, fault):
    save("a.zarr")
    upload("a.zarr", f"{bucket}/a.zarr")
    tries = Counter()
    proxy.fault = lambda _, path: tries.update([path]) or (fault if tries[path] <= 2 else None)
    assert np.array_equal(open_volume(f"{bucket}/a.zarr").read()[0], VOXELS)


@pytest.mark.parametrize(
    ("file", "fault"),
    [*product(["1.1.1"], [401, 403, 400, 301, 500, "drop", "truncate"]), *product([".zattrs"], [403, 503])],
)
def test_a_lasting_fault_is_no_missing_file_and_shows_no_key(bucket, proxy, fault, file):
    save("a.zarr", compressors=None)
    upload("a.zarr", f"{bucket}/a.zarr")
    proxy.fault = lambda _, path: fault if path.endswith(f"a.zarr/{file}") else None
    with pytest.raises(InputError, match=f"Cannot read {bucket}/a.zarr: (access|the server|CURL)") as caught:
        open_volume(f"{bucket}/a.zarr").read()
    assert not any(word in "".join(traceback.format_exception(caught.value)) for word in (KEY, SECRET, "Signature"))


@pytest.mark.parametrize("options", [{"compressors": None}, {}])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_chunk_that_was_stored_short_is_an_error_and_one_that_is_absent_is_blank(tmp_path, options, kept):
    save("a.zarr", **options)
    Path("a.zarr/0.0.0").unlink()
    os.truncate("a.zarr/1.1.1", kept)
    with Server(serving(tmp_path)) as server:
        volume = open_volume(f"http://{HOST}:{server.port}/a.zarr")
        assert not volume.read(Box.of((4, 10, 12))).any()
        with pytest.raises(InputError, match="damaged"):
            volume.read()


def test_a_server_that_refuses_missing_files_gives_a_whole_array_but_no_blank_chunk(tmp_path):
    save("a.zarr")
    with Server(serving(tmp_path, missing=403)) as server:
        address = f"http://{HOST}:{server.port}/a.zarr"
        assert np.array_equal(open_volume(address).read()[0], VOXELS)
        Path("a.zarr/0.0.0").unlink()
        with pytest.raises(InputError, match="denied"):
            open_volume(address).read()


@pytest.mark.parametrize("key", [None, "STALEKEY"])
def test_a_public_bucket_needs_no_credentials(bucket, monkeypatch, key):
    save("a.zarr")
    for address in (bucket, shared := bucket.replace("private", "public")):
        upload("a.zarr", f"{address}/a.zarr")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, key) if key else monkeypatch.delenv(name)
    access._context.cache_clear()
    assert np.array_equal(open_volume(f"{shared}/a.zarr").read()[0], VOXELS)
    with pytest.raises(InputError, match=r"denied.*AWS_ACCESS_KEY_ID"):
        open_volume(f"{bucket}/a.zarr")


def test_wrong_addresses_are_explained(bucket):
    for address, message in {
        f"{bucket}/a": "no Zarr, N5 or precomputed",
        f"{bucket}/a.zarr": "no array",
        f"{bucket}/a.h5": "Download",
        f"s3://{KEY}:{SECRET}@private/a.zarr": "out of s3://private/a.zarr",
        f"ftp://{HOST}/a.zarr": "s3://BUCKET",
    }.items():
        with pytest.raises(InputError, match=message):
            open_volume(address)


def test_a_table_is_not_written_to_a_folder_named_like_a_bucket(znn):
    save("ids.zarr")
    assert "Only volumes" in znn("measure", "ids.zarr", "s3://private/table.csv").stderr
    assert os.listdir() == ["ids.zarr"]


def test_chunks_and_samples_are_asked_for_side_by_side(tmp_path):
    save("a.zarr")
    with Server(serving(tmp_path)) as server:
        for read in (lambda volume: [volume.read()], lambda volume: volume.read_each(volume.box.blocks((4, 10, 12)))):
            volume, everyone = open_volume(f"http://{HOST}:{server.port}/a.zarr"), Barrier(8, timeout=20)
            # Only chunks end in a digit. Requests for other formats' headers may still be on their way.
            server.fault = lambda _, path, everyone=everyone: path[-1].isdigit() and everyone.wait() < 0
            assert sum(int(each.sum()) for each in read(volume)) == VOXELS.sum()
            server.reset()


def test_a_large_remote_volume_is_known_by_its_headers_and_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "SMALL", 100)
    save("a.zarr")
    with Server(serving(tmp_path)) as server:
        volume = open_volume(address := f"http://{HOST}:{server.port}/a.zarr")
        watch, first = Watch({"input": volume}), volume.fingerprint()
        assert open_volume(address).fingerprint() == first
        zarr.open_array("a.zarr")[0] = 0
        assert open_volume(address).fingerprint() != first
        server.fault = lambda *_: 503
        with pytest.raises(InputError, match="503"):
            watch.check(is_final=True)
        assert watch.changed is None
        server.reset()
        zarr.open_array("a.zarr").attrs["version"] = 2
        with pytest.raises(InputError, match="changed while"):
            watch.check(is_final=True)


def test_no_secret_reaches_a_message_a_run_folder_or_a_result(tmp_path, znn):
    save("web/image.zarr")
    save("web/label.zarr", (VOXELS > 99).astype("u1"))
    login = f"Basic {b64encode(b'alice:hunter@2').decode()}"
    respond = serving(tmp_path / "web", lambda r: r.headers["Authorization"] == login and r.path.endswith("?sig=Zq*9x"))
    with Server(respond) as server:
        image, label, wrong = (
            f"http://alice:hunter%402@{HOST}:{server.port}/{name}.zarr?sig=Zq*9x" for name in ("image", "label", "no")
        )
        tiny = ("--widths", "8,8", "--patch", "8,12,16", "--batch", 2, "--steps", 2, "--threads", 1)
        commands = [
            ("info", image, "--json"),
            ("train", "--image", image, f"--label={label}", "--out", "run", *tiny),
            ("infer", "run", image, "out.zarr", "--mask", label),
            ("segment", label, "ids.h5"),
            ("eval", "out.zarr", label),
            ("measure", label, "table.csv", "--image", image),
            ("show", image, "out.zarr", "--truth", label, "--out", "picture.png"),
        ]
        results = [url._SECRETS.clear() or znn(*words) for words in commands]
        assert [each.exit_code for each in results] == [0] * len(commands), [each.stderr for each in results]
        results += [znn("info", wrong), znn("infer", image, image, "b.zarr"), znn("infer", "run", image, wrong)]
        server.fault = lambda _, path: 500 if "0.0.0" in path else None
        results.append(znn("info", image))
        assert all(each.exit_code for each in results[len(commands) :])
        assert public(image) in Path("run/config.toml").read_text()
    texts = [each.output.replace("\n", "").encode() for each in results]
    for text in (*texts, *(path.read_bytes() for path in Path().rglob("*") if path.is_file())):
        assert not any(word in text for word in (b"alice", b"hunter", b"Zq*9x", login[6:].encode()))


def test_https_checks_the_certificate_and_gives_up_a_stalled_request(tmp_path):
    trustme = pytest.importorskip("trustme")
    save("a.zarr")
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    with Server(serving(tmp_path), tls) as server:
        address = f"https://{HOST}:{server.port}/a.zarr"
        code = f"print(open_volume('{address}').read().sum())"
        own = {"TENSORSTORE_CA_BUNDLE": str(tmp_path / "ca.pem"), "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "1"}
        chunk, ended = ("GET", "/a.zarr/1.1.1"), Event()
        server.fault = lambda *asked: asked == chunk and server.seen.count(chunk) == 1 and ended.wait(60) and "drop"
        assert int(python(code, own)) == VOXELS.sum()
        assert server.seen.count(chunk) > 1
        ended.set()
        with pytest.raises(InputError, match="certificate"):
            open_volume(address)


def test_a_stand_in_for_google_storage_is_read_and_written_without_credentials(tmp_path):
    layout = Layout(VOXELS.shape, VOXELS.dtype, (8, 20, 24), geometry=Geometry((40, 8, 5)))
    with open_output("em.precomputed", layout, {}) as output:
        output.fill(lambda _: VOXELS)
    objects = {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    code = """from znn.datasets.output import Layout, open_output
volume = open_volume("gs://bucket/em.precomputed")
with open_output("gs://bucket/out.zarr", Layout(volume.shape, volume.dtype, (4, 20, 24)), {}) as output:
    output.fill(volume.read)
print(open_volume("gs://bucket/out.zarr").read().sum())"""
    with Server(google_storage(objects)) as server:
        own = {"GOOGLE_AUTH_TOKEN_FOR_TESTING": None, "GOOGLE_APPLICATION_CREDENTIALS": None}
        own |= {"CLOUDSDK_CONFIG": str(tmp_path), "ZNN_CACHE": str(tmp_path)}
        assert int(python(code, environment(server.port) | own)) == VOXELS.sum()
    assert "znn_job" in json.loads(objects["out.zarr/.zattrs"])
    assert not any("partial" in name for name in objects)
