"""A dry run: what training would cost, and a picture of the first patches."""

import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from ..base.progress import log
from ..pictures.sections import View
from .batches import prefetch_batches
from .data import TrainingData
from .estimate import RunEstimate, bytes_text
from .plan import TrainingPlan
from .report.page import write_sheet

SHEET = 8  # Patches in the picture.
TRIAL = 1.5  # Seconds of steps that are timed.


def costs(estimate: RunEstimate) -> dict[str, str]:
    """Return the run's time, memory and disk space, for people. This takes steps, which spoils the learner."""
    config, seconds = estimate.plan.config, _step_seconds(estimate)
    if config.profile:
        estimate.learner.train_step.program.report()
    total = (
        f"{timedelta(seconds=round(config.steps * seconds))} in all"
        if config.steps
        else f"{60 * config.minutes / seconds:,.0f} steps in all"
    )
    return {
        "Time": f"about {seconds:.2g} s a step, so {total}, less validation and compiling",
        "Memory": f"about {bytes_text(sum(estimate.needs.values()))} of the {bytes_text(estimate.limit)} allowed",
        "Disk": f"about {bytes_text(estimate.disk)}",
    }


def _step_seconds(estimate: RunEstimate) -> float:
    """Return the mean time of real steps, with their sampling, after one that compiles."""
    learner = estimate.learner
    with closing(prefetch_batches(estimate.plan, learner.cores, learner.comm)) as batches:
        learner.step(0, batches, 0)
        began, steps = time.monotonic(), 0
        while not steps or learner.comm.broadcast(steps < 50 and time.monotonic() - began < TRIAL):
            learner.step(steps := steps + 1, batches, 0)
        return (time.monotonic() - began) / steps


def draw_patches(plan: TrainingPlan, data: TrainingData, path: Path) -> None:
    """Write a picture of the first augmented patches and their targets."""
    views, facts = [], data.task.channel_meaning(plan.sampler.targets)
    for index in range(SHEET):
        patch = plan.sampler[index]
        target, counted = patch.target.astype("float32"), patch.weight[:3] > 0
        known = counted[counted.any(axis=(1, 2, 3))].all(axis=0) & patch.known  # Each edge drawn needs both its ends.
        views.append(View(f"Patch {index + 1}", patch.image, target, None, data.task.picture, known, **facts))
    write_sheet(path, views)
    log.info(f"Nothing was trained. The first augmented patches and their targets are in {path}.")
