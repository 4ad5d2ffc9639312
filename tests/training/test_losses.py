import numpy as np
import pytest
from scipy.special import log_expit, log_softmax
from znn.engine import ops
from znn.engine.graph.derivatives import grad
from znn.engine.runtime.program import Program
from znn.engine.runtime.settings import Settings
from znn.engine.training.losses import LOSSES, ON_LOGITS

SHAPE = (2, 3, 2, 3, 5)
VOXELS = 60


def dice(x, t, w):
    overlap, total = (((w > 0) * each).sum((0, 2, 3, 4)) for each in (x * t, x + t))
    return 1 - np.mean((2 * overlap + 1) / (total + 1))


REFERENCES = {
    "square": lambda x, t, w: (w * (x - t) ** 2).sum() / VOXELS,
    "square-square": lambda x, t, w: (w * (x - t) ** 2 * (abs(x - t) > 0.2)).sum() / VOXELS,
    "binomial": lambda x, t, w: -(w * (t * log_expit(x) + (1 - t) * log_expit(-x))).sum() / VOXELS,
    "softmax": lambda x, t, w: -(w * t * log_softmax(x, 1)).sum() / VOXELS,
    "dice": dice,
}


@pytest.mark.parametrize("name", LOSSES)
def test_value_masks_and_saturation(name):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(SHAPE) if name in ON_LOGITS else rng.random(SHAPE)
    t, w = rng.integers(0, 2, SHAPE).astype(float), rng.normal(1, 2, (2, 1, 2, 3, 5)).clip(0)
    nodes = [ops.variable(key, array.shape) for key, array in zip("xtw", (x, t, w), strict=True)]
    loss = LOSSES[name](*nodes)
    program = Program({"loss": loss, "gradient": grad(loss, nodes[:1])[0]}, Settings("float64", threads=1))

    for scaled, weight in (x, w), (x * 1e4, w), (x, w * 0):
        result = program.run({"x": scaled, "t": t, "w": weight})
        assert result["loss"].item() == pytest.approx(REFERENCES[name](scaled, t, weight))
        assert np.isfinite(result["gradient"]).all()
        assert not (result["gradient"] * (weight == 0)).any()
