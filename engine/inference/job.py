"""The prediction of one volume, from its plan to its finished result."""

import gc
import time
from dataclasses import astuple
from functools import cache, cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np

from ...datasets.box import sizes_text
from ...datasets.fingerprint import Watch
from ...datasets.output import Layout, Output, Rereading, open_output
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen
from ..base.progress import log
from ..base.shared_options import PathName
from ..parallel.executor import Executor
from .blocks import Blocks
from .budget import held_bytes
from .matching import is_blended, prepared, with_labels
from .models import ModelSet
from .plan import InferencePlan


class InferenceJob:
    """Predicts one volume with a set of models, once. Construction plans the work, and runs no network."""

    def __init__(self, models: ModelSet, volume: Volume, options: Chosen, executor: Executor, is_frame: bool = False):
        """If the volume `is_frame` of a time-lapse, the network's plans and buffers are always kept for the next."""
        self.models, self.volume, self.executor, self._options = models, volume, executor, options
        self._mask_file = None if options.mask is None else open_volume(options.mask, expected_channels=1)
        self._is_frame = is_frame
        self._watch, self._is_held = Watch({"input": volume, "--mask": self._mask_file}), False
        if any(model.before for model in models.models):  # A crop reads all of the volume for the plan.
            self._hold()
        self.plan = InferencePlan(models, self.volume, self._mask_file, options, executor)

    @property
    def layout(self) -> Layout:
        """The result that the job writes."""
        return self.plan.layout

    @property
    def inputs(self) -> list[Volume | Path]:
        """The volumes and the models' files, which the result must never replace."""
        return [self.volume, *filter(None, [self._mask_file]), *self.models.files]

    @cached_property
    def previous_jobs(self) -> "dict[int, InferenceJob]":
        """For each model that ends a cascade, by its place in the set, the job of the stage before it."""
        whole = {"roi": None, "mask": None, "patch": None, "output_function": None, "uint8": False, "keep_type": False}
        options = Chosen(given=vars(self._options) | whole | {"labels": True})
        stages = {i: model.previous for i, model in enumerate(self.models.models) if model.previous}
        sets = {i: ModelSet([with_labels(prepared(stage, options), options)]) for i, stage in stages.items()}
        return {i: InferenceJob(models, self.volume, options, self.executor) for i, models in sets.items()}

    def blocks(self, folder: Path) -> Blocks:
        """Return the work on the volume's tiles, with `folder` as its scratch space."""
        plan = self.plan
        return Blocks(plan.pipelines, self.models.labels, plan.mask, plan.pipelines[0].options, plan.settings, folder)

    def run(self, out: PathName | None, overwrite: bool) -> np.ndarray | None:
        """Write the prediction to `out`, or return it."""
        began, executor, watch, layout = time.monotonic(), self.executor, self._watch, self.plan.layout
        self._hold()
        for pipeline in self.plan.pipelines:
            pipeline.volume = self.volume
        reread = cache(lambda: self.blocks(Path(gettempdir())))
        rereading = (
            Rereading(lambda box: reread().checksum(box), self.models.is_recurrent) if not self.previous_jobs else None
        )
        identity, inputs = {} if out is None else self.identity(out), self.inputs
        with open_output(
            out, layout, identity, inputs, overwrite, executor.is_cluster, executor.map_unordered, rereading, watch
        ) as output:
            reread.cache_clear()
            if output.pending and out is not None:
                largest = sizes_text(max(output.pending, key=lambda box: box.size).shape)
                tiles = "one tile" if len(output.pending) == 1 else f"{len(output.pending)} tiles"
                log.info(f"Predicting {self.volume.name} in {tiles} of {largest}.")
            if output.pending:
                self._compute(output)
            if out is not None and not self._is_frame and self.models.release():
                gc.collect()  # The network's memory is needed for the pyramid.
        if output.pending and out is not None:
            seconds = time.monotonic() - began
            log.info(f"Wrote {out}: {sizes_text(layout.shape)} {layout.dtype} in {seconds:.1f} s.")
        return output.array

    def _hold(self) -> None:
        """Read the volume into memory, if it is small."""
        if not self._is_held and (held := held_bytes(self.volume, self.executor)):
            self.volume, self._is_held = self._watch.hold("input", held), True

    def _compute(self, output: Output) -> None:
        for number in list(self.previous_jobs):
            log.info("The model is a cascade, so its previous stage runs first.")
            path = output.folder / f"previous stage {number}.{'zarr' if output.shared else 'h5'}"
            self.previous_jobs.pop(number).run(path, False)  # Its network's memory goes with it.
            self.plan.pipelines[number].previous = open_volume(path, expected_channels=1)
        blocks = self.blocks(output.folder)
        self.plan.predictor.start(output.folder)  # Here, so that workers are sent what it measures.
        if output.shared:
            return blocks.write(output)
        blocks.predictor = self.plan.predictor
        del self.plan.predictor  # So that its weights go with the blocks, before the pyramid is built.
        blocks.write(output)
        blocks.predictor.report()

    def identity(self, out: PathName) -> dict[str, Any]:
        """Return all that decides the result, besides its layout. An unfinished result resumes only if it is equal."""
        options, models = self._options, self.models.models
        flags = {f"--{name}": getattr(options, name) for name in ("resample", "overlap")}
        flags |= {"--flips": bool(options.flips), "--dtype": options.dtype}
        for number, model in enumerate(models):
            which = f" of model {number + 1}" if number else ""
            flags[f"--normalize{which}"] = model.normalize
            flags[f"--patch{which}"] = model.patch if is_blended(model) else None
            if spacing := self.plan.pipelines[number].spacing:
                flags[f"spacing{which}"] = spacing
        flags["mask geometry"] = self._mask_file and astuple(self._mask_file.geometry)
        fingerprint = "+".join(cache.fingerprint for cache in self.models.caches)
        return {"model": fingerprint, **self._watch.fingerprints(out), **flags}
