"""The mean of the predictions of one or more models, each with its own steps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....datasets.box import Box, triple
from ...networks.steps import ToLabels
from ..steps.scan import check_overflow
from .base import Cost, TileWork
from .stepped import Pieces, Stepped


class Ensemble:
    """Predicts any box of one volume by the mean of its `members`, which `labels`, if given, turns into labels."""

    def __init__(self, members: Sequence[Stepped], labels: ToLabels | None):
        self.members, self._labels = members, labels
        first = members[0].result
        self.shape = first.box.shape
        self.channels, self.dtype = (1, labels.dtype) if labels else (first.shape[0], first.dtype)
        self.grain = triple(np.max([member.grain for member in members], axis=0))
        self.halo = triple(np.max([member.halo for member in members], axis=0))

    def cost(self, box: Box) -> Cost:
        """Estimate the time and memory for a box, without computing it."""
        costs = [member.cost(box) for member in self.members]
        return Cost(
            sum(cost.seconds for cost in costs),
            sum(cost.nbytes for cost in costs),
            sum(cost.voxels for cost in costs),
            max(cost.held for cost in costs),
            any(cost.fft for cost in costs),
            is_checkpointed=all(cost.is_checkpointed for cost in costs),
        )

    def output_bytes(self, in_pieces: bool) -> tuple[float, float]:
        """Return the bytes of output for each voxel of a tile: those held a piece at a time, and those held whole."""
        piecewise, whole = np.sum([member.output_bytes(in_pieces) for member in self.members], axis=0)
        results = sum(member.result.shape[0] * member.result.dtype.itemsize for member in self.members)
        return piecewise + 2 * results, whole  # One piece is written while the next is made.

    def start(self, folder: Path) -> None:
        """Take all statistics, so that tiles can be predicted. `folder` is scratch space."""
        for member in self.members:
            member.start(folder)

    def task(self, box: Box, depth: int | None, folder: Path) -> TileWork:
        """Return work that yields (box, voxels) for the parts between multiples of `depth` along z, or for all."""
        if len(self.members) == 1:
            return self.members[0].task(box, depth, folder)
        tasks = [member.task(box, depth, folder / f"model {i}") for i, member in enumerate(self.members)]

        def compute(inputs: list) -> Pieces:
            for (part, mean), *others in zip(*(task.compute(inputs.pop(0)) for task in tasks), strict=True):
                for _, voxels in others:
                    mean += voxels
                mean /= len(tasks)
                yield part, self._labels.apply(check_overflow(mean, part)) if self._labels else mean

        return TileWork(lambda: [task.read() for task in tasks], compute)

    def report(self) -> None:
        """Log the runtime's profile."""
        for member in self.members:
            member.inner.report()
