"""What the memory of one process is spent on, and the tile that this leaves room for."""

import numpy as np

from ...datasets.box import Box, triple
from ...datasets.volume import SMALL, Volume
from ..base.memory import BASE_BYTES, warn_if_over
from ..base.options import Chosen
from ..base.progress import log
from ..errors import InputError
from ..parallel.executor import Executor
from .blocks import PIECE
from .matching import is_blended
from .models import ModelSet
from .predictors.ensemble import Ensemble
from .predictors.sweep import MOST_SECTIONS
from .tiling import Copies, Tiling, choose_tiling, estimate_tiling

_MASKED_TILE = 1 << 24  # Voxels at most. Smaller tiles follow a mask more closely.
_SLACK = 0.05  # The share of the memory that is left for what the allocator holds back.


def held_bytes(volume: Volume, executor: Executor) -> int:
    """Return the size of a volume if it is small enough to be held in memory whole, and otherwise 0."""
    return volume.nbytes if volume.nbytes <= min(SMALL, executor.memory // 8) and not executor.is_cluster else 0


class MemoryBudget:
    """Divides the memory of one process, in bytes, between a fixed `overhead` and the `tiles`.

    A volume that is small enough is `held` in memory whole, as part of the overhead.
    """

    def __init__(self, models: ModelSet, volume: Volume, options: Chosen, executor: Executor):
        self._models, self._volume, self._options, self._executor = models, volume, options, executor
        self.held = held_bytes(volume, executor)
        decoded = 3 * volume.nbytes // volume.shape[1] if volume.by_section else 0
        networks = [network for model in models.models for network in (model.network, *model.folds)]
        others = sum(array.nbytes for network in networks[1:] for array in network.arrays.values())
        self.overhead = BASE_BYTES + max(self.held, decoded) + others
        self.tiles = max(int(executor.memory * (1 - _SLACK)) - self.overhead, executor.memory // 8, 1)
        warn_if_over(self.overhead + self.tiles, executor.memory)
        if options.tile is not None and not options.memory:  # The user's own tile may fill the machine.
            self.tiles += executor.memory

    def tiling(self, predictor: Ensemble, region: Box, mask: Volume | None) -> Tiling:
        """Return the user's tiling, or else the fastest. `check` tells whether it fits."""
        copies, section, sweeps = self._copies(predictor, mask), region.shape[1:], self._models.is_recurrent
        if self._options.tile is None:
            most = _MASKED_TILE if mask else np.inf
            tiling = choose_tiling(predictor, self.tiles, copies, region, self._executor.workers, most)
            tile = (min(tiling.tile[0], 4 * MOST_SECTIONS), *section)
            return estimate_tiling(predictor, tile, copies, region) if sweeps else tiling
        tile = triple(self._options.tile)
        if sweeps and not Box.of(tile).contains(Box.of((1, *section))):
            log.warning("A recurrent network sweeps whole sections, so only the z of --tile counts.")
            tile = (tile[0], *section)
        return estimate_tiling(predictor, tile, copies, region)

    def seconds(self, tiling: Tiling) -> float:
        """Estimate the time for all tiles by the cost model. It is infinite if they do not fit."""
        return tiling.count * tiling.seconds if tiling.nbytes <= self.tiles else np.inf

    def check(self, tiling: Tiling) -> None:
        """Raise InputError, with the memory needed, if a tiling does not fit."""
        if tiling.nbytes <= self.tiles:
            return
        what = "one patch" if any(map(is_blended, self._models.models)) else "its smallest tile"
        remedy = "Allow more with --memory"
        if self._options.tile is not None:
            what, remedy = "that --tile", "Give a smaller tile or more --memory"
        elif self._models.is_recurrent:
            what = "one whole section at a time, as a recurrent network must"
        raise InputError(
            f"The network needs {(tiling.nbytes + self.overhead) / (1 - _SLACK) / 1e9:.2f} GB to run {what}, "
            f"but may use {self._executor.memory / 1e9:.2f} GB. {remedy}."
        )

    def _copies(self, predictor: Ensemble, mask: Volume | None) -> Copies:
        """Count the copies in flight: a local run reads one tile ahead, and every run writes one piece behind."""
        item, is_local = np.dtype(self._options.dtype).itemsize, not self._executor.is_cluster
        channels = max(model.network.input_channels for model in self._models.models)
        inputs = (item * (2 + is_local) + self._volume.dtype.itemsize) * channels
        piecewise, whole = predictor.output_bytes(in_pieces=not mask)
        return Copies(inputs, piecewise + 2 * bool(mask), np.inf if mask else PIECE * 3 // 2, whole)
