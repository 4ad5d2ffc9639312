"""The one or several models of a prediction, loaded and made ready."""

from collections.abc import Sequence
from dataclasses import replace
from glob import glob
from itertools import combinations
from os import PathLike, fspath
from os.path import exists, expanduser
from pathlib import Path

from ..base.options import Chosen
from ..base.progress import log
from ..base.shared_options import PathName
from ..errors import InputError
from ..networks.loading import load_model
from ..networks.model import Model
from ..networks.steps import ToLabels
from .matching import final_labels, output_function, prepared, with_labels
from .predictors.cache import PredictorCache

ModelsLike = PathName | Model | Sequence[PathName | Model]


class ModelSet:
    """The `models` whose predictions are averaged, with a cache for each. `labels` is what becomes of their mean."""

    def __init__(self, models: Sequence[Model], labels: ToLabels | None = None, files: Sequence[Path] = ()):
        self.models, self.labels, self.files = models, labels, files  # No output may replace the files.
        self.caches = [PredictorCache(model) for model in models]

    @classmethod
    def load(cls, given: ModelsLike, options: Chosen) -> "ModelSet":
        """Open a model, or several: a list, a pattern with a *, or names that are joined by commas."""
        sources = _sources(given)
        files = [file for source in sources for file in _files_of(source)]
        loaded = (load_model(source, options.folds, options.outputs) for source in sources)
        models = [with_labels(prepared(model, options), options) for model in loaded]
        if len(models) == 1:
            return cls(models, None, files)
        names = [f"model {i}" if isinstance(each, Model) else fspath(each) for i, each in enumerate(sources, 1)]
        for first, second in combinations(range(len(models)), 2):
            _check_alike(models[first], models[second], f"{names[first]} and {names[second]}")
        log.info(f"Averaging {len(models)} models: {', '.join(names)}.")
        labels = final_labels(models[0])
        return cls([replace(model, after=model.after[:-1]) for model in models] if labels else models, labels, files)

    @property
    def result_labels(self) -> ToLabels | None:
        """The step that makes the result's labels, or None if it holds other values."""
        return self.labels or final_labels(self.models[0])

    @property
    def is_recurrent(self) -> bool:
        """Whether any of the networks sweeps whole sections in order."""
        return any(model.network.recurrent for model in self.models)

    def release(self) -> bool:
        """Free all buffers that are large, and return whether any were."""
        return any([cache.release() for cache in self.caches])  # noqa: C419 (Every one is released.)


def _sources(given: ModelsLike) -> list[PathName | Model]:
    if not isinstance(given, str | PathLike | Model):
        if not given:
            raise InputError("The list of models is empty. Give at least one.")
        return [source for each in given for source in _sources(each)]
    if isinstance(given, Model) or exists(text := expanduser(given)):
        return [given]
    if len(names := text.split(",")) > 1 and all(names):
        return _sources(names)
    return list(sorted(glob(text)) if "*" in text else ()) or [given]


def _files_of(model: PathName | Model) -> list[Path]:
    if isinstance(model, Model):
        return []
    path = Path(model).absolute()
    return [path / "model.h5", path / "checkpoint.h5", *path.glob("fold_*/*.pth")] if path.is_dir() else [path]


def _check_alike(first: Model, other: Model, names: str) -> None:
    """Refuse two models whose channels do not mean the same. What one of them leaves unknown cannot differ."""
    for what, (own, others) in {
        "input channels": (model.image_channels for model in (first, other)),
        "output channels": (model.network.output_channels for model in (first, other)),
        "output function": (output_function(model) or "none" for model in (first, other)),
        "output resolution": (model.network.geometry.scale for model in (first, other)),
        "task": (first.task, other.task),
        "classes": (first.classes, other.classes),
        "offsets": (first.offsets, other.offsets),
        "labels": (final_labels(model) or "none" for model in (first, other)),
    }.items():
        if None not in (own, others) and own != others:
            raise InputError(f"{names} cannot be averaged: they differ in their {what}, {own} against {others}.")
