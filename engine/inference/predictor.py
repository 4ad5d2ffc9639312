"""A model that stays ready to predict one volume after another."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from threading import RLock
from typing import Any, Self, Unpack, overload

import numpy as np

from ...datasets.cases import open_case
from ...datasets.output.many import each_output, produce
from ...datasets.output.naming import is_one_file
from ...datasets.series import Member, Partner, SeriesFile, series_files
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen, checked
from ..base.shared_options import PathName, VolumeLike
from ..errors import InputError
from ..parallel import open_executor
from ..parallel.forecast import Forecast, forecast_file
from .cases import as_cases, takes_cases
from .declared_axes import declared_axes
from .forecast import forecast_job
from .job import InferenceJob
from .matching import check_volume
from .models import ModelSet, ModelsLike
from .options import PredictOptions, VolumeOptions
from .plan import InferencePlan


class Predictor:
    """Predicts any number of volumes with one or several models, and keeps their weights, plans and workers ready.

        with Predictor("run", flips=True) as predictor:
            results = [predictor.predict(volume) for volume in volumes]

    The keywords are those of `predict`. Each call may replace those that concern one volume (`VolumeOptions`).
    Calls from several threads take turns. `close`, or the end of the `with` block, frees the memory and the workers.
    """

    @checked
    def __init__(self, model: ModelsLike, **options: Unpack[PredictOptions]):
        self._options, self._turn, self._open = options, RLock(), ExitStack()
        chosen = Chosen(PredictOptions, options)
        self._loaded: ModelSet | None = ModelSet.load(model, chosen)
        if chosen.workers or chosen.scheduler is not None:
            _check_for_workers(self._models, chosen)
        self._executor = self._open.enter_context(open_executor(chosen))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers that this predictor started, and free its memory."""
        with self._turn:
            self._loaded = None
            self._open.close()

    @overload
    def predict(self, volume: VolumeLike, out: None = None, **options: Unpack[VolumeOptions]) -> np.ndarray: ...
    @overload
    def predict(self, volume: VolumeLike, out: PathName, **options: Unpack[VolumeOptions]) -> None: ...
    @checked
    def predict(
        self, volume: VolumeLike, out: PathName | None = None, **options: Unpack[VolumeOptions]
    ) -> np.ndarray | None:
        """Return the c,z,y,x prediction of a volume, or write it to `out`, as the function `predict` does."""
        with self._turn:
            chosen = self._chosen(options)
            return produce(_only_file(volume, chosen), out, partial(self._job, chosen=chosen), chosen.overwrite)

    @checked
    def predict_many(
        self, volumes: PathName | Iterable[PathName], out: PathName, **options: Unpack[VolumeOptions]
    ) -> list[str]:
        """Predict every volume that the addresses or patterns name, as the function `predict_many` does."""
        with self._turn:
            chosen, outputs = self._chosen(options), []
            for output, file in self._outputs(volumes, out, chosen):
                produce(file, output, partial(self._job, chosen=chosen), chosen.overwrite)
                outputs.append(output)
        return outputs

    @checked
    def forecast(
        self, volumes: PathName | Iterable[PathName], out: PathName, **options: Unpack[VolumeOptions]
    ) -> list[Forecast]:
        """Estimate the time, memory and disk that `predict_many` would take for each volume, and write nothing."""
        with self._turn:
            chosen = self._chosen(options)
            return [
                forecast_file(file, output, partial(self._job, chosen=chosen), partial(forecast_job, out=output))
                for output, file in self._outputs(volumes, out, chosen)
            ]

    @checked
    def plan(self, volume: VolumeLike) -> InferencePlan:
        """Choose the tiles for a volume, and tell how much memory they would take, without computing any."""
        with self._turn:
            chosen = self._chosen({})
            return self._job(_only_file(volume, chosen).members()[0], chosen).plan

    @property
    def _models(self) -> ModelSet:
        if self._loaded is None:
            raise InputError("This Predictor is closed. Make a new one, or use it inside its `with` block.")
        return self._loaded

    def _chosen(self, options: Mapping[str, Any]) -> Chosen:
        return Chosen(PredictOptions, {**self._options, **options})

    def _outputs(self, volumes: Any, out: PathName, chosen: Chosen) -> Iterator[tuple[str, SeriesFile]]:
        """Yield each output with its input, after checking that all inputs suit the model and none is replaced."""
        has_cases = takes_cases(self._models.models[0])
        files = _files(volumes, chosen, folders_are_stacks=has_cases or is_one_file(out))
        files = as_cases(files, partial(self._volume, options=chosen)) if has_cases else files
        return each_output(files, out, lambda member: [self._volume(member.source, chosen), *self._models.files])

    def _job(self, member: Member, chosen: Chosen) -> InferenceJob:
        chosen, volume = (
            Chosen(given=vars(chosen) | {"mask": member.partners["--mask"]}),
            self._volume(member.source, chosen),
        )
        return InferenceJob(self._models, volume, chosen, self._executor, is_frame=bool(member.time))

    def _volume(self, source: VolumeLike, options: Chosen) -> Volume:
        """Open a volume, and check that the model suits its channels and its voxel size."""
        first = self._models.models[0]
        expected = None if options.channels else first.image_channels
        opener = open_case if takes_cases(first) else open_volume
        axes = options.axes or declared_axes(first, source)
        volume = opener(source, axes, options.voxel_size, options.channels, expected)
        for model in self._models.models:
            check_volume(model, volume, options)
        return volume


def _files(volumes: Any, chosen: Chosen, folders_are_stacks: bool) -> list[SeriesFile]:
    return series_files(volumes, {"--mask": Partner(chosen.mask, may_be_shared=True)}, chosen.axes, folders_are_stacks)


def _only_file(volume: VolumeLike, chosen: Chosen) -> SeriesFile:
    first, *others = _files(volume, chosen, folders_are_stacks=True)
    if others:
        raise InputError(f"{volume} stands for {len(others) + 1} volumes. Predict them with `predict_many`.")
    return first


def _check_for_workers(models: ModelSet, options: Chosen) -> None:
    if options.profile:
        raise InputError("--profile reports on this process, not on workers. Profile a --roi without them.")
    if models.is_recurrent:
        raise InputError("A recurrent network sweeps its sections in order, so workers cannot help. Run it here.")
