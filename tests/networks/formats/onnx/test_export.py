from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
from networks.formats.onnx.graphs import assert_agree, image, in_onnxruntime, in_znn
from znn.engine import InputError, export, load_model
from znn.engine.networks import layers as L
from znn.engine.networks.layers.activation import FUNCTIONS
from znn.engine.networks.layers.base import TYPES
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network

UNEVEN = ((1, 0), (0, 2), (1, 1))


def scrambled(inputs, layers, outputs=()):
    """No array keeps a starting value such as 0 or 1, behind which a fault could hide."""
    network, rng = Network(inputs, layers, outputs), np.random.default_rng(0)
    return network.with_arrays(
        {name: a + rng.uniform(0, 0.1, a.shape).astype("f") for name, a in network.arrays.items()}
    )


def chain(*steps):
    """Each step is a layer type, its settings, and its inputs other than the layer before it."""
    layers, last = [], "x"
    for kind, settings, *others in steps:
        settings = {"name": f"layer{len(layers)}", "inputs": (last, *others)} | settings
        layers.append(kind(**settings))
        last = settings["name"]
    return scrambled({"x": 4}, layers)


def spatial():
    return chain(
        (L.Pad, {"padding": UNEVEN, "mode": "reflect"}),
        (L.Conv, {"channels": 4, "size": (2, 3, 4), "repeat": (1, 1, 2), "groups": 2, "name": "skip"}),
        (L.BatchNorm, {}),
        (L.MaxPool, {"size": (1, 2, 2), "stride": (1, 1, 1), "dilation": (1, 2, 1)}),
        (L.AveragePool, {"size": (2, 3, 2), "stride": (2, 2, 2), "padding": ((0, 0), (1, 1), (0, 0)), "name": "low"}),
        (L.ConvTranspose, {"channels": 8, "size": (2, 3, 2), "stride": (2, 1, 1), "groups": 2}),
        (L.Crop, {"margins": ((0, 0), (2, 0), (0, 1))}),
        (L.Unstack, {"factor": (1, 2, 2), "name": "up"}),
        (L.Crop, {"inputs": ("skip", "up"), "name": "cropped"}),
        (L.Resize, {"inputs": ("low",), "factor": (1.0, 1.5, 0.5), "mode": "linear"}),
        (L.Resize, {}, "up"),
        (L.Concat, {}, "cropped", "up", "up"),
        (L.BlurPool, {"size": (1, 3, 4), "stride": (1, 2, 2)}),
        (L.PixelShuffle, {"factor": (1, 2, 2)}),
    )


def voxelwise():
    args = {"linear": (2, -1), "tanh": (1.7, 0.6), "leaky_relu": (0.2,), "elu": (0.5,), "power": (3,)}
    sources = dict.fromkeys(FUNCTIONS, "x") | {"sqrt": "abs", "log": "exp"}
    functions = [
        (L.Activation, {"inputs": (x,), "name": f, "function": f, "args": args.get(f, ())}) for f, x in sources.items()
    ]
    return chain(
        *functions,
        (L.Constant, {"inputs": (), "channels": 2, "value": 2, "name": "constant"}),
        (L.Mean, {"inputs": ("x",), "axes": "zyx", "name": "mean"}),
        (L.Sum, {"inputs": ("softplus",), "axes": "c", "name": "sum"}),
        (L.L2Norm, {"inputs": ("x",), "axes": "yx", "name": "length"}),
        (L.LayerNorm, {"inputs": ("x",), "name": "normed"}),
        (L.GroupNorm, {"inputs": ("x",), "groups": 2}),
        (L.PRelu, {}),
        (L.Divide, {}, "sum"),
        (L.InstanceNorm, {}),
        (L.LocalResponseNorm, {"depth": 1, "alpha": 1, "bias": 2}),
        (L.Bias, {}),
        (L.Dropout, {}),
        (L.Subtract, {}, "x", "tanh"),
        (L.Multiply, {}, "sigmoid"),
        (L.Add, {}, "mean"),
        (L.Maxout, {}, "elu"),
        (L.Slice, {"start": 1, "stop": 3}),
        (L.Concat, {}, "constant", "mean", "length", "normed", *FUNCTIONS),
    )


def recurrent():
    step = (L.Add(name="next", inputs=("input", "state")), L.Activation(name="out", inputs=("next",), function="tanh"))
    return chain((L.Gru, {"channels": 2}), (L.Recurrent, {"channels": 2, "step": step, "state": "next"}))


def test_every_layer_type_is_tried():
    tried = {layer.type for build in (spatial, voxelwise, recurrent) for layer in build().layers}
    assert tried == {name for name, kind in TYPES.items() if kind.__module__.startswith("znn.")}


@pytest.mark.parametrize("build", [spatial, voxelwise, recurrent])
def test_export_matches_znn_at_any_size(build, tmp_path):
    network = build()
    path = export(Model(network), tmp_path / "net.onnx")
    onnx.checker.check_model(path)
    for batch, size in ((1, (4, 9, 10)), (2, (6, 14, 7))):
        x = image(batch, 4, *network.geometry.legal(size))
        assert_agree(in_onnxruntime(path, x), in_znn(network, x))


@pytest.mark.parametrize("build", [spatial, voxelwise])
def test_export_reads_back(build, tmp_path):
    network = build()
    first = export(Model(network), tmp_path / "first.onnx")
    second = export(first, tmp_path / "second.onnx")
    x = image(1, 4, *network.geometry.legal((4, 9, 10)))
    assert_agree(in_onnxruntime(second, x), in_onnxruntime(first, x))


@pytest.fixture
def model():
    layers = [L.Subtract(name="gap", inputs=("a", "b")), L.Activation(name="out", inputs=("gap",), function="sigmoid")]
    return Model(
        Network({"a": 1, "b": 2}, layers, ("gap", "out")),
        task="affinities",
        offsets=((-1, 0, 0), (0, -1, 0)),
        normalize="section",
        voxel_size=(40.0, 4.0, 4.0),
        patch=(3, 8, 8),
    )


def test_several_inputs_and_outputs_keep_their_order(model, tmp_path):
    x = image(1, 3, 2, 3, 4)
    gap = x[:, :1] - x[:, 1:]
    again = export(export(model, tmp_path / "net.onnx"), tmp_path / "again.onnx")
    assert_agree(in_onnxruntime(again, x), np.concatenate([gap, 1 / (1 + np.exp(-gap))], 1))


def test_command_keeps_the_settings(znn, model, tmp_path):
    model.save(tmp_path / "model.h5")
    out = tmp_path / "net.onnx"
    assert znn("export", tmp_path, out).exit_code == 0
    metadata = {entry.key: entry.value for entry in onnx.load(out).metadata_props}
    assert (metadata["normalize"], metadata["task"]) == ("section", "affinities")
    assert load_model(out).describe() == model.describe()


def test_an_export_names_no_file_of_the_user(model, tmp_path):
    record = {"zero": "background", "scored": [{"source": {"image": "/patients/smith.nii"}}]}
    path = export(replace(model, details={"data": record}), tmp_path / "shared.onnx")
    assert b"smith" not in path.read_bytes() and load_model(path).details["data"]["zero"] == "background"


def test_nothing_is_overwritten_unasked(model, tmp_path):
    out = export(model, tmp_path / "net.onnx")
    before, changed = out.read_bytes(), replace(model, normalize="unit")
    export(model, out)
    with pytest.raises(InputError, match="--overwrite"):
        export(changed, out)
    with pytest.raises(InputError, match="the model itself"):
        export(out, out, overwrite=True)
    with pytest.raises(InputError, match=r"end in \.onnx"):
        export(model, tmp_path / "model.h5")
    assert out.read_bytes() == before
    assert load_model(export(changed, out, overwrite=True)).normalize == "unit"


def test_unknown_layer_is_refused_by_name(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Novel(L.Layer):
        pass

    Novel.type = "novel"  # Set afterwards, so that it stays out of the table of types.
    with pytest.raises(InputError, match="'odd': a novel layer"):
        export(Model(Network({"x": 1}, [Novel(name="odd", inputs=("x",))])), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
