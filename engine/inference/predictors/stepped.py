"""One model's whole prediction: its network between its steps, handed out a few planes at a time."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....datasets.box import Box, triple
from ....datasets.volume import Volume
from ..steps.pipeline import Pipeline
from ..steps.scan import Scan
from ..steps.stages import Voxelwise, assembled, through
from .base import Cost, TilePredictor, TileWork, layers_of
from .blended import Blended
from .exact import Exact

Pieces = Iterator[tuple[Box, np.ndarray]]
_VALUES = 1 << 19  # In a block that passes through the steps after the network, so that it stays in the cache.
_ROWS, _COLUMNS = 32, 256


class Stepped:
    """Predicts any box of one volume, on that volume's own grid. `inner` runs the network on the grid of `scan`."""

    def __init__(self, inner: TilePredictor, pipeline: Pipeline, scan: Scan):
        self.inner, self._pipeline = inner, pipeline
        self._network = _NetworkOutput(inner)
        shape = (pipeline.model.network.output_channels, *inner.shape)
        self._output = replace(scan.image, shape=shape, fetch=self._network)
        self._stages = pipeline.stages_after(scan, self._output)
        self.result = through(self._stages, self._output)
        self.is_streamed = isinstance(inner, Exact) and all(isinstance(each, Voxelwise) for each in self._stages)
        sides = np.array([inner.grain, inner.halo, (1, 1, 1)], float)
        for stage in self._stages:
            sides = np.array([stage.spans(each) for each in sides])
        self.grain, self.halo, self._zoom = triple(np.ceil(sides[0] - 1e-9)), triple(sides[1]), float(sides[2].prod())

    def cost(self, box: Box) -> Cost:
        """Estimate the time and memory for a box, without computing it."""
        for stage in reversed(self._stages):
            box = stage.needs_at_most(box)
        cost = self.inner.cost(box)
        is_rescaled = self._zoom != 1 and not self._pipeline.model.before  # Steps resample in blocks instead.
        voxels = cost.voxels * (2 * max(self._zoom, 1) if is_rescaled else 1)
        return replace(cost, nbytes=cost.nbytes + self._pipeline.nbytes, voxels=int(voxels))

    def output_bytes(self, in_pieces: bool) -> tuple[float, float]:
        """Return the bytes of output for each voxel of a tile: those held a piece at a time, and those held whole."""
        nbytes = self._output.shape[0] * self._output.dtype.itemsize
        if self.is_streamed and in_pieces:
            return nbytes * bool(self._stages), 0
        if isinstance(self.inner, Blended):
            return 0, self.inner.bytes_a_voxel / self._zoom
        return 0, nbytes * (1 if isinstance(self.inner, Exact) else 2.5) / self._zoom  # The others join predictions.

    def start(self, folder: Path) -> None:
        """Take all statistics, so that tiles can be predicted. `folder` is scratch space."""
        self._network.source, volume = (self._pipeline.image(folder), folder), self._output
        blank = replace(volume, fetch=lambda box: np.zeros((volume.shape[0], *box.shape), volume.dtype))
        for stage in self._stages:
            blank = stage.of(blank)
            blank.fetch(Box.of((1, 1, 1)))

    def task(self, box: Box, depth: int | None, folder: Path) -> TileWork:
        """Return work that yields (box, voxels) for the parts between multiples of `depth` along z, or for all."""
        image = self._network.source[0]
        if self.is_streamed and depth:
            assert isinstance(self.inner, Exact)
            work = self.inner.task_in_pieces(image, box, depth)
            return TileWork(work.read, lambda given: (self._piece(at, at, each) for at, each in work.compute(given)))
        needed = box
        for stage in reversed(self._stages):
            needed = stage.needs(needed) if needed.size else needed
        work = self.inner.task(image, needed, folder) if needed.size else TileWork(list, list)

        def compute(given: Any) -> Pieces:
            voxels = work.compute(given)
            return (self._piece(part, needed, voxels) for part in (layers_of(box, depth) if depth else [box]))

        return TileWork(work.read, compute)

    def _piece(self, part: Box, held: Box, voxels: np.ndarray) -> tuple[Box, np.ndarray]:
        """Return a part of the result with its voxels, from the network's output in the box `held`."""
        dtype = self._output.dtype
        output = replace(self._output, fetch=lambda box: np.asarray(voxels[:, *box.relative_to(held).slices], dtype))
        if not self._stages:
            return part, np.ascontiguousarray(output.fetch(part))
        planes = max(_VALUES * min(self._zoom, 1) / (output.shape[0] * _ROWS * _COLUMNS), 4)
        return part, assembled(
            through(self._stages, output), part, (int(planes), _ROWS, _COLUMNS), self._pipeline.threads
        )


class _NetworkOutput:
    """Computes any box of the network's output at once, for the steps that take statistics of it."""

    source: tuple[Volume, Path]  # The image as the network sees it, and scratch space.

    def __init__(self, inner: TilePredictor):
        self._inner = inner

    def __call__(self, box: Box) -> np.ndarray:
        image, folder = self.source
        work = self._inner.task(image, box, folder / "measuring")
        return np.asarray(work.compute(work.read()), image.dtype)
