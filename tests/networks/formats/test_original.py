"""The original ZNN's networks and checkpoints."""

import shutil

import h5py
import numpy as np
import pytest
from scipy.signal import convolve
from znn.engine import ops
from znn.engine.errors import InputError
from znn.engine.networks.loading import load_model, load_network
from znn.engine.networks.network import SEED
from znn.engine.runtime.program import Program
from znn.engine.runtime.settings import Settings
from znn.engine.training.step import SGD, TrainStep

SHIPPED = {
    "N4_relu": (1, 95, 95), "N4_A": (1, 95, 95), "N4_even": (1, 94, 94), "N4_A_even": (1, 94, 94),
    "VD2D": (1, 109, 109), "VD2D_tanh": (1, 109, 109), "VD2D3D": (5, 85, 85), "VD2D3D_tanh": (5, 85, 85),
    "W5_C10_P3_D2": (1, 99, 99), "kisuk": (9, 55, 55), "kisuk_AWS_optimized": (9, 55, 55),
    "hd2d": (1, 155, 155), "hd2d_strided": (1, 155, 155), "hd3d": (13, 111, 111), "hd3d_strided": (13, 111, 111),
    "40p": (80, 80, 80), "40ps": (80, 80, 80), "srini2d": (1, 37, 37), "srini": (1, 37, 37),
    "srini2ddeeper": (1, 55, 55), "srini2da": (3, 24, 20), "zinet": (37, 37, 37),
    "3d_3": (42, 42, 42), "3d_5": (80, 80, 80), "3d_7": (118, 118, 118), "2d_10": (4, 175, 175),
}  # fmt: skip
GOLDEN = ["boundary_net_1_double", "boundary_net_1_single", "boundary_150x150_single", "affinity_net_1_single"]
SMALL = """nodes input
type input
size 1

edges conv  # A comment.
type conv
init xavier
size 2,3,3
input input
output output

nodes output
type transfer
function tanh
function_args 2,0.5
size 3
"""


def forward(network, x):
    return Program({"y": network.build(ops.constant(x)).output}, Settings()).run({})["y"]


def infer(znn, model, volume, rule, folder):
    result = znn("infer", model, volume, folder / "out.h5", "--normalize", rule)
    assert result.exit_code == 0, result.stderr
    with h5py.File(folder / "out.h5") as file:
        return file["main"][()]


@pytest.mark.parametrize("name", GOLDEN)
def test_infer_reproduces_the_outputs_that_znn_stored(znn, data, tmp_path, name):
    path = data / "znn" / "checkpoints" / f"testsuit_{name}.h5"
    with h5py.File(path) as file:
        np.save(tmp_path / "in.npy", file["processing/znn/train/patch/inputs/input"][0])
        want = file["processing/znn/train/patch/props/output"][()]
    got = infer(znn, path, tmp_path / "in.npy", "none", tmp_path)
    start, side = (got.shape[-1] - want.shape[-1]) // 2, want.shape[-1]
    assert np.abs(got[..., start : start + side, start : start + side] - want).max() < 1e-5


def test_trained_n4_gives_the_regression_values(znn, data, tmp_path):
    with h5py.File(data / "isbi2012.h5") as file:
        raw, label = file["train/raw"][:1], file["train/label"][0, 47:303, 47:303]
    np.save(tmp_path / "in.npy", raw)
    got = infer(znn, data / "znn/checkpoints/piriform_N4_trained.h5", tmp_path / "in.npy", "section", tmp_path)
    got = got[0, 0, 47:303, 47:303]
    values = [got[0, 0], got[100, 100], got[255, 255], got.mean()]
    assert values == pytest.approx([0.96921, 0.99680, 0.94671, 0.68449], abs=2e-5)
    assert ((got > 0.5) != (label > 0)).mean() == pytest.approx(0.146, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_network_has_its_field_of_view_and_takes_a_step(data, name):
    network = load_network(data / "znn" / "networks" / f"{name}.znn")
    assert network.geometry.fov == network.geometry.smallest == SHIPPED[name]
    biases = {key: array + 1 for key, array in network.weights.items() if key.endswith("bias")}
    x = np.random.default_rng(0).standard_normal((1, network.input_channels, *SHIPPED[name]), np.float32)
    built = network.build(ops.variable("x", x.shape), training=True)
    last = built.layers[f"{network.outputs[0]}.biased"]  # One voxel behind a ReLU may well have no gradient.
    before = network.weights | biases
    train_step = TrainStep(ops.sum_over((last - 7) ** 2, "nczyx"), before, {}, {}, SGD(0, 0), Settings())
    loss = train_step.step([{"x": x} | ({SEED: np.ones((1,) * 5, np.float32)} if network.random else {})], 1e-3)
    assert np.isfinite(loss)
    for key, after in train_step.weights().items():
        assert np.isfinite(after).all() and (after != before[key]).any(), key


def test_old_layout_with_a_3d_kernel(tmp_path, caplog):
    rng = np.random.default_rng(0)
    kernels, biases, x = rng.normal(size=(1, 3, 2, 3, 3)), rng.normal(size=3), rng.normal(size=(1, 1, 4, 6, 7))
    stored = kernels.transpose(0, 1, 4, 3, 2).reshape(kernels.shape)  # z varies fastest, under the wrong label.
    groups = {
        "input": {"group_type": "node", "type": "input", "size": [1]},
        "conv": {"group_type": "edge", "type": "conv", "size": [2, 3, 3], "init": "zero", "filters": stored},
        "output": {"group_type": "node", "type": "transfer", "size": [3], "function": "tanh", "biases": biases},
    }
    groups["conv"] |= {"input": "input", "output": "output"}
    groups["output"]["function_args"] = "2,0.5"
    with h5py.File(tmp_path / "net.h5", "w") as file:
        file.update({f"{name}/{key}": value for name, group in groups.items() for key, value in group.items()})
    (tmp_path / "net.znn").write_text(SMALL)
    network = load_model(tmp_path / "net.h5").network
    want = [2 * np.tanh(0.5 * (convolve(x[0, 0], k, "valid") + b)) for k, b in zip(kernels[0], biases, strict=True)]
    np.testing.assert_allclose(forward(network, x)[0], want, atol=1e-4)
    assert "disagrees" not in caplog.text
    (tmp_path / "net.znn").write_text(SMALL.replace("2,3,3", "1,3,3"))
    assert load_model(tmp_path / "net.h5").network.layers == network.layers
    assert "disagrees" in caplog.text


def test_sums_crops_and_maxout(tmp_path):
    blocks = [
        "nodes a;type input;size 2",
        "nodes b;type input;size 2",
        "edges skip;type dummy;input a;output total",
        "edges drop;type dropout;input b;output total",
        "nodes total;type sum;size 2",
        "edges first;type maxout;input total;output most",
        "edges second;type maxout;input a;output most",
        "nodes most;type maxout;size 2",
        "edges trim;type crop;offset 0,1,2;input most;output out",
        "nodes out;type sum;size 2",
    ]
    (tmp_path / "net.znn").write_text("\n".join(reversed(blocks)).replace(";", "\n"))
    x = np.random.default_rng(0).standard_normal((1, 4, 2, 5, 7), np.float32)
    want = np.maximum(x[:, :2] + x[:, 2:], x[:, :2])[..., 1:-1, 2:-2]
    np.testing.assert_allclose(forward(load_network(tmp_path / "net.znn"), x), want, atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("nodes input", "node input", 1, "in no block"),
        ("size 2,3,3", "size 3", 8, "three whole numbers"),
        ("size 2,3,3", "size 2, 3, 3", 8, "no spaces"),
        ("size 2,3,3", "size 0,3,3", 8, "at least 1"),
        ("size 2,3,3", "size", 8, "no value"),
        ("size 2,3,3", "size 2,3,3\nrepeat 1,2,2", 5, "multiple of repeat"),
        ("type conv", "type deconv", 6, "TOML"),
        ("type conv", "type max_filter", 5, "1 channels to 3"),
        ("init xavier", "", 5, "no 'init'"),
        ("init xavier", "init xaver", 5, "Did you mean 'xavier'"),
        ("output output", "output outptu", 10, "Did you mean 'output'"),
        ("input input", "input output", 1, "edge out of it|cycle"),
        ("edges conv", "edges output", 12, "taken"),
        ("function tanh", "function logistic", 14, "Did you mean 'logistics'"),
        ("function tanh", "function soft_sign", 12, "takes 0 args"),
    ],
)
def test_faults_give_line_and_cause(tmp_path, old, new, line, cause):
    (tmp_path / "net.znn").write_text(SMALL.replace(old, new))
    with pytest.raises(InputError, match=cause) as error:
        load_network(tmp_path / "net.znn")
    assert f"line {line}:" in str(error.value) or "cycle" in str(error.value)


def test_bad_checkpoints_are_refused(data, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        load_model(data / "znn/checkpoints/srini2d_BROKEN_nan.h5")
    path = shutil.copyfile(data / "znn/checkpoints/testsuit_boundary_net_1_single.h5", tmp_path / "net.h5")
    with h5py.File(path, "r+") as file:
        del file["processing/znn/train/network/conv2/filters"]
    with pytest.raises(InputError, match=r"conv2.*filters"):
        load_model(path)


def test_a_misspelt_key_gets_a_warning(tmp_path, caplog):
    (tmp_path / "net.znn").write_text(SMALL.replace("function_args", "function_arg"))
    load_network(tmp_path / "net.znn")
    assert "line 15: ZNN has no key 'function_arg'" in caplog.text and "'function_args'?" in caplog.text
