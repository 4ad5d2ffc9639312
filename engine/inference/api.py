"""Predict volumes, from arrays or files, to arrays or files."""

from collections import defaultdict
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.formats import split_address
from ...datasets.volume import Source, Volume, open_volume
from ..networks.loading import load_model
from ..networks.model import Model
from ..progress import log
from .job import run_job
from .matching import network_grid, prepared
from .naming import name_outputs
from .options import Options


def predict(
    model: str | Path | Model, volume: Source, out: str | PathLike | None = None, **options: Any
) -> np.ndarray | None:
    """Run a model over a whole volume. Without `out` the c,z,y,x prediction is returned; with it, it is written.

    `volume` is an address, a z,y,x or c,z,y,x array, or a Volume. The keywords are the fields of `Options`.
    The same call again resumes an unfinished `out`, and returns at once if it is finished.
    """
    chosen = Options(**options)
    ready = prepared(load_model(model), chosen)
    image = _open(ready, volume, chosen)
    return run_job(ready, image, out, chosen, [image, *_model_file(model)])


def predict_many(
    model: str | Path | Model, volumes: Sequence[str | PathLike], out: str | PathLike, **options: Any
) -> list[str]:
    """Predict every volume that the addresses or patterns name, and return the outputs' addresses.

    With several volumes, `out` is a folder, or has a `*` for each volume's name. All are checked before any is run.
    """
    chosen = Options(**options)
    ready = prepared(load_model(model), chosen)
    outputs = name_outputs(volumes, out)
    inputs: dict[Path, list[str | Path]] = defaultdict(list)  # By file, so that no output replaces another's input.
    for address in outputs.values():
        volume = _open(ready, address, chosen)
        inputs[_file(address)].append(f"{volume.path}:/{volume.dataset or ''}")
    for number, (output, address) in enumerate(outputs.items(), 1):
        if len(outputs) > 1:
            log.info(f"Volume {number} of {len(outputs)}: {address}")
        volume = _open(ready, address, chosen)
        run_job(ready, volume, output, chosen, [volume, *_model_file(model), *inputs[_file(output)]])
    return list(outputs)


def _open(model: Model, source: Source, options: Options) -> Volume:
    expected = None if options.channels else model.network.input_channels
    volume = open_volume(source, options.axes, options.voxel_size, options.channels, expected)
    network_grid(model, volume, options)
    return volume


def _file(address: str) -> Path:
    return split_address(address)[0].resolve()


def _model_file(model: str | Path | Model) -> list[str | Path]:
    if isinstance(model, Model):
        return []
    return [Path(model) / "model.h5" if Path(model).is_dir() else Path(model)]
