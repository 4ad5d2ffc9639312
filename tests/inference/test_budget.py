"""The tiles that --memory leads to. Nothing here is computed: the plans say what they need."""

import itertools

import numpy as np
import pytest
from znn.engine import Predictor
from znn.engine.networks import layers
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network
from znn.engine.networks.presets import preset

UNET = preset("unet", widths=(16, 32, 64, 128))


def plan_for(network, shape, **keywords):
    return Predictor(Model(network, normalize="none"), threads=2, **keywords).plan(np.broadcast_to(np.uint8(0), shape))


def dense(size, channels, depth):
    names = ["image", *map(str, range(depth))]
    convolutions = [
        layers.Conv(name=name, inputs=(source,), channels=channels, size=(size,) * 3)
        for source, name in itertools.pairwise(names)
    ]
    return Network({"image": 1}, convolutions)


def test_little_memory_still_gets_deep_tiles():
    """Their slabs fit where a cube of that width would not, and they have half the halo."""
    depth, *plane = plan_for(UNET, (700, 600, 500), memory="1GB").tiling.tile
    assert depth > 3 * max(plane) and min(plane) >= 32


def test_a_smaller_tile_at_the_edge_needs_no_more_than_was_allowed():
    plan = plan_for(dense(3, 32, 3), (400, 130, 100), tile=(400, 100, 100), memory="1GB")
    assert max(plan.predictor.members[0].inner.plan(box).nbytes for box in plan.layout.blocks()) <= plan.tiling.nbytes


@pytest.mark.parametrize("size", [5, 7])
def test_transformed_weights_leave_room_for_a_tile(size):
    plan = plan_for(dense(size, 96, 8), (250, 260, 270), memory="1GB")
    assert plan.tiling.count < 1000 and plan.budget.overhead + plan.tiling.nbytes <= 1e9
