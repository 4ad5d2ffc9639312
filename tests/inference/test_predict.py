"""Tiny networks against plain NumPy in float64."""

import logging
import re
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, softmax
from znn.datasets.box import Box
from znn.datasets.resampling import resampled
from znn.datasets.volume import open_volume
from znn.engine import predict
from znn.engine.errors import InputError
from znn.engine.inference import blocks, plan
from znn.engine.networks import layers
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network
from znn.engine.runtime.settings import Settings

IMAGE = np.random.default_rng(0).standard_normal((7, 13, 19)).astype(np.float32)
SAME = ((1, 1),) * 3


def conv(name, source, channels=3, size=(3, 3, 3), **settings):
    return layers.Conv(name=name, inputs=(source,), channels=channels, size=size, bias=False, **settings)


def model_of(*parts, inputs=("image",), outputs=(), **settings):
    return Model(Network(dict.fromkeys(inputs, 1), parts, outputs), normalize="none", **settings)


PLAIN = model_of(conv("a", "image", size=(3, 2, 3)))
UNET = model_of(
    conv("a", "image", padding=SAME),
    layers.MaxPool(name="pool", inputs=("a",), size=(2, 2, 2)),
    conv("b", "pool", padding=SAME),
    layers.Resize(name="up", inputs=("b",), factor=(2, 2, 2)),
    layers.Add(name="sum", inputs=("a", "up")),
    layers.Activation(name="out", inputs=("sum",), function="sigmoid"),
    task="affinities",
    offsets=((-1, 0, 0), (0, -1, 0), (0, 0, -1)),
    voxel_size=(40, 8, 5),
    segmentation={"threshold": 0.3},
)
INSTANCE = model_of(conv("a", "image", padding=SAME), layers.InstanceNorm(name="norm", inputs=("a",)), patch=(4, 8, 8))
STEP = (
    conv("s", "state", size=(1, 3, 3), padding=((0, 0), (1, 1), (1, 1)), init="xavier"),
    layers.Add(name="sum", inputs=("input", "s")),
    layers.Activation(name="next", inputs=("sum",), function="tanh"),
)
RECURRENT = model_of(
    conv("a", "image", size=(3, 2, 3)), layers.Recurrent(name="r", inputs=("a",), channels=3, step=STEP)
)


def correlate(x, model, name, padding=((0, 0),) * 3):
    weight = model.network.weights[f"{name}.weight"].astype(float)
    windows = sliding_window_view(np.pad(x, [(0, 0), *padding]), weight.shape[2:], (1, 2, 3))
    return np.einsum("izyxabc,ioabc->ozyx", windows, weight)


def plain(image, model=PLAIN):
    return correlate(np.pad(image, [(1, 1), (0, 1), (1, 1)], "symmetric")[None], model, "a")


def pooled(x):
    return sliding_window_view(x, (2, 2, 2), (1, 2, 3))[:, ::2, ::2, ::2].max((4, 5, 6))


def unet(image):
    a = correlate(np.pad(image, [(0, side % 2) for side in image.shape], "symmetric")[None], UNET, "a", SAME)
    return expit(a + np.kron(correlate(pooled(a), UNET, "b", SAME), np.ones((2, 2, 2))))[:, *Box.of(image.shape).slices]


def instance(image):
    a = correlate(image[None], INSTANCE, "a", SAME)
    return (a - a.mean((1, 2, 3), keepdims=True)) / np.sqrt(a.var((1, 2, 3), keepdims=True) + 1e-5)


def recurrent(image):
    states = [np.zeros((3, 1, *image.shape[1:]))]
    for section in plain(image, RECURRENT).swapaxes(0, 1):
        states.append(np.tanh(section[:, None] + correlate(states[-1], RECURRENT, "r.s", STEP[0].padding)))
    return np.concatenate(states[1:], 1)


def close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


@pytest.fixture
def files(tmp_path):
    UNET.save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"] = IMAGE
        file["raw"].attrs["element_size_um"] = 0.04, 0.008, 0.005
    return tmp_path / "model.h5", tmp_path / "in.h5", tmp_path / "out.h5"


@given(st.tuples(*[st.integers(1, 7)] * 3), st.tuples(*[st.integers(2, 7)] * 3), st.integers(1, 3))
def test_any_tile_and_thread_count_gives_the_untiled_result(shape, tile, threads):
    image = IMAGE[Box.of(shape).slices]
    close(predict(UNET, image, tile=tile, threads=threads), unet(image))


@pytest.mark.parametrize("options", [{}, {"tile": (1, 13, 11)}, {"tile": (5, 7, 3), "algorithm": "direct"}])
def test_an_unpadded_network_sees_a_mirror_image(options):
    close(predict(PLAIN, IMAGE, **options), plain(IMAGE))


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_deep_tile_is_computed_in_slabs_and_written_in_pieces(tmp_path, monkeypatch, name):
    image, pieces = np.random.default_rng(0).standard_normal((230, 13, 19)).astype(np.float32), []
    want, stored = predict(UNET, image, tile=(10, 13, 19)), blocks.as_stored
    monkeypatch.setattr(plan, "Settings", partial(Settings, unsliced=0))
    monkeypatch.setattr(blocks, "as_stored", lambda *given: pieces.append(given[1]) or stored(*given))
    predict(UNET, image, tmp_path / name, roi="3:225,:,:", tile=(230, 13, 19))
    got = open_volume(tmp_path / name).read()
    assert len(pieces) > 2 and sum(box.shape[0] for box in pieces) == 222
    assert np.abs(got - want)[:, 3:225].max() < 1e-5 and not got[:, :3].any() and not got[:, 225:].any()


def test_float64_is_computed_and_stored():
    np.testing.assert_allclose(predict(PLAIN, IMAGE, dtype="float64"), plain(IMAGE), atol=1e-11, rtol=0)


def test_statistics_come_from_the_whole_volume():
    image = IMAGE + np.arange(19, dtype=np.float32)
    want = plain((image - image.mean((1, 2), keepdims=True)) / image.std((1, 2), keepdims=True))
    close(predict(PLAIN, image, normalize="section", tile=(3, 13, 5)), want)


def test_without_its_rule_a_model_expects_a_standardised_image(caplog):
    model = replace(PLAIN, normalize="standard", intensities={"mean": [120.0], "std": [30.0]})
    close(predict(model, IMAGE, normalize="none"), plain(IMAGE))
    assert "far from" not in caplog.text
    predict(model, 120 + 30 * IMAGE, normalize="none")
    assert "far from" in caplog.text


def test_less_memory_means_more_tiles_and_the_same_result(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    image = np.random.default_rng(1).standard_normal((61, 93, 101), np.float32)
    for name, memory in (("a.h5", "2GB"), ("b.h5", "20MB")):
        predict(UNET, image, tmp_path / name, memory=memory)
    few, many = map(int, re.findall(r"in (\d+) tile", caplog.text))
    assert few < many
    close(open_volume(tmp_path / "a.h5").read(), open_volume(tmp_path / "b.h5").read())
    with pytest.raises(InputError, match="smaller tile"):
        predict(UNET, image, memory="20MB", tile=image.shape)


def test_several_inputs_and_outputs_lie_along_the_channels():
    model = model_of(
        conv("a", "one", size=(3, 2, 3)), conv("b", "two", size=(3, 2, 3)), inputs=("one", "two"), outputs=("b", "a")
    )
    padded = np.pad([IMAGE, -2 * IMAGE], [(0, 0), (1, 1), (0, 1), (1, 1)], "symmetric")
    want = np.concatenate([correlate(padded[1:], model, "b"), correlate(padded[:1], model, "a")])
    close(predict(model, np.stack([-2 * IMAGE, 0 * IMAGE, IMAGE]), channels=[2, 0], tile=(4, 9, 9)), want)


def test_a_padded_network_that_subsamples_keeps_its_resolution(tmp_path):
    model = model_of(*UNET.network.layers[:2])
    predict(model, IMAGE, tmp_path / "a.h5", voxel_size=(40, 8, 5), tile=(3, 4, 5))
    result = open_volume(tmp_path / "a.h5")
    close(result.read(), pooled(correlate(np.pad(IMAGE, (0, 1), "symmetric")[None], model, "a", SAME)))
    assert result.voxel_size == (80, 16, 10)


def test_an_unpadded_network_that_pools_is_run_at_every_offset():
    model = model_of(conv("a", "image"), UNET.network.layers[1])
    a = correlate(np.pad(IMAGE, (1, 2), "symmetric")[None], model, "a")
    close(predict(model, IMAGE), sliding_window_view(a, (2, 2, 2), (1, 2, 3)).max((4, 5, 6)))


def test_logits_take_an_output_function():
    close(predict(PLAIN, IMAGE, output_function="softmax"), softmax(plain(IMAGE), 0))
    small = predict(PLAIN, IMAGE, output_function="sigmoid", uint8=True)
    assert small.dtype == np.uint8 and np.abs(small - 255 * expit(plain(IMAGE))).max() < 0.51


@pytest.mark.parametrize("tile", [None, (3, 5, 11)])
def test_blending_is_a_weighted_mean_on_a_fixed_grid(tile):
    total, weights = np.zeros((3, *IMAGE.shape)), np.zeros(IMAGE.shape)
    z, y, x = (np.exp(-32 * ((np.arange(side) + 0.5) / side - 0.5) ** 2) for side in INSTANCE.patch)
    bell = np.einsum("z,y,x->zyx", z, y, x)
    for start in product((0, 3), (0, 5), (0, 6, 11)):
        place = Box.of(INSTANCE.patch, start).slices
        total[:, *place] += bell * instance(IMAGE[place])
        weights[place] += bell
    close(predict(INSTANCE, IMAGE, tile=tile), total / weights)


def test_one_patch_is_the_networks_own_answer():
    close(predict(INSTANCE, IMAGE, patch=IMAGE.shape), instance(IMAGE))
    odd = model_of(*UNET.network.layers[:3], layers.Resize(name="up", inputs=("b", "a")), patch=IMAGE.shape)
    small = correlate(pooled(correlate(IMAGE[None], odd, "a", SAME)), odd, "b", SAME)
    nearest = (np.ceil((np.arange(n) + 0.5) * (n // 2) / n - 1).astype(int) for n in IMAGE.shape)
    close(predict(replace(odd, fixed_size=True), IMAGE), small[:, *np.ix_(*nearest)])
    close(predict(INSTANCE, IMAGE[:3, :8, :8]), instance(IMAGE[[0, 1, 2, 2], :8, :8])[:, :3])


@pytest.mark.parametrize("tile", [None, (3, 5, 5)])
def test_a_sweep_carries_the_state(tile):
    image = np.concatenate([IMAGE, IMAGE[:4] ** 2])
    close(predict(RECURRENT, image, tile=tile), recurrent(image))


def test_a_sweep_resumes_from_its_saved_state(tmp_path, monkeypatch):
    def failing(voxels, box, *_):
        if box.start[0] == 4:
            raise KeyboardInterrupt
        return voxels

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(blocks, "as_stored", failing)
        predict(RECURRENT, IMAGE, tmp_path / "a.h5", tile=(2, 13, 19))
    assert list(tmp_path.rglob("4.npz"))
    predict(RECURRENT, IMAGE, tmp_path / "a.h5", tile=(3, 13, 19))
    close(open_volume(tmp_path / "a.h5").read(), recurrent(IMAGE))


def test_flips_average_the_mirror_images():
    flips = [tuple(np.flatnonzero(chosen) - 3) for chosen in product((0, 1), repeat=3)]
    want = np.mean([np.flip(unet(np.flip(IMAGE, axes)), axes) for axes in flips], 0)
    close(predict(replace(UNET, task="values", offsets=None), IMAGE, flips=True, tile=(4, 13, 11)), want)


def test_flips_move_and_permute_affinities_back():
    """Each channel is the sum of an edge's two ends, which no flip changes."""
    offsets = ((-1, 0, 0), (0, -1, 0), (0, 0, -2), (0, -1, -1), (0, -1, 1), (-1, -2, 0))
    weight = np.zeros((1, 6, 3, 5, 5), np.float32)
    for channel, offset in enumerate(offsets):
        weight[0, channel, 1, 2, 2] = weight[0, channel, *np.add(offset, (1, 2, 2))] = 1
    network = Network({"image": 1}, [conv("a", "image", 6, (3, 5, 5))], arrays={"a.weight": weight})
    model = Model(network, "affinities", offsets=offsets, normalize="none")
    close(predict(model, IMAGE, flips=True, tile=(4, 6, 19)), predict(model, IMAGE))


def test_resampling_runs_at_the_models_voxel_size():
    seen = resampled(open_volume(IMAGE), (7, 26, 11)).read()[0]
    want = resampled(open_volume(unet(seen)), IMAGE.shape).read()
    close(predict(UNET, IMAGE, voxel_size=(40, 16, 3), resample=True, tile=(7, 5, 8)), want)


def test_the_command_writes_once_and_records_what_it_predicted(znn, files, monkeypatch):
    assert znn("infer", *files, "--tile", "4,9,9", "--profile").exit_code == 0
    result, written = open_volume(f"{files[2]}:/main"), files[2].stat()
    close(result.read(), unet(IMAGE))
    assert result.voxel_size == (40, 8, 5) and result.attributes["threshold"] == 0.3
    assert result.attributes["offsets"] == [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]
    assert "already finished" in znn("infer", *files).stderr and files[2].stat().st_ino == written.st_ino
    assert "--overwrite" in znn("infer", *files, "--normalize", "1,2").stderr
    assert znn("infer", *files, "--normalize", "1,2", "--overwrite").exit_code == 0
    close(open_volume(files[2]).read(), unet((IMAGE - 1) / 2))
    monkeypatch.setattr("znn.datasets.volume.SMALL", 1000)
    for _ in range(2):
        assert znn("infer", files[0], f"{files[1]}:/raw", f"{files[1]}:/predicted").exit_code == 0


def test_many_volumes_are_named_after_their_inputs(znn, files, tmp_path):
    for number in (1, 2):
        tifffile.imwrite(tmp_path / f"cell{number}.tif", IMAGE * number)
    assert znn("infer", files[0], tmp_path / "cell*.tif", tmp_path / "p*.zarr").exit_code == 0
    assert znn("infer", *files[:2], tmp_path / "cell2.tif", tmp_path / "results").exit_code == 0
    for name, factor in {"p1.zarr": 1, "p2.zarr": 2, "results/in.h5": 1, "results/cell2.tif": 2}.items():
        close(open_volume(tmp_path / name).read(), unet(IMAGE * factor))
    assert "one output" in znn("infer", files[0], tmp_path / "cell*.tif", files[2]).stderr
    assert "an input" in znn("infer", files[0], tmp_path / "cell*.tif", tmp_path, "--overwrite").stderr


def test_volumes_of_one_shape_share_a_plan_but_no_voxels(znn, files, tmp_path):
    images = [IMAGE, IMAGE[::-1], IMAGE[1:, :-2], -IMAGE]
    for number, image in enumerate(images):
        np.save(tmp_path / f"v{number}.npy", image)
    assert znn("infer", files[0], tmp_path / "v*.npy", tmp_path / "p*.h5").exit_code == 0
    for number, image in enumerate(images):
        close(open_volume(tmp_path / f"p{number}.h5").read(), predict(files[0], image))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.h5 absent.h5 out.h5", "does not exist"),
        ("modle.h5 in.h5 out.h5", "no model"),
        ("model.h5 cut.h5 out.h5", "truncated"),
        ("model.h5 in.h5:/rwa out.h5", "/raw"),
        ("model.h5 nan.npy out.h5", "NaN voxel at z,y,x = 6,12,18"),
        ("model.h5 rgb.tif out.h5", "--channels"),
        ("model.h5 in.h5 in.h5:/raw --overwrite", "an input"),
        ("model.h5 in.h5 model.h5 --overwrite", "an input"),
        ("model.h5 in.h5 rgb.tif", "already exists"),
        ("model.h5 in.h5 out", "End its name"),
        ("model.h5 in.h5 out.h5 --voxel-size 40,8,6", "--resample"),
        ("model.h5 nan.npy out.h5 --resample", "--voxel-size"),
        ("model.h5 in.h5 out.h5 --patch 8,8,8", "tiled exactly"),
        ("model.h5 in.h5 out.h5 --memory lots", "such as 2GB"),
        ("model.h5 in.h5 out.h5 --normalize sectoin", "Did you mean 'section'"),
        ("bare.h5 in.h5 out.h5", "--normalize"),
        ("bare.h5 in.h5 out.h5 --normalize none --uint8", "probabilities"),
        ("recurrent.h5 in.h5 out.h5 --memory 1kB", "whole section"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(znn, files, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    replace(PLAIN, normalize=None).save("bare.h5")
    RECURRENT.save("recurrent.h5")
    (tmp_path / "cut.h5").write_bytes(files[1].read_bytes()[:5000])
    np.save("nan.npy", np.append(IMAGE.ravel()[1:], np.nan).reshape(IMAGE.shape))
    tifffile.imwrite("rgb.tif", np.zeros((7, 13, 19, 3), np.uint8))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = znn("infer", *words.split())
    assert result.exit_code == 1 and message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


KILLED = """
import os, signal
from znn.cli.main import main
from znn.datasets.output.journal import Journal

record = Journal.record
Journal.record = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if given[1].start[0] else record(*given)
main()
"""


def test_a_killed_command_redoes_only_unfinished_tiles(znn, files, monkeypatch):
    words = ["infer", *files, "--tile", "4,9,19"]
    assert subprocess.run([sys.executable, "-c", KILLED, *words]).returncode == -signal.SIGKILL
    assert not files[2].exists()
    assert "another --flips" in znn(*words, "--flips").stderr
    redone = []
    monkeypatch.setattr(blocks, "as_stored", lambda voxels, box, *_: redone.append(box.start) or voxels)
    assert znn(*words).exit_code == 0
    assert redone == [(4, 0, 0), (4, 9, 0)]
    close(open_volume(files[2]).read(), unet(IMAGE))


def test_info_describes_networks_and_models(znn, files):
    assert "affinities" in znn("info", files[0].parent).stdout
    assert '"field_of_view": [1, 95, 95]' in znn("info", "n4", "--json").stdout
    assert znn("info", "unte").exit_code == 1
