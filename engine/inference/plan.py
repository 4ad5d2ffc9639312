"""What is settled before a volume is predicted: the region, the algorithm, the tiles and the result's layout."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...datasets.box import Box
from ...datasets.output import Layout, mask_address
from ...datasets.selection import bounds, open_mask, region_of
from ...datasets.volume import Volume
from ..base.options import Chosen
from ..parallel.executor import Executor
from ..runtime.settings import Settings
from .budget import MemoryBudget
from .models import ModelSet
from .predictors.choice import make_predictor
from .steps.pipeline import Pipeline
from .storing import stored_type

_MASK_SAMPLES = 32  # Tiles from which the share that a mask leaves is estimated.
_WORTH_A_SECOND_PLAN = 30  # Seconds of work.


class InferencePlan:
    """Chooses how one volume is predicted. Construction raises InputError if no tile fits in the memory allowed."""

    def __init__(self, models: ModelSet, volume: Volume, mask: Volume | None, options: Chosen, executor: Executor):
        self._models, self._options = models, options
        self._geometry = volume.geometry.scaled(models.models[0].network.geometry.scale)
        self.budget = MemoryBudget(models, volume, options, executor)
        for_workers = Chosen(given=vars(options) | {"mask": None})  # They get the mask by itself.
        self.pipelines = [Pipeline(model, volume, for_workers, executor.threads) for model in models.models]
        self.settings = Settings(options.dtype, executor.threads, options.algorithm, options.profile)
        self.settings = replace(self.settings, unsliced=min(self.settings.unsliced, self.budget.tiles // 3))
        self.predictor = make_predictor(self.pipelines, models.labels, self.settings, models.caches)
        whole = Box.of(self.predictor.shape)
        self.region = region_of(options.roi, whole)
        for pipeline in self.pipelines:
            pipeline.wanted = self.region if whole == volume.box else None
        self.mask = mask and open_mask(mask, whole, self._geometry)
        self.tiling = self.budget.tiling(self.predictor, self.region, self.mask)
        is_free = not options.algorithm and not options.tile
        if is_free and self.tiling.cost.fft and self.budget.seconds(self.tiling) > _WORTH_A_SECOND_PLAN:
            self._try_without_fft()
        self.budget.check(self.tiling)
        self.layout = self._layout(mask)

    def _try_without_fft(self) -> None:
        """Switch to Winograd if that is clearly faster: FFT's far larger weights may leave room for only tiny tiles."""
        settings = replace(self.settings, algorithm="winograd")
        predictor = make_predictor(self.pipelines, self._models.labels, settings)
        tiling = self.budget.tiling(predictor, self.region, self.mask)
        if 1.5 * self.budget.seconds(tiling) < self.budget.seconds(self.tiling):
            self.settings, self.tiling = settings, tiling
            self.predictor = make_predictor(self.pipelines, self._models.labels, settings, self._models.caches)

    def _layout(self, mask_file: Volume | None) -> Layout:
        predictor, region = self.predictor, self.region
        attributes = self._meaning() | {"region": [region.start, region.stop], "mask": mask_address(mask_file)}
        layout = Layout(
            predictor.shape if self._models.result_labels else (predictor.channels, *predictor.shape),
            stored_type(self.pipelines[0].volume, self._options, predictor.dtype),
            self.tiling.tile,
            attributes=attributes,
            region=region,
            origin=region.start,
            geometry=self._geometry,
        )
        if self.mask:
            tiles = list(layout.blocks())
            sample = [tiles[i] for i in np.random.default_rng(0).permutation(len(tiles))[:_MASK_SAMPLES]]
            wanted = sum(bounds(self.mask.read(box)[0], box).size for box in sample)
            layout = replace(layout, share=wanted / sum(box.size for box in sample))
        return layout

    def _meaning(self) -> dict[str, Any]:
        """Return the attributes that tell other commands what the result holds."""
        if labels := self._models.result_labels:
            return {"task": "labels", "classes": sorted({*labels.values, *(0,) * labels.regions})}
        model = self._models.models[0]
        names = [name for name in model.network.outputs for _ in range(model.network.widths[name])]
        meaning = {"task": model.task, "classes": model.classes, "offsets": model.offsets, **model.segmentation}
        return meaning | {"outputs": names if len(model.network.outputs) > 1 else None}
