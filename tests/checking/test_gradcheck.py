import json
from dataclasses import dataclass

import numpy as np
import pytest
from znn.engine import ops
from znn.engine.checking import api
from znn.engine.checking.cases import Case
from znn.engine.ops import pointwise
from znn.engine.ops.pointwise import Pointwise

SMALL = ((2, 4, 1, 2, 3),)


@pytest.mark.slow
def test_every_op_and_loss_passes(znn):
    result = znn("gradcheck", "--json")
    checks = json.loads(result.stdout)["checks"]
    assert result.exit_code == 0
    assert {"lrn", "unstack", "recurrent", "conv/direct", "conv/winograd", "conv/fft", "loss/dice"} <= set(checks)
    assert max(row[mode] for row in checks.values() for mode in ("vjp", "jvp", "hvp")) < 1e-6


def only(monkeypatch, function):
    monkeypatch.setattr(api, "cases", lambda: {"planted": Case(function, SMALL)})


@pytest.mark.parametrize("factor", [1.001, 0, np.nan])
def test_a_planted_gradient_fails_the_command(znn, monkeypatch, factor):
    only(monkeypatch, ops.tanh)
    assert znn("gradcheck").exit_code == 0
    monkeypatch.setitem(pointwise.RULES, "tanh", [lambda d, y, x: d * (1 - y * y) * factor])
    result = znn("gradcheck")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "planted" in result.stderr


def test_a_nan_value_fails_and_its_json_is_valid(znn, monkeypatch):
    only(monkeypatch, ops.log)
    result = znn("gradcheck", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["checks"]["planted"]["vjp"] is None


def errors(function, gradient):
    """Of `function`, with `gradient(x, y, dy)` in place of its reverse rule."""

    @dataclass(frozen=True)
    class Planted(Pointwise):
        def jvp(self, node, i, tangent):
            return tangent if i == 2 else None

        def vjp(self, node, i, dy, wanted):
            return gradient(node.inputs[3], node, dy) if i == 3 else None

    def planted(x):
        return Planted("where_greater")(*map(pointwise.as_node, (1, 0)), function(x), x)

    return api.check_case(Case(planted, SMALL))


def test_libnd4j_lrn_gradient_is_caught():
    band = ops.constant((abs(np.arange(4)[:, None] - np.arange(4)) <= 1).astype(float)[:, :, None, None, None])

    def lrn(x):
        return ops.lrn(x, depth=1, bias=1, alpha=1, beta=0.5)

    def gradient(x, g, inside, outside):
        d = ops.conv(x * x, band) + 1
        return g * d**-0.5 - outside * x * ops.conv(inside * x * d**-1.5, band)

    assert errors(lrn, lambda x, y, g: gradient(x, g, g, 1)).vjp < 1e-6
    assert errors(lrn, lambda x, y, g: gradient(x, g, 1, g)).vjp > 1e-2


def test_convnetsharp_softmax_gradient_is_caught():
    """It takes the class from the upstream gradient's peak, which is right only if that is one-hot."""

    def one_hot_rule(x, p, g):
        peak = ops.softmax(ops.stop_gradient(g) * 1e6)
        return p * (peak - ops.sum_over(peak * p, "c")) * ops.sum_over(peak * g, "c")

    assert errors(ops.softmax, lambda x, p, g: p * (g - ops.sum_over(g * p, "c"))).vjp < 1e-6
    assert errors(ops.softmax, one_hot_rule).vjp > 1e-2
