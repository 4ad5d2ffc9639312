"""The training loop: steps, with validation, reports and checkpoints as they fall due."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from math import isfinite

import numpy as np

from ..errors import InputError
from ..kernels.machine import available_cores
from ..networks.model import Model
from ..progress import advance, log
from .budget import Budget
from .folder import Folder
from .learner import Learner
from .monitor import Monitor
from .recipe import Recipe

CORES_PER_SAMPLER = 8
DESCENT = "descent/"


class Loop:
    def __init__(self, recipe: Recipe, folder: Folder, monitor: Monitor, started: float) -> None:
        self.config, self.folder, self.monitor = recipe.config, folder, monitor
        self.learner = Learner(recipe)
        self.budget = Budget(recipe.config, started)
        if state := folder.state:
            self.learner.descent.restore(
                {k.removeprefix(DESCENT): v for k, v in state.items() if k.startswith(DESCENT)}
            )
            self.budget = Budget(recipe.config, started - state["elapsed"], state["step"], state["trained"])
            monitor.history = state["history"]
            log.info(f"Resuming after step {self.budget.step:,}.")

    def run(self) -> Model:
        budget, monitor = self.budget, self.monitor
        workers = -(-(self.config.threads or available_cores()) // CORES_PER_SAMPLER)
        saved = time.monotonic()
        with _deferred_signals() as signals, closing(self.learner.batches(budget.step, workers)) as batches:
            while budget.progress < 1 and not signals:
                rate = budget.rate
                loss = self.learner.step(budget.step, next(batches), rate)
                if not isfinite(loss):
                    raise self._diverged(f"the loss is {loss}")
                budget.count_step()
                monitor.record(budget.step, loss)
                if monitor.is_due(budget) and not signals:
                    monitor.validate(self._model(), budget)
                    monitor.report(budget, running=True)
                if time.monotonic() - saved >= self.config.save_every:
                    self._save(self._model())
                    monitor.report(budget, running=True)
                    saved = time.monotonic()
                budget.reserved = monitor.reserve
                left = timedelta(seconds=round(budget.left + budget.reserved))
                advance("Training", min(budget.progress, 0.999), 1, f"{monitor.status(budget)}, {left} left")
            advance("Training", 1, 1, monitor.status(budget))
            model = self._model()
            self._save(model)
            if signals:
                monitor.report(budget, running=False)
                log.info(f"Stopped and saved after step {budget.step:,}. The same command resumes.")
        if not signals:
            model = monitor.validate(model, budget, final=True)
            self._save(model, finished=True)
            monitor.report(budget, running=False)
            if self.config.profile:
                self.learner.descent.report()
        return model

    def _model(self) -> Model:
        arrays = self.learner.descent.weights() | self.learner.descent.statistics()
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged("weights are NaN or infinite")
        return self.monitor.annotated(self.learner.model(), self.budget)

    def _save(self, model: Model, finished: bool = False) -> None:
        budget = self.budget
        state = {DESCENT + key: np.asarray(array) for key, array in self.learner.descent.state().items()}
        counters = {"step": budget.step, "trained": budget.trained, "elapsed": budget.elapsed, "finished": finished}
        self.folder.save(model, state | counters | {"history": self.monitor.history})

    def _diverged(self, cause: str) -> InputError:
        kept = f"{self.folder.model} is the last good model" if self.folder.model.exists() else "No model was saved"
        return InputError(
            f"Training diverged at step {self.budget.step + 1:,}: {cause}. {kept}. "
            f"Start a new run with a lower --rate than {self.config.rate:g}."
        )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """List Ctrl-C and SIGTERM as they come, and let the first take its usual course after the block."""
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    numbers = [number for number in numbers if signal.getsignal(number) not in (None, signal.SIG_IGN)]
    usual = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
