import numpy as np
import pytest
import scipy.special
from reference import assert_close, run
from znn.engine import ops
from znn.engine.kernels import epilogue
from znn.engine.runtime.program import Program
from znn.engine.runtime.settings import Settings

FUNCTIONS = {
    "exp": (ops.exp, np.exp),
    "log": (ops.log, np.log),
    "log1p": (ops.log1p, np.log1p),
    "sqrt": (ops.sqrt, np.sqrt),
    "sigmoid": (ops.sigmoid, scipy.special.expit),
    "softplus": (ops.softplus, lambda x: np.logaddexp(0, x)),
    "tanh": (ops.tanh, np.tanh),
    "erf": (ops.erf, scipy.special.erf),
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "leaky_relu": (lambda x: ops.leaky_relu(x, 0.1), lambda x: np.where(x > 0, x, 0.1 * x)),
    "elu": (lambda x: ops.elu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    "negative elu": (lambda x: ops.elu(x, -2), lambda x: np.where(x > 0, x, -2 * np.expm1(x))),
    "clip": (lambda x: ops.clip(x, -0.5, 6), lambda x: x.clip(-0.5, 6)),
    "soft_sign": (ops.soft_sign, lambda x: x / (1 + abs(x))),
}
WIDTHS = [("float32", 16), ("float32", 32), ("float32", 64), ("float64", None)]


@pytest.mark.parametrize(("dtype", "vector_bytes"), WIDTHS)
def test_functions_match_numpy_from_tiny_to_huge(dtype, vector_bytes):
    magnitudes = [*np.geomspace(1e-12, 80, 500), 0, 1, 1e4, 1e30, np.nan]
    values = np.outer([1, -1], magnitudes).astype(dtype).reshape(1, 101, 1, 2, 5)
    x = ops.variable("x", values.shape)
    settings = Settings(dtype, vector_bytes=vector_bytes)
    got = run({name: f(x) for name, (f, _) in FUNCTIONS.items()}, {"x": values}, settings)
    eps = np.finfo(dtype).eps
    with np.errstate(all="ignore"):
        for name, (_, plain) in FUNCTIONS.items():
            absolute = 4 * eps if name.endswith(("tanh", "elu")) else 1e-37
            np.testing.assert_allclose(got[name], plain(values.astype(float)), 4 * eps, absolute, err_msg=name)


@pytest.mark.parametrize(("dtype", "vector_bytes"), WIDTHS)
@pytest.mark.parametrize("channels", [1, 3, 37, 96])
def test_broadcasts_and_totals(dtype, vector_bytes, channels):
    rng = np.random.default_rng(0)
    shapes = {
        "x": (2, channels, 3, 5, 70),
        "c": (1, channels, 1, 1, 1),
        "v": (2, 1, 3, 5, 70),
        "r": (1, channels, 3, 1, 70),
    }
    arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    x, c, v, r = (ops.variable(name, shape) for name, shape in shapes.items())
    y, want = x * c + v - r + 0.5, arrays["x"] * arrays["c"] + arrays["v"] - arrays["r"] + 0.5
    outputs = {"y": y} | {axes: ops.sum_over(y, axes) for axes in ("zyx", "nzyx")}
    got = run(outputs, arrays, Settings(dtype, vector_bytes=vector_bytes))
    assert_close(got["y"], want)
    assert_close(got["zyx"], want.sum((2, 3, 4), keepdims=True))
    assert_close(got["nzyx"], want.sum((0, 2, 3, 4), keepdims=True))


@pytest.mark.parametrize(("dtype", "vector_bytes"), WIDTHS)
@pytest.mark.parametrize("channels", [2, 3, 7, 16, 37])
def test_softmax_is_one_pass(dtype, vector_bytes, channels):
    values = np.random.default_rng(0).standard_normal((2, channels, 3, 5, 7)) * 5 - 200
    x = ops.variable("x", values.shape)
    outputs = {"y": ops.softmax(x), "total": ops.sum_over(ops.log_softmax(x), "zyx")}
    got = run(outputs, {"x": values}, Settings(dtype, vector_bytes=vector_bytes))
    assert_close(got["y"], scipy.special.softmax(values, 1))
    assert_close(got["total"], scipy.special.log_softmax(values, 1).sum((2, 3, 4), keepdims=True))
    assert len(Program({"y": outputs["y"]}).plan().groups) == 1


def test_a_total_of_millions_does_not_drift():
    x = ops.variable("x", (1, 1, 100, 200, 200))
    total = run({"mean": ops.mean_over(x, "zyx")}, {"x": np.full(x.shape, 0.1, np.float32)}, Settings(threads=1))
    assert total["mean"].item() == pytest.approx(0.1, rel=2e-6)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("channels", [3, 35, 48])
def test_stores_that_pass_the_cache(channels, vector_bytes, monkeypatch):
    """Rows of an odd length start both on and off a cache line."""
    monkeypatch.setattr(epilogue, "_FAR_LARGER_THAN_CACHE", 0)
    values = np.random.default_rng(0).standard_normal((1, channels, 3, 4, 22))
    x = ops.variable("x", values.shape)
    outputs = {"a": x + 1, "b": x * 2, "c": ops.take(x, x=slice(21)) - 1, "d": ops.max_pool(x, (1, 1, 2)) * 3}
    got = run(outputs, {"x": values}, Settings(vector_bytes=vector_bytes))
    assert_close(got["a"], values + 1)
    assert_close(got["b"], values * 2)
    assert_close(got["c"], values[..., :21] - 1)
    assert_close(got["d"], np.maximum(values[..., ::2], values[..., 1::2]) * 3)


@pytest.mark.parametrize(("dtype", "vector_bytes"), WIDTHS)
@pytest.mark.parametrize("widths", [(1, 2), (21, 1, 13), (3,) * 9])
def test_pointwise_steps_follow_a_concatenation(widths, dtype, vector_bytes):
    rng = np.random.default_rng(0)
    arrays = {f"x{i}": rng.standard_normal((2, width, 3, 4, 9)) for i, width in enumerate(widths)}
    x, want = ops.concat([ops.variable(n, a.shape) for n, a in arrays.items()]), np.concatenate([*arrays.values()], 1)
    got = run({"y": x * 2, "total": ops.sum_over(x, "zyx")}, arrays, Settings(dtype, vector_bytes=vector_bytes))
    assert_close(got["y"], want * 2)
    assert_close(got["total"], want.sum((2, 3, 4), keepdims=True))
