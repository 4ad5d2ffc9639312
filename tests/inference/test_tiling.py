from math import prod
from types import SimpleNamespace

import pytest
from znn.engine.inference.memory import machine_memory, parse_size
from znn.engine.inference.predictor import Cost
from znn.engine.inference.tiling import choose_tiling


@pytest.mark.parametrize("shape", [(5000, 6000, 7000), (30, 4001, 3999), (257, 300, 900)])
@pytest.mark.parametrize("halo", [(40, 40, 40), (4, 90, 90), (0, 94, 94)])
def test_the_tile_wastes_little_more_than_the_best_that_fits(shape, halo):
    def seen(tile, share=1):
        return prod(min(side + share * extra, length) for side, extra, length in zip(tile, halo, shape, strict=True))

    def work(tile):
        return seen(tile, 0.5) * prod(-(-length // side) for side, length in zip(tile, shape, strict=True))

    def cost(box):
        return Cost(seen(box.shape, 0.5) * 1e-6, seen(box.shape) * 200, 0)

    tiling = choose_tiling(SimpleNamespace(shape=shape, grain=(1, 8, 8), halo=halo, cost=cost), 10**9, (0, 0))
    sides = [{-(-length // count) for count in range(1, 80)} | {1} for length in shape]
    tiles = ((z, y, x) for z in sides[0] for y in sides[1] for x in sides[2] if 0.7 < y / x < 1.4 or y == shape[1])
    assert tiling.nbytes <= 10**9
    assert work(tiling.tile) <= 1.1 * min(work(tile) for tile in tiles if seen(tile) * 200 <= 10**9)


def test_sizes_and_cgroup_limits(tmp_path):
    assert [parse_size(size) for size in ("2GB", "1.5 GiB", "500m", 7)] == [2 * 10**9, 3 << 29, 5 * 10**8, 7]
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("123456789\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    assert machine_memory(tmp_path / "cgroup", tmp_path) == 123456789
