"""A model that stays ready to predict one volume after another."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from threading import RLock
from typing import Any, Self, Unpack, overload

import numpy as np

from ...datasets.cases import open_case
from ...datasets.output import Inputs
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen, checked
from ..base.progress import log
from ..base.shared_options import PathName, VolumeLike
from ..errors import InputError
from ..parallel import open_executor
from ..parallel.forecast import Forecast
from .declared_axes import declared_axes
from .forecast import forecast_job
from .job import InferenceJob
from .matching import check_volume
from .models import ModelSet, ModelsLike
from .naming import name_outputs, takes_cases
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
            return self._job(volume, options).run(out, self._models.files)

    @checked
    def predict_many(
        self, volumes: PathName | Iterable[PathName], out: PathName, **options: Unpack[VolumeOptions]
    ) -> list[str]:
        """Predict every volume that the addresses or patterns name, as the function `predict_many` does."""
        with self._turn:
            outputs = self._outputs(volumes, out, options)
            for job, output in self._jobs(outputs, options):
                job.run(output, ())
        return list(outputs)

    @checked
    def forecast(
        self, volumes: PathName | Iterable[PathName], out: PathName, **options: Unpack[VolumeOptions]
    ) -> list[Forecast]:
        """Estimate the time, memory and disk that `predict_many` would take for each volume, and write nothing."""
        with self._turn:
            jobs = self._jobs(self._outputs(volumes, out, options), options)
            return [forecast_job(job, output) for job, output in jobs]

    @checked
    def plan(self, volume: VolumeLike) -> InferencePlan:
        """Choose the tiles for a volume, and tell how much memory they would take, without computing any."""
        with self._turn:
            return self._job(volume, {}).plan

    @property
    def _models(self) -> ModelSet:
        if self._loaded is None:
            raise InputError("This Predictor is closed. Make a new one, or use it inside its `with` block.")
        return self._loaded

    def _outputs(
        self, volumes: PathName | Iterable[PathName], out: PathName, options: Mapping[str, Any]
    ) -> dict[str, str]:
        opener = partial(self._volume, options=Chosen(PredictOptions, {**self._options, **options}))
        return name_outputs(volumes, out, opener if takes_cases(self._models.models[0]) else None)

    def _job(self, source: VolumeLike, options: Mapping[str, Any]) -> InferenceJob:
        chosen = Chosen(PredictOptions, {**self._options, **options})
        return InferenceJob(self._models, self._volume(source, chosen), chosen, self._executor)

    def _jobs(self, outputs: dict[str, str], options: Mapping[str, Any]) -> Iterator[tuple[InferenceJob, str]]:
        """Yield each job with its output, after checking that no output would replace the input of any job."""
        inputs, chosen = Inputs(self._models.files), Chosen(PredictOptions, {**self._options, **options})
        for address in outputs.values():
            inputs.add(self._volume(address, chosen))
        for output in outputs:
            inputs.protect_from(output)
        for number, (output, address) in enumerate(outputs.items(), 1):
            if len(outputs) > 1:
                log.info(f"Volume {number} of {len(outputs)}: {address}")
            yield self._job(address, options), output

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


def _check_for_workers(models: ModelSet, options: Chosen) -> None:
    if options.profile:
        raise InputError("--profile reports on this process, not on workers. Profile a --roi without them.")
    if models.is_recurrent:
        raise InputError("A recurrent network sweeps its sections in order, so workers cannot help. Run it here.")
