"""Predict volumes in one call. Each function makes a `Predictor`, uses it once and closes it."""

from collections.abc import Iterable
from typing import Unpack, overload

import numpy as np

from ..base.options import checked
from ..base.shared_options import PathName, VolumeLike
from ..parallel.forecast import Forecast
from .models import ModelsLike
from .options import PredictOptions
from .predictor import Predictor


@overload
def predict(
    model: ModelsLike, volume: VolumeLike, out: None = None, **options: Unpack[PredictOptions]
) -> np.ndarray: ...
@overload
def predict(model: ModelsLike, volume: VolumeLike, out: PathName, **options: Unpack[PredictOptions]) -> None: ...
@checked
def predict(
    model: ModelsLike, volume: VolumeLike, out: PathName | None = None, **options: Unpack[PredictOptions]
) -> np.ndarray | None:
    """Run a model over a whole volume, and return the c,z,y,x prediction or write it to `out`.

    Several models, as a list, are averaged. With `labels`, the result is z,y,x. That of a time-lapse has time first.
    `volume` is an address, or a z,y,x or c,z,y,x array, which may be lazy. The keywords are the flags of `znn infer`.
    With `roi`, the array is that of the region alone, while a file keeps the volume's shape.
    The same call again resumes an unfinished `out`, and returns at once if it is finished.
    """
    with Predictor(model, **options) as predictor:
        return predictor.predict(volume, out)


@checked
def predict_many(
    model: ModelsLike, volumes: PathName | Iterable[PathName], out: PathName, **options: Unpack[PredictOptions]
) -> list[str]:
    """Predict every volume that the addresses, patterns or folders of pictures name, and return the outputs' addresses.

    With several volumes, `out` is a folder, or has a `*` for each volume's name. All are checked before any is run.
    """
    with Predictor(model, **options) as predictor:
        return predictor.predict_many(volumes, out)


@checked
def forecast(
    model: ModelsLike, volumes: PathName | Iterable[PathName], out: PathName, **options: Unpack[PredictOptions]
) -> list[Forecast]:
    """Estimate the time, memory and disk that `predict_many` would take for each volume, and write nothing."""
    with Predictor(model, **options) as predictor:
        return predictor.forecast(volumes, out)
