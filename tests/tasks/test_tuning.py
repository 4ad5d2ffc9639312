import numpy as np
import pytest
from znn.datasets.edges import NEAREST, ends
from znn.engine import segment
from znn.engine.tasks import get_task
from znn.engine.tasks.common.validation import ValidationData


def boxes(sureness):
    """The affinities and the ids of a row of boxes, each as sure as given."""
    truth = np.zeros((20, 24, 20 * len(sureness)), np.uint8)
    for n in range(len(sureness)):
        truth[6:14, 7:17, 20 * n + 5 : 20 * n + 14] = n + 1
    levels, values = np.array([0, *sureness], np.float32)[truth], np.zeros((3, *truth.shape), np.float32)
    for channel, offset in zip(values, NEAREST, strict=True):
        here, there = ends(truth.shape, offset)
        channel[here] = np.minimum(levels[here], levels[there])
    return values, truth


def tuned(sureness):
    values, truth = boxes(sureness)
    return get_task("affinities").validate(ValidationData([values], [truth])).segmentation


@pytest.mark.parametrize("sureness, min_peak", [(1, 0.98), (0.996, 0.94), (0.98, 0.833), (0.8, 0.68)])
def test_the_least_peak_follows_how_sure_the_network_is_of_true_objects(sureness, min_peak):
    assert tuned([sureness] * 4)["min_peak"] == pytest.approx(min_peak)


@pytest.mark.parametrize("validated, kept", [([1, 1, 1, 1], 2), ([1, 1, 1, 0.9], 3)])
def test_a_sure_network_drops_fainter_objects_unless_validation_has_a_true_one(validated, kept):
    settings = {name: value for name, value in tuned(validated).items() if name != "flat"}
    assert segment(boxes([1, 0.9, 0.99])[0], task="affinities", **settings).max() == kept
