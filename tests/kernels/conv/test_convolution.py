from dataclasses import replace

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, run
from znn.engine import ops
from znn.engine.graph.derivatives import vjp
from znn.engine.kernels.conv.schedule import Schedule
from znn.engine.runtime import costs
from znn.engine.runtime.settings import Settings

ALGORITHMS = ["direct", "winograd", "fft"]
SAME = ((1, 1),) * 3


def check(shape, outputs, taps, settings, tolerance=2e-5, **geometry):
    """All three passes, with the weight gradient both beside the input gradient and alone."""
    rng = np.random.default_rng(0)
    arrays = {"x": rng.standard_normal(shape), "w": rng.standard_normal((shape[1], outputs, *taps))}
    x, w = (ops.variable(name, array.shape) for name, array in arrays.items())
    y = ops.conv(x, w, **geometry)
    arrays["dy"], dy = rng.standard_normal(y.shape), ops.variable("dy", y.shape)
    dx, dw = vjp({y: dy}, [x, w])
    got = run({"y": y, "dx": dx, "dw": dw, "alone": vjp({y: dy}, [w])[0]}, arrays, settings)
    want_dx, want_dw = reference.conv_gradients(*arrays.values(), **geometry)
    assert_close(got["y"], reference.conv(arrays["x"], arrays["w"], **geometry), tolerance)
    assert_close(got["dx"], want_dx, tolerance)
    assert_close(got["dw"], want_dw, tolerance)
    assert_close(got["alone"], want_dw, tolerance)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "geometry"),
    [
        ((2, 19, 9, 14, 23), 37, (3, 3, 3), {"padding": SAME}),
        ((1, 1, 7, 10, 21), 16, (3, 3, 3), {}),
        ((1, 70, 3, 17, 13), 3, (1, 3, 3), {"padding": ((0, 0), (2, 0), (1, 3))}),
        ((3, 20, 4, 5, 6), 83, (1, 1, 1), {}),
        ((1, 5, 9, 20, 27), 6, (2, 4, 5), {"dilation": (3, 2, 4), "padding": SAME}),
        ((1, 17, 11, 12, 15), 18, (3, 3, 3), {"stride": (1, 2, 3), "padding": SAME}),
        ((2, 3, 6, 13, 16), 5, (2, 1, 3), {"stride": (2, 3, 2), "dilation": (1, 1, 2)}),
        ((1, 4, 9, 12, 30), 7, (7, 3, 9), {}),
    ],
)
def test_all_passes_match_the_reference(algorithm, shape, outputs, taps, geometry):
    check(shape, outputs, taps, Settings(algorithm=algorithm), **geometry)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("dtype", "vector_bytes"), [("float32", 16), ("float32", 32), ("float32", 64), ("float64", None)]
)
def test_every_vector_width_and_type(algorithm, dtype, vector_bytes):
    settings = Settings(dtype, algorithm=algorithm, vector_bytes=vector_bytes)
    check((1, 21, 6, 9, 14), 43, (3, 3, 3), settings, 2e-5 if dtype == "float32" else 1e-13, padding=SAME)


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
@pytest.mark.parametrize(("block", "shared", "threads"), [(1, False, 1), (5, False, 3), (7, True, 3), (1000, True, 64)])
def test_any_block_and_share_of_work(algorithm, block, shared, threads, monkeypatch):
    choose = costs.choose
    monkeypatch.setattr(costs, "choose", lambda *args: replace(choose(*args), block=block, shared=shared))
    check((2, 19, 9, 14, 23), 37, (3, 3, 3), Settings(threads=threads, algorithm=algorithm), padding=SAME)


@pytest.mark.parametrize(
    ("vector_bytes", "algorithm"), [(16, "direct"), (32, "winograd"), (64, "direct"), (None, "fft")]
)
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "geometry"),
    [
        (75, 1, 1, {"padding": SAME}),
        (3, 1, 1, {"stride": (1, 2, 2), "padding": SAME}),
        (20, 1, 1, {"dilation": (1, 2, 3)}),
        (9, 1, 2, {}),
        (17, 4, 5, {"padding": SAME}),
    ],
)
def test_groups_are_separate_convolutions(groups, inputs, outputs, geometry, vector_bytes, algorithm):
    rng = np.random.default_rng(0)
    arrays = {
        "x": rng.standard_normal((2, groups * inputs, 4, 9, 14)),
        "w": rng.standard_normal((inputs, groups * outputs, 3, 3, 3)),
    }
    x, w = (ops.variable(name, array.shape) for name, array in arrays.items())
    y = ops.conv(x, w, groups=groups, **geometry)
    arrays["dy"], dy = rng.standard_normal(y.shape), ops.variable("dy", y.shape)
    nodes = dict(zip(("y", "dx", "dw", "alone"), [y, *vjp({y: dy}, [x, w]), *vjp({y: dy}, [w])], strict=True))
    got = run(nodes, arrays, Settings(algorithm=algorithm, vector_bytes=vector_bytes))
    each = zip(*(np.split(array, groups, 1) for array in arrays.values()), strict=True)
    wants = [(reference.conv(*group[:2], **geometry), *reference.conv_gradients(*group, **geometry)) for group in each]
    for name, index in zip(nodes, (0, 1, 2, 2), strict=True):
        assert_close(got[name], np.concatenate([want[index] for want in wants], 1))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("widths", "outputs"), [((21, 21), 19), ((16, 3), 2), ((28, 12, 6), 3), ((1, 2, 1), 19)])
def test_a_concatenation_of_any_widths(algorithm, widths, outputs):
    rng = np.random.default_rng(0)
    arrays = {f"x{i}": rng.standard_normal((2, width, 4, 9, 14)) for i, width in enumerate(widths)}
    joined, x = (
        np.concatenate(list(arrays.values()), 1),
        ops.concat([ops.variable(n, a.shape) for n, a in arrays.items()]),
    )
    arrays["w"], w = rng.standard_normal(shape := (sum(widths), outputs, 3, 3, 3)), ops.variable("w", shape)
    y = ops.conv(x, w, padding=SAME)
    arrays["dy"], dy = rng.standard_normal(y.shape), ops.variable("dy", y.shape)
    got = run({"y": y, "dw": vjp({y: dy}, [w])[0]}, arrays, Settings(algorithm=algorithm))
    assert_close(got["y"], reference.conv(joined, arrays["w"], padding=SAME))
    assert_close(got["dw"], reference.conv_gradients(joined, arrays["w"], arrays["dy"], padding=SAME)[1])


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@given(triples(1, 4), triples(1, 3), triples(1, 3), triples(0, 3), triples(0, 3), triples(0, 9), triples(1, 20))
def test_any_geometry(taps, stride, dilation, before, after, extra, sizes):
    space = [(k - 1) * d + 1 + more for k, d, more in zip(taps, dilation, extra, strict=True)]
    geometry = {"stride": stride, "dilation": dilation, "padding": tuple(zip(before, after, strict=True))}
    check((sizes[0] % 3 + 1, sizes[1], *space), sizes[2], taps, Settings(algorithm="direct"), **geometry)


@given(
    triples(1, 3), triples(1, 3), triples(0, 4), triples(0, 4), triples(0, 30), triples(0, 5),
    st.sampled_from([2, 5, 16, 21, 40]), st.booleans(), st.sampled_from(["depthwise", "dense", "strided"]),
)  # fmt: skip
def test_any_part_of_a_convolution_that_reads_in_place(taps, dilation, before, after, extra, skip, width, up, kind):
    rng, groups = np.random.default_rng(0), width if kind == "depthwise" else 1
    stride = (1, 2, 3) if kind == "strided" else (1, 1, 1)
    space = [(k - 1) * d + 1 + more for k, d, more in zip(taps, dilation, (extra[0] % 4, *extra[1:]), strict=True)]
    geometry = {"stride": stride, "dilation": dilation, "padding": tuple(zip(before, after, strict=True))}
    image, w = rng.standard_normal((2, width, *space)), rng.standard_normal((width // groups, width, *taps))
    full = w * np.eye(width)[..., None, None, None] if groups > 1 else w
    x, want = ops.variable("x", image.shape), reference.conv(image, full, **geometry)
    y = ops.conv(x, ops.constant(w), groups=groups, **geometry)
    if up:
        image, want = want, reference.conv_gradients(image, full, want, **geometry)[0]
        (y,) = vjp({y: ops.variable("x", y.shape)}, [x])
    spans = [range(min(first, size - 1), size) for first, size in zip(skip, y.shape[2:], strict=True)]
    regions = {"y": (range(2), range(width), *spans)}
    got = run({"y": y + 1}, {"x": image}, Settings(algorithm="direct"), regions)["y"]
    assert_close(got, want[..., *(slice(span.start, None) for span in spans)] + 1)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("vectors", [1.5, 2.5, 3.25, 5.5])
def test_outputs_that_end_in_half_a_vector(vectors, algorithm, vector_bytes):
    settings = Settings(algorithm=algorithm, vector_bytes=vector_bytes)
    check((1, 12, 2, 5, 11), int(vectors * vector_bytes / 4), (1, 3, 3), settings)


@pytest.mark.parametrize(("width", "taps", "vector_bytes"), [(7, 11, 64), (3, 9, 32), (9, 11, 32), (5, 27, 16)])
def test_long_depthwise_kernels(width, taps, vector_bytes):
    rng = np.random.default_rng(0)
    image, w = rng.standard_normal((1, width, 2, 3, 45)), rng.standard_normal((1, width, 1, 2, taps))
    y = ops.conv(ops.variable("x", image.shape), ops.constant(w), groups=width)
    got = run({"y": y}, {"x": image}, Settings(algorithm="direct", vector_bytes=vector_bytes))["y"]
    assert_close(got, reference.conv(image, w * np.eye(width)[..., None, None, None]))


@pytest.mark.parametrize("widths", [(16, 24), (32, 8), (16, 16, 3)])
def test_a_depthwise_convolution_of_a_concatenation(widths):
    rng = np.random.default_rng(0)
    arrays = {f"x{i}": rng.standard_normal((1, width, 4, 9, 27)) for i, width in enumerate(widths)}
    x, w = (
        ops.concat([ops.variable(n, a.shape) for n, a in arrays.items()]),
        rng.standard_normal((1, sum(widths), 3, 3, 3)),
    )
    got = run({"y": ops.conv(x, ops.constant(w), padding=SAME, groups=sum(widths))}, arrays)["y"]
    full = w * np.eye(sum(widths))[..., None, None, None]
    assert_close(got, reference.conv(np.concatenate(list(arrays.values()), 1), full, padding=SAME))


@pytest.mark.parametrize(
    ("taps", "groups"), [((3, 3, 3), (4, 6, 6)), ((5, 5, 5), (2, 4, 4)), ((1, 3, 3), (1, 4, 8)), ((1, 4, 5), (1, 5, 6))]
)
def test_the_largest_winograd_tiles_stay_accurate(taps, groups, monkeypatch):
    monkeypatch.setattr(costs, "choose", lambda *args: Schedule(*args[:3], "winograd", groups, 8))
    check((1, 32, 9, 30, 35), 32, taps, Settings(), 3e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("inputs", [1, 2, 4, 6, 8, 48])
@pytest.mark.parametrize("outputs", [1, 2, 3, 5])
def test_few_output_channels_fold_into_one_vector(dtype, inputs, outputs):
    check((1, inputs, 2, 4, 11), outputs, (1, 2, 3), Settings(dtype, algorithm="direct"))
