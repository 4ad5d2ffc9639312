"""The work on one block of a prediction. It is the same here and on a worker."""

import shutil
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.box import Box
from ...datasets.output import Output, Record, Store
from ...datasets.selection import bounds
from ...datasets.volume import Volume
from ..base.block_loop import run_blocks
from ..base.options import Chosen
from ..base.pool import ThreadPool, prefetch
from ..networks.steps import ToLabels
from ..runtime.settings import Settings
from .predictors.base import TileWork, checksum
from .predictors.choice import make_predictor
from .predictors.ensemble import Ensemble
from .steps.pipeline import Pipeline
from .storing import as_stored

PIECE = 64  # Planes of a block that are written while the next are computed.


@dataclass
class Blocks:
    """Predicts the blocks of one volume. Until it is first used, it can be sent to another process."""

    pipelines: Sequence[Pipeline]  # One for each model.
    labels: ToLabels | None  # What becomes of the mean of several models.
    mask: Volume | None
    options: Chosen
    settings: Settings
    folder: Path  # Scratch space.

    @cached_property
    def predictor(self) -> Ensemble:
        """The predictor of tiles, made in the process that first needs it."""
        predictor = make_predictor(self.pipelines, self.labels, self.settings)
        predictor.start(self.folder)
        return predictor

    def task(self, box: Box, depth: int = PIECE) -> TileWork:
        """Return the work on a block. It computes (box, voxels) pieces, of up to `depth` planes where it can.

        The voxels are None if the mask leaves none.
        """
        if not self.mask:
            return self.predictor.task(box, depth, self._scratch(box))
        wanted = self.mask.read(box)[0]
        part = bounds(wanted, box)
        if not part.size:
            return TileWork(list, lambda _: [(box, None)])
        inner = self.predictor.task(part, None, self._scratch(box))

        def compute(given: Any) -> Iterator[tuple[Box, np.ndarray]]:
            ((_, voxels),) = inner.compute(given)
            whole, inside = np.zeros((len(voxels), *box.shape), voxels.dtype), part.relative_to(box).slices
            np.copyto(whole[:, *inside], voxels, where=wanted[inside])
            del voxels
            yield box, whole

        return TileWork(inner.read, compute)

    def _scratch(self, block: Box) -> Path:
        """Return the folder for a block's unfinished work. A sweep's states serve the next block too."""
        is_swept = any(pipeline.model.network.recurrent for pipeline in self.pipelines)
        return self.folder if is_swept else self.folder / f"tile {block.start}"

    def checksum(self, box: Box) -> int:
        """Read a block's normalised input, and return its CRC."""
        return checksum(self.task(box).read())

    def write(self, output: Output) -> None:
        """Predict the pending blocks of a result, and store and record them."""
        if output.shared:
            output.run("Predicting", partial(self._store_one, output.store, output.layer))
        else:
            overlapped = partial(self._overlapped, store=output.store, record=output.record)
            start = partial(self._start, output.layer)
            run_blocks("Predicting", start, output.blocks, overlapped, output.finished)

    def _store_one(self, store: Store, layer: int, box: Box) -> tuple[int, ...]:
        """Store one block on a worker, and return the checksums of its input and its output."""
        checksums: list[int] = []
        list(self._overlapped(partial(self._start, layer), [box], store, lambda _, *both: checksums.extend(both)))
        return tuple(checksums)

    def _start(self, layer: int, box: Box) -> TileWork:
        """Return the work on a block, in pieces that are whole layers of the result's chunks, `layer` planes deep."""
        return self.task(box, max(PIECE // layer, 1) * layer)

    def _overlapped(
        self, start: Callable[[Box], TileWork], blocks: Sequence[Box], store: Store, record: Record
    ) -> Generator[tuple[Box, None], None, None]:
        """Compute the blocks in this thread, while a second reads the next and a third stores the last piece.

        A block is yielded once it is computed, and recorded once it is stored. After an error or Ctrl-C, what was
        computed is still stored.
        """
        stored: Counter[Box] = Counter()

        def read(work: TileWork) -> tuple[int, Iterator[tuple[Box, np.ndarray | None]]]:
            voxels = work.read()
            return checksum(voxels), _lazily(work.compute, voxels)

        def keep(block: Box, crc: int, box: Box, voxels: np.ndarray | None) -> None:
            if voxels is not None:
                stored[block] += store(box, as_stored(voxels, box, self.pipelines[0].volume, self.options))
            if box.stop == block.stop:
                record(block, crc, stored.pop(block, 0))
                if (scratch := self._scratch(block)) != self.folder:
                    shutil.rmtree(scratch, ignore_errors=True)

        with closing(prefetch(read, map(start, blocks), 1)) as inputs, ThreadPool[None](1, backlog=1) as writer:
            for block, (crc, pieces) in zip(blocks, inputs, strict=True):
                for piece in pieces:
                    writer.submit(keep, block, crc, *piece)
                yield block, None
            list(writer.drain())


def _lazily(compute: Callable[[Any], Iterator[Any]], voxels: Any) -> Iterator[Any]:
    """Put off a computation until its pieces are asked for, and let go of its input after the last."""
    yield from compute(voxels)
