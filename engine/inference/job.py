"""One volume through one model."""

import time
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.box import Box, Triple, sizes_text, triple
from ...datasets.intensity import measure, normalized, warn_of_drift
from ...datasets.output import Layout, open_output
from ...datasets.spool import spooled
from ...datasets.volume import SMALL, Volume
from ..errors import InputError
from ..networks.model import Model
from ..progress import log
from ..runtime.settings import Settings
from .blended import Blended
from .exact import Exact
from .flips import Flips
from .matching import OVERLAP, is_blended, network_grid
from .memory import machine_memory, parse_size
from .options import Options
from .pipeline import run_blocks
from .predictor import Predictor
from .rescaled import Rescaled
from .sweep import MOST_SECTIONS, Sweep
from .tiling import Tiling, choose_tiling, weigh

_BASE_BYTES = 400_000_000  # Python, the libraries, and the compiler at its peak.


def run_job(
    model: Model, volume: Volume, out: str | PathLike | None, options: Options, inputs: Sequence[Volume | Path | str]
) -> np.ndarray | None:
    """`model` is `prepared`. `inputs` are what the output must not replace."""
    began = time.monotonic()
    memory = machine_memory() // 2 if options.memory is None else parse_size(options.memory)
    predictor = _predictor(model, volume, options)
    held = volume.nbytes if volume.nbytes <= min(SMALL, memory // 8) else 0
    tiling = _tiling(model, predictor, options, memory, held)
    volume = volume.loaded(held)
    layout = _layout(model, volume, predictor.shape, tiling.tile, options)
    with open_output(
        out, layout, {} if out is None else _job(model, volume.fingerprint(out), options), inputs, options.overwrite
    ) as output:
        if output.pending:
            image = _image(model, spooled(volume, output.folder), options)
            if out is not None:
                log.info(f"Predicting {volume.name} in {tiling.count} tile(s) of {sizes_text(tiling.tile)}.")
            run_blocks(
                output.pending,
                lambda box: predictor.task(image, box, output.folder),
                lambda box, voxels: output.write(box, _stored(voxels, box, options)),
                layout.box.size,
            )
    if output.pending and options.profile:
        predictor.report()
    if output.pending and out is not None:
        log.info(f"Wrote {out}: {sizes_text(layout.shape)} {layout.dtype} in {time.monotonic() - began:.1f} s.")
    return output.array


def _predictor(model: Model, volume: Volume, options: Options) -> Predictor:
    network, grid = model.network, network_grid(model, volume, options)
    settings = Settings(
        dtype=options.dtype, threads=options.threads, algorithm=options.algorithm, profile=options.profile
    )
    predictor: Predictor
    if network.recurrent:
        predictor = Sweep(network, grid, settings)
    elif is_blended(model) and model.patch:
        patch = Exact(network, triple(network.geometry.output_shape(model.patch)), settings, model.patch)
        predictor = Blended(patch, grid, OVERLAP if options.overlap is None else options.overlap)
    else:
        predictor = Exact(network, grid, settings)
    if options.flips:
        axes = [1, 2] if network.recurrent or network.geometry.fov[0] == 1 else [0, 1, 2]
        predictor = Flips(predictor, axes, model.offsets)
    return predictor if grid == volume.box.shape else Rescaled(predictor, volume.box.shape)


def _tiling(model: Model, predictor: Predictor, options: Options, memory: int, held: int) -> Tiling:
    network, item = model.network, np.dtype(options.dtype).itemsize
    voxel_bytes = (item * network.input_channels, item * network.output_channels)
    budget = max(memory - _BASE_BYTES - held, memory // 4, 1)
    if memory < _BASE_BYTES + held + budget:
        log.warning(
            f"znn itself takes up to {_BASE_BYTES / 1e6:.0f} MB, so it may pass the {memory / 1e6:.0f} MB allowed."
        )
    if options.tile is None:
        tiling = choose_tiling(predictor, budget, voxel_bytes)
        if network.recurrent:
            tiling = weigh(predictor, (min(tiling.tile[0], 4 * MOST_SECTIONS), *predictor.shape[1:]), voxel_bytes)
        what = "one patch" if is_blended(model) else "its smallest tile"
        what = "one whole section at a time, as a recurrent network must" if network.recurrent else what
        remedy = "Allow more with --memory"
    else:
        tile = triple(options.tile)
        if network.recurrent and not Box.of(tile).contains(Box.of((1, *predictor.shape[1:]))):
            log.warning("A recurrent network sweeps whole sections, so only the z of --tile counts.")
            tile = (tile[0], *predictor.shape[1:])
        tiling = weigh(predictor, tile, voxel_bytes)
        budget = budget if options.memory else budget + memory  # The user's own tile may fill the machine.
        what, remedy = "that --tile", "Give a smaller tile or more --memory"
    if tiling.nbytes > budget:
        raise InputError(
            f"The network needs {(tiling.nbytes + _BASE_BYTES + held) / 1e9:.2f} GB to run {what}, "
            f"but may use {memory / 1e9:.2f} GB. {remedy}."
        )
    return tiling


def _layout(model: Model, volume: Volume, shape: Triple, tile: Triple, options: Options) -> Layout:
    network, scale = model.network, np.array(model.network.geometry.scale, float)
    names = [name for name in network.outputs for _ in range(network.widths[name])]
    attributes = {
        "task": model.task,
        "classes": model.classes,
        "offsets": model.offsets,
        **model.segmentation,
        "outputs": names if len(network.outputs) > 1 else None,
        "region": [(0, 0, 0), shape],
    }
    dtype = np.dtype("uint8" if options.uint8 else options.dtype)
    layout = Layout((network.output_channels, *shape), dtype, tile, None, attributes)
    if volume.voxel_size:
        z, y, x = (scale * volume.voxel_size).tolist()
        layout = replace(layout, voxel_size=(z, y, x))
    if volume.affine is not None:
        to_input = np.diag([*scale[::-1], 1])
        to_input[:3, 3] = (scale[::-1] - 1) / 2
        layout = replace(layout, affine=volume.affine @ to_input)
    return layout


def _job(model: Model, fingerprint: str, options: Options) -> dict[str, Any]:
    """All that decides the result."""
    flags = {f"--{name}": getattr(options, name) for name in ("resample", "overlap", "flips", "dtype")}
    flags |= {"--normalize": model.normalize, "--patch": model.patch if is_blended(model) else None}
    return {"model": replace(model, normalize=None, patch=None).fingerprint(), "input": fingerprint, **flags}


def _image(model: Model, volume: Volume, options: Options) -> Volume:
    if model.voxel_size and not volume.voxel_size and volume.path:
        log.info(f"{volume.name} gives no voxel size. Taking it to be the model's, {sizes_text(model.voxel_size)} nm.")
    intensities = measure(volume, str(model.normalize))
    if model.intensities:
        warn_of_drift(model.intensities, intensities, volume.name)
    return normalized(volume, intensities, options.dtype)


def _stored(voxels: np.ndarray, box: Box, options: Options) -> np.ndarray:
    if not np.isfinite([voxels.min(), voxels.max()]).all():
        raise InputError(f"The network overflowed at {box}. Check --normalize, and look for extreme voxels there.")
    return (voxels * 255 + 0.5).astype(np.uint8) if options.uint8 else voxels
