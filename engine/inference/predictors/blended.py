"""Overlapping patches on a fixed grid, for networks whose result depends on the patch that they see."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, product
from math import ceil, prod
from pathlib import Path

import numpy as np

from ....datasets.box import Box, Triple, triple
from ....datasets.volume import Volume
from ...base.progress import advance
from ...networks.steps import SlidingWindow
from ...runtime.settings import Settings
from .base import Cost, TileWork, checksum, save_arrays
from .exact import Exact
from .weighting import SCHEMES, by_planes

CHECKPOINT_SECONDS = 60.0  # Between two saves of a tile's sums, and so about the most that a kill can lose.
_PATIENCE = 30  # Saving takes at most one part in this many of the time.
_WORTH_PROGRESS = 5  # Seconds.


class Blended:
    """A `TilePredictor` that averages overlapping patches (sliding-window inference), their mirror images and folds.

    Patches that cross a tile's border are computed for each tile, so tiles are large, and save their sums as they go.
    """

    def __init__(
        self, patch: Callable[[int, bool], Exact], folds: int, shape: Triple, window: SlidingWindow, settings: Settings
    ):
        """Cover a volume of `shape`. `patch(fold, keep)` is `PredictorCache.exact` for a volume of one patch."""
        self.shape, self._patch, self._folds, self._threads = shape, patch, folds, settings.cores
        first = patch(0, False)
        self._whole, self._input, self._channels = Box.of(first.shape), first.input, first.channels
        self._one = first.cost(self._whole)
        others = 3 * (folds - 1) * self._one.weight_bytes // 2  # With the copies that they were transformed from.
        self._kept_bytes = others if others <= 2 * settings.unsliced else 0  # Small networks are slow to make anew.
        self.grain = triple(ceil(side * (1 - window.overlap)) for side in first.shape)
        self.halo = triple(2 * (side - 1) for side in first.shape)
        self._weighting = SCHEMES[window.scheme](shape, first.shape, window.overlap, settings.dtype, self._threads)
        axes = sorted({axis + 1 for axis in window.mirror_axes})
        self._flips = [each for count in range(1, len(axes) + 1) for each in combinations(axes, count)]
        self.bytes_a_voxel = self._weighting.dtype.itemsize * (self._channels * min(folds, 2) + 1)  # Of the sums.

    def cost(self, box: Box) -> Cost:
        starts = self._starts(box)
        seconds = prod(map(len, starts)) * self._folds * (1 + len(self._flips)) * self._one.seconds
        outputs = 2 * 4 * self._channels * self._whole.size
        cost = replace(
            self._one, seconds=seconds, nbytes=self._one.nbytes + self._kept_bytes + outputs, is_checkpointed=True
        )
        return replace(cost, voxels=self._reach(starts).size, held=1)

    def task(self, image: Volume, box: Box, folder: Path) -> TileWork:
        reach = self._reach(self._starts(box))
        return TileWork(lambda: self._weighting.read(image, reach), lambda given: self._blend(given, box, folder))

    def report(self) -> None:
        self._patch(self._folds - 1, False).report()

    def _blend(self, voxels: np.ndarray, box: Box, folder: Path) -> np.ndarray:
        """Return a box of the prediction from the voxels that its patches read. Folds run one after another."""
        starts, began = self._starts(box), time.monotonic()
        reach, places = self._reach(starts), [self._whole.shift(start) for start in product(*starts)]
        sums = _Sums(folder / f"sums {box.start} {box.stop} {checksum(voxels)}.npz")
        count = self._folds * len(places)
        while sums.done < count:
            fold, number = divmod(sums.done, len(places))
            if number == 0:
                sums.arrays["fold"] = np.zeros((self._channels, *box.shape), self._weighting.dtype)
            output = self._mirrored(
                self._patch(fold, bool(self._kept_bytes)), voxels, places[number].relative_to(reach)
            )
            self._weighting.add(sums.arrays["fold"], box, output, places[number])
            if number == len(places) - 1:
                self._weighting.finish(sums.arrays["fold"], box, places)
                self._join_fold(sums.arrays, fold)
            sums.count_patch(is_last=sums.done == count - 1)
            if time.monotonic() - began > _WORTH_PROGRESS:
                advance("Blending patches", sums.done, count)
        return sums.arrays["total"]

    def _join_fold(self, arrays: dict[str, np.ndarray], fold: int) -> None:
        """Move a finished fold into the total. After the last, that is their mean."""
        own = arrays.pop("fold")
        total = arrays.setdefault("total", own)
        if fold:
            self._add(total, own)
        if fold == self._folds - 1 > 0:
            by_planes(lambda z: np.divide(total[:, z], self._folds, out=total[:, z]), total.shape, self._threads)

    def _mirrored(self, patch: Exact, voxels: np.ndarray, place: Box) -> np.ndarray:
        """Return the mean prediction for the mirror images of the patch at a `place` in `voxels`."""
        plan = patch.plan(self._whole)
        given = voxels[:, *self._input.shift(place.start).slices]
        needed = patch.needs(plan).relative_to(self._input).slices
        mean = patch.run(plan, given[:, *needed])
        for axes in self._flips:
            output = np.flip(patch.run(plan, np.flip(given, axes)[:, *needed]), axes)
            self._add(mean, output)
        return np.divide(mean, 1 + len(self._flips), out=mean) if self._flips else mean

    def _add(self, total: np.ndarray, voxels: np.ndarray) -> None:
        by_planes(lambda z: np.add(total[:, z], voxels[:, z], out=total[:, z]), total.shape, self._threads)

    def _starts(self, box: Box) -> list[list[int]]:
        """Return, for each axis, where the patches that touch a box start."""
        axes = zip(self._weighting.starts, self._whole.shape, box.ranges, strict=True)
        return [[first for first in axis if part.start - side < first < part.stop] for axis, side, part in axes]

    def _reach(self, starts: list[list[int]]) -> Box:
        """Return the box of the image that the patches with these starts read."""
        return self._input.grow((-axis[0] for axis in starts), (axis[-1] for axis in starts))


class _Sums:
    """A tile's `arrays` after `done` patches. They are saved at `path` now and then, and go on from what is there."""

    def __init__(self, path: Path):
        self._path, self._due = path, time.monotonic() + CHECKPOINT_SECONDS
        self.arrays: dict[str, np.ndarray] = dict(np.load(path)) if path.exists() else {}
        self.done = int(self.arrays.pop("done", 0))

    def count_patch(self, is_last: bool) -> None:
        """Count one more patch. A tile that was ever saved is saved when finished too, as other models may follow."""
        self.done += 1
        if (began := time.monotonic()) >= self._due or (is_last and self._path.exists()):
            save_arrays(self._path, self.arrays | {"done": self.done})
            self._due = time.monotonic() + max(CHECKPOINT_SECONDS, _PATIENCE * (time.monotonic() - began))
