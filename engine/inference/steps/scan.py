"""A volume on its way through a model's steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....datasets.box import Box, Triple
from ....datasets.volume import Volume
from ...errors import InputError
from ...networks.steps import (
    AppendLabels,
    ArithmeticStep,
    CropToNonzero,
    Reorient,
    Resample,
    ResampleBack,
    Step,
    ToLabels,
)
from .measuring import BlockStatistics, VolumeStatistics
from .resizing import Interpolated, SpacedGrid, resized_labels
from .stages import Stage, Turned, Uncropped, Voxelwise


@dataclass
class Scan:
    """The lazy `image` after the steps so far, with what later steps need to know of the earlier ones."""

    image: Volume
    spacing: Sequence[float] | None  # That of the volume as it was opened, if a step resamples it.
    labels: Volume | None  # Those of a cascade's previous stage. They are turned and cropped with the image.
    threads: int
    mask: Volume | None = None  # The filled mask of `CropToNonzero`. It is never resampled.
    axes: Triple = (0, 1, 2)  # For each axis of the image, that of the volume as it was opened.
    grids: tuple[SpacedGrid, SpacedGrid] | None = None  # Before and after `Resample`.
    undoing: list[Turned | Uncropped] = field(default_factory=list)  # In the order in which they are to run.

    def __post_init__(self) -> None:
        self._input = self.image

    def take(self, step: Step, known: dict[Any, Any]) -> None:
        """Take a step that comes before the network. `known` keeps what it measures."""
        statistics = VolumeStatistics(self.image, self.mask, known, self.threads, self._input)
        match step:
            case Reorient():
                if step.anatomical:
                    self._turn(Turned.to_ras(self.image.box.shape, self.image.geometry))
                self._turn(Turned(self.image.box.shape, step.order, (1, 1, 1)))
            case CropToNonzero():
                self._crop(statistics.nonzero_box(), known)
            case Resample():
                assert self.spacing
                own = SpacedGrid(self.image.box.shape, tuple(self.spacing[axis] for axis in self.axes))
                self.grids = own, own.at(step.spacing, self.image.name)
                if own.shape != self.grids[1].shape:
                    self.image = Interpolated(step, *self.grids, statistics).of(self.image)
            case AppendLabels():
                self._append_labels(step)
            case ArithmeticStep():
                self.image = arithmetic_stage(step, statistics).of(self.image)

    def stage_after(self, step: Step, output: Volume, known: dict[Any, Any]) -> Stage | None:
        """Return the stage, if any is needed, of a step after the network. `output` is what reaches it."""
        statistics = VolumeStatistics(output, None, known, input=self._input)
        if isinstance(step, ResampleBack):
            assert self.grids
            own, resampled = self.grids
            return None if own.shape == resampled.shape else Interpolated(step, resampled, own, statistics)
        if isinstance(step, ToLabels):
            return labels_stage(step)
        assert isinstance(step, ArithmeticStep)
        return arithmetic_stage(step, statistics)

    def _change_all(self, change: Callable[[Volume], Volume]) -> None:
        self.image = change(self.image)
        self.labels, self.mask = self.labels and change(self.labels), self.mask and change(self.mask)

    def _turn(self, turn: Turned) -> None:
        if (turn.order, turn.signs) != ((0, 1, 2), (1, 1, 1)):
            self._change_all(turn.of)
            z, y, x = (self.axes[axis] for axis in turn.order)
            self.axes = z, y, x
            self.undoing.insert(0, turn.inverse())

    def _crop(self, box: Box, known: dict[Any, Any]) -> None:
        if box != self.image.box:
            self.undoing.insert(0, Uncropped(box, self.image.box.shape))
            self._change_all(lambda volume: volume.crop(box))
        nonzero = Voxelwise(lambda voxels, _: (voxels != 0).any(axis=0)[None], 1, np.dtype(bool)).of(self.image)
        labels = self.labels

        def in_mask(box: Box) -> np.ndarray:
            if "mask" not in known:  # Few models use it, and it takes passes and imports of its own.
                from ....datasets.holes import filled

                known["mask"] = filled(nonzero)
            return known["mask"].fetch(box) | (labels.fetch(box) != 0) if labels else known["mask"].fetch(box)

        self.mask = replace(nonzero, fetch=in_mask)

    def _append_labels(self, step: AppendLabels) -> None:
        assert self.labels
        image, labels = self.image, self.labels
        if mask := self.mask:  # What lies outside it competes with the background as a value of its own.
            marked = Voxelwise(lambda voxels, box: np.where(mask.fetch(box), voxels, np.int32(-1)))
            labels = marked.of(labels)
        if self.grids:
            labels = resized_labels(labels, step, *self.grids)
        values = np.reshape(step.values, (-1, 1, 1, 1))
        joined = Voxelwise(
            lambda voxels, box: np.concatenate([voxels, labels.fetch(box) == values]), image.shape[0] + len(values)
        )
        self.image = joined.of(image)


def arithmetic_stage(step: ArithmeticStep, statistics: VolumeStatistics) -> Stage:
    """Return the stage that applies a step to its channels, with the statistics of those alone."""
    every = range(statistics.volume.shape[0])
    channels: Sequence[int] = list(step.channels or every)
    if channels == list(every):
        return Voxelwise(lambda voxels, box: step.apply(voxels, BlockStatistics(statistics, box)))
    chosen = Voxelwise(lambda voxels, _: voxels[channels], len(channels)).of(statistics.volume)
    own = replace(statistics, volume=chosen)

    def apply(voxels: np.ndarray, box: Box) -> np.ndarray:
        result = voxels.copy()
        result[channels] = step.apply(voxels[channels], BlockStatistics(own, box))
        return result

    return Voxelwise(apply)


def labels_stage(step: ToLabels) -> Stage:
    """Return the stage that turns channels into labels. No label could show that a value had been NaN, so it checks."""
    return Voxelwise(lambda voxels, box: step.apply(check_overflow(voxels, box)), 1, step.dtype)


def check_overflow(voxels: np.ndarray, box: Box) -> np.ndarray:
    """Hand back the prediction for a box, unless a value is NaN or infinite."""
    if not (np.isfinite(voxels.min()) and np.isfinite(voxels.max())):
        raise InputError(f"The network overflowed at {box}. Check --normalize, and look for extreme voxels there.")
    return voxels
