"""Blocks of real networks, in the operators that PyTorch's exporters and tf2onnx write for them."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networks.formats.onnx.graphs import Graph, assert_agree, image, raw_outputs
from onnx import TensorProto, helper
from reference_networks import evaluate
from znn.engine import InputError, load_model
from znn.engine.networks.formats.onnx.importer import read_graph
from znn.engine.networks.formats.onnx.reading import Port
from znn.engine.networks.formats.onnx.views import reshaped, view_of


def types(model):
    return [getattr(layer, "function", layer.type) for layer in model.network.layers]


def first(g, x):
    return g.Transpose(x, perm=[0, len(g.shape) - 1, *range(1, len(g.shape) - 1)])


def last(g, x):
    return g.Transpose(x, perm=[0, *range(2, len(g.shape)), 1])


def holds_at_another_size(tmp_path, build, exported, other, opset=17, channels_last=False):
    """Import the graph at one shape, and hold its float64 twin to ONNX Runtime on the same graph at another."""
    g, again = Graph(*exported, opset=opset), Graph(*other, opset=opset)
    model = load_model(g.save(tmp_path / "net.onnx", *build(g)))
    x = image(*other)
    want = raw_outputs(again.save(tmp_path / "other.onnx", *build(again)), x)
    x, *want = (np.moveaxis(a, -1, 1) if channels_last else a for a in (x, *want))
    x, want = (a if a.ndim == 5 else a[:, :, None] for a in (x, np.concatenate(want, 1)))
    assert not model.fixed_size and model.network.geometry.legal(x.shape[2:]) == x.shape[2:]
    assert_agree(evaluate(model.network, x), want)
    return model


def cellpose(g):
    deep = g.conv(g.pool("x", 2, 2), 2, 5, (3, 3), same=True)
    pooled = g.Flatten(g.AveragePool(deep, kernel_shape=(size := [n // 2 for n in g.shape[2:]]), strides=size))
    style = g.Div(pooled, g.Pow(g.ReduceSum(g.Pow(pooled, 2.0), [1]), 0.5))
    return [g.Add("x", g.Unsqueeze(g.Unsqueeze(g.Gemm(style, g.normal(2, 5), g.normal(2), transB=1), [-1]), [-1]))]


def test_cellposes_style_is_a_mean_at_any_size(tmp_path):
    assert holds_at_another_size(tmp_path, cellpose, (1, 2, 8, 12), (1, 2, 14, 6)).network.patch_statistics


def test_the_window_of_cellposes_style_gives_the_size_that_its_file_leaves_open(tmp_path):
    g, x = Graph(1, 2, 8, 12), image(1, 2, 8, 12)
    outputs, g.shape = cellpose(g), ("n", 2, "y", "x")
    model = load_model(path := g.save(tmp_path / "net.onnx", *outputs))
    assert model.patch == (1, 8, 12) and not model.fixed_size
    assert_agree(evaluate(model.network, x[:, :, None])[:, :, 0], raw_outputs(path, x)[0])


def written_softmax(g, y):
    """As older Keras writes a softmax of more than two axes."""
    powers = g.Exp(g.Sub(y := last(g, y), g.ReduceMax(y, axes=[-1])))
    return first(g, g.Div(powers, g.ReduceSum(powers, [-1])))


@pytest.mark.parametrize(
    "then",
    [
        written_softmax,
        lambda g, y: g.LogSoftmax(g.Mul(y, 500.0), axis=1),
        lambda g, y: g.Unsqueeze(g.ReduceMax(y, axes=[1], keepdims=0), [1]),
        lambda g, y: g.Log(g.Add(g.Abs(y), 1.0)),
        lambda g, y: g.Selu(y),
        lambda g, y: g.Celu(y, alpha=0.5),
        lambda g, y: g.Gather(y, [4, 0, -2], axis=1),
    ],
)
def test_functions_of_each_voxels_channels(tmp_path, then):
    def build(g):
        return [then(g, g.conv("x", 2, 5, (3, 3), same=True))]

    assert not holds_at_another_size(tmp_path, build, (1, 2, 8, 12), (1, 2, 5, 7)).network.patch_statistics


def test_a_maximum_over_space_is_refused(tmp_path):
    g = Graph(1, 2, 8, 12)
    with pytest.raises(InputError, match="along yx"):
        load_model(g.save(tmp_path / "net.onnx", g.Mul("x", g.ReduceMax("x", axes=[2, 3]))))


def written_out_norm(g, x, axis, square):
    centred = g.Sub(x, g.ReduceMean(x, axes=[axis]))
    variance = g.ReduceMean(square(centred), axes=[axis])
    return g.Div(centred, g.Sqrt(g.Add(variance, 1e-2)))


def erf_gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


NORMS = {
    "channels first": lambda g: g.Add(
        g.Mul(g.normal(3, 1, 1, 1), written_out_norm(g, "x", 1, lambda x: g.Pow(x, 2.0))), g.normal(3, 1, 1, 1)
    ),
    "moved last": lambda g: first(g, g.Mul(written_out_norm(g, last(g, "x"), -1, lambda x: g.Mul(x, x)), g.normal(3))),
    "operator": lambda g: first(g, g.LayerNormalization(last(g, "x"), g.normal(3), g.normal(3), epsilon=0.1)),
    "no bias": lambda g: first(g, g.LayerNormalization(last(g, "x"), g.normal(3))),
}


@pytest.mark.parametrize("form", NORMS)
def test_layer_norm_becomes_one_layer_that_tiles_exactly(form, tmp_path):
    model = holds_at_another_size(tmp_path, lambda g: [NORMS[form](g)], (1, 3, 3, 3, 3), (2, 3, 2, 5, 4))
    assert types(model) == ["layer_norm"] and not model.network.patch_statistics


def test_what_only_resembles_layer_norm_keeps_its_own_values(tmp_path):
    def build(g):
        return [
            written_out_norm(g, "x", 1, lambda x: g.Pow(x, 4.0)),
            written_out_norm(g, "x", 2, lambda x: g.Mul(x, x)),
        ]

    assert "layer_norm" not in types(holds_at_another_size(tmp_path, build, (1, 3, 4, 5), (1, 3, 6, 2)))


def test_mednexts_block_with_global_response_norm(tmp_path):
    def build(g):
        x = erf_gelu(g, first(g, g.Add(g.MatMul(last(g, "x"), g.normal(3, 5)), g.normal(5))))
        length = g.ReduceL2(x, axes=[-3, -2, -1])
        share = g.Div(length, g.Add(g.ReduceMean(length, axes=[1]), 1e-6))
        return [g.Add(g.Add(g.Mul(g.normal(1, 5, 1, 1, 1), g.Mul(x, share)), g.normal(1, 5, 1, 1, 1)), x)]

    holds_at_another_size(tmp_path, build, (1, 3, 2, 3, 4), (2, 3, 5, 4, 3))


@pytest.mark.parametrize(("mode", "layer"), [("DCR", "unstack"), ("CRD", "pixel_shuffle")])
def test_depth_to_space(mode, layer, tmp_path):
    def build(g):
        return [g.DepthToSpace("x", blocksize=2, mode=mode)]

    assert types(holds_at_another_size(tmp_path, build, (1, 12, 2, 3), (1, 12, 5, 4))) == [layer]


@pytest.mark.parametrize("exported", [(1, 1, 2), (2, 2, 2), (3, 4, 5)])
@pytest.mark.parametrize("channels", [1, 3])
def test_monais_pixel_shuffle(channels, exported, tmp_path):
    def build(g):
        space, factor = np.array(g.shape[2:]), (2, 2, 3)
        blocks = g.Transpose(g.Reshape("x", [1, channels, *factor, *space]), perm=[0, 1, 5, 2, 6, 3, 7, 4])
        padded = g.Pad(g.Reshape(blocks, [1, channels, *space * factor]), [0, 0, 1, 1, 1] + [0] * 5)
        return [g.AveragePool(padded, kernel_shape=[2] * 3)]

    holds_at_another_size(tmp_path, build, (1, channels * 12, *exported), (1, channels * 12, 4, 3, 2))


def binomial(g, x, **settings):
    return g.Conv(x, g.Tile(np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16, [2, 1, 1, 1]), group=2, **settings)


BLURS = {
    "mirrored": lambda g: binomial(g, g.Pad("x", [0, 0, 1, 1] * 2, mode="reflect"), strides=[2, 2]),
    "careamics": lambda g: binomial(g, g.MaxPool("x", kernel_shape=[2, 2]), strides=[2, 2], pads=[1] * 4),
    "keras": lambda g: binomial(
        g, g.MaxPool("x", kernel_shape=[2, 2], auto_pad="SAME_UPPER"), strides=[2, 2], auto_pad="SAME_UPPER"
    ),
}


@pytest.mark.parametrize("size", [(8, 12), ("y", "x")])
@pytest.mark.parametrize("form", BLURS)
def test_a_unet_with_blur_pooling_runs_at_any_even_size(form, size, tmp_path):
    def build(g):
        return [g.Add("x", g.Resize(BLURS[form](g), "", [1.0, 1, 2, 2]))]

    holds_at_another_size(tmp_path, build, (1, 2, *size), (1, 2, 14, 6))


def keras_conv(g, x, i, o):
    """tf2onnx writes the transposition of a single channel as a Reshape."""
    rank, size = len(g.shape), (3,) * (len(g.shape) - 2)
    x = g.Reshape(x, g.Gather(g.Shape(x), [0, rank - 1, *range(1, rank - 1)])) if i == 1 else first(g, x)
    y = g.conv(x, i, o, size, auto_pad="SAME_UPPER")
    return g.Reshape(y, g.Gather(g.Shape(y), [0, *range(2, rank), 1])) if o == 1 else last(g, y)


def resized(g, x):
    sizes = g.Concat(g.Shape(first(g, x), end=2), g.Mul(g.Slice(g.Shape(x), [1], [3]), [2, 2]), axis=0)
    settings = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    return last(g, g.Resize(first(g, x), "", "", sizes, **settings))


def tiled(g, x):
    for axis in range(1, len(g.shape) - 1):
        twice = 1 + np.eye(len(g.shape) + 1, dtype=np.int64)
        x = g.Reshape(g.Tile(g.Unsqueeze(x, [axis + 1]), twice[axis + 1]), g.Mul(g.Shape(x), twice[axis, :-1]))
    return x


def split(g, x):
    for axis, n in enumerate(g.shape[1:-1], 1):
        sections = g.Split(x, axis=axis, outputs=n // 2) if n > 2 else [x]
        x = g.Concat(*np.repeat(sections, 2).tolist(), axis=axis)
    return x


KERAS = {
    "2D": (resized, ("n", "y", "x"), (2, 6, 10)),
    "2D of one size": (resized, (1, 4, 4), (1, 6, 10)),
    "2D tiled": (tiled, ("n", "y", "x"), (1, 6, 10)),
    "3D": (tiled, ("n", "z", "y", "x"), (1, 4, 6, 10)),
    "3D of one size": (tiled, (1, 2, 4, 4), (1, 4, 6, 10)),
    "3D split": (split, (1, 2, 4, 8), (1, 4, 6, 10)),
}


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("form", KERAS)
def test_keras_unet_with_the_heads_of_stardist_and_care(form, channels, tmp_path):
    upsampled, exported, other = KERAS[form]

    def build(g):
        skip = g.Relu(g.Add(keras_conv(g, "x", channels, 4), g.normal(4)))
        low = keras_conv(g, last(g, g.pool(first(g, skip), *[2] * (len(other) - 1))), 4, channels)
        both = g.Concat(upsampled(g, low), skip, axis=-1)
        restored = g.Add(keras_conv(g, both, channels + 4, channels), "x")
        probability = g.Sigmoid(keras_conv(g, both, channels + 4, 1))
        return [g.Concat(probability, g.Softplus(probability), axis=-1), g.Softmax(both), restored]

    model = holds_at_another_size(tmp_path, build, (*exported, channels), (*other, channels), channels_last=True)
    assert not model.network.patch_statistics


def test_channels_last_crop_padding_and_excitation(tmp_path):
    def build(g):
        x = g.Pad(g.Slice(keras_conv(g, "x", 2, 3), [1, 0], [-1, 2], [2, 3]), [0, 1, 0, 0, 0, 2, 1, 0], mode="reflect")
        gate = g.Sigmoid(g.MatMul(g.ReduceMean(x, axes=[1, 2], keepdims=0), g.normal(2, 2)))
        return [g.PRelu(g.Mul(x, g.Reshape(gate, [-1, 1, 1, 2])), g.normal(1, 1, 2))]

    holds_at_another_size(tmp_path, build, (1, 5, 7, 2), (2, 8, 6, 2), channels_last=True)


def test_a_fault_in_a_channels_last_graph_is_named_and_not_its_layout(tmp_path):
    g = Graph(1, 16, 16, 2)
    with pytest.raises(InputError, match="mode = wrap"):
        load_model(g.save(tmp_path / "net.onnx", g.Pad(keras_conv(g, "x", 2, 3), [0, 1, 1, 0] * 2, mode="wrap")))


@pytest.fixture
def several(tmp_path):
    """A graph with a channels-last input `x`, and a channels-first one, `prior`, whose channels are left open."""
    g = Graph("n", "y", "x", 2)
    both = g.conv(g.Concat(first(g, "x"), "prior", axis=1), 5, 3, (1, 1))
    outputs = g.pool(both, 2, 2), last(g, both), g.ReduceSum(both, [1], keepdims=0)
    file = onnx.load(g.save(path := tmp_path / "net.onnx", *outputs))
    file.graph.input.append(helper.make_tensor_value_info("prior", TensorProto.FLOAT, ["n", "c", "y", "x"]))
    onnx.save(file, path)
    return path, {"axes": ["nyxc", "ncyx"], "shapes": [[0] * 4, [0, 3, 0, 0]]}


def test_inputs_and_outputs_are_found_by_position(several):
    path, known = several
    x, prior = np.split(image(1, 5, 4, 6), [2], 1)
    want, read = raw_outputs(path, np.moveaxis(x, 1, -1), prior), read_graph(path, **known)
    assert read.inputs == (Port("x", "nyxc", range(2)), Port("prior", "ncyx", range(2, 5)))
    assert {i: (y.axes, y.channels) for i, y in read.outputs.items()} == {
        1: ("nyxc", range(3)),
        2: ("1yx", range(3, 4)),
    }
    inputs = dict(zip(read.model.network.inputs, (x[:, :, None], prior[:, :, None]), strict=True))
    assert_agree(evaluate(read.model.network, inputs)[:, :3, 0], np.moveaxis(want[1], -1, 1))
    assert_agree(evaluate(read_graph(path, **known, outputs=[0]).model.network, inputs)[:, :, 0], want[0])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [({"axes": ["nyxc"]}, "described"), ({"outputs": [3]}, "3 outputs"), ({"outputs": [0, 1]}, "one size")],
)
def test_a_description_that_does_not_fit_is_refused(several, wrong, words):
    with pytest.raises(InputError, match=words):
        read_graph(several[0], **several[1] | wrong)


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=5, max_size=5), st.randoms())
def test_a_view_names_the_values_that_numpy_has_there(shape, random):
    array, view = np.arange(np.prod(shape)).reshape(shape), view_of("nczyx", shape)
    steps = dict(zip("nczyx", np.array(array.strides) // array.itemsize, strict=True))
    for _ in range(3):
        order = random.sample(range(array.ndim), array.ndim)
        array, view = array.transpose(order), tuple(view[axis] for axis in order)
        sizes = [part.size for axis in view for part in axis]
        primes = [p for n in sizes for p in {4: (2, 2), 6: (2, 3)}.get(n, (n,))] or [1]
        cuts = sorted(random.sample(range(len(primes) + 1), 2))
        lengths = [int(np.prod(part)) for part in np.split(primes, cuts)]
        try:
            array, view = array.reshape(lengths), reshaped(view, lengths)
        except InputError:
            return
        offsets = [np.arange(part.size) * part.step * steps[part.letter] for axis in view for part in axis]
        assert np.array_equal(np.ravel(sum(np.ix_(*offsets))), array.ravel())
