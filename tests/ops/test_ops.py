"""Values of the ops, and the faults of znn's ancestors."""

import numpy as np
import pytest
import reference
import reference_networks
import scipy.ndimage
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, run
from znn.engine import ops
from znn.engine.graph.derivatives import jvp, vjp
from znn.engine.runtime.settings import Settings


def normal(*shape):
    return np.random.default_rng(len(shape) + shape[1]).standard_normal(shape)


def channels(*values):
    return np.reshape(values, (1, -1, 1, 1, 1)).astype(float)


def value(function, *arrays, settings=None):
    feeds = {str(i): array for i, array in enumerate(arrays)}
    return run({"y": function(*(ops.variable(name, a.shape) for name, a in feeds.items()))}, feeds, settings)["y"]


def gradient(function, x, dy):
    return value(lambda x, dy: vjp({function(x): dy}, [x])[0], x, dy)


def test_lrn_and_its_gradient():
    def lrn(x):
        return ops.lrn(x, depth=1, bias=1, alpha=1, beta=0.5)

    x = channels(1, 2, 3, 4)
    assert_close(value(lrn, x), channels(0.408248, 0.516398, 0.547723, 0.784465))
    assert_close(gradient(lrn, x, channels(1, 0, 0, 0)), channels(0.340207, -0.136083, 0, 0))


def test_a_large_value_does_not_spoil_later_lrn_windows():
    y = value(lambda x: ops.lrn(x, depth=1, bias=0, alpha=1, beta=1), channels(1e4, 1, 1, 1, 1, 1))
    assert (1 / y.ravel()[2:]).tolist() == pytest.approx([3, 3, 3, 2])


def test_softmax_gradient_for_a_general_upstream():
    got = gradient(ops.softmax, channels(1, 2, 3), channels(0.3, 1, -2))
    assert_close(got, channels(0.122329, 0.503833, -0.626162))


@pytest.mark.parametrize("count", [2, 21])
def test_softmax_of_huge_logits(count):
    x = 1e4 * normal(2, count, 2, 3, 5).astype(np.float32)
    assert_close(value(ops.softmax, x), scipy.special.softmax(x.astype(float), 1))
    assert_close(value(ops.log_softmax, x), scipy.special.log_softmax(x.astype(float), 1))


def test_relu_passes_no_tangent_at_zero_and_keeps_nan():
    x = channels(-1, 0, 2, np.nan)
    np.testing.assert_array_equal(value(ops.relu, x), channels(0, 0, 2, np.nan))
    change = value(lambda x, v: jvp([ops.relu(x)], {x: v})[0], x, channels(5, 6, 7, 8))
    assert change.ravel()[:3].tolist() == [0, 0, 7]


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "ceil"),
    [
        ((2, 2, 2), (2, 2, 2), (1, 1, 1), False),
        ((2, 2, 2), (2, 2, 2), (1, 1, 1), True),
        ((2, 2, 2), (1, 1, 1), (1, 2, 3), False),
        ((3, 4, 5), (1, 2, 3), (1, 1, 1), True),
    ],
)
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_max_pool(size, stride, dilation, ceil, vector_bytes):
    x = normal(2, 19, 5, 7, 9) - 3
    y = value(
        lambda x: ops.max_pool(x, size, stride, dilation, ceil=ceil), x, settings=Settings(vector_bytes=vector_bytes)
    )
    rounding = np.ceil if ceil else np.floor
    spans = (np.array(size) - 1) * dilation + 1
    assert y.shape[2:] == tuple(rounding((x.shape[2:] - spans) / stride) + 1)
    for at in np.ndindex(y.shape[2:]):
        window = map(slice, np.multiply(at, stride), np.multiply(at, stride) + spans, dilation)
        assert_close(y[..., *at], x[..., *window].max((2, 3, 4)))


@pytest.mark.parametrize("fill", [1.0, -np.inf])
def test_a_tied_window_sends_its_gradient_to_its_own_first_voxel(fill):
    dx = gradient(
        lambda x: ops.max_pool(x, (1, 2, 2)), np.full((1, 1, 1, 2, 4), fill), np.reshape([3.0, 5.0], (1, 1, 1, 1, 2))
    )
    assert dx[0, 0, 0].tolist() == [[3, 0, 5, 0], [0, 0, 0, 0]]


def test_average_pool_leaves_out_padding_unless_asked():
    x, padding = normal(1, 5, 4, 5, 6), ((1, 1),) * 3
    sums, counts = (scipy.ndimage.uniform_filter(a, (1, 1, 3, 3, 3), mode="constant") for a in (x, np.ones_like(x)))
    assert_close(value(lambda x: ops.average_pool(x, (3, 3, 3), (1, 1, 1), padding), x), sums / counts)
    assert_close(value(lambda x: ops.average_pool(x, (3, 3, 3), (1, 1, 1), padding, count_padding=True), x), sums)


def test_resize():
    x = normal(1, 5, 3, 4, 5)
    assert_close(value(lambda x: ops.resize(x, (3, 8, 15)), x), x.repeat(2, 3).repeat(3, 4))
    want = scipy.ndimage.zoom(x, (1, 1, 2, 1, 3), order=1, mode="nearest", grid_mode=True)
    assert_close(value(lambda x: ops.resize(x, (6, 4, 15), "linear", "half_pixel"), x), want)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "edge"])
def test_border(mode):
    x, padding = normal(2, 19, 3, 4, 5), [(0, 2), (1, 0), (3, 1)]
    want = np.pad(x, [(0, 0), (0, 0), *padding], mode.replace("zeros", "constant"))
    assert_close(value(lambda x: ops.pad(x, padding, mode), x), want)


def test_unstack_takes_the_channel_fastest():
    x = normal(2, 18, 2, 3, 4)
    want = x.reshape(2, 1, 2, 3, 3, 2, 3, 4).transpose(0, 4, 5, 1, 6, 2, 7, 3).reshape(2, 3, 2, 6, 12)
    assert_close(value(lambda x: ops.unstack(x, (1, 2, 3)), x), want)


@pytest.mark.parametrize(("dtype", "vector_bytes"), [("float32", 16), ("float32", None), ("float64", None)])
@pytest.mark.parametrize("count", [1, 3, 7])
def test_pixel_shuffle_takes_the_channel_slowest(count, dtype, vector_bytes):
    x = normal(2, count * 6, 2, 3, 4)
    want = x.reshape(2, count, 1, 2, 3, 2, 3, 4).transpose(0, 1, 5, 2, 6, 3, 7, 4).reshape(2, count, 2, 6, 12)
    got = value(lambda x: ops.pixel_shuffle(x, (1, 2, 3)), x, settings=Settings(dtype, vector_bytes=vector_bytes))
    assert np.array_equal(got, want.astype(dtype))


def test_pixel_shuffle_reorders_the_weights_of_a_convolution_before_it():
    x, w, bias = normal(2, 3, 2, 3, 4), normal(3, 18, 1, 1, 1), normal(1, 18, 1, 1, 1)
    want = value(lambda y: ops.pixel_shuffle(y, (1, 2, 3)), reference.conv(x, w) + bias)
    assert_close(value(lambda x, w, bias: ops.pixel_shuffle(ops.conv(x, w) + bias, (1, 2, 3)), x, w, bias), want)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gelu_is_right_far_into_both_tails(name, dtype):
    x = np.r_[np.linspace(-12, 12, 19 * 200 - 3), -1e9, 1e9, np.nan].astype(dtype).reshape(1, 19, 2, 4, 25)
    got, eps = value(getattr(ops, name), x, settings=Settings(dtype)), np.finfo(dtype).eps
    np.testing.assert_allclose(got, reference_networks.FUNCTIONS[name](x.astype(float)), 4 * eps, 16 * eps)


@pytest.mark.parametrize("count", [3, 19, 96])
def test_layer_norm_survives_a_large_mean(count):
    x = (normal(2, count, 2, 3, 5) + 100).astype("f").astype(float)
    want = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-2) * 2 - 1
    assert abs(value(lambda x: ops.layer_norm(x, 2.0, -1.0, 1e-2), x) - want).max() < 5e-4


def test_l2_norm_of_zeros_has_no_gradient():
    x = channels(3, -4) * np.array([0, 1])
    assert_close(value(lambda x: ops.l2_norm(x, "c"), x).ravel(), np.array([0.0, 5]))
    dx = gradient(lambda x: ops.l2_norm(x, "c"), x, np.ones((1, 1, 1, 1, 2)))
    assert_close(dx.ravel(), np.array([0, 0.6, 0, -0.8]))


def test_blur_pool_mirrors_the_border():
    row = np.array([4.0, -8, 0, 16, 12]).reshape(1, 1, 1, 1, 5)
    assert_close(value(lambda x: ops.blur_pool(x, (3, 1, 3), (1, 1, 2)), row).ravel(), np.array([-2.0, 2, 14]))


@given(st.lists(st.sampled_from([1, 2, 3, 8, 16, 20, 32]), min_size=2, max_size=4))
def test_concat_alone_and_into_a_convolution(widths):
    parts, w = [normal(2, c, 2, 3, 5) + i for i, c in enumerate(widths)], normal(sum(widths), 5, 1, 3, 3)
    want = np.concatenate(parts, 1)
    assert_close(value(lambda *x: ops.concat(x), *parts), want)
    for algorithm in ("direct", "winograd"):
        got = value(lambda w, *x: ops.conv(ops.concat(x), w), w, *parts, settings=Settings(algorithm=algorithm))
        assert_close(got, reference.conv(want, w))


def test_concat_broadcasts_a_scalar_and_sums_its_gradient():
    x, dy = normal(2, 3, 2, 3, 4), normal(2, 4, 2, 3, 4)
    assert (value(lambda *x: ops.concat(x), x, channels(7))[:, 3] == 7).all()
    got = gradient(lambda s: ops.concat([ops.constant(x), s]), channels(7), dy)
    assert got.item() == pytest.approx(dy[:, 3].sum(), rel=1e-5)


@pytest.mark.parametrize("axes", ["n", "c", "z", "yx", "zyx", "nc", "nczyx"])
def test_sum_takes_the_named_axes_even_when_sizes_are_equal(axes):
    x = normal(3, 3, 3, 3, 3)
    assert_close(value(lambda x: ops.sum_over(x, axes), x), x.sum(tuple(map("nczyx".index, axes)), keepdims=True))


def test_normalisations():
    x, scale, shift = 3 + normal(2, 18, 3, 4, 5), normal(1, 18, 1, 1, 1), -normal(1, 18, 1, 1, 1)

    def standard(a, axes):
        return ((a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 1e-5)).reshape(x.shape)

    assert_close(
        value(lambda *a: ops.batch_norm(*a, 1e-5)[0], x, scale, shift), standard(x, (0, 2, 3, 4)) * scale + shift
    )
    for groups in (1, 3, 18):
        got = value(lambda x, a, b, groups=groups: ops.group_norm(x, groups, a, b, 1e-5), x, scale, shift)
        assert_close(got, standard(x.reshape(2, groups, -1), 2) * scale + shift)


@pytest.mark.parametrize("algorithm", ["direct", "winograd", "fft"])
def test_transposed_convolution_is_the_adjoint(algorithm):
    geometry = {"stride": (1, 2, 3), "padding": ((1, 0), (1, 1), (0, 1))}
    x, w = normal(2, 5, 3, 4, 5), normal(5, 19, 2, 3, 2)
    y = value(
        lambda *a: ops.conv_transpose(*a, output_padding=(0, 1, 2), **geometry),
        x,
        w,
        settings=Settings(algorithm=algorithm),
    )
    assert y.shape == (2, 19, 3, 8, 15)
    assert_close(y, reference.conv_gradients(np.zeros(y.shape), w.swapaxes(0, 1), x, **geometry)[0])


def test_groups():
    x, w = normal(1, 6, 3, 4, 5), normal(2, 9, 1, 3, 3)
    want = np.concatenate([reference.conv(x[:, 2 * g : 2 * g + 2], w[:, 3 * g : 3 * g + 3]) for g in range(3)], 1)
    assert_close(value(lambda *a: ops.conv(*a, groups=3), x, w), want)


def test_dropout_masks_are_fresh_fair_and_shared_with_the_gradient():
    ones = np.ones((2, 19, 5, 20, 30))

    def mask(seed, salt=0, **settings):
        return value(lambda x, s: ops.dropout(x, 0.25, s, salt), ones, channels(seed), settings=Settings(**settings))

    first = mask(1)
    assert set(np.unique(first)) == {0, 4}
    assert first.mean() == pytest.approx(1, abs=0.02)
    for other in (mask(2), mask(1, salt=1), *(np.roll(first, 1, axis) for axis in range(5))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015
    assert (mask(1, threads=1, vector_bytes=16) == first).all()
    assert (gradient(lambda x: ops.dropout(x, 0.25, ops.constant(channels(1)), 0), ones, ones) == first).all()
    with pytest.raises(ops.ShapeError, match="above 0"):
        ops.dropout(ops.variable("x", ones.shape), 0, ops.constant(channels(1)), 0)


@pytest.mark.parametrize(("count", "groups"), [(1, None), (3, 3), (18, None), (18, 3), (40, 40)])
def test_normalisations_keep_their_variance_under_a_large_mean(count, groups):
    """In value, and in the gradients of the input and the scale. No groups stands for batch normalisation."""
    x = (30000 + 10 * normal(2, count, 6, 9, 37)).round()
    dy, scale = np.random.default_rng(0).standard_normal(x.shape), np.ones((1, count, 1, 1, 1))

    def mean(a):
        if groups is None:
            return a.mean((0, 2, 3, 4), keepdims=True)
        return a.reshape(2, groups, -1).mean(2).repeat(count // groups, 1)[..., None, None, None]

    deviation = np.sqrt(mean((x - mean(x)) ** 2) + 1e-5)
    y = (x - mean(x)) / deviation
    dy += y  # So that the variance matters to the gradient.
    a, b = ops.variable("x", x.shape), ops.variable("scale", scale.shape)
    out = ops.group_norm(a, groups, b, 0.0, 1e-5) if groups else ops.batch_norm(a, b, 0.0, 1e-5)[0]
    dx, d_scale = vjp({out: ops.constant(dy)}, [a, b])
    got = run({"y": out, "dx": dx, "d_scale": d_scale}, {"x": x, "scale": scale})
    assert_close(got["y"], y, 2e-4)
    assert_close(got["dx"], (dy - mean(dy) - y * mean(dy * y)) / deviation, 2e-4)
    assert_close(got["d_scale"], (dy * y).sum((0, 2, 3, 4), keepdims=True), 2e-4)


@pytest.mark.parametrize("exponent", [0, 1, 2, 5, -3, 1001, 1.5, 2.5, 0.5, -0.5])
def test_powers_agree_with_numpy_at_zero_and_below(exponent):
    x = channels(-1.03, -1, 0, 0.97, 1.02)
    with np.errstate(all="ignore"):
        want, slope = x**exponent, exponent * x ** (exponent - 1) if exponent else 0 * x
    np.testing.assert_allclose(value(lambda x: x**exponent, x), want, rtol=1e-3)
    got = gradient(lambda x: x**exponent, x, np.ones(x.shape))
    np.testing.assert_allclose(got, slope, rtol=1e-3)
