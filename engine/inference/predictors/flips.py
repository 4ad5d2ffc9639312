"""Test-time flips: the mean of the predictions for a volume's mirror images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from ....datasets.box import Box, Triple, triple
from ....datasets.symmetry import Rule, apply_rule
from ....datasets.volume import Volume
from .base import Cost, TilePredictor, TileWork


class Flips:
    """Averages a predictor over every combination of flips of the axes in `rules`, which say how channels change.

    With `offsets`, the channels are edges, which a flip moves and permutes.
    """

    def __init__(self, inner: TilePredictor, rules: Mapping[int, Rule | None], offsets: Sequence[Sequence[int]] | None):
        """A rule of None leaves the channels as they are."""
        self.shape, self.grain, self.halo, self._inner, self._rules = inner.shape, inner.grain, inner.halo, inner, rules
        self._signs = [triple(signs) for signs in product(*((1, -1) if axis in rules else (1,) for axis in range(3)))]
        self._offsets = [triple(offset) for offset in offsets or ()]

    def cost(self, box: Box) -> Cost:
        one = self._inner.cost(self._reach(box, self._signs[-1]))
        count = len(self._signs)
        return replace(one, seconds=one.seconds * count, voxels=one.voxels * count, is_checkpointed=False)

    def task(self, image: Volume, box: Box, folder: Path) -> TileWork:
        tasks = {
            signs: self._inner.task(
                self._view(image, signs), self._flip(self._reach(box, signs), signs), folder / str(i)
            )
            for i, signs in enumerate(self._signs)
        }

        def compute(inputs: list) -> np.ndarray:
            outputs = ((signs, self._restored(task.compute(inputs.pop(0)), signs)) for signs, task in tasks.items())
            total = next(outputs)[1].astype(image.dtype, order="C")
            counts = np.ones(total.shape, np.uint8)
            for signs, output in outputs:
                reach = self._reach(box, signs)
                for channel, source, shift in self._sources(signs, len(total)):
                    part = box.shift(shift).intersect(reach)
                    into = (channel, *part.relative_to(box.shift(shift)).slices)
                    total[into] += output[source, *part.relative_to(reach).slices]
                    counts[into] += 1
            return np.divide(total, counts, out=total)

        return TileWork(lambda: [task.read() for task in tasks.values()], compute)

    def report(self) -> None:
        self._inner.report()

    def _restored(self, output: np.ndarray, signs: Triple) -> np.ndarray:
        """Flip the prediction of a mirror image back, with its vectors."""
        for axis, rule in self._rules.items():
            output = apply_rule(rule, output) if rule and signs[axis] < 0 else output
        return _flipped(output, signs)

    def _sources(self, signs: Triple, channels: int) -> list[tuple[int, int, Triple]]:
        """List (channel, source, shift): a channel's value at v is the flipped-back source's at v + shift."""
        if not self._offsets:
            return [(channel, channel, (0, 0, 0)) for channel in range(channels)]
        sources = []
        for channel, offset in enumerate(self._offsets):
            seen = np.multiply(offset, signs)
            if triple(seen) in self._offsets:
                sources.append((channel, self._offsets.index(triple(seen)), (0, 0, 0)))
            elif triple(-seen) in self._offsets:  # The same edge, stored at its other end.
                sources.append((channel, self._offsets.index(triple(-seen)), offset))
        return sources

    def _reach(self, box: Box, signs: Triple) -> Box:
        shifts = np.array([(0, 0, 0), *(shift for _, _, shift in self._sources(signs, 1))])
        return box.grow(-shifts.min(0), shifts.max(0)).intersect(Box.of(self.shape))

    def _flip(self, box: Box, signs: Triple) -> Box:
        axes = zip(box.ranges, signs, self.shape, strict=True)
        return Box.spanning(part if sign > 0 else range(n - part.stop, n - part.start) for part, sign, n in axes)

    def _view(self, image: Volume, signs: Triple) -> Volume:
        return replace(image, fetch=lambda box: _flipped(image.fetch(self._flip(box, signs)), signs))


def _flipped(voxels: np.ndarray, signs: Triple) -> np.ndarray:
    return voxels[:, :: signs[0], :: signs[1], :: signs[2]]
