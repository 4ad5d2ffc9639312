"""What `segment` does with a heat map: it finds the peaks, and saves them as a table or as a volume of small balls."""

import time
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.box import Box
from ...datasets.fingerprint import Watch
from ...datasets.output import Layout, disk_needed, open_output
from ...datasets.output.identity import digest
from ...datasets.points.drawing import Balls
from ...datasets.points.tables import is_point_table
from ...datasets.predictions import computed_region
from ...datasets.selection import open_mask
from ...datasets.volume import Source, Volume, open_volume
from ..base.block_loop import run_blocks
from ..base.journal import append_entry, read_entries
from ..base.memory import BASE_BYTES, warn_if_over
from ..base.progress import log
from ..base.shared_options import PathName
from ..metrics.morphometry.tables import write_csv
from ..parallel.executor import Executor
from ..parallel.forecast import Forecast
from ..segmentation.peaks import PeakSettings
from .results import check_output

BLOCK = (128, 256, 256)  # In voxels. The result does not depend on it.
_VOXEL_BYTES = 32


class PeakSearch:
    """Finds the peaks of one heat map."""

    def __init__(self, prediction: Volume, mask: Source | None, settings: PeakSettings, executor: Executor):
        self.prediction, self.settings, self.executor = prediction, settings, executor
        self._mask_file = None if mask is None else open_volume(mask, expected_channels=1)
        self._watch = Watch({"prediction": prediction, "--mask": self._mask_file})
        self.mask = self._mask_file and open_mask(self._mask_file, prediction.box, prediction.geometry)
        self.inputs = [prediction, *filter(None, [self._mask_file])]
        region, attributes = computed_region(prediction), {"task": "instances"}
        executor.block_bytes = _VOXEL_BYTES * Box.of(BLOCK).grow(settings.margin).intersect(Box.of(region.shape)).size
        warn_if_over(BASE_BYTES + executor.block_bytes, executor.memory)
        self.layout = Layout(
            prediction.box.shape, np.dtype(np.uint32), BLOCK, attributes=attributes, geometry=prediction.geometry
        )
        self._blocks = list(region.blocks(BLOCK))

    def identity(self, out: PathName) -> dict[str, Any]:
        """Return all that decides the result at `out`. The keys are stored, so they must outlast any renaming."""
        own = {"threshold": self.settings.threshold, "sigma": self.settings.sigma}
        own |= {"searched": astuple(computed_region(self.prediction))}
        return own | self._watch.fingerprints(out)

    def run(self, out: PathName | None, overwrite: bool) -> np.ndarray | None:
        """Write the peaks to `out`, or return a row of z,y,x for each."""
        if out is None:
            return self.peaks()[:, :3].astype(int)
        if is_point_table(out):
            path = check_output(out, ".csv", overwrite)
            journal = path.with_name(f"{path.name}.partial")
            write_csv(path, self._table(self.peaks(journal, digest(str(self.identity(out))))))
            journal.unlink(missing_ok=True)
            return None
        executor, job = self.executor, self.identity(out)
        with open_output(
            out,
            self.layout,
            job,
            self.inputs,
            overwrite,
            executor.is_cluster,
            executor.map_unordered,
            watch=self._watch,
        ) as output:
            if output.pending:
                peaks = self.peaks(output.folder / "peaks", digest(str(job)))
                output.fill(partial(_ball_ids, Balls(peaks[:, :3], self.settings.sigma)), "Writing points")
        return None

    def peaks(self, journal: Path | None = None, job: str = "") -> np.ndarray:
        """Return a row of z, y, x and height for each peak, in that order. A `journal` keeps the blocks of a `job`."""
        entries = [entry for entry, is_whole in read_entries(journal) if is_whole] if journal else []
        earlier = {tuple(entry["block"]): entry["peaks"] for entry in entries if entry["job"] == job}

        def record(block: Box, peaks: np.ndarray) -> None:
            if journal:
                append_entry(journal, {"job": job, "block": block.start, "peaks": peaks.tolist()})

        title, work = "Finding peaks" if self.prediction.path else None, partial(_peaks_in, self.settings, self.mask)
        finished = {block for block in self._blocks if block.start in earlier}
        found = run_blocks(title, work, self._blocks, self.executor.map_unordered, finished, record)
        peaks = np.concatenate([np.reshape(each, (-1, 4)) for each in (*earlier.values(), *found.values())])
        log.info(f"Found {len(peaks):,} points above the threshold {self.settings.threshold:g}.")
        return peaks[np.lexsort(peaks.T[::-1])]

    def forecast(self, out: PathName | None) -> Forecast:
        """Estimate the job from a trial on one block."""
        count, began = len(self._blocks), time.monotonic()
        self.settings.peaks(self._blocks[count // 2])
        seconds = (time.monotonic() - began) * ceil(count / self.executor.concurrency)
        memory = BASE_BYTES + self.executor.block_bytes * min(self.executor.concurrency, count)
        disk, free = disk_needed(out, self.layout) if out and not is_point_table(out) else (0, 0)
        return Forecast(str(out), BLOCK, count, seconds, memory, disk, free)

    def _table(self, peaks: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns that napari opens as points, and then the distances from the first voxel."""
        geometry = self.prediction.geometry
        axes: Sequence[int] = range(self.prediction.shape[1] == 1, 3)
        table = {"index": np.arange(len(peaks))} | {f"axis-{n}": peaks[:, axis] for n, axis in enumerate(axes)}
        sized = [axis for axis in axes if geometry.has_unit and geometry.spacing[axis]]
        lengths = {f"{'zyx'[axis]}_um": peaks[:, axis] * geometry.sides[axis] / 1000 for axis in sized}
        return table | {"height": peaks[:, 3].round(4)} | lengths


def _peaks_in(settings: PeakSettings, mask: Volume | None, block: Box) -> np.ndarray:
    wanted = mask.read(block)[0] if mask else np.broadcast_to(True, block.shape)
    peaks = settings.peaks(block) if not mask or wanted.any() else np.zeros((0, 4))
    return peaks[wanted[*(peaks[:, :3].astype(int) - block.start).T]]


def _ball_ids(balls: Balls, block: Box) -> np.ndarray | None:
    ids = balls.ids(block)[0]
    return ids if ids.any() else None
