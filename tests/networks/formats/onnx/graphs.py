"""ONNX files made by hand, and the two ways to run them."""

import os

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from znn.engine import ops
from znn.engine.runtime.program import Program
from znn.engine.runtime.settings import Settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Graph:
    """`g.Relu(x)` appends a node and gives its output's name. Inputs that are not names become initializers."""

    def __init__(self, *shape, opset=17):
        self.shape, self.opset = shape, opset
        self.nodes, self.constants = [], []
        self.rng = np.random.default_rng(0)

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
            inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(kind, inputs, names, f"node{len(self.nodes)}", **attributes))
            return names if outputs > 1 else names[0]

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def positive(self, *shape):
        return self.rng.uniform(0.7, 1.4, shape)

    def conv(self, x, i, o, size, same=False, **attributes):
        """Weights keep the values near unit scale, so that a wrong layer shows in the output."""
        pads = {"pads": [k // 2 for k in size] * 2} if same else {}
        weight = self.normal(o, i, *size) * (1.6 / i / np.prod(size)) ** 0.5
        return self.Conv(x, weight, self.normal(o) / 10, **pads, **attributes)

    def up(self, x, i, o, size):
        return self.ConvTranspose(x, self.normal(i, o, *size) / i**0.5, self.normal(o) / 10, strides=size)

    def batch_norm(self, x, c, **attributes):
        shift, mean = self.normal(2, c) / 10
        return self.BatchNormalization(x, self.positive(c), shift, mean, self.positive(c), **attributes)

    def instance_norm(self, x, c):
        return self.InstanceNormalization(x, self.positive(c), self.normal(c) / 10)

    def group_norm(self, x, c, groups):
        """As PyTorch writes it."""
        y = self.InstanceNormalization(self.Reshape(x, [0, groups, -1]), np.ones(groups), np.zeros(groups))
        spread = (c, *[1] * (len(self.shape) - 2))
        return self.Add(self.Mul(self.Reshape(y, self.Shape(x)), self.positive(*spread)), self.normal(*spread))

    def pool(self, x, *size):
        return self.MaxPool(x, kernel_shape=size, strides=size)

    def save(self, path, *outputs, **options):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path, **options)
        return path


def image(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def raw_outputs(path, *xs):
    session = _session(path)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), xs, strict=True)})


def in_onnxruntime(path, x):
    """Five axes in and out. Several inputs share the channels, and several outputs are joined along them."""
    session = _session(path)
    inputs = session.get_inputs()
    parts = np.split(x if len(inputs[0].shape) == 5 else x[:, :, 0], np.cumsum([i.shape[1] for i in inputs]), 1)
    y = np.concatenate(session.run(None, {i.name: part for i, part in zip(inputs, parts, strict=False)}), 1)
    return y if y.ndim == 5 else y[:, :, None]


def in_znn(network, x):
    output = network.build(ops.variable("x", x.shape)).output
    return Program({"y": output}, Settings()).run({"x": x})["y"]


def assert_agree(got, want):
    assert got.shape == want.shape
    assert want.std() > 1e-2, "a flat output would hide a fault"
    assert np.abs(got - want).max() < 1e-4 * max(1, np.abs(want).max())
