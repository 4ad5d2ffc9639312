"""Most cases are exported again and run by ONNX Runtime, which compiles nothing. `test_export` ties that to znn."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networks.formats.onnx.graphs import Graph, assert_agree, image, in_onnxruntime
from onnx import TensorProto, helper
from znn.engine import InputError, export, load_model, predict

SHAPE = (1, 4, 6, 8, 12)
END = 2**63 - 1


def check(path, x):
    model = load_model(path)
    again = export(model, path.with_name("again.onnx"), overwrite=True)
    assert_agree(in_onnxruntime(again, x), in_onnxruntime(path, x))
    return model


def excitation(g):
    pooled = g.Flatten(g.GlobalAveragePool("x"))
    hidden = g.Relu(g.Gemm(pooled, g.normal(3, 4), g.normal(3), transB=1))
    gate = g.Sigmoid(g.Add(g.MatMul(hidden, g.normal(3, 4)), g.normal(4)))
    return g.Mul("x", g.Expand(g.Reshape(gate, [1, 4, 1, 1, 1]), g.Shape("x")))


def branch(g):
    def body(kind):
        output = helper.make_tensor_value_info(kind, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(kind, ["x"], [kind])], kind, [], [output])

    return g.If(g.Equal(g.Gather(g.Shape("x"), [1]), [4]), then_branch=body("Tanh"), else_branch=body("Relu"))


def heads(g):
    first, rest = g.Split("x", [1, 3], axis=1, outputs=2)
    picked = g.Unsqueeze(g.Gather(rest, -1, axis=1), [1])
    return g.Concat(g.Sigmoid(first), g.Neg(rest), g.Tile(picked, [1, 2, 1, 1, 1]), axis=1)


def old_softmax(g):
    return g.Transpose(g.Softmax(g.Transpose("x", perm=[0, 4, 2, 3, 1]), axis=4), perm=[0, 4, 2, 3, 1])


def resize(g, *target, **attributes):
    return g.Resize("x", "", *target, **attributes)


# Each case has an opset and a graph.
OPERATORS = {
    "grouped conv": (17, lambda g: g.conv("x", 2, 6, (2, 3, 1), group=2, strides=[1, 2, 3], pads=[0, 1, 2, 1, 0, 1])),
    "same upper": (17, lambda g: g.conv("x", 4, 3, (2, 3, 4), auto_pad="SAME_UPPER", strides=[1, 2, 3])),
    "same lower": (17, lambda g: g.conv("x", 4, 3, (2, 3, 4), auto_pad="SAME_LOWER", strides=[1, 2, 1])),
    "same transposed": (
        17,
        lambda g: g.ConvTranspose("x", g.normal(4, 2, 3, 2, 4), auto_pad="SAME_UPPER", strides=[2] * 3),
    ),
    "grouped transposed": (
        17,
        lambda g: g.ConvTranspose(
            "x", g.normal(4, 3, 3, 2, 3), group=2, strides=[2, 1, 2], pads=[1, 0, 1] * 2, output_padding=[1, 0, 1]
        ),
    ),
    "max pool": (17, lambda g: g.MaxPool("x", kernel_shape=[3, 2, 3], strides=[2] * 3, ceil_mode=1)),
    "average pool": (17, lambda g: g.AveragePool("x", kernel_shape=[3] * 3, pads=[1] * 6, count_include_pad=1)),
    "nearest": (
        17,
        lambda g: resize(g, [1.0, 1, 1, 2, 3], coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    ),
    "linear": (17, lambda g: resize(g, "", [1, 4, 9, 4, 24], mode="linear")),
    "resize axes": (18, lambda g: resize(g, [2.0, 2], axes=[3, 4], coordinate_transformation_mode="align_corners")),
    "upsample": (9, lambda g: g.Upsample("x", [1.0, 1, 2, 2, 2], mode="linear")),
    "slice": (17, lambda g: g.Slice("x", [1, -5, 2], [3, END, -3], [1, 2, -1])),
    "old slice": (9, lambda g: g.Slice("x", starts=[1], ends=[7], axes=[3])),
    "pad": (17, lambda g: g.Pad("x", [0, 1, 1, -2, 0, 0, 2, 0, 1, 3])),
    "reflect": (10, lambda g: g.Pad("x", pads=[0, 0, 1, 2, 0, 0, 0, 0, 1, 3], mode="reflect")),
    "group norm": (17, lambda g: g.group_norm("x", 4, 2)),
    "group norm operator": (21, lambda g: g.GroupNormalization("x", g.positive(4), g.normal(4), num_groups=2)),
    "norm read twice": (17, lambda g: g.Sub(g.Mul(y := g.instance_norm("x", 4), g.normal(4, 1, 1, 1)), y)),
    "scaled twice": (17, lambda g: g.Add(g.Add(y := g.Mul(g.instance_norm("x", 4), 3.0), 1.0), y)),
    "prelu": (17, lambda g: g.PRelu(g.PRelu("x", g.normal(4, 1, 1, 1)), [0.3])),
    "functions": (18, lambda g: g.Mish(g.HardSwish(g.Elu(g.LeakyRelu("x", alpha=0.3), alpha=0.7)))),
    "clip": (17, lambda g: g.Min(g.Div(g.Sub(1.0, g.Clip("x", -0.5, 0.8)), 3.0), g.HardSigmoid("x"))),
    "softmax": (17, lambda g: g.Softmax(g.Dropout(g.Cast("x", to=TensorProto.FLOAT)), axis=1)),
    "old softmax": (11, old_softmax),
    "mean": (18, lambda g: g.Sub("x", g.Unsqueeze(g.ReduceMean("x", [-1, -2], keepdims=0), [3, 4]))),
    "excitation": (17, excitation),
    "branch": (17, branch),
    "heads": (17, heads),
    "broadcast by a constant": (
        17,
        lambda g: g.Add("x", g.conv(g.Mul(g.GlobalAveragePool("x"), np.ones(SHAPE)), 4, 4, (3, 3, 3), same=True)),
    ),
    "mean resized by scales": (
        17,
        lambda g: g.conv(g.Resize(g.GlobalAveragePool("x"), "", [1.0, 1, *SHAPE[2:]]), 4, 4, (3, 3, 3), same=True),
    ),
    "same with output padding": (
        17,
        lambda g: g.ConvTranspose(
            "x", g.normal(4, 2, 3, 2, 3), auto_pad="SAME_LOWER", strides=[2] * 3, output_padding=[1] * 3
        ),
    ),
    "powers": (17, lambda g: g.Add(g.Pow("x", 3), g.Reciprocal(g.Sqrt(g.Pow(g.Add(g.Abs("x"), 0.5), -0.75))))),
    "gelu": (20, lambda g: g.Sub(g.Gelu(g.Mul("x", 2.0)), g.Gelu(g.Erf("x"), approximate="tanh"))),
    "unit vectors": (17, lambda g: g.Div("x", g.Expand(g.Clip(g.ReduceL2("x", axes=[1]), 1e-6), g.Shape("x")))),
    "crossed clip": (17, lambda g: g.Mul("x", g.Clip("x", 0.8, 0.5))),
    "negative division": (17, lambda g: g.Mul("x", g.Cast(g.Div(-7, 2), to=TensorProto.FLOAT))),
}


@pytest.mark.parametrize("case", OPERATORS)
def test_operator(case, tmp_path):
    opset, build = OPERATORS[case]
    g = Graph(*SHAPE, opset=opset)
    assert not check(g.save(tmp_path / "net.onnx", build(g)), image(*SHAPE)).fixed_size


@given(
    st.lists(st.tuples(*(st.integers(*r) for r in ((1, 3), (1, 3), (1, 2), (0, 2), (0, 2)))), min_size=2, max_size=3)
)
def test_any_window_in_two_or_three_dimensions(tmp_path_factory, axes):
    size, strides, dilations, before, after = zip(*axes, strict=True)
    g = Graph(1, 2, *(7, 9, 8)[-len(axes) :])
    y = g.conv("x", 2, 3, size, strides=strides, dilations=dilations, pads=before + after)
    check(g.save(tmp_path_factory.mktemp("window") / "net.onnx", y), image(1, 2, 7 if len(axes) == 3 else 1, 9, 8))


def unpadded_unet(size, baked):
    """Its crop and its resize are either numbers, or arithmetic on shapes."""
    g = Graph(1, 1, *size)
    skip = g.Relu(g.conv("x", 1, 3, (3, 3)))
    low = g.conv(g.pool(g.conv(g.pool(skip, 2, 2), 3, 3, (3, 3)), 2, 2), 3, 2, (3, 3))
    if baked:
        goal = np.array(size) - 14
        start, stop, sizes = [6, 6], goal + 6, [1, 2, *goal]
    else:
        goal = g.Mul(g.Shape(low, start=2), 4)
        start = g.Div(g.Sub(g.Shape(skip, start=2), goal), 2)
        stop, sizes = g.Add(start, goal), g.Concat(g.Shape(low, end=2), goal, axis=0)
    joined = g.Concat(g.Slice(skip, start, stop, [2, 3]), g.Resize(low, "", "", sizes, mode="linear"), axis=1)
    return g, g.conv(joined, 5, 2, (1, 1))


@pytest.mark.parametrize(("size", "baked"), [((22, 26), True), ((22, 26), False), (("y", "x"), False)])
def test_sizes_become_factors_and_crops(size, baked, tmp_path):
    g, y = unpadded_unet(size, baked)
    model = load_model(g.save(tmp_path / "net.onnx", y))
    assert not model.fixed_size
    assert model.patch == (None if "y" in size else (1, 22, 26))
    g, y = unpadded_unet((38, 30), True)
    x = image(1, 1, 1, 38, 30)
    want = in_onnxruntime(g.save(tmp_path / "larger.onnx", y), x)
    assert_agree(in_onnxruntime(export(model, tmp_path / "again.onnx"), x), want)


def test_resize_to_an_odd_skip_follows_the_skip(tmp_path):
    g = Graph(1, 2, 4, 7, 9)
    y = g.Concat("x", g.Resize(g.pool("x", 2, 2, 2), "", "", [1, 2, 4, 7, 9]), axis=1)
    model = check(g.save(tmp_path / "net.onnx", y), image(*g.shape))
    assert not model.fixed_size
    assert model.network.geometry.output_shape((8, 10, 12)) == (8, 10, 12)


def padded_to_match(g):
    return g.Add(g.Pad(g.up(g.pool("x", 2, 2), 2, 2, (2, 2)), [0] * 6 + [1, 0]), "x")


def test_branches_that_match_at_one_size_fix_it(tmp_path):
    g = Graph(1, 2, 7, 10)
    model = check(g.save(tmp_path / "net.onnx", padded_to_match(g)), image(1, 2, 1, 7, 10))
    assert (model.fixed_size, model.patch) == (True, (1, 7, 10))
    assert load_model(tmp_path / "again.onnx").fixed_size


def test_fixed_network_predicts_at_its_exported_size(tmp_path):
    g = Graph(1, 1, 7, 10)
    path = g.save(
        tmp_path / "net.onnx", g.Add(g.Pad(g.Resize(g.pool("x", 2, 2), "", [1.0, 1, 2, 2]), [0] * 6 + [1, 0]), "x")
    )
    x = image(1, 1, 1, 7, 10)
    assert_agree(predict(path, x[0, 0], normalize="none"), in_onnxruntime(path, x)[0])


def test_open_axes_with_baked_sizes_are_refused(tmp_path):
    g = Graph(1, 2, "y", "x")
    with pytest.raises(InputError, match="Export it at one size"):
        load_model(g.save(tmp_path / "net.onnx", g.Resize("x", "", "", [1, 2, 64, 64])))


def test_open_axes_whose_size_is_a_factor_are_refused(tmp_path):
    g = Graph(1, 1, "y", "x")
    mean = g.Div(g.ReduceSum("x", [2, 3]), g.Cast(g.Size("x"), to=TensorProto.FLOAT))
    with pytest.raises(InputError, match="Export it at one size"):
        load_model(g.save(tmp_path / "net.onnx", g.Sub("x", mean)))


def test_an_input_of_integers_must_be_cast_before_any_arithmetic(tmp_path):
    def of_bytes(build):
        g = Graph(*SHAPE)
        file = onnx.load(g.save(tmp_path / "net.onnx", build(g)))
        file.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
        onnx.save(file, tmp_path / "net.onnx")
        return load_model(tmp_path / "net.onnx")

    of_bytes(lambda g: g.Div(g.Cast("x", to=TensorProto.FLOAT), 255.0))
    with pytest.raises(InputError, match="input of integers"):
        of_bytes(lambda g: g.Cast(g.Div(g.Identity("x"), np.uint8(2)), to=TensorProto.FLOAT))


def test_functions_take_their_attributes_from_each_call(tmp_path):
    g = Graph(*SHAPE)
    y = g.Leak(g.Neg(g.Leak("x", slope=0.3, domain="own")), domain="own")
    file = onnx.load(g.save(tmp_path / "net.onnx", y))
    body = helper.make_node("LeakyRelu", ["y"], ["x"])
    body.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    default = [helper.make_attribute("slope", 0.6)]
    file.functions.append(helper.make_function("own", "Leak", ["y"], ["x"], [body], file.opset_import, [], default))
    file.opset_import.add(domain="own", version=1)
    onnx.save(file, tmp_path / "net.onnx")
    check(tmp_path / "net.onnx", image(*SHAPE))


def test_normalisations_stay_trainable_layers(tmp_path):
    g = Graph(*SHAPE)
    network = load_model(g.save(tmp_path / "net.onnx", g.group_norm(g.batch_norm("x", 4), 4, 2))).network
    assert [layer.type for layer in network.layers] == ["batch_norm", "group_norm"]
    assert (len(network.weights), len(network.statistics)) == (4, 2)


def test_coarser_outputs_are_left_out_with_a_warning(tmp_path, caplog):
    g = Graph(*SHAPE)
    model = load_model(g.save(tmp_path / "net.onnx", g.pool("x", 2, 2, 2), g.Relu("x"), g.Tanh("x")))
    assert model.network.output_channels == 8
    assert "left out" in caplog.text


REFUSED = {
    "Cos, Sin": lambda g: g.Sin(g.Cos("x")),
    "com.example.Relu": lambda g: g.Relu("x", domain="com.example"),
    "a cast to INT64": lambda g: g.Neg(g.CastLike("x", 1)),
    "changes the batch": lambda g: g.Add("x", np.ones((2, 1, 1, 1, 1))),
    "both pads and auto_pad": lambda g: g.conv("x", 4, 2, (3, 3, 3), same=True, auto_pad="VALID"),
    "Floor 'node0'": lambda g: g.Floor("x"),
    "attention, in MatMul": lambda g: g.MatMul(g.Transpose(y := g.Reshape("x", [1, 4, -1]), perm=[0, 2, 1]), y),
    "attention, in Attention": lambda g: g.Attention(*[g.Reshape("x", [1, 4, 6, -1])] * 3),
    "exponent must be a single": lambda g: g.Pow("x", g.positive(4, 1, 1, 1)),
    "exponent is over the limit": lambda g: g.Pow("x", 1e30),
    "runs along czyx": lambda g: g.LayerNormalization("x", g.positive(*SHAPE[1:]), axis=1),
    "different axes": lambda g: g.Add(y := g.Slice("x", [0], [8], [4]), g.Transpose(y, perm=[0, 1, 2, 4, 3])),
    "or single voxels": lambda g: g.Tile("x", [1, 1, 1, 2, 1]),
    "mode = cubic": lambda g: resize(g, [1.0, 1, 1, 2, 2], mode="cubic"),
    "antialias = 1": lambda g: resize(g, [1.0, 1, 1, 0.5, 0.5], antialias=1),
    "no whole number": lambda g: resize(g, [1.0, 1, 1.25, 1, 1]),
    "attribute output_shape": lambda g: g.ConvTranspose("x", g.normal(4, 1, 1, 1, 1), output_shape=[6, 8, 12]),
    "mode = wrap": lambda g: g.Pad("x", [0, 0, 1, 1, 1] * 2, mode="wrap"),
    "constant_value = 2": lambda g: g.Pad("x", [0, 0, 1, 1, 1] * 2, 2.0),
    "steps": lambda g: g.Slice("x", [0], [END], [2], [2]),
    "axis = 2": lambda g: g.Concat("x", "x", axis=2),
    "runs along x": lambda g: g.Softmax("x"),
    "varies over space": lambda g: g.Add("x", g.normal(12)),
    "training_mode": lambda g: g.batch_norm("x", 4, training_mode=1),
    "'W' must be a constant": lambda g: g.Conv("x", "x"),
    "Transpose": lambda g: g.Relu(g.Transpose("x", perm=[0, 1, 4, 3, 2])),
    "mixes channels and space": lambda g: g.conv(g.Reshape("x", [1, 8, 3, 8, 12]), 8, 1, (1, 1, 1)),
    "ends in a Transpose or Reshape": lambda g: g.Reshape(g.Relu("x"), [1, 4, 48, 12]),
    "second output": lambda g: g.MaxPool("x", kernel_shape=[2] * 3, outputs=2)[1],
    "NaN": lambda g: g.Conv("x", np.full((1, 4, 1, 1, 1), np.nan)),
    "are needed": lambda g: g.conv("x", 3, 2, (1, 1, 1)),
    "malformed": lambda g: g.MaxPool("x"),
    "65,536 channels": lambda g: g.Pad("x", [0, 10**12] + [0] * 8),
    "100,000 voxels": lambda g: g.Pad("x", [0] * 9 + [10**12], mode="edge"),
    "over the limit": lambda g: g.Add("x", g.ConstantOfShape([10**5, 10**5])),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusal_names_the_cause(words, tmp_path):
    g = Graph(*SHAPE)
    with pytest.raises(InputError, match=words):
        load_model(g.save(tmp_path / "net.onnx", REFUSED[words](g)))


@pytest.fixture
def external(tmp_path):
    g = Graph(*SHAPE)
    (tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    return g.save(tmp_path / "model" / "net.onnx", g.conv("x", 4, 2, (3, 3, 3)), **options)


def test_external_weights_are_read(external):
    check(external, image(*SHAPE))


@pytest.mark.parametrize("fault", ["missing", "cut short", "elsewhere"])
def test_external_weights_must_lie_beside_the_file(external, fault):
    data = external.with_name("net.data")
    if fault == "cut short":
        data.write_bytes(data.read_bytes()[:100])
    else:
        data.rename(external.parents[1] / "net.data")
    if fault == "elsewhere":
        file = onnx.load(external, load_external_data=False)
        for tensor in file.graph.initializer:
            next(entry for entry in tensor.external_data if entry.key == "location").value = "../net.data"
        external.write_bytes(file.SerializeToString())
    with pytest.raises(InputError, match="beside"):
        load_model(external)


@given(st.integers(0, 200))
def test_truncated_file_is_refused(tmp_path_factory, length):
    g = Graph(*SHAPE)
    path = g.save(tmp_path_factory.mktemp("cut") / "net.onnx", g.conv("x", 4, 2, (3, 3, 3)))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="export it again"):
        load_model(path)
