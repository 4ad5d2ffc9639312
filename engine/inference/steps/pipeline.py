"""All that one model does to one volume besides running its network."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from ....datasets.box import Box
from ....datasets.geometry import Vector, voxel_text
from ....datasets.intensity import Intensities, check_finite, matched, measure, normalized, warn_of_drift
from ....datasets.intensity.brightness import keeps_brightness, output_units
from ....datasets.spool import spooled
from ....datasets.volume import Volume
from ...base.options import Chosen
from ...base.progress import log
from ...networks.model import Model
from ...networks.steps import NanToZero, Resample, Softmax
from ...runtime.buffer_pool import BufferPool
from ..matching import final_labels, network_grid, output_function
from .scan import Scan
from .spacing import own_spacing
from .stages import Rescaled, Stage, Uncropped, Voxelwise, assembled

_SIDE = 96  # Voxels along each axis of a block, on the finer of the two grids.
_BLOCK_BYTES = 50_000_000  # What the stages hold for each channel of one block, with a cubic spline's halo.
_MOST_THREADS = 4  # For the steps before the network, which take a few hundredths of its time.


@dataclass(eq=False)
class Pipeline:
    """A model's rule and steps, for one volume. It keeps what they have measured, and can be sent to a worker."""

    model: Model
    volume: Volume
    options: Chosen
    threads: int
    wanted: Box | None = None  # The part of the volume that the job needs.
    previous: Volume | None = None  # The labels of a cascade's previous stage. They count as 0 until they are set.
    known: dict[object, dict[Any, Any]] = field(default_factory=lambda: defaultdict(dict))  # By step.

    @cached_property
    def intensities(self) -> Intensities:
        """The statistics that the model's rule takes from the volume."""
        model, volume = self.model, self.volume
        if model.voxel_size and not volume.voxel_size and volume.path:
            size = voxel_text(model.voxel_size)
            log.info(f"{volume.name} gives no voxel size. If it is not the model's, {size}, give --voxel-size.")
        own = measure(volume, str(model.normalize), self.wanted)
        if keeps_brightness(model.intensities):
            own = replace(own, uneven={})
        intensities = matched(own, model.intensities)
        if intensities.uneven:
            log.info(f"The sections of {volume.name} jump in brightness, so each is levelled.")
        elif intensities.summary != own.summary:
            log.info(f"{volume.name} is emptier or fuller than the training images, so its contrast is set by theirs.")
        if model.intensities:
            warn_of_drift(model.intensities, intensities, volume.name)
        return intensities

    @cached_property
    def spacing(self) -> Vector | None:
        """The z,y,x spacing from which the model resamples the volume, if it does. It may come from another file."""
        step = next((step for step in self.model.before if isinstance(step, Resample)), None)
        return own_spacing(self.volume, step.spacing_from, self.options.voxel_size is not None) if step else None

    @property
    def nbytes(self) -> int:
        """The memory that the steps before the network work in."""
        return bool(self.model.before) * _BLOCK_BYTES * self.model.image_channels * min(self.threads, _MOST_THREADS)

    def scan(self, folder: Path | None = None) -> Scan:
        """Take the steps before the network, lazily: only a crop reads the volume now. `folder` is scratch space."""
        model, volume, dtype = self.model, self.volume, np.dtype(self.options.dtype)
        intensities = self.intensities if model.normalize and (folder or model.before) else None  # No plan needs them.
        source = _Source(volume, intensities, dtype, folder, must_be_finite=model.before[:1] != (NanToZero(),))
        blank = replace(volume, shape=(1, *volume.box.shape), fetch=lambda box: np.zeros((1, *box.shape), np.uint8))
        labels = self.previous or blank if self.model.previous else None
        scan = Scan(replace(volume, dtype=dtype, fetch=source), self.spacing, labels, min(self.threads, _MOST_THREADS))
        for number, step in enumerate(self.model.before):
            scan.take(step, self.known["before", number])
        return scan

    def image(self, folder: Path) -> Volume:
        """Return the volume as the network sees it. All that this takes is measured now."""
        scan = self.scan(folder)
        image, grid = scan.image, network_grid(self.model, scan.image, self.options)
        if self.model.before:
            scan.image.fetch(Box.of((1, 1, 1)))
            zoom = np.divide(scan.grids[1].shape, scan.grids[0].shape) if scan.grids else np.ones(3)
            block = np.ceil(_SIDE * np.minimum(zoom, 1)).tolist()
            image = replace(image, fetch=lambda box: assembled(scan.image, box, block, scan.threads))
        return image if grid == image.box.shape else Rescaled(image.box.shape, grid).of(image)

    def stages_after(self, scan: Scan, output: Volume) -> list[Stage]:
        """Return the stages from the network's `output` to the result. Steps that need statistics read `output`."""
        model, stages = self.model, list[Stage]()

        def add(stage: Stage | None) -> None:
            nonlocal output
            if stage:
                stages.append(stage)
                output = stage.of(output)

        if (grid := network_grid(model, scan.image, self.options)) != scan.image.box.shape:
            add(Rescaled(grid, scan.image.box.shape))
        if keeps_brightness(model.intensities):
            add(Voxelwise(self._in_units))
        labels = final_labels(model)
        is_argmax = labels and not labels.regions and output.shape[0] > 1
        for number, step in enumerate(model.after):
            if not (is_argmax and model.after[number:-1] == (Softmax(),)):  # It would not change the largest channel.
                add(scan.stage_after(step, output, self.known["after", number]))
        background = labels.values[0] * (not labels.regions) if labels else int(output_function(model) == "softmax")
        for stage in scan.undoing:
            add(replace(stage, background=background) if isinstance(stage, Uncropped) else stage)
        return stages

    def _in_units(self, voxels: np.ndarray, _: Box) -> np.ndarray:
        """Give a restored c,z,y,x image the brightness of the volume."""
        assert self.model.intensities
        gain, offset = output_units(self.model.intensities, self.intensities)[..., None, None, None]
        return voxels * gain.astype(voxels.dtype) + offset.astype(voxels.dtype)


class _Source:
    """Reads a volume as floats, normalised if there are `intensities`. Threads may share it, and workers get a copy."""

    def __init__(
        self,
        volume: Volume,
        intensities: Intensities | None,
        dtype: np.dtype,
        folder: Path | None,
        must_be_finite: bool,
    ):
        self._given, self._dtype, self._lock = (volume, intensities, dtype, folder, must_be_finite), dtype, Lock()
        self._volume, self._is_checked = spooled(volume, folder), must_be_finite and not intensities
        if intensities:
            self._volume = normalized(self._volume, intensities, dtype, BufferPool())

    def __call__(self, box: Box) -> np.ndarray:
        with self._lock:
            voxels = self._volume.fetch(box)
        return np.asarray(check_finite(voxels, self._volume.name, box) if self._is_checked else voxels, self._dtype)

    def __reduce__(self) -> tuple:
        return _Source, self._given
