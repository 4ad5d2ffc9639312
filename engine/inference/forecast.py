"""The time, memory and disk that a prediction would take, estimated from its plan and a short trial."""

import time
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...datasets.box import Box
from ...datasets.output import disk_needed
from ..parallel.forecast import WRITTEN_A_SECOND, Forecast
from .job import InferenceJob

_TRIAL = 2.0  # Seconds, by the cost model.


def forecast_job(job: InferenceJob, out: str) -> Forecast:
    """Read and compute part of one tile, and scale that time to all tiles by the cost model."""
    tiling, layout, executor = job.plan.tiling, job.plan.layout, job.executor
    disk, free = disk_needed(out, layout)
    shape = np.ceil(np.multiply(tiling.tile, min(1, _TRIAL / max(tiling.seconds, 1e-9)) ** (1 / 3)))
    trial = Box.of(shape, (0, 0, 0) if job.models.is_recurrent else tiling.box.start)  # A sweep starts at 0.
    with TemporaryDirectory(prefix="znn-") as folder:
        blocks = job.blocks(Path(folder))
        blocks.mask = None
        task = blocks.task(trial)
        began = time.monotonic()
        voxels = task.read()
        reading = (time.monotonic() - began) / trial.size
        list(blocks.task(trial).compute(blocks.task(trial).read()))  # Compiles the kernels, and takes the memory.
        began = time.monotonic()
        list(task.compute(voxels))
        pace = (time.monotonic() - began) / max(blocks.predictor.cost(trial).seconds, 1e-9)
    wanted = job.plan.region.size * layout.share
    stages = (pace * tiling.seconds * wanted / tiling.box.size, reading * wanted, disk / WRITTEN_A_SECOND)
    rounds = ceil(tiling.count / executor.workers)
    seconds = sum(stages) * rounds / tiling.count if executor.is_cluster or tiling.count == 1 else max(stages)
    if job.previous_jobs:
        seconds += sum(forecast_job(each, out).seconds for each in job.previous_jobs.values())
    return Forecast(out, tiling.tile, tiling.count, seconds, job.plan.budget.overhead + tiling.nbytes, disk, free)
