"""Tiny packages made by hand, whose network NumPy can follow: 1×1 convolutions."""

import hashlib
import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MIX = np.array([[0.5, -1.0], [2.0, 0.25]], np.float32)  # Output by input channel.
IMAGE = (np.random.default_rng(0).gamma(4, 10, (2, 3, 12, 20)) * [[[1]], [[2]], [[3]]]).astype(np.float32)


def mixed(voxels):
    return np.einsum("oc,czyx->ozyx", MIX, voxels)


def network(axes="bcyx", inputs=1, outputs=1, norm=False):
    """Two channels in and out, shared among so many tensors."""
    order = [axes.index("b"), axes.index("c"), *(i for i, axis in enumerate(axes) if axis not in "bc")]
    weight = MIX.reshape(2, 2, *[1] * (len(axes) - 2))
    constants = {f"w{i}": part for i, part in enumerate(np.split(weight, outputs))} | {"one": np.ones(2, np.float32)}
    nodes = [
        helper.make_node("Concat", [f"x{i}" for i in range(inputs)], ["x"], axis=axes.index("c")),
        helper.make_node("Transpose", ["x"], ["first"], perm=order),
    ]
    if norm:
        nodes.append(helper.make_node("InstanceNormalization", ["first", "one", "one"], ["normed"]))
    for i in range(outputs):
        nodes.append(helper.make_node("Conv", ["normed" if norm else "first", f"w{i}"], [f"c{i}"]))
        nodes.append(helper.make_node("Transpose", [f"c{i}"], [f"y{i}"], perm=np.argsort(order).tolist()))

    def declared(name, count):
        shape = [2 // count if axis == "c" else axis for axis in axes]
        return [helper.make_tensor_value_info(f"{name}{i}", TensorProto.FLOAT, shape) for i in range(count)]

    arrays = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "mix", declared("x", inputs), declared("y", outputs), arrays)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def step(name, **kwargs):
    return {"id": name, "kwargs": kwargs}


def tensor(name, axes="bcyx", channels=2, halo=0, **more):
    """A tensor of format 0.5."""
    kinds = {"b": {"type": "batch"}, "c": {"type": "channel", "channel_names": list("pq"[:channels])}}
    space = {"type": "space", "size": {"min": 4, "step": 1}, "halo": halo}
    return {"id": name, "axes": [kinds.get(axis, space | {"id": axis}) for axis in axes], **more}


def package(folder, before=(), after=(), axes="bcyx", version="0.5.4", test=None, file=None, **changes):
    """Write a package. `test` is its input and output, in its own axes."""
    folder.mkdir(exist_ok=True)
    onnx.save(file or network(axes), folder / "weights.onnx")
    digest = hashlib.sha256((folder / "weights.onnx").read_bytes()).hexdigest()
    for name, array in zip(("in.npy", "out.npy"), test or (), strict=False):
        np.save(folder / name, array)
    if version.startswith("0.4"):
        shape = {"min": [2 if axis == "c" else 1 for axis in axes], "step": [int(axis in "zyx") for axis in axes]}
        before, after = ([{"name": x["id"], "kwargs": x["kwargs"]} for x in steps] for steps in (before, after))
        tensors = {
            "inputs": [{"name": "raw", "axes": axes, "shape": shape, "preprocessing": before}],
            "outputs": [{"name": "out", "axes": axes, "shape": {"reference_tensor": "raw"}, "postprocessing": after}],
            "test_inputs": ["in.npy"],
            "test_outputs": ["out.npy"],
        }
    else:
        tensors = {
            "inputs": [tensor("raw", axes, preprocessing=before, test_tensor={"source": "in.npy"})],
            "outputs": [tensor("out", axes, postprocessing=after, test_tensor={"source": "out.npy"})],
        }
    weights = {"onnx": {"source": "weights.onnx", "sha256": digest}}
    description = {"type": "model", "format_version": version, "name": "mixer", **tensors, "weights": weights}
    (folder / "rdf.yaml").write_text(json.dumps(description | changes))
    return folder
