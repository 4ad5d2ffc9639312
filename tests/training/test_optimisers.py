import numpy as np
import pytest
from reference import assert_close
from znn.engine import ops
from znn.engine.runtime.settings import Settings
from znn.engine.training.step import SGD, AdamW, Muon, TrainStep

EXACT = Settings("float64")


@pytest.mark.parametrize("optimizer", [SGD(0.9, 0.1), AdamW(weight_decay=0.1)])
def test_optimisers_follow_their_formulas_and_resume_exactly(optimizer):
    w = np.random.default_rng(0).standard_normal((2, 19, 1, 3, 3))

    def start():
        return TrainStep(ops.variable("w", w.shape) ** 4, {"w": w}, optimizer=optimizer, settings=EXACT)

    train_step, want, average, first, second = start(), w, w, 0, 0
    for step in range(1, 5):
        resumed = start()
        resumed.restore(train_step.state())
        assert resumed.step([{}], 0.01, 0.8) == train_step.step([{}], 0.01, 0.8)
        assert (resumed.weights(averaged=True)["w"] == train_step.weights(averaged=True)["w"]).all()
        g = 4 * want**3
        if isinstance(optimizer, SGD):
            first = 0.9 * first - 0.01 * (g + 0.1 * want)
            want = want + first
        else:
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
            want = want - 0.01 * (first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8) + 0.1 * want)
        average = 0.8 * average + 0.2 * want
    assert_close(train_step.weights()["w"], want, 1e-12)
    assert_close(train_step.weights(averaged=True)["w"], average, 1e-12)


@pytest.mark.parametrize("shape", [(9, 19, 1, 3, 2), (8, 24, 1, 1, 1), (3, 19, 1, 3, 3)])
def test_muon_evens_out_the_singular_values_of_wide_layers_and_resumes_exactly(shape):
    w = np.random.default_rng(0).standard_normal(shape)

    def start(threads):
        loss, optimizer = ops.variable("w", shape) ** 4, Muon(weight_decay=0.1)
        return TrainStep(loss, {"w": w}, optimizer=optimizer, settings=Settings("float64", threads))

    train_step, want, first, second = start(1), w, 0, 0
    for step in range(1, 4):
        resumed = start(2)
        resumed.restore(train_step.state())
        train_step.step([{}], 0.01)
        resumed.step([{}], 0.01)
        assert (resumed.weights()["w"] == train_step.weights()["w"]).all()
        g = 4 * want**3
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
        direction = (0.9 * first + 0.1 * g) / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        if shape[0] >= 8:
            rows = direction.swapaxes(0, 1)
            left, values, right = np.linalg.svd(rows.reshape(shape[1], -1), full_matrices=False)
            values /= np.sum(values**4) ** 0.25
            for _ in range(3):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            direction = (left * values @ right).reshape(rows.shape).swapaxes(0, 1)
            direction *= 0.2 / np.sqrt(np.mean(direction**2))
        want = want - 0.01 * (direction + 0.1 * want)
    assert_close(train_step.weights()["w"], want, 1e-10)


def test_muon_leaves_a_layer_that_gets_no_gradient():
    w = np.random.default_rng(0).standard_normal((8, 24, 1, 1, 1))
    loss = ops.variable("w", w.shape) * ops.variable("x", (1,) * 5)
    train_step = TrainStep(loss, {"w": w}, optimizer=Muon(weight_decay=0), settings=EXACT)
    train_step.step([{"x": 0}], 0.1)
    assert (train_step.weights()["w"] == w).all()


def test_a_step_whose_loss_is_not_finite_changes_nothing():
    w = ops.variable("w", (1,) * 5)
    train_step = TrainStep(w * ops.variable("x", w.shape), {"w": np.ones(w.shape)})
    assert np.isnan(train_step.step([{"x": np.nan}], 0.1))
    assert train_step.weights()["w"].item() == 1
