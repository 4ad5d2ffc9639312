"""Watching a run: its losses, its validation scores and its report."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.event import TimingListener, install_listener

from ...datasets.holdout import Part
from ..base.progress import log
from ..errors import InputError
from ..networks.model import Model
from ..pictures.sections import View
from ..tasks.common.validation import Validation, ValidationData
from .budget import TrainingBudget
from .data import TrainingData
from .meaning import lacks_a_kind
from .parts import predict_part
from .plan import TrainingPlan
from .report.page import write_report

PATIENCE = 25
"""Training goes on for at least this many times as long as the last validation took."""
POINTS = 400
VIEWS = 2


def _rounded(score: float) -> str:
    return f"{score:.4f}" if not score or 1e-2 <= abs(score) < 1e6 else f"{score:.4g}"


class Monitor:
    def __init__(self, plan: TrainingPlan, data: TrainingData, facts: dict[str, str], memory: int) -> None:
        """`facts` head the report, and `memory` is what a prediction may take."""
        self.config, self.facts, self.memory = plan.config, facts, memory
        self.task, self.parts, self.spacing = data.task, data.validation, data.spacing
        if not plan.model.network.geometry.dense:
            log.warning("The network's output is coarser than the labels, so this run has no validation.")
            self.parts = []
        self.kept = plan.model.segmentation | data.task.fixed_settings(data.for_task())
        self.baseline, self.parent = plan.baseline, data.parent
        forced = {name: True for name in ("sections", "overlap") if self.kept.get(name)}
        self.forced = forced if forced and data.task.is_sectionwise(data.for_task()) else {}
        self.examples = data.training
        examples = [example for example, _ in self.parts]
        self.tunes = not (examples and lacks_a_kind(self.config, self.parent, data.task, examples))
        if not self.tunes:
            log.warning(
                "The validation labels lack a kind of voxel that the parent knows, so the score misses errors there. "
                "The parent's settings for `znn segment` are kept."
            )
        self.history: dict[str, Any] = {"losses": [], "every": 1, "scores": [], "latest": {}, "segmentation": self.kept}
        # Seconds to keep for the last validation: a guess, until one has been timed.
        self.reserve = min(2e-6 * sum(box.size for _, box in self.parts), 6 * (self.config.minutes or 0))
        self._losses: list[float] = []
        self._views: list[View] = []
        self._smooth, self._next_report = float("nan"), 0.0
        self._ended, self._took, self._progress = time.monotonic(), 0.0, 0.0

    def record(self, step: int, loss: float) -> None:
        """Keep the mean loss of every so many steps, and double that number as the curve fills."""
        history = self.history
        self._smooth = loss if np.isnan(self._smooth) else self._smooth + (loss - self._smooth) / min(step, 50)
        self._losses.append(loss)
        if step % history["every"] == 0:
            history["losses"].append([step, float(np.mean(self._losses))])
            self._losses = []
        if len(history["losses"]) == POINTS:
            pairs = zip(history["losses"][::2], history["losses"][1::2], strict=True)
            history["losses"] = [[second[0], (first[1] + second[1]) / 2] for first, second in pairs]
            history["every"] *= 2

    def status(self, budget: TrainingBudget) -> str:
        loss = "" if np.isnan(self._smooth) else f", loss {self._smooth:.4g}"
        scores = self.history["scores"]
        score = f", {self.history['name']} {_rounded(scores[-1][1])}" if scores else ""
        before = "" if self._parents_score is None else f" (parent {_rounded(self._parents_score)})"
        return f"step {budget.step:,}{loss}{score}{before}"

    @property
    def _parents_score(self) -> float | None:
        return self.history.get("parent", {}).get(self.history.get("name"))

    def score_parent(self) -> None:
        """Score the model that the run starts from, once, on the run's own validation voxels."""
        if not (self.baseline and self.parts) or "parent" in self.history:
            return
        try:
            result = self._validation(self.baseline, self._predict(self.baseline), tune=not self.kept, final=False)
        except InputError as error:
            log.warning(f"The parent has no validation score. {error}")
        else:
            self.history["parent"] = result.scores
            log.info(f"Before training, the parent has {result.name} {_rounded(result.score)}")

    def is_due(self, budget: TrainingBudget) -> bool:
        since = time.monotonic() - self._ended
        has_moved = budget.progress - self._progress >= 0.1 or since > (300 if self._took else 60)
        return bool(self.parts) and has_moved and since > max(PATIENCE * self._took, 5) and budget.left > since / 3

    def validate(self, model: Model, budget: TrainingBudget, final: bool = False) -> Model:
        """Score the model, and give it back with the scores and the best settings for `segment`."""
        if not self.parts:
            return model
        began, compiling = time.monotonic(), TimingListener()
        with install_listener("numba:compiler_lock", compiling):
            self._score(model, budget, final)
        self._ended, self._progress = time.monotonic(), budget.progress
        self._took = self._ended - began - (compiling.duration if compiling.done else 0)  # The next will not compile.
        self.reserve = 2 * self._took
        return self.annotated(model, budget)

    def _score(self, model: Model, budget: TrainingBudget, final: bool) -> None:
        predictions = self._predict(model)
        try:
            result = self._validation(model, predictions, self.tunes, final)
        except InputError as error:  # No reason to lose the steps since the last save.
            log.warning(f"Step {budget.step:,} has no validation score. {error}")
            self.history["latest"] = {}
        else:
            earlier = [point for point in self.history["scores"] if point[0] < budget.step]
            self.history |= {"name": result.name, "scores": [*earlier, [budget.step, result.score]]}
            self.history |= {"latest": result.scores, "segmentation": result.segmentation}
            log.info(f"{'Finished at' if final else 'Validation at'} {self.status(budget)}")
        style, classes = self.task.picture, model.classes
        self._views = []
        for (example, box), prediction in zip(self.parts[:VIEWS], predictions, strict=False):
            truth, mask = self._truth((example, box))
            shown = box.shift(example.offset)
            image, caption = example.image.read(shown), f"{example.image.name} ({shown})"
            view = View(caption, image, truth, prediction, style, mask, classes, model.voxel_size, model.offsets)
            self._views.append(view)

    def _predict(self, model: Model) -> list[np.ndarray]:
        return [predict_part(model, part, self.config, self.memory) for part in self.parts]

    def _validation(self, model: Model, predictions: list[np.ndarray], tune: bool, final: bool) -> Validation:
        truths, masks = zip(*map(self._truth, self.parts), strict=True)
        data = ValidationData(predictions, truths, masks, model.classes, model.offsets, self.spacing, final)
        data = replace(data, kept=self.kept if self.baseline else None, tune=tune, forced=self.forced)
        predict = partial(predict_part, model, config=self.config, memory=self.memory)
        return self.task.validate(replace(data, threads=self.config.threads, examples=self.examples, predict=predict))

    def _truth(self, part: Part) -> tuple[np.ndarray, np.ndarray | None]:
        """What a part is scored against, and where that is known, if not everywhere."""
        values, known = part[0].labels.read(part[1])
        truth = values[0] if self.task.discrete else values
        return (truth > 0).astype(np.uint8) if self.config.boundary else truth, None if known.all() else known

    def annotated(self, model: Model, budget: TrainingBudget) -> Model:
        """The model with what the last validation found."""
        details = model.details | {"steps": budget.step, "finished": False, "validation": self.history["latest"]}
        details |= {"parent": self.history["parent"]} if "parent" in self.history else {}
        return replace(model, segmentation=self.history["segmentation"], details=details)

    def report(self, path: Path, budget: TrainingBudget, running: bool) -> None:
        """Write the report to `path`. While the run is `running`, that takes at most a hundredth of its time."""
        history, began = self.history, time.monotonic()
        if running and began < self._next_report:
            return
        curves = {"Training loss": {"loss": history["losses"]}}
        if history["scores"]:
            lines = {history["name"]: history["scores"]}
            if self._parents_score is not None:
                lines["parent"] = [(step, self._parents_score) for step in (0, history["scores"][-1][0])]
            curves[f"Validation: {self.task.score_titles[history['name']]}"] = lines
        facts = {"Progress": f"{budget.progress:.0%}, {self.status(budget)}", **self.facts}
        try:
            write_report(path, path.parent.name, facts, curves, self._views, running=running)
        except InputError as error:  # No reason to lose the steps since the last save.
            log.warning(str(error))
        self._next_report = began + 100 * (time.monotonic() - began)
