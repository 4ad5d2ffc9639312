import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from reference import assert_close, run
from znn.engine import ops
from znn.engine.graph.derivatives import vjp
from znn.engine.runtime.settings import Settings

SIZE, STRIDE, PADDING = (2, 2, 3), (1, 2, 2), ((1, 0), (1, 1), (2, 1))


def windows(array, border):
    """Each as one axis, in the order that settles ties."""
    every = sliding_window_view(np.pad(array, ((0, 0), (0, 0), *PADDING), constant_values=border), SIZE, (2, 3, 4))
    some = every[:, :, :: STRIDE[0], :: STRIDE[1], :: STRIDE[2]]
    return some.swapaxes(5, 7).reshape(*some.shape[:5], -1)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("channels", [1, 3, 19])
def test_max_pooling_of_ties_infinities_and_nan(vector_bytes, channels):
    rng, shape = np.random.default_rng(0), (2, channels, 4, 7, 37)
    odd = rng.choice(np.float32([np.nan, np.inf, 1e30, -1, -np.inf]), shape, p=[0.02, 0.02, 0.02, 0.14, 0.8])
    tied = rng.integers(-3, 0, shape).astype(float)
    x, t = ops.variable("odd", shape), ops.variable("tied", shape)
    y, pooled = (ops.max_pool(each, SIZE, STRIDE, padding=PADDING) for each in (x, t))
    dy = rng.standard_normal(y.shape)
    outputs = {"y": y, "dt": vjp({pooled: ops.variable("dy", y.shape)}, [t])[0]}
    got = run(outputs, {"odd": odd, "tied": tied, "dy": dy}, Settings(vector_bytes=vector_bytes))
    np.testing.assert_array_equal(got["y"], windows(odd, -np.inf).max(-1))
    places = windows(np.arange(tied.size).reshape(shape), -1)
    winners = np.take_along_axis(places, windows(tied, -np.inf).argmax(-1, keepdims=True), -1)
    assert_close(got["dt"], np.bincount(winners.ravel(), dy.ravel(), tied.size).reshape(shape))
