from threading import Event
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np
from znn.datasets.box import Box
from znn.datasets.output import Output
from znn.datasets.volume import open_volume
from znn.engine.inference.blocks import Blocks
from znn.engine.inference.predictors.base import TileWork


def test_a_block_is_computed_while_the_next_is_read_and_the_last_is_stored(tmp_path):
    boxes = list(Box.of((5, 1, 1)).blocks((1, 1, 1)))
    began = {(stage, z): Event() for stage in ("read", "compute") for z in range(5)}
    inputs, held, recorded = WeakValueDictionary(), [], []

    def task(box, depth):
        z = box.start[0]

        def read():
            inputs[z] = voxels = np.zeros((1, 1))
            held.append(len(inputs))
            began["read", z].set()
            return voxels

        def compute(voxels):
            began["compute", z].set()
            assert z == 4 or began["read", z + 1].wait(30)
            yield box, np.ones((1, 1, 1, 1), "f4")

        return TileWork(read, compute)

    def store(box, voxels):
        assert box == boxes[-1] or began["compute", box.start[0] + 1].wait(30)
        return 0

    model = SimpleNamespace(network=SimpleNamespace(recurrent=False))
    pipeline = SimpleNamespace(volume=open_volume(np.zeros((5, 1, 1), "f4")), model=model)
    blocks = Blocks([pipeline], None, None, SimpleNamespace(uint8=False, keep_type=False), None, tmp_path)
    blocks.task = task
    blocks.write(Output(boxes, store, lambda box, *_: recorded.append(box), tmp_path))
    assert recorded == boxes and max(held) == 2
